"""Which values count toward the drift of each output."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from bndiag.analysis.error_sums import ErrorSum, worst
from bndiag.analysis.metric import LOGIT_FLOOR, PROBABILITY_FLOOR, Metric
from bndiag.errors import BndiagError
from bndiag.graph.steps import Step
from bndiag.runtimes.program import Program, Value, is_float
from bndiag.support.wording import some

_PART_FLOOR = 0.01
"""The least size of an element in a part of a joined output, unless the whole is smaller."""


@dataclass(frozen=True)
class Term:
    """A value whose error counts toward an output's drift."""

    output: str
    value: str
    metric: Metric
    activation: str | None = None

    @property
    def key(self) -> tuple[str, bool]:
        """The same in every batch, unlike a recorded value's name."""
        return self.output, self.metric.is_logits

    def difference(self, actual: Mapping[str, Value], exact: Mapping[str, Value]) -> tuple[Tensor, ErrorSum]:
        return self.metric.difference(actual[self.value], exact[self.value])


def wanted_outputs(program: Program, names: Sequence[str]) -> dict[str, str]:
    wanted = {}
    for name in names:
        if (value := program.value_named(name)) is None:
            outputs = some(program.outputs)
            raise BndiagError(
                f"--outputs: no output, tensor, layer or step is named {name!r}; the outputs are {outputs}"
            )
        wanted[name] = value
    return wanted or dict(program.outputs)


def judged_terms(
    program: Program, wanted: Mapping[str, str], reached: Collection[str], actual: Mapping[str, Value]
) -> list[Term]:
    """For an output that is not a float or was not `reached`, the last floats before it stand in.

    Scores whose ranking leads to an output are judged too, since the exact run borrows their order.
    """
    producers = program.graph.computing
    labels = {value: label for label, value in reversed(list(wanted.items()))}
    needed, scores = set(wanted.values()), []
    for step in reversed(program.steps):
        if used := needed.intersection(step.outputs):
            needed.update(step.inputs)
            if step.role == "ranking" and any(name in reached and not is_float(actual[name]) for name in used):
                scores.append(step.inputs[0])
    terms, pending, seen = [], [*scores, *list(wanted.values())[::-1]], set()
    while pending:
        value = pending.pop()
        if value in seen or value not in producers:
            continue
        seen.add(value)
        step = producers[value]
        if value not in reached or not is_float(actual[value]):
            pending += reversed(step.inputs)
        elif actual[value].numel():
            index = f"[{step.outputs.index(value)}]" if len(step.outputs) > 1 else ""
            terms += _terms(labels.get(value, step.name + index), value, producers)
    return terms


def activation_before(value: str, producers: Mapping[str, Step]) -> Step | None:
    """The Sigmoid or Softmax that gives this value, perhaps through views."""
    step = producers.get(value)
    while step and step.role == "view":
        step = producers.get(step.inputs[0])
    return step if step and step.role in ("sigmoid", "softmax") else None


def joined_parts(value: str, producers: Mapping[str, Step], actual: Mapping[str, Value]) -> list[Metric]:
    """Of an output that joins several tensors, as a detector joins boxes in pixels and scores below 1.

    Judged as a whole, the larger would hide any error in the smaller.
    """
    step = producers.get(value)
    if step is None or step.role != "join" or not all(is_float(actual.get(name)) for name in (value, *step.inputs)):
        return []
    whole, shapes = actual[value], [actual[name].shape for name in step.inputs]
    axes = (axis for axis in range(whole.ndim) if all(len(shape) == whole.ndim for shape in shapes))
    axis = next((axis for axis in axes if sum(shape[axis] for shape in shapes) == whole.shape[axis]), None)
    if axis is None or not whole.numel():
        return []
    floor = _PART_FLOOR * min(1.0, whole.double().nan_to_num(0, 0, 0).square().mean().sqrt().item())
    found, start = [], 0
    for name, shape in zip(step.inputs, shapes, strict=True):
        index = (*[slice(None)] * axis, slice(start, start + shape[axis]))
        found.append(Metric(PROBABILITY_FLOOR if activation_before(name, producers) else floor, index))
        start += shape[axis]
    return found


def _terms(label: str, value: str, producers: Mapping[str, Step]) -> list[Term]:
    if (step := activation_before(value, producers)) is None:
        return [Term(label, value, Metric())]
    of_logits = Metric(LOGIT_FLOOR, is_logits=True)
    logits = [Term(label, name, of_logits, step.role) for name in step.inputs[:1] if name in producers]
    return [Term(label, value, Metric(PROBABILITY_FLOOR), step.role), *logits]


def batch_drift(terms: Sequence[Term], actual: Mapping[str, Value], exact: Mapping[str, Value]) -> float:
    return worst(*(term.metric.between(actual[term.value], exact[term.value]) for term in terms))
