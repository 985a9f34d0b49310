"""Which values count toward the drift of each output."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from bndiag.errors import OptionError
from bndiag.graph.steps import Step
from bndiag.measures.error_sums import ErrorSum, worst
from bndiag.measures.metric import LOGIT_FLOOR, PROBABILITY_FLOOR, Metric
from bndiag.measures.padding import Padding, paddings, zeroed
from bndiag.runtimes.program import Program, Value, is_float
from bndiag.support.wording import some

WHOLE, LOGITS = "whole", "logits"
_PART_FLOOR = 0.01
"""The least size of an element in a part of a joined output, unless the whole is smaller."""

Ranges = dict[int, tuple[int, int]]
"""Maps an axis to the first index of a part and the index after its last."""


@dataclass(frozen=True)
class Term:
    """A value whose error counts toward an output's drift. Its `kind` is WHOLE, LOGITS or the name of a part."""

    output: str
    value: str
    metric: Metric
    activation: str | None = None
    kind: str = WHOLE
    padding: Padding | None = None

    @property
    def key(self) -> tuple[str, str]:
        """The key is the same in every batch, unlike a recorded value's name."""
        return self.output, self.kind

    def difference(self, actual: Mapping[str, Value], exact: Mapping[str, Value]) -> tuple[Tensor, ErrorSum]:
        return self.metric.difference(zeroed(actual[self.value], self.padding), zeroed(exact[self.value], self.padding))

    def weight(self, total: ErrorSum) -> float:
        """The factor that turns this term's squared error into its squared drift."""
        return 1 / (self.metric.squared_size(total) or 1)


def wanted_outputs(program: Program, names: Sequence[str]) -> dict[str, str]:
    wanted = {}
    for name in names:
        if (value := program.value_named(name)) is None:
            outputs = some(program.outputs)
            raise OptionError(
                "outputs", f"--outputs: no output, tensor, layer or step is named {name!r}; the outputs are {outputs}"
            )
        wanted[name] = value
    return wanted or dict(program.outputs)


def unreadable_outputs(types: Mapping[str, str]) -> dict[str, str]:
    """Gives the reason why each of these outputs is not compared."""
    remedy = "register that type with torch's pytree, or name the outputs to judge with --outputs"
    return {label: f"it is a {name}, whose numbers cannot be read; {remedy}" for label, name in types.items()}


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
            terms += _terms(labels.get(value, step.name + index), value, producers, actual)
    return [replace(term, padding=paddings(program).get(term.value)) for term in terms]


def activation_before(value: str, producers: Mapping[str, Step]) -> Step | None:
    """The Sigmoid or Softmax that gives this value, perhaps through views."""
    step = producers.get(value)
    while step and step.role == "view":
        step = producers.get(step.inputs[0])
    return step if step and step.role in ("sigmoid", "softmax") else None


def output_metrics(
    value: str, producers: Mapping[str, Step], actual: Mapping[str, Value], probability_floor: float = PROBABILITY_FLOOR
) -> dict[str, Metric]:
    """The one choice of how an output is measured: as a whole, and in each part that it joins."""
    parts = enumerate(_joined_parts(value, producers, actual, probability_floor), 1)
    whole = Metric(probability_floor if activation_before(value, producers) else 0)
    return {WHOLE: whole} | {f"part {number}": metric for number, metric in parts}


def joined_values(program: Program, outputs: Iterable[str], actual: Mapping[str, Value]) -> dict[str, Value]:
    """Picks from a run the values that `output_metrics` reads for these outputs."""
    found, pending = {}, list(outputs)
    while pending:
        if (name := pending.pop()) in actual and name not in found:
            found[name], step = actual[name], program.graph.producers.get(name)
            pending += step.inputs if step and step.role in ("view", "join") else ()
    return found


def _joined_parts(
    value: str, producers: Mapping[str, Step], actual: Mapping[str, Value], probability_floor: float
) -> list[Metric]:
    """An output can join several tensors, as a detector joins boxes in pixels and scores below 1.

    Judged as a whole, the larger would hide any error in the smaller, so each gets its own metric.
    """
    parts = list(_parts(value, producers, actual))
    if len(parts) < 2:
        return []
    whole = actual[value]
    floor = _PART_FLOOR * min(1.0, whole.double().nan_to_num(0, 0, 0).square().mean().sqrt().item())
    found = []
    for name, ranges in parts:
        index = tuple(slice(*ranges.get(axis, (None,))) for axis in range(whole.ndim))
        found.append(Metric(probability_floor if activation_before(name, producers) else floor, index))
    return found


def _parts(value: str, producers: Mapping[str, Step], actual: Mapping[str, Value]) -> Iterator[tuple[str, Ranges]]:
    """The tensors that were joined into this value, through views and further joins, each with its place."""
    step = producers.get(value)
    inputs = () if step is None else step.inputs[:1] if step.role == "view" else step.inputs
    if step is None or not all(is_float(actual.get(name)) and actual[name].numel() for name in (value, *inputs)):
        yield value, {}
    elif step.role == "view":
        parts = list(_parts(inputs[0], producers, actual))
        axes = {axis: _same_axis(actual[inputs[0]], axis, actual[value]) for _, ranges in parts for axis in ranges}
        moved = {old: new for old, new in axes.items() if new is not None}
        for name, ranges in parts if moved and moved == axes else [(value, {})]:
            yield name, {moved[axis]: span for axis, span in ranges.items()}
    elif step.role == "join" and (axis := _joined_axis(actual[value], [actual[name] for name in inputs])) is not None:
        start = 0
        for joined in inputs:
            for name, ranges in _parts(joined, producers, actual):
                first, last = ranges.get(axis, (0, actual[joined].shape[axis]))
                yield name, {**ranges, axis: (start + first, start + last)}
            start += actual[joined].shape[axis]
    else:
        yield value, {}


def _joined_axis(whole: Tensor, parts: Sequence[Tensor]) -> int | None:
    axes = range(whole.ndim) if all(tensor.ndim == whole.ndim for tensor in parts) else ()
    return next((axis for axis in axes if sum(tensor.shape[axis] for tensor in parts) == whole.shape[axis]), None)


def _same_axis(before: Tensor, axis: int, after: Tensor) -> int | None:
    """Where a view has put this axis, as told by the largest value at each of its indices."""

    def peaks(x: Tensor, axis: int) -> Tensor:
        return x.movedim(axis, 0).reshape(x.shape[axis], -1).nan_to_num().amax(1).to(after.dtype)

    return next((new for new in range(after.ndim) if peaks(after, new).equal(peaks(before, axis))), None)


def _terms(label: str, value: str, producers: Mapping[str, Step], actual: Mapping[str, Value]) -> list[Term]:
    step = activation_before(value, producers)
    role, metrics = step.role if step else None, output_metrics(value, producers, actual)
    logits = [name for name in (step.inputs[:1] if step else ()) if name in producers]
    terms = [Term(label, value, metric, role, kind) for kind, metric in metrics.items()]
    return terms + [Term(label, name, Metric(LOGIT_FLOOR, is_logits=True), role, LOGITS) for name in logits]


def batch_drift(terms: Sequence[Term], actual: Mapping[str, Value], exact: Mapping[str, Value]) -> float:
    return worst(*(term.metric.drift(term.difference(actual, exact)[1]) for term in terms))
