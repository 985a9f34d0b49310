"""The convolutions and matrix multiplications with stored weights, into which a batch norm can be folded."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx

from bndiag.formats.onnx.affine import Run, affine_runs, layout_of
from bndiag.formats.onnx.constants import Scope
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.graphs import MICROSOFT, attributes, count_uses, is_op
from bndiag.formats.onnx.quantized.lowering import lower
from bndiag.graph.folds import FoldedWeights
from bndiag.graph.model import Model
from bndiag.numerics.formats import Array, is_float

_FUSED = {"FusedConv": "Conv", "FusedGemm": "Gemm", "FusedMatMul": "MatMul"}
"""onnxruntime's optimiser writes these operators in place of the standard ones."""


@dataclass(frozen=True, eq=False)
class Product:
    """A convolution or matrix multiplication, whose channels the `following` steps scale and shift."""

    node: onnx.NodeProto
    scope: Scope
    following: Run = ()

    @property
    def op(self) -> str:
        return _FUSED.get(self.node.op_type, self.node.op_type)

    @property
    def options(self) -> dict[str, Any]:
        return attributes(self.node)

    @property
    def is_convolution(self) -> bool:
        return self.op.startswith("Conv")

    @property
    def _has_filters_first(self) -> bool:
        return self.op == "Conv" or bool(self.options.get("transB"))

    @property
    def does_more(self) -> bool:
        """Whether an activation or a sum is fused into it, so that its result is not the layer's."""
        return "activation" in self.options or len(self.node.input) > 3

    def weight(self) -> Array | None:
        weight = self.scope.value(self.node.input[1])
        return weight if weight is not None and self._fits(weight) else None

    def _fits(self, weight: Array) -> bool:
        has_its_rank = weight.ndim > 2 if self.is_convolution else weight.ndim == 2
        groups = self.options.get("group", 1)
        divides = self.op != "ConvTranspose" or (groups > 0 and len(weight) % groups == 0)
        return has_its_rank and is_float(weight) and bool(weight.size) and divides

    def filters(self, weight: Array) -> Array:
        """Rearranges an array in the weight's layout so that the output channels come first."""
        if self.op == "ConvTranspose":
            grouped = weight.reshape(self.options.get("group", 1), -1, *weight.shape[1:]).swapaxes(1, 2)
            return grouped.reshape(-1, *grouped.shape[2:])
        return weight if self._has_filters_first else weight.T

    def filter_sizes(self) -> tuple[Array, Array] | None:
        """Each filter's largest weight and its length. A large weight is never in memory whole."""
        name, peaks, squares = self.node.input[1], [], []
        for part in [self.scope.value(name)] if self.op == "ConvTranspose" else self.scope.slabs(name):
            if part is None or not self._fits(part):
                return None
            rows = (filters := self.filters(part)).reshape(len(filters), -1).astype(np.float32, copy=False)
            peaks.append(np.maximum(rows.max(1), -rows.min(1)).astype(float))
            squares.append(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
        if not peaks:
            return None
        if self._has_filters_first:
            return np.concatenate(peaks), np.sqrt(np.concatenate(squares))
        return np.max(peaks, axis=0), np.sqrt(np.sum(squares, axis=0))

    def scaled(self, weight: Array, factors: Array) -> Array:
        """The weight with each filter multiplied by its factor."""
        if self.op == "ConvTranspose":
            groups = self.options.get("group", 1)
            grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
            return (grouped * factors.reshape(groups, 1, -1, 1)).reshape(weight.shape)
        if self._has_filters_first:
            return weight * factors.reshape(-1, *[1] * (weight.ndim - 1))
        return weight * factors

    @property
    def has_bias(self) -> bool:
        return len(self.node.input) > 2 and bool(self.node.input[2])

    def bias(self, size: int) -> Array | None:
        """The bias in float64, or zeros if there is none. None if it is not a constant per channel."""
        if not self.has_bias:
            return np.zeros(size)
        bias = self.scope.value(self.node.input[2])
        if bias is None or (bias.size > 1 and (bias.size, bias.shape[-1]) != (size, size)):
            return None
        return np.broadcast_to(bias.astype(np.float64).ravel(), size) * self.options.get("beta", 1.0)

    def scales(self, place: int) -> Array | None:
        """The quantisation scales of an operand, or None if it is not quantised."""
        source = self.scope.producer(self.node.input[place]) if place < len(self.node.input) else None
        return self.scope.value(source.input[1]) if source and source.op_type == "DequantizeLinear" else None

    def level(self, place: int) -> float:
        """The widest gap between the levels of a quantised operand; 0 for any other."""
        scales = self.scales(place)
        return 0.0 if scales is None else float(np.abs(scales).max())

    def steps_after(self, weight: Array) -> Run:
        """The `following` steps, up to the first that works along other channels than the product's."""
        own = len(self.filters(weight)), weight.ndim - 2
        ends = [at for at, step in enumerate(self.following) if step.layout not in (None, own)]
        return self.following[: min(ends, default=None)]


class Arithmetic:
    """The `products` and the `runs` of a file's main graph, without the steps of its written-out layers.

    A quantised file is read in QDQ form.
    """

    def __init__(self, model: Model) -> None:
        source: OnnxSource = lower(model.source).source if model.is_quantized else model.source
        self.graph = graph = source.proto.graph
        scope, uses = source.scope(), count_uses(graph)
        taken = {step for layer in model.layers if layer.site and not layer.fold for step in layer.site.steps}
        self.runs = [part for run in affine_runs(graph, scope) for part in _without(run, taken)]
        after = {run[0].input: run for run in self.runs if uses[run[0].input] == 1}
        nodes = (node for node in graph.node if _is_product(node) and scope.is_constant(node.input[1]))
        self.products = [
            Product(node, scope, () if "activation" in attributes(node) else after.get(node.output[0], ()))
            for node in nodes
            if not scope.is_constant(node.input[0])
        ]


def _is_product(node: onnx.NodeProto) -> bool:
    is_fused = node.domain == MICROSOFT and node.op_type in _FUSED
    return (is_fused or is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul")) and len(node.input) > 1


def _without(run: Run, taken: set[str]) -> Iterator[Run]:
    ends = [at for at, step in enumerate(run) if step.node.name in taken]
    for start, end in zip([-1, *ends], [*ends, len(run)], strict=True):
        if end > start + 1:
            yield run[start + 1 : end]


def line_of(span: Run, size: int) -> tuple[Array, Array, Array]:
    """The gain and the shift of these steps together, and the size of the terms that make up that shift."""
    gain, shift, terms = np.ones(size), np.zeros(size), np.zeros(size)
    with np.errstate(all="ignore"):
        for factor, added in (step.line() for step in span):
            gain, shift, terms = gain * factor, shift * factor + added, terms * np.abs(factor) + np.abs(added)
    return gain, shift, terms


def folded_weights(model: Model) -> Iterator[FoldedWeights]:
    """Any step that both scales and shifts may hold a folded batch norm of which nothing else is known."""
    arithmetic = Arithmetic(model)
    known = {layer.producer.name for layer in model.layers if layer.producer}
    known.update(step for layer in model.layers if layer.fold for step in layer.fold.steps)
    for product in (product for product in arithmetic.products if product.node.name not in known):
        adds_one = product.is_convolution and [step.node.op_type for step in product.following] == ["Add"]
        if not (product.has_bias or adds_one) or (sizes := product.filter_sizes()) is None:
            continue
        count = len(sizes[0])
        if (bias := product.bias(count)) is not None:
            added = [step for step in product.following if adds_one and step.layout and step.layout[0] == count]
            yield FoldedWeights(product.node.name, *sizes, bias + line_of(added, count)[1], scales=product.scales(1))
    for run in (run for run in arithmetic.runs if known.isdisjoint(step.node.name for step in run)):
        per_channel = [step for step in run if step.layout]
        if (layout := layout_of(run)) and {step.scales for step in per_channel} == {True, False}:
            gain, shift, _ = line_of(run, layout[0])
            name = next(step.node.name for step in per_channel if step.scales)
            yield FoldedWeights(name, np.abs(gain), np.abs(gain), shift, has_filters=False)


class NewOperand(NamedTuple):
    node: str
    place: int
    values: Array


def refolded(arithmetic: Arithmetic, last: str, gain: Array, shift: Array, later_axes: int) -> list[NewOperand] | None:
    """The operands with which the step `last` gives y * gain + shift. None if its constants cannot do that."""
    product = next((product for product in arithmetic.products if product.node.name == last), None)
    span: Run = ()
    for run in arithmetic.runs:
        if last in (names := [step.node.name for step in run]):
            span = run[: names.index(last) + 1]
            product = next((product for product in arithmetic.products if product.following is run), None)
    found, shape = [], (-1, *[1] * later_axes)
    for step in (step for step in reversed(span) if step.constant is not None):
        assert step.constant is not None
        if step.layout not in (None, (len(gain), later_axes)) or (step.scales and shift.any()):
            return None
        values = step.constant.astype(np.float64).ravel()
        if step.scales:
            values = values * gain if step.node.op_type == "Mul" else values / gain
        else:
            values = values * gain + (-shift if step.node.op_type == "Sub" and step.place else shift)
        new = values.reshape(step.constant.shape if step.layout else shape).astype(step.constant.dtype)
        found.append(NewOperand(step.node.name, step.place, new))
        if step.scales:
            return found
        shift = np.zeros_like(shift)
    own = _of_product(product, gain, shift, later_axes) if product else None
    return own and [*found, *own]


def _of_product(product: Product, gain: Array, shift: Array, later_axes: int) -> list[NewOperand] | None:
    weight, bias, name = product.weight(), product.bias(len(gain)), product.node.name
    if weight is None or bias is None or product.does_more or product.level(1):
        return None
    if (len(product.filters(weight)), weight.ndim - 2) != (len(gain), later_axes):
        return None
    found = [NewOperand(name, 1, product.scaled(weight.astype(np.float64), gain).astype(weight.dtype))]
    if not (product.has_bias or shift.any()):
        return found
    if product.op == "MatMul" or not (beta := product.options.get("beta", 1.0)):
        return None
    return [*found, NewOperand(name, 2, ((bias * gain + shift) / beta).astype(weight.dtype))]
