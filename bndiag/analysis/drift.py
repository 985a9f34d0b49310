"""Drift: the relative L2 error of the worst output.

After a Sigmoid or Softmax of n elements it is the larger of |e| / max(|exact|, sqrt(n)) on the
logits and |e| / max(|exact|, 0.1 sqrt(n)) on the output. Plain relative error would be huge for
a healthy output that is nearly all zeros, and tiny for a saturated one that is wrong.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from bndiag.analysis.agreement import Agreement
from bndiag.analysis.error_sums import ErrorSum, difference, peak, worst
from bndiag.errors import BndiagError
from bndiag.graph.steps import Step
from bndiag.numerics.masks import masked_entries
from bndiag.records import OutputDrift
from bndiag.rules.evidence import relative
from bndiag.runtimes.program import Program, Value, is_float
from bndiag.support.wording import some, spell_shape

PROBABILITY_FLOOR, LOGIT_FLOOR = 0.1, 1.0
"""The least size of an element, against which an error after or before a Sigmoid or Softmax is measured."""
_PART_FLOOR = 0.01
"""The same for a part of a joined output, unless the whole is smaller."""
_MASKED = -5e3


@dataclass(frozen=True)
class Term:
    """A value whose error counts toward an output's drift, against a size of at least `floor` an element."""

    output: str
    value: str
    floor: float = 0.0
    activation: str | None = None
    is_logits: bool = False

    @property
    def key(self) -> tuple[str, bool]:
        """The same in every batch, unlike a recorded value's name."""
        return self.output, self.is_logits

    def difference(self, actual: Mapping[str, Value], exact: Mapping[str, Value]) -> tuple[Tensor, ErrorSum]:
        """Entries that a mask has pushed far below all others count neither as error nor as size."""
        one, other = actual[self.value], exact[self.value].detach()
        masked = (one <= _MASKED) & (other <= _MASKED) if self.is_logits else masked_entries(one, other)
        if masked is not None and masked.any():
            one, other = one.masked_fill(masked, 0), other.masked_fill(masked, 0)
        return difference(one, other)

    def squared_size(self, total: ErrorSum) -> float:
        return max(total.squared_size, self.floor**2 * total.count)

    def drift(self, total: ErrorSum) -> float:
        return relative(total.squared_error, self.squared_size(total))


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
    producers = {name: step for step in program.steps if not step.given for name in step.outputs}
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
    step = producers[value]
    while step.role == "view" and step.inputs[0] in producers:
        step = producers[step.inputs[0]]
    return step if step.role in ("sigmoid", "softmax") else None


@dataclass(frozen=True)
class Part:
    """The elements `index` of an output, with the least size of one."""

    index: tuple[slice, ...]
    floor: float


def joined_parts(value: str, producers: Mapping[str, Step], actual: Mapping[str, Value]) -> list[Part]:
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
        found.append(
            Part(index, PROBABILITY_FLOOR if name in producers and activation_before(name, producers) else floor)
        )
        start += shape[axis]
    return found


def _terms(label: str, value: str, producers: Mapping[str, Step]) -> list[Term]:
    if (step := activation_before(value, producers)) is None:
        return [Term(label, value)]
    logits = [
        Term(label, name, LOGIT_FLOOR, step.role, is_logits=True) for name in step.inputs[:1] if name in producers
    ]
    return [Term(label, value, PROBABILITY_FLOOR, step.role), *logits]


def batch_drift(terms: Sequence[Term], actual: Mapping[str, Value], exact: Mapping[str, Value]) -> float:
    return worst(*(term.drift(term.difference(actual, exact)[1]) for term in terms))


@dataclass
class DriftSums:
    """The error of each term over all batches, as traced and as deployed."""

    terms: dict[tuple[str, bool], Term] = field(default_factory=dict)
    sums: dict[tuple[tuple[str, bool], str], ErrorSum] = field(default_factory=dict)
    max_abs: dict[str, float] = field(default_factory=dict)
    mismatches: dict[str, str] = field(default_factory=dict)
    agreements: dict[str, Agreement] = field(default_factory=dict)

    def add(self, run: str, terms: Sequence[Term], actual: Mapping[str, Value], exact: Mapping[str, Value]) -> None:
        for term in terms:
            if term.value not in actual:
                continue
            if actual[term.value].shape != exact[term.value].shape:
                shapes = (spell_shape(each[term.value].shape) for each in (actual, exact))
                self.mismatches[term.output] = "its shape is {} as deployed and {} step by step".format(*shapes)
                self.sums[term.key, run] = ErrorSum(math.inf, 1.0)
                continue
            error, total = term.difference(actual, exact)
            self.terms[term.key] = term
            self.sums[term.key, run] = self.sums.get((term.key, run), ErrorSum()) + total
            if not term.is_logits:
                self.max_abs[term.output] = worst(peak(error), self.max_abs.get(term.output, 0))
                agreement = self.agreements.setdefault(term.output, Agreement(term.output))
                agreement.add(run, actual[term.value], exact[term.value])

    def _drifts(self, output: str, run: str) -> list[float]:
        keys = (key for key in self.terms if key[0] == output and (key, run) in self.sums)
        return [self.terms[key].drift(self.sums[key, run]) for key in keys]

    def outputs(self) -> tuple[OutputDrift, ...]:
        found = []
        for name, max_abs_error in self.max_abs.items():
            traced, deployed = self._drifts(name, "traced"), self._drifts(name, "deployed")
            found.append(
                OutputDrift(
                    name=name,
                    relative_error=worst(*traced, *deployed),
                    max_abs_error=max_abs_error,
                    traced_error=worst(*traced),
                    deployed_error=worst(*deployed) if deployed else None,
                    activation=self.terms[name, False].activation,
                    mismatch=self.mismatches.get(name),
                    cosine_similarity=self.agreements[name].cosine_similarity,
                    top1_agreement=self.agreements[name].top1_agreement,
                )
            )
        return tuple(found)
