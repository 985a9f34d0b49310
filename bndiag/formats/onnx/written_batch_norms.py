"""Finding the batch norms that a graph writes out as arithmetic on their statistics.

A run of steps is multiplied out into a sum of terms. It is a batch norm, in whatever order it was written, if that
sum is x * scale / root - mean * scale / root + bias.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from bndiag.formats.onnx.affine import WRITTEN_OUT, AffineStep, Run, affine_runs, layout_of, names_for, site_of, spans
from bndiag.formats.onnx.constants import Scope
from bndiag.formats.onnx.graphs import is_op
from bndiag.graph.model import Layer, Slot, neutral
from bndiag.layers.batch_norm import BatchNorm
from bndiag.numerics.batch_norm import PARAMETER_NAMES
from bndiag.numerics.formats import Array, is_float

_VIEWS = ("Identity", "Reshape", "Unsqueeze", "Squeeze", "Flatten", "Transpose", "Cast", "CastLike")
_MOST_TERMS, _DEEPEST = 3, 12


class _OtherFormula(Exception):
    pass


@dataclass(frozen=True, eq=False)
class _Stored:
    """A constant as an arithmetic node reads it."""

    slot: Slot
    values: Array

    def equals(self, other: "_Stored") -> bool:
        return np.array_equal(self.values.ravel(), other.values.ravel(), equal_nan=True)


@dataclass(frozen=True, eq=False)
class _Root:
    variance: _Stored
    epsilon: _Stored | None

    @property
    def epsilon_value(self) -> float:
        return 0.0 if self.epsilon is None else float(self.epsilon.values.item())


@dataclass(frozen=True, eq=False)
class _Term:
    """factor * vectors * root ** power, and times x if it `has_x`."""

    factor: float = 1.0
    vectors: tuple[_Stored, ...] = ()
    root: _Root | None = None
    power: int = 0
    has_x: bool = False

    def times(self, other: "_Term") -> "_Term":
        if self.root and other.root:
            raise _OtherFormula
        return _Term(
            self.factor * other.factor,
            self.vectors + other.vectors,
            self.root or other.root,
            self.power + other.power,
            self.has_x or other.has_x,
        )


def _inverse(terms: Sequence[_Term]) -> list[_Term]:
    if len(terms) != 1 or terms[0].vectors or not terms[0].factor:
        raise _OtherFormula
    return [replace(terms[0], factor=1 / terms[0].factor, power=-terms[0].power)]


def _combined(op: str, left: Sequence[_Term], right: Sequence[_Term]) -> list[_Term]:
    if op in ("Mul", "Div"):
        terms = [a.times(b) for a in left for b in (right if op == "Mul" else _inverse(right))]
    else:
        terms = [*left, *(right if op == "Add" else (term.times(_Term(-1.0)) for term in right))]
    if len(terms) > _MOST_TERMS:
        raise _OtherFormula
    return terms


class _Expander:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def of_span(self, span: Run) -> list[_Term]:
        terms = [_Term(has_x=True)]
        for step in (step for step in span if step.constant is not None):
            constant = self._terms(step.node, step.place)
            terms = _combined(step.node.op_type, *((terms, constant) if step.place else (constant, terms)))
        return terms

    def _source(self, node: onnx.NodeProto, place: int) -> onnx.NodeProto | None:
        """The node that computes an operand, behind any that only give it another shape or type."""
        source = self._scope.producer(node.input[place])
        while is_op(source, *_VIEWS):
            source = self._scope.producer(source.input[0])
        return source

    def _stored(self, node: onnx.NodeProto, place: int) -> _Stored:
        values = self._scope.value(node.input[place])
        if values is None or not is_float(values):
            raise _OtherFormula
        return _Stored(Slot(node.name, place, values.shape, values.dtype), values)

    def _terms(self, node: onnx.NodeProto, place: int, depth: int = 0) -> list[_Term]:
        source = self._source(node, place)
        if depth > _DEEPEST:
            raise _OtherFormula
        if is_op(source, "Add", "Sub", "Mul", "Div"):
            return _combined(source.op_type, self._terms(source, 0, depth + 1), self._terms(source, 1, depth + 1))
        if is_op(source, "Neg"):
            return _combined("Sub", [], self._terms(source, 0, depth + 1))
        if is_op(source, "Reciprocal", "Sqrt", "Pow"):
            exponent = {"Reciprocal": -1.0, "Sqrt": 0.5}.get(source.op_type) or self._exponent(source)
            return _inverse(self._terms(source, 0, depth + 1)) if exponent == -1 else [self._root(source, exponent)]
        stored = self._stored(node, place)
        return [_Term(float(stored.values.item())) if stored.values.size == 1 else _Term(vectors=(stored,))]

    def _exponent(self, node: onnx.NodeProto) -> float:
        exponent = self._scope.value(node.input[1])
        if exponent is None or exponent.size != 1 or exponent.item() not in (0.5, -0.5, -1):
            raise _OtherFormula
        return float(exponent.item())

    def _root(self, node: onnx.NodeProto, exponent: float) -> _Term:
        source = self._source(node, 0)
        if is_op(source, "Reciprocal"):
            return self._root(source, -exponent)
        if is_op(source, "Add"):
            epsilon, variance = sorted((self._stored(source, at) for at in (0, 1)), key=lambda read: read.values.size)
            if epsilon.values.size != 1:
                raise _OtherFormula
            return _Term(root=_Root(variance, epsilon), power=int(2 * exponent))
        return _Term(root=_Root(self._stored(node, 0), None), power=int(2 * exponent))


def _roles(terms: Sequence[_Term]) -> tuple[dict[str, list[_Stored]], float]:
    """Where each parameter is read, and epsilon."""
    with_x = [term for term in terms if term.has_x]
    with_mean = [term for term in terms if term.root and not term.has_x]
    with_bias = [term for term in terms if not (term.root or term.has_x)]
    if len(with_x) != 1 or len(with_mean) != 1:
        raise _OtherFormula
    data, centre = with_x[0], with_mean[0]
    if not (data.root and centre.root) or (data.factor, data.power, centre.power) != (1, -1, -1):
        raise _OtherFormula
    if not data.root.variance.equals(centre.root.variance) or data.root.epsilon_value != centre.root.epsilon_value:
        raise _OtherFormula
    if len(data.vectors) > 1 or not (data.vectors or data.root.epsilon):  # as when inputs are standardised
        raise _OtherFormula
    roots, others = (data.root, centre.root), list(centre.vectors)
    roles = {"variance": [root.variance for root in roots], "epsilon": [root.epsilon for root in roots if root.epsilon]}
    for scale in data.vectors:
        if not (same := sorted(filter(scale.equals, others), key=lambda stored: stored.slot != scale.slot)):
            raise _OtherFormula
        others.remove(same[0])
        roles["scale"] = [scale, same[0]]
    roles["mean"] = [_signed(others, -centre.factor)]
    for term in with_bias:
        roles["bias"] = [_signed(term.vectors, term.factor)]
    return roles, data.root.epsilon_value


def _signed(vectors: Sequence[_Stored], factor: float) -> _Stored:
    if len(vectors) != 1 or abs(factor) != 1:
        raise _OtherFormula
    (stored,) = vectors
    return stored if factor > 0 else _Stored(stored.slot._replace(negated=True), -stored.values)


def _layer(span: Run, expander: _Expander) -> Layer:
    roles, epsilon = _roles(expander.of_span(span))
    size, later_axes = layout_of(span) or (0, 0)
    found = {key: roles[key][0].values.ravel() for key in PARAMETER_NAMES if key in roles}
    if any(array.size != size for array in found.values()):
        raise _OtherFormula
    dtype = found["variance"].dtype
    vectors: dict[str, Any] = {key: found.get(key, neutral(key, size, dtype)) for key in PARAMETER_NAMES}
    return Layer(
        id="",
        name="",
        kind=WRITTEN_OUT,
        epsilon=epsilon,
        frozen=True,
        rank=later_axes + 2 if later_axes else None,
        norm=BatchNorm(later_axes),
        site=site_of("", span),
        slots={key: tuple(dict.fromkeys(read.slot for read in stored)) for key, stored in roles.items() if stored},
        subtracts_first=not span[0].scales,
        **vectors,
    )


def _layers_in(run: Sequence[AffineStep], expander: _Expander) -> Iterator[Layer]:
    taken: set[AffineStep] = set()
    for span in spans(run):
        if taken.isdisjoint(span):
            try:
                yield _layer(span, expander)
            except _OtherFormula:
                continue
            taken.update(span)


def written_out_layers(graph: onnx.GraphProto, scope: Scope) -> dict[str, Layer]:
    """Each layer is listed under the name of its first node."""
    if not any(is_op(node, "Sqrt", "Pow") and scope.is_constant(node.output[0]) for node in graph.node):
        return {}
    expander = _Expander(scope)
    layers = (layer for run in affine_runs(graph, scope) for layer in _layers_in(run, expander))
    found = [(layer, layer.site) for layer in layers if layer.site]
    names = names_for([site.steps for _, site in found], graph)
    return {
        site.steps[0]: replace(layer, id=name, name=name, site=replace(site, layer=name))
        for (layer, site), name in zip(found, names, strict=True)
    }
