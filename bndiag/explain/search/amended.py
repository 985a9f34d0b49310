"""A model with the other side's last steps in place of its own, so that what else differs can be explained."""

from collections.abc import Collection, Mapping, Sequence

from torch import Tensor

from bndiag.graph.nodes import Node
from bndiag.graph.steps import Provenance, Step
from bndiag.judge.last_steps import Ending, LastStep
from bndiag.measures.padding import paddings
from bndiag.runtimes.program import Program, Value


class AmendedProgram(Program):
    """`endings` is keyed by output. Labels have no derivative, so the scores before an ArgMax become the output."""

    def __init__(self, program: Program, endings: Mapping[str, Ending]) -> None:
        self._program, self._added = program, dict[str, LastStep]()
        self.sites, self.inputs, self.layers = program.sites, program.inputs, program.layers
        self.input_names, self.call = program.input_names, program.call
        self.in_runtime, self.steps, self.outputs = program.in_runtime, list(program.steps), dict(program.outputs)
        self.cache["paddings"] = known = dict(paddings(program))
        for label, ending in endings.items():
            self.outputs[label] = ending.value
            if ending.step and ending.step.role != "ranking":
                self.outputs[label] = name = f"{ending.step.name} of {label}"
                self.steps.append(Step(name, ending.step.name, (ending.value,), (name,), ending.step.role))
                self._added[name] = ending.step
                known |= {name: known[ending.value]} if ending.value in known else {}

    def completed(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """Adds the results of the added steps to the values of a run of the model itself."""
        added = (step for step in self.steps if step.name in self._added and step.inputs[0] in values)
        return {**values, **{step.name: self.exact(step, [values[step.inputs[0]]])[0] for step in added}}

    def run(self, keep: Collection[str] | None = None, replace: Mapping[str, Tensor] | None = None) -> dict[str, Value]:
        return self.completed(self._program.run(None, replace))

    def deployed(self, keep: Collection[str]) -> dict[str, Value]:
        return {}  # Nobody deploys this model.

    def constant(self, name: str) -> Value:
        return self._program.constant(name)

    def node(self, step: Step) -> Node | None:
        return None if step.name in self._added else self._program.node(step)

    def provenance(self, step: Step) -> Provenance:
        return Provenance() if step.name in self._added else self._program.provenance(step)

    def stored_as(self, constant: str) -> str | None:
        return self._program.stored_as(constant)

    def exact(self, step: Step, inputs: Sequence[Value]) -> Sequence[Value]:
        if step.name in self._added:
            return [self._added[step.name].function(inputs[0])]
        return self._program.exact(step, inputs)
