"""An original as the model under test. Its library runs it whole, so it is one step, which has no exact form."""

from collections.abc import Collection, Mapping, Sequence

from torch import Tensor

from bndiag.errors import Unsupported
from bndiag.formats.originals.original import Original
from bndiag.formats.pytorch.module import has_torch_dtype, to_tensor
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.steps import Step
from bndiag.numerics.formats import Array
from bndiag.runtimes.program import Program, Runner, Target, Value


class OriginalRunner(Runner):
    def __init__(self, original: Original, target: Target) -> None:
        self._original, self.target = original, target

    def outputs_for(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        return self._original.run(list(batch.values())).outputs

    def bind(self, batch: Mapping[str, Array]) -> Program:
        return OriginalProgram(self._original, batch)


class OriginalProgram(Program):
    """`inner` has the result of each of its layers, in running order."""

    sites = layers = ()
    opaque = "its own library runs it"

    def __init__(self, original: Original, batch: Mapping[str, Array]) -> None:
        self._original, found = original, original.run(list(batch.values()))
        self.inputs = {f"input {name}": to_tensor(array) for name, array in batch.items()}
        self.input_names = dict(zip(self.inputs, batch, strict=True))
        self.inner, self._results, self.has_ordered_outputs = found.inner, _tensors(found.outputs), found.ordered
        self.outputs = {name: name for name in found.outputs}
        self.steps = [Step("the model", "model", tuple(self.inputs), tuple(self.outputs), "other")]

    def run(self, keep: Collection[str] | None = None, replace: Mapping[str, Tensor] | None = None) -> dict[str, Value]:
        inputs = {**self.inputs, **(replace or {})}
        results = _tensors(self._original.run([*map(to_array, inputs.values())]).outputs) if replace else self._results
        return inputs | results

    def deployed(self, keep: Collection[str]) -> dict[str, Value]:
        return {}

    def constant(self, name: str) -> Value:
        raise Unsupported(self.opaque)

    def exact(self, step: Step, inputs: Sequence[Value]) -> Sequence[Value]:
        raise Unsupported(self.opaque)


def _tensors(arrays: Mapping[str, Array]) -> dict[str, Tensor]:
    return {name: to_tensor(array) for name, array in arrays.items() if has_torch_dtype(array)}
