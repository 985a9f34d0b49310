"""A quantised model with some of its tensors back in float, or with its weights unsigned."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx

from bndiag.formats.onnx.building import Builder, copy_of, drop_unused
from bndiag.formats.onnx.constants import Scope
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.graphs import is_op
from bndiag.formats.onnx.quantized import MICROSOFT
from bndiag.formats.onnx.quantized.inventory import Inventory, Quantized
from bndiag.numerics.formats import Array

RELU = (0.0, math.inf)
_BOUNDS_AS_INPUTS = 11
_PLACES = {
    "DequantizeLinear": (0, 2),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), (3, 5)),
    **dict.fromkeys(("ConvInteger", "MatMulInteger", "DynamicQuantizeMatMul"), (1, 3)),
    "MatMulIntegerToFloat": (1, 5),
}
"""Of the weight and its zero point among a node's inputs."""
_OFFSET = 128


class Bias(NamedTuple):
    """The value `name`, which a `node` reads at this `place`, had these `values`."""

    node: str
    place: int
    name: str
    values: Array


@dataclass
class Floats:
    """What the tensors were before quantisation.

    `constants` has the weights and biases that are known. `bounds` has those of the Relu or Clip that a quantiser has
    removed before an activation, because its range does the same. `biases` has, for a weight, the float bias that was
    changed with it.
    """

    constants: dict[Quantized, Array] = field(default_factory=dict)
    bounds: dict[Quantized, tuple[float, float]] = field(default_factory=dict)
    biases: dict[Quantized, Bias] = field(default_factory=dict)

    def has(self, tensor: Quantized) -> bool:
        return not tensor.is_constant or tensor in self.constants


def restored(inventory: Inventory, floats: Floats, tensors: Collection[Quantized]) -> OnnxSource:
    """Only the nodes around these tensors leave their integer form."""
    builder = Builder(inventory.source)
    added = list[onnx.NodeProto]()
    instead: dict[str, str] = {}
    for tensor in tensors:
        value = _in_float(builder, inventory, floats, tensor, added)
        instead |= {node.output[0]: value for node in tensor.dequantizers}
    touched = {*instead, *(tensor.levels for tensor in tensors if tensor.quantizer)}
    nodes: list[onnx.NodeProto] = []
    for part in inventory.lowered.parts:
        is_touched = any(not touched.isdisjoint(node.output) for node in part.lowered)
        nodes += map(copy_of, part.lowered if is_touched else part.saved)
    for node in (*nodes, *added):
        if node.output and node.output[0] in instead:  # it stays only for an output or a subgraph
            node.CopyFrom(builder.node("Identity", [instead[node.output[0]]], node.output[0]))
        node.input[:] = [_followed(name, instead) for name in node.input]
    biases = {found.node: found for tensor in tensors if (found := floats.biases.get(tensor))}
    for node in (node for node in nodes if node.name in biases):
        bias = biases[node.name]
        node.input[bias.place] = builder.constant(bias.name, bias.values)
    float_weights = {instead[tensor.dequantizers[0].output[0]] for tensor in tensors if tensor.is_constant}
    source = builder.source([*nodes, *added, *_guards(builder, nodes, float_weights)])
    drop_unused(source.proto.graph)
    domains = {each.domain for each in source.proto.opset_import}
    if MICROSOFT not in domains and any(node.domain == MICROSOFT for node in source.proto.graph.node):
        source.proto.opset_import.add(domain=MICROSOFT, version=1)
    return source


def _followed(name: str, instead: Mapping[str, str]) -> str:
    while name in instead:
        name = instead[name]
    return name


def _in_float(
    builder: Builder, inventory: Inventory, floats: Floats, tensor: Quantized, added: list[onnx.NodeProto]
) -> str:
    """The name of the float value. A node that it needs goes into `added`."""
    if tensor.quantizer and tensor not in floats.bounds:
        return tensor.real
    scale = inventory.scope.value(tensor.dequantizers[0].input[1])
    dtype = np.float32 if scale is None else scale.dtype
    if tensor.is_constant:
        return builder.constant(tensor.name, floats.constants[tensor].astype(dtype))
    bounds, result = floats.bounds[tensor], builder.value(f"{tensor.name}_activated")
    if bounds == RELU:
        added.append(builder.node("Relu", [tensor.real], result))
    elif inventory.source.opset < _BOUNDS_AS_INPUTS:
        added.append(builder.node("Clip", [tensor.real], result, min=bounds[0], max=bounds[1]))
    else:
        limits = [builder.constant(f"{result}_bound", np.array(bound, dtype)) for bound in bounds]
        added.append(builder.node("Clip", [tensor.real, *limits], result))
    return result


def _guards(builder: Builder, nodes: Collection[onnx.NodeProto], float_weights: set[str]) -> list[onnx.NodeProto]:
    """onnxruntime quantises a float weight or bias again if its node lies between a dequantiser and a quantiser.

    A Sum of one operand before the node stops that. An Identity would be optimised away first.
    """
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    guards = []
    for node in (node for node in nodes if is_op(node, "Conv", "ConvTranspose", "Gemm")):
        if node.input[0] in dequantized and not float_weights.isdisjoint(node.input[1:]):
            guards.append(builder.node("Sum", node.input[:1], builder.value(f"{node.name}_stays_in_float")))
            node.input[0] = guards[-1].output[0]
    return guards


def with_unsigned_weights(source: OnnxSource) -> OnnxSource | None:
    """Those of convolutions and matrix multiplications. None if there is no int8 one with a zero point."""
    graph = source.proto.graph
    scope, builder = Scope(graph, source.opset, source.folder), Builder(source)
    weights = {node.input[1] for node in graph.node if is_op(node, "Conv", "Gemm", "MatMul")}
    nodes, unsigned = list(map(copy_of, graph.node)), dict[str, str]()
    for node in (node for node in nodes if node.op_type in _PLACES):
        places = _PLACES[node.op_type]
        if len(node.input) <= places[1] or (node.op_type == "DequantizeLinear" and node.output[0] not in weights):
            continue
        arrays = [scope.value(node.input[place]) if scope.is_stored(node.input[place]) else None for place in places]
        signed = [array for array in arrays if array is not None and array.dtype == np.int8]
        for place, array in zip(places, signed, strict=True) if len(signed) == len(places) else ():
            if (name := node.input[place]) not in unsigned:
                unsigned[name] = builder.constant(name, np.asarray(array.astype(np.int16) + _OFFSET, np.uint8))
            node.input[place] = unsigned[name]
    if not unsigned:
        return None
    changed = builder.source(nodes)
    drop_unused(changed.proto.graph)
    return changed
