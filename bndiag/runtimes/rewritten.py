"""A program with some of its steps rewritten, for the exact run alone."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from bndiag.errors import CannotRun, StepFailed, Unsupported, summarize
from bndiag.graph.nodes import Chain, Derived, Link, Node, Operand, Rewrite, by_step
from bndiag.graph.steps import Step
from bndiag.runtimes.onnx.operators import NEWEST_OPSET, Context, find_operator
from bndiag.runtimes.program import Program, Value, widen


class RewrittenProgram(Program):
    """The rewrites change what steps compute, but the steps and values keep the names of the `original`."""

    def __init__(self, program: Program, rewrites: Iterable[Rewrite]) -> None:
        self.original: Program = program
        self.rewrites = list(rewrites)
        if isinstance(program, RewrittenProgram):
            self.original, self.rewrites = program.original, [*program.rewrites, *self.rewrites]
        self._by_step = by_step(self.rewrites)
        self.steps, self.sites, self.layers = program.steps, program.sites, program.layers
        self.inputs, self.outputs, self.in_runtime = program.inputs, program.outputs, program.in_runtime
        self.input_names, self.call, self.layer_inputs = program.input_names, program.call, program.layer_inputs

    @property
    def as_run(self) -> Program:
        return self.original

    def run(self, keep: Collection[str] | None = None, replace: Mapping[str, Tensor] | None = None) -> dict[str, Value]:
        raise CannotRun("a rewritten model has no actual run")

    def deployed(self, keep: Collection[str]) -> dict[str, Value]:
        return {}

    def constant(self, name: str) -> Value:
        return self.original.constant(name)

    def node(self, step: Step) -> Node | None:
        return self.original.node(step)

    def operand(self, step: Step, name: str, value: Value) -> Value:
        rewrite = self._by_step.get(step.name)
        if rewrite and (other := rewrite.constants.get(name)) is not None:
            value = other.function(value) if isinstance(other, Derived) else torch.from_numpy(other).to(value)
        return run_chain(rewrite.before.get(name, ()), value) if rewrite else value

    def finished(self, step: Step, result: Value) -> Value:
        rewrite = self._by_step.get(step.name)
        return run_chain(rewrite.after, result) if rewrite else result

    def unfinished(self, step: Step, inputs: Callable[[], Sequence[Value]], result: Value) -> Value:
        rewrite = self._by_step.get(step.name)
        return self._own_results(step, rewrite, inputs())[0] if rewrite and rewrite.after else result

    def exact(self, step: Step, inputs: Sequence[Value]) -> Sequence[Value]:
        rewrite = self._by_step.get(step.name)
        if rewrite is None:
            return self.original.exact(step, inputs)
        result, *others = self._own_results(step, rewrite, inputs)
        return [self.finished(step, result), *others]

    def _own_results(self, step: Step, rewrite: Rewrite, inputs: Sequence[Value]) -> Sequence[Value]:
        inputs = [self.operand(step, name, value) for name, value in zip(step.inputs, inputs, strict=True)]
        values: dict[str | Link, Value] = dict(zip(step.inputs, inputs, strict=True))
        others: list[Value] = []
        if rewrite.source:
            result = run_chain(rewrite.instead, values[rewrite.source])
        elif rewrite.changes_node and (node := self.node(step)):
            result = _evaluate(rewrite.applied_to(node), values, inputs[0].device)
        else:
            result, *others = self.original.exact(step, inputs)
        if len(step.outputs) > 1 and not others:  # such as a pool's indices
            _, *others = self.original.exact(step, inputs)
        return [result, *others]


def run_chain(chain: Chain, start: Tensor) -> Tensor:
    """Raises `Unsupported`."""
    result = start
    for node in chain:
        result = _evaluate(node, {Link.START: start, Link.PREVIOUS: result}, start.device)
    return result


def _evaluate(node: Node, values: Mapping[str | Link, Value], device: torch.device) -> Tensor:
    def value_of(operand: Operand) -> Value:
        if isinstance(operand, Derived):
            return operand.function(values[operand.name])
        if isinstance(operand, np.ndarray):
            return widen(torch.tensor(operand, device=device))
        return None if operand is None else values[operand]

    operator = find_operator(node.op, node.opset or NEWEST_OPSET)
    if operator is None:
        raise Unsupported(f"{node.op} has no float64 version in bndiag")
    context = {"context": Context(device, torch.float64, exact=True, output_count=1)} if operator.needs_context else {}
    try:
        result = operator.function(*map(value_of, node.operands), **node.attributes, **context)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise StepFailed(f"{node.op} failed in torch: {summarize(error, 160)}") from error
    return result[0] if isinstance(result, tuple) else result
