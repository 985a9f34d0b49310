"""The float model's nodes that a quantised model's stand for, and the biases that a quantiser has moved."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from bndiag.explain.quantization.constants import FloatOriginal, Stored, product_of
from bndiag.explain.quantization.grids import Grid
from bndiag.formats.onnx.affine import affine_runs
from bndiag.formats.onnx.constants import Scope
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.graphs import attributes, is_op
from bndiag.formats.onnx.quantized.inventory import PRODUCTS, Inventory, Quantized
from bndiag.formats.onnx.quantized.lowering import MOVERS
from bndiag.formats.onnx.quantized.restoring import RELU, Bias
from bndiag.runtimes.devices import CPU

Bounds = tuple[float, float]
_ACTIVATIONS = ("Relu", "Clip")
_NEED_NO_RELU = (
    *(*_ACTIVATIONS, *MOVERS, "Sigmoid", "HardSigmoid", "Softmax", "Abs", "Exp", "Sqrt"),
    *("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "DequantizeLinear"),
)
"""After these operators, a range that starts at 0 is no sign of a removed Relu."""
_SAME_RANGE = 1e-6
_WRONG_SCALE = 4
"""A range that goes a little beyond a Clip's bound shows that the Clip was missing, and this far a wrong scale."""
_OF_THE_INPUT = 1 / 200
"""The mean error of a quantised input, as a part of its range, is less than this."""
_USUAL_RANGE = (-8.0, 8.0)
"""This range is assumed for a normalised input that is not quantised."""
_IN_ONE_CHANNEL = 2
"""The rounding errors of one filter can lean to one side. NNCF's corrections of ResNet-18 reach 1.14."""
_SAME_BIAS = 1e-5
_KEEPING_THE_RANGE = ("MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Identity")
"""NNCF puts no quantiser after these, since their results stay on their input's levels."""


class Counterparts:
    """`owners` has the float model's step for the nodes whose weights were paired with its own."""

    def __init__(self, inventory: Inventory, other: OnnxSource | None, owners: Mapping[str, str]) -> None:
        self._inventory, self._owners = inventory, owners
        graph = other.proto.graph if other else onnx.GraphProto()
        self._scope = Scope(graph, other.opset, other.folder) if other else Scope(graph, 0, inventory.source.folder)
        self._nodes = {node.name: node for node in graph.node}
        self._foldable = {step.node.name for run in affine_runs(graph, self._scope) for step in run}
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._readers[name].append(node)
        activations = (tensor for tensor in inventory.tensors if not tensor.is_constant)
        self._results = {tensor.node.name: tensor.name for tensor in activations if tensor.node}

    def of(self, node: onnx.NodeProto) -> onnx.NodeProto | None:
        """Nodes pair by name, by weight or by their result's name. Dynamic quantisation splits a Gemm in two."""
        for name in (node.name, self._owners.get(node.name, ""), node.name.removesuffix("_MatMul")):
            found = self._nodes.get(name)
            if found and (found.op_type == node.op_type or (is_op(found, *PRODUCTS) and is_op(node, *PRODUCTS))):
                return found
        found = self._scope.producer(self._results.get(node.name, node.output[0]))
        while found is not None and found.op_type != node.op_type and is_op(found, *_ACTIVATIONS):
            found = self._scope.producer(found.input[0])
        return found if found is not None and found.op_type == node.op_type else None

    def name(self, node: onnx.NodeProto) -> str:
        return (self.of(node) or node).name

    def removed(self, tensor: Quantized, grid: Grid) -> tuple[Bounds | None, bool]:
        """The bounds of a Relu or Clip that the tensor's range has replaced, and whether they are only assumed."""
        node, (least, largest), step = tensor.node, grid.covered, grid.scale.abs().max().item()
        if node is None or all(is_op(node, *_ACTIVATIONS) for node in self._inventory.users(tensor)):
            return None, False
        if counterpart := self.of(node):
            bounds = self._bounds_after(counterpart, folds=is_op(node, *PRODUCTS))
            if bounds is None or least < bounds[0] - step:
                return None, False
            is_missing = bounds[1] + step < largest < _WRONG_SCALE * bounds[1]
            return (bounds[0], math.inf) if is_missing else bounds, False
        if is_op(node, *_NEED_NO_RELU):
            return None, False
        ends = float(f"{least:.2g}"), float(f"{largest:.2g}")
        if math.isclose(largest - least, ends[1] - ends[0], rel_tol=_SAME_RANGE) and abs(ends[0] - least) < step:
            return ends, True  # Only a Clip gives so round a range.
        return (RELU, True) if least == 0 else (None, False)

    def _bounds_after(self, node: onnx.NodeProto, folds: bool) -> Bounds | None:
        low, high = -math.inf, math.inf
        while len(readers := self._readers[node.output[0]]) == 1:
            node = readers[0]
            is_folded = folds and (node.name in self._foldable or is_op(node, "BatchNormalization"))
            if is_op(node, *_ACTIVATIONS) and (own := self._bounds_of(node)):
                low, high, folds = max(low, own[0]), min(high, own[1]), False
            elif not (is_folded or is_op(node, "Identity", "Dropout")):
                break
        return None if (low, high) == (-math.inf, math.inf) else (low, high)

    def _bounds_of(self, node: onnx.NodeProto) -> Bounds | None:
        if node.op_type == "Relu":
            return RELU
        options, bounds = attributes(node), []
        for name, key, default in zip([*node.input[1:], "", ""], ("min", "max"), (-math.inf, math.inf), strict=False):
            value: Any = self._scope.value(name) if name else options.get(key, default)
            if value is None:
                return None
            bounds.append(float(value.item() if name else value))
        return bounds[0], bounds[1]


