"""Plain differences between a step of the model and that of a reference model: operator, attribute or constant."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np

from bndiag.cases.batches import Batch
from bndiag.exact.replay import Replay
from bndiag.explain.causes.correction import Correction, Place, spell
from bndiag.explain.causes.step.weight_layout import has_bias
from bndiag.explain.causes.step.written import activations
from bndiag.explain.search.explanation import Explanation
from bndiag.explain.search.segment import Problem
from bndiag.explain.search.step_guesses import StepFitter, StepGuess
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.nodes import Rewrite
from bndiag.numerics.formats import Array

_UNNAMED = "unexplained-drift"
_RULES = {
    "Pad": "padding-mismatch",
    "Resize": "resize-mismatch",
    **dict.fromkeys(("MaxPool", "AveragePool"), "pooling-mismatch"),
}
_BY_NAME = {
    "bias": "weight-layout",
    **dict.fromkeys(("pads", "auto_pad", "dilations", "output_padding"), "padding-mismatch"),
}
_SPELT_OUT = 8
"""A constant of more elements is called a weight."""
_MOST_DIFFERENCES, _FEW = 12, 2
"""Only the first differences are considered. Subsets of up to `_FEW` are tried before all of them together."""


class NodeDifferences:
    """Compares a segment's nodes with those of the reference model, of which `batch` is a run."""

    def __init__(self, batch: Batch) -> None:
        self._replay = Replay(batch.program, batch.actual)
        self._values = batch.program.tensor_names(self._replay.shapes)

    def explain(self, problem: Problem) -> list[Explanation]:
        """Returns the fewest differences with which the segment gives the reference's tensor."""
        found = [correction for pair in self._pairs(problem) for correction in _corrections(*pair)][:_MOST_DIFFERENCES]
        fitter, sizes = StepFitter(problem.segment), [*range(1, min(len(found), _FEW + 1)), len(found)]
        for chosen in (combination for size in sizes if size for combination in combinations(found, size)):
            if (leftover := fitter.check([StepGuess(chosen)]).leftover) <= problem.goal:
                return [Explanation.of([correction], leftover) for correction in chosen]
        return []

    def _pairs(self, problem: Problem) -> Iterator[tuple[Place, Place]]:
        """Walks both graphs back from the segment's end, for as long as they have the same wiring."""
        segment, seen = problem.segment, set[str]()
        pending = [(segment.anchor.value, self._values.get(segment.anchor.match.key, ""))]
        while pending:
            value, other = pending.pop(0)
            step, other_step = segment.replay.computing.get(value), self._replay.computing.get(other)
            if step in segment.steps and step and other_step and step.name not in seen:
                seen.add(step.name)
                own, theirs = Place(segment.replay, step, segment.values), Place(self._replay, other_step, {})
                if own.node.op and len(own.variables) == len(theirs.variables):
                    yield own, theirs
                if step.role == other_step.role:
                    pending += zip(own.variables, theirs.variables, strict=False)


def _corrections(own: Place, theirs: Place) -> Iterator[Correction]:
    if own.step.name in own.replay.in_norms:  # The layers are compared by what they compute.
        return
    node, other = own.node, theirs.node
    if node.op != other.op:
        if other.op and len(node.operands) == len(other.operands) and "view" not in (own.step.role, theirs.step.role):
            words = f"is {node.op}", f"has {other.op} there"
            attributes = dict.fromkeys(node.attributes) | dict(other.attributes)
            yield _correction(own, "operator", "operator", *words, op=other.op, attributes=attributes)
        return
    for name in dict.fromkeys([*node.attributes, *other.attributes]):
        if (value := other.attributes.get(name)) != node.attributes.get(name):
            words = _setting(name, node.attributes.get(name)), _setting(name, value)
            yield _correction(own, "attribute", name, *words, attributes={name: value})
    if node.op in ("Conv", "ConvTranspose", "Gemm") and not has_bias(own) and theirs.is_constant(other.operand(2)):
        bias = to_array(theirs.value(other.operand(2)))
        yield _correction(own, "bias-dropped", "bias", "has no bias", "adds a bias", operands={2: bias})
    for place, (operand, other_operand) in enumerate(zip(node.operands, other.operands, strict=False)):
        if own.is_constant(operand) and theirs.is_constant(other_operand):
            a, b = to_array(own.value(operand)), to_array(theirs.value(other_operand))
            if not np.array_equal(a, b, equal_nan=True):
                name = operand if isinstance(operand, str) else f"input {place}"
                yield _correction(own, *_of_constants(name, a, b), operands={place: b})


def _correction(place: Place, cause: str, name: str, own: str, theirs: str, **changes: Any) -> Correction:
    """`name` is that of the attribute or constant that differs, and `changes` are the fields of the `Rewrite`."""
    rule = _BY_NAME.get(name) or _RULES.get(place.node.op, _UNNAMED)
    is_activation = place.step.name in activations(place.replay)
    rule = _UNNAMED if cause == "operator" else "activation-mismatch" if is_activation else rule
    line = f"copy the original's {name} again" if cause == "weight" else f"give it the reference's {name}"
    return Correction(rule, cause, place.part, own, theirs, line, (Rewrite(place.step.name, **changes),), aspect=name)


def _setting(name: str, value: object) -> str:
    if value is None:
        return f"has the default {name}"
    return f"has {name} = {spell([value]) if isinstance(value, float) else value!s}"


def _of_constants(name: str, own: Array, theirs: Array) -> tuple[str, str, str, str]:
    if max(own.size, theirs.size) <= _SPELT_OUT:
        own_text, text = (spell(array.flatten().tolist() or [0]) for array in (own, theirs))
        return "constant", name, f"reads {name} = {own_text}", f"has {text}"
    how = f"has one of the shape {list(theirs.shape)}, not {list(own.shape)}"
    if own.shape == theirs.shape:
        differing, largest = np.count_nonzero(own != theirs), np.abs(own.astype(float) - theirs).max()
        how = f"differs in {differing:,} of its {own.size:,} values, by up to {largest:.2g}"
    return "weight", name, f"reads the weight {name}", how
