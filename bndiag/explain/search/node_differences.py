"""Plain differences between a step of the model and that of a reference model: operator, attribute or constant."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from bndiag.cases.batches import Batch
from bndiag.exact.replay import Replay
from bndiag.explain.causes.correction import Correction, Place, spell
from bndiag.explain.causes.step.weight_layout import has_bias
from bndiag.explain.causes.step.written import activations
from bndiag.explain.search.explanation import Explanation
from bndiag.explain.search.options import Option, Trials
from bndiag.explain.search.segment import Problem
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
"""Of at most so many, each one and each few are tried before all together."""


class _Difference(NamedTuple):
    cause: str
    name: str
    own: str
    theirs: str
    rewrite: Rewrite


class NodeDifferences:
    """`batch` is a run of the reference."""

    def __init__(self, batch: Batch) -> None:
        self._replay = Replay(batch.program, batch.actual)
        self._values = batch.program.tensor_names(self._replay.shapes)

    def explain(self, problem: Problem) -> list[Explanation]:
        """The fewest with which the segment gives the reference's tensor."""
        found = [each for own, theirs in self._pairs(problem) for each in _corrections(own, theirs)][:_MOST_DIFFERENCES]
        trials, sizes = Trials(problem.segment), [*range(1, min(len(found), _FEW + 1)), len(found)]
        for chosen in (combination for size in sizes if size for combination in combinations(found, size)):
            if (leftover := trials.check((Option(chosen),)).leftover) <= problem.goal:
                return [Explanation.of([correction], leftover) for correction in chosen]
        return []

    def _pairs(self, problem: Problem) -> Iterator[tuple[Place, Place]]:
        """From the segment's end backwards, for as long as both sides have the same wiring."""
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
    if own.step.name in own.replay.in_norms:  # the layers are compared by what they compute
        return
    is_activation = own.step.name in activations(own.replay)
    for each in _differences(own, theirs):
        rule = _BY_NAME.get(each.name) or _RULES.get(own.node.op, _UNNAMED)
        rule = _UNNAMED if each.cause == "operator" else "activation-mismatch" if is_activation else rule
        line = (
            f"copy the original's {each.name} again"
            if each.cause == "weight"
            else f"give it the reference's {each.name}"
        )
        yield Correction(rule, each.cause, own.part, each.own, each.theirs, line, (each.rewrite,), aspect=each.name)


def _differences(own: Place, theirs: Place) -> Iterator[_Difference]:
    node, other, unchanged = own.node, theirs.node, Rewrite(own.step.name)
    if node.op != other.op:
        if other.op and len(node.operands) == len(other.operands) and "view" not in (own.step.role, theirs.step.role):
            rewrite = replace(
                unchanged, op=other.op, attributes=dict.fromkeys(node.attributes) | dict(other.attributes)
            )
            yield _Difference("operator", "operator", f"is {node.op}", f"has {other.op} there", rewrite)
        return
    for name in dict.fromkeys([*node.attributes, *other.attributes]):
        if (value := other.attributes.get(name)) != node.attributes.get(name):
            words = (
                f"has the default {name}" if each is None else f"has {name} = {_setting(each)}"
                for each in (node.attributes.get(name), value)
            )
            yield _Difference("attribute", name, next(words), next(words), replace(unchanged, attributes={name: value}))
    if node.op in ("Conv", "ConvTranspose", "Gemm") and not has_bias(own) and theirs.is_constant(other.operand(2)):
        rewrite = replace(unchanged, operands={2: to_array(theirs.value(other.operand(2)))})
        yield _Difference("bias-dropped", "bias", "has no bias", "adds a bias", rewrite)
    for place, (operand, other_operand) in enumerate(zip(node.operands, other.operands, strict=False)):
        if own.is_constant(operand) and theirs.is_constant(other_operand):
            a, b = to_array(own.value(operand)), to_array(theirs.value(other_operand))
            if not np.array_equal(a, b, equal_nan=True):
                name = operand if isinstance(operand, str) else f"input {place}"
                yield _Difference(*_of_constants(name, a, b), replace(unchanged, operands={place: b}))


def _setting(value: object) -> str:
    return spell([value]) if isinstance(value, float) else str(value)


def _of_constants(name: str, own: Array, theirs: Array) -> tuple[str, str, str, str]:
    if max(own.size, theirs.size) <= _SPELT_OUT:
        own_text, text = (spell(array.flatten().tolist() or [0]) for array in (own, theirs))
        return "constant", name, f"reads {name} = {own_text}", f"has {text}"
    how = f"has one of the shape {list(theirs.shape)}, not {list(own.shape)}"
    if own.shape == theirs.shape:
        differing, largest = np.count_nonzero(own != theirs), np.abs(own.astype(float) - theirs).max()
        how = f"differs in {differing:,} of its {own.size:,} values, by up to {largest:.2g}"
    return "weight", name, f"reads the weight {name}", how