def _quantized_input(inventory: Inventory, name: str) -> Quantized | None:
    while (node := inventory.scope.producer(name)) and is_op(node, *_KEEPING_THE_RANGE):
        name = node.input[0]
    return inventory.by_value.get(name)


def corrected_bias(
    inventory: Inventory, weight: Quantized, stored: Mapping[Quantized, Stored], original: FloatOriginal
) -> Bias | None:
    """The float bias of this weight, if the stored one differs from it only as much as bias correction explains."""
    product = product_of(weight, inventory)
    x = _quantized_input(inventory, product.node.input[0]) if product else None
    if product is None or (x and x.is_dynamic):
        return None
    node, place, readers = product.node, 2, inventory.readers[product.node.output[0]]
    if not product.has_bias and len(readers) == 1 and is_op(readers[0], "Add"):
        node, place = readers[0], 1 - list(readers[0].input).index(product.node.output[0])
    name = node.input[place] if place < len(node.input) else ""
    tensor = inventory.by_value.get(name)
    own = stored[tensor].values if tensor and tensor in stored else inventory.scope.value(name) if name else None
    fitting = [bias for bias in original.biases if own is not None and bias.size == own.size]
    if own is None or not fitting:
        return None
    nearest = min(fitting, key=lambda array: np.abs(array - own.ravel()).max())
    low, high = Grid.of(x.quantizer, inventory.scope, None, CPU).covered if x and x.quantizer else _USUAL_RANGE
    values = original.values()
    filters, errors = (product.filters(w).reshape(own.size, -1) for w in (values, stored[weight].values - values))
    most = (high - low) * (_OF_THE_INPUT * np.linalg.norm(filters, axis=1) + np.linalg.norm(errors, axis=1))
    gaps, same = np.abs(nearest - own.ravel()), _SAME_BIAS * np.abs(nearest).max()
    is_beyond = (gaps > _IN_ONE_CHANNEL * most + same).any() or np.linalg.norm(gaps) > np.linalg.norm(most + same)
    if gaps.max() <= same or is_beyond:
        return None
    return Bias(node.name, place, name, nearest.reshape(own.shape).astype(own.dtype))
