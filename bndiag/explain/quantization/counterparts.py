"""The float model's nodes that a quantised model's stand for, and the activations that its quantiser has removed."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import onnx

from bndiag.explain.quantization.grids import Grid
from bndiag.formats.onnx.affine import affine_runs
from bndiag.formats.onnx.constants import Scope
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.graphs import attributes, is_op
from bndiag.formats.onnx.quantized.inventory import PRODUCTS, Inventory, Quantized
from bndiag.formats.onnx.quantized.lowering import MOVERS
from bndiag.formats.onnx.quantized.restoring import RELU

Bounds = tuple[float, float]
_ACTIVATIONS = ("Relu", "Clip")
_NEED_NO_RELU = (
    *(*_ACTIVATIONS, *MOVERS, "Sigmoid", "HardSigmoid", "Softmax", "Abs", "Exp", "Sqrt"),
    *("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "DequantizeLinear"),
)
"""A range from 0 after these is no sign of one."""
_SAME = 1e-6
_WRONG_SCALE = 4
"""A range that goes a little beyond a Clip's bound shows that the Clip was missing, and this far a wrong scale."""


def _rounded(number: float) -> float:
    return float(f"{number:.2g}")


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
        self._results = {each.node.name: each.name for each in inventory.tensors if each.node and not each.is_constant}

    def of(self, node: onnx.NodeProto) -> onnx.NodeProto | None:
        """By its name, its weight or the name of its result. Dynamic quantisation splits a Gemm in two."""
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
        """The bounds of the Relu or Clip whose work its range does, and whether they are only assumed."""
        node, (least, largest), step = tensor.node, grid.covered, grid.scale.abs().max().item()
        if node is None or all(is_op(each, *_ACTIVATIONS) for each in self._inventory.users(tensor)):
            return None, False
        if counterpart := self.of(node):
            bounds = self._bounds_after(counterpart, folds=is_op(node, *PRODUCTS))
            if bounds is None or least < bounds[0] - step:
                return None, False
            is_missing = bounds[1] + step < largest < _WRONG_SCALE * bounds[1]
            return (bounds[0], math.inf) if is_missing else bounds, False
        if is_op(node, *_NEED_NO_RELU):
            return None, False
        ends = _rounded(least), _rounded(largest)
        if math.isclose(largest - least, ends[1] - ends[0], rel_tol=_SAME) and abs(ends[0] - least) < step:
            return ends, True  # no data have so round a range by themselves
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
