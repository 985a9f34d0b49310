"""A program in which some values are computed by another program's steps."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bndiag.errors import CannotRun, StepFailed
from bndiag.graph.nodes import Node
from bndiag.graph.steps import Step, downstream
from bndiag.runtimes.program import Program, Value, widen

THE_OUTPUTS = ""
"""Stands among a graft's readers for the outputs of the model."""


@dataclass(frozen=True)
class Counterpart:
    """The value `name` of the other side, which has this `shape` and `dtype` there.

    With its axes in `order` and then in `own_shape`, it is laid out as the model's. None leaves it as it is.
    """

    name: str
    shape: tuple[int, ...]
    order: tuple[int, ...] | None = None
    own_shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None
    """Set only for integers that the two sides hold in different types."""

    @property
    def permuted_shape(self) -> tuple[int, ...]:
        return self.shape if self.order is None else tuple(self.shape[axis] for axis in self.order)

    @property
    def order_back(self) -> tuple[int, ...] | None:
        return None if self.order is None else tuple(np.argsort(self.order).tolist())

    def as_own(self, theirs: Tensor) -> Tensor:
        try:
            theirs = theirs if self.order is None else theirs.permute(self.order)
            return theirs if self.own_shape is None else theirs.reshape(self.own_shape)
        except RuntimeError as error:
            raise StepFailed(f"{self.name} has changed its shape") from error

    def as_theirs(self, own: Tensor) -> Tensor:
        try:
            own = own if self.own_shape is None else own.reshape(self.permuted_shape)
            return (own if self.order_back is None else own.permute(self.order_back)).to(self.dtype or own.dtype)
        except RuntimeError as error:
            raise StepFailed(f"{self.name} has changed its shape") from error


class Start(NamedTuple):
    """A value of the model from which a graft sets out."""

    value: str
    counterpart: Counterpart


@dataclass(frozen=True, eq=False)
class Graft:
    """The `steps` of the `donor` compute `result` from the `starts`, and the `readers` take that in place of `value`.

    With no `readers`, all do. With no steps, the result is one of the starts, so the model is only wired otherwise.
    """

    value: str
    result: Counterpart
    readers: frozenset[str] | None
    donor: Program
    steps: tuple[Step, ...]
    starts: tuple[Start, ...]
    reshapes: bool = False
    """Whether the result has another shape than the value."""

    def run(self, inputs: Sequence[Value]) -> Tensor:
        """`inputs` has a tensor for each of the `starts`. Raises `Unsupported`."""
        values = {name: widen(x) for name, x in self.donor.inputs.items()}
        values |= {start.name: start.as_theirs(widen(x)) for (_, start), x in zip(self.starts, inputs, strict=True)}
        return self.result.as_own(run_steps(self.donor, self.steps, values)[self.result.name])

    def is_read_by(self, reader: str) -> bool:
        return self.readers is None or reader in self.readers

    def gives(self, start: Start) -> bool:
        return (start.value, start.counterpart.name) == (self.value, self.result.name)


def run_steps(program: Program, steps: Iterable[Step], given: Mapping[str, Value]) -> dict[str, Value]:
    """Runs the steps in float64 with nothing borrowed from an actual run, neither sizes nor indices."""
    values = dict(given)
    for step in steps:
        inputs = [widen(values[name]) if name in values else program.constant(name) for name in step.inputs]
        values |= dict(zip(step.outputs, program.exact(step, inputs), strict=False)) | dict(given)
    return values


class GraftedProgram(Program):
    """Each graft is one step. The steps behind it compute their own sizes and indices, since those may change."""

    def __init__(self, program: Program, grafts: Sequence[Graft]) -> None:
        self._program, self._originals = program, {step.name: step for step in program.steps}
        self._grafts = {f"graft {number}": graft for number, graft in enumerate(grafts)}
        self.layers, self.inputs, self.outputs = program.layers, program.inputs, program.outputs
        self.input_names, self.call, self.in_runtime = program.input_names, program.call, program.in_runtime
        self._by_value: dict[str, list[str]] = {}
        for name, graft in self._grafts.items():
            self._by_value.setdefault(graft.value, []).append(name)
        steps = [replace(step, inputs=tuple(self._read(step.name, x) for x in step.inputs)) for step in program.steps]
        added = [
            Step(name, "graft", tuple(self._started(start, graft) for start in graft.starts), (name,))
            for name, graft in self._grafts.items()
        ]
        steps = _in_running_order(steps, added)
        live = [replace(step, given=False, role="other") for step in steps]
        behind = {step.name: step for step in downstream(live, self._grafts)}
        self.steps = [behind.get(step.name, step) for step in steps]
        # At the very end, each grafted value gets its name back.
        self.steps += [
            Step(f"{name} at the end", "alias", (name,), (value,))
            for value in self._by_value
            if (name := self._read(THE_OUTPUTS, value)) != value
        ]
        self.sites = [replace(site, input=self._read(site.steps[0], site.input)) for site in program.sites]

    def _read(self, reader: str, value: str) -> str:
        return next((name for name in self._by_value.get(value, ()) if self._grafts[name].is_read_by(reader)), value)

    def _started(self, start: Start, graft: Graft) -> str:
        names = (name for name in self._by_value.get(start.value, ()) if self._grafts[name] is not graft)
        return next((name for name in names if self._grafts[name].gives(start)), start.value)

    @property
    def as_run(self) -> Program:
        return self._program.as_run

    def run(self, keep: Collection[str] | None = None, replace: Mapping[str, Tensor] | None = None) -> dict[str, Value]:
        raise CannotRun("a grafted model has no actual run")

    def deployed(self, keep: Collection[str]) -> dict[str, Value]:
        return {}

    def constant(self, name: str) -> Value:
        return self._program.constant(name)

    def node(self, step: Step) -> Node | None:
        return None

    def operand(self, step: Step, name: str, value: Value) -> Value:
        own = self._grafts[name].value if name in self._grafts else name
        return self._program.operand(self._originals[step.name], own, value)

    def finished(self, step: Step, result: Value) -> Value:
        return self._program.finished(self._originals[step.name], result)

    def unfinished(self, step: Step, inputs: Callable[[], Sequence[Value]], result: Value) -> Value:
        return self._program.unfinished(self._originals[step.name], inputs, result)

    def exact(self, step: Step, inputs: Sequence[Value]) -> Sequence[Value]:
        if step.name in self._grafts:
            return [self._grafts[step.name].run(inputs)]
        return self._program.exact(self._originals[step.name], inputs) if step.name in self._originals else inputs


def _in_running_order(steps: Sequence[Step], added: Sequence[Step]) -> list[Step]:
    """The steps keep their order, but for those that an `added` one needs earlier."""
    producers = {name: step for step in (*steps, *added) for name in step.outputs}
    placed, entered = dict[str, Step](), set[str]()
    pending = [*reversed(added), *reversed(steps)]
    while pending:
        step = pending[-1]
        needed = [producers[name] for name in step.inputs if name in producers and producers[name].name not in placed]
        if not needed:
            placed.setdefault(pending.pop().name, step)
        elif step.name in entered:
            raise StepFailed(f"{step.name} would depend on its own result")
        else:
            entered.add(step.name)
            pending += needed
    return list(placed.values())
