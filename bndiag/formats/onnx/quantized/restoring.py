"""A quantised model with some of its tensors back in float, or with its weights unsigned."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx

from bndiag.formats.onnx.building import Builder, drop_unused, replace_inputs
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.graphs import MICROSOFT, copy_of, is_op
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
"""The places of the weight and its zero point among a node's inputs."""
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
    builder = Builder.on_copy(inventory.source)
    instead: dict[str, str] = {}
    for tensor in tensors:
        value = _in_float(builder, inventory, floats, tensor)
        instead |= {node.output[0]: value for node in tensor.dequantizers}
    touched = {*instead, *(tensor.levels for tensor in tensors if tensor.quantizer)}
    nodes: list[onnx.NodeProto] = []
    for part in inventory.lowered.parts:
        is_touched = any(not touched.isdisjoint(node.output) for node in part.lowered)
        nodes += map(copy_of, part.lowered if is_touched else part.saved)
    for node in (*nodes, *builder.pending):
        if node.output and node.output[0] in instead:  # it stays only for an output or a subgraph
            node.CopyFrom(builder.node("Identity", [instead[node.output[0]]], node.output[0]))
        replace_inputs(node, instead)
    biases = {found.node: found for tensor in tensors if (found := floats.biases.get(tensor))}
    for node in (node for node in nodes if node.name in biases):
        bias = biases[node.name]
        node.input[bias.place] = builder.constant(bias.name, bias.values)
    float_weights = {instead[tensor.dequantizers[0].output[0]] for tensor in tensors if tensor.is_constant}
    _keep_in_float(builder, nodes, float_weights)
    source = builder.with_nodes(nodes + builder.take_pending())
    drop_unused(source.proto.graph)
    domains = {opset.domain for opset in source.proto.opset_import}
    if MICROSOFT not in domains and any(node.domain == MICROSOFT for node in source.proto.graph.node):
        source.proto.opset_import.add(domain=MICROSOFT, version=1)
    return source


def _in_float(builder: Builder, inventory: Inventory, floats: Floats, tensor: Quantized) -> str:
    """Returns the name of the tensor's float value, after adding the constant or the activation that gives it."""
    if tensor.quantizer and tensor not in floats.bounds:
        return tensor.real
    scale = inventory.scope.value(tensor.dequantizers[0].input[1])
    dtype = np.float32 if scale is None else scale.dtype
    if tensor.is_constant:
        return builder.constant(tensor.name, floats.constants[tensor].astype(dtype))
    bounds, result = floats.bounds[tensor], builder.value(f"{tensor.name}_activated")
    if bounds == RELU:
        return builder.add("Relu", [tensor.real], result)
    if inventory.source.opset < _BOUNDS_AS_INPUTS:
        return builder.add("Clip", [tensor.real], result, min=bounds[0], max=bounds[1])
    limits = [builder.constant(f"{result}_bound", np.array(bound, dtype)) for bound in bounds]
    return builder.add("Clip", [tensor.real, *limits], result)


def _keep_in_float(builder: Builder, nodes: Collection[onnx.NodeProto], float_weights: set[str]) -> None:
    """onnxruntime quantises a float weight or bias again if its node lies between a dequantiser and a quantiser."""
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    for node in (node for node in nodes if is_op(node, "Conv", "ConvTranspose", "Gemm")):
        if node.input[0] in dequantized and not float_weights.isdisjoint(node.input[1:]):
            node.input[0] = builder.add_barrier(node.input[0], f"{node.name}_stays_in_float")


def with_unsigned_weights(source: OnnxSource) -> OnnxSource | None:
    """A copy in which the int8 weights of convolutions and matrix multiplications are uint8.

    None if no such weight has a zero point.
    """
    scope, builder, unsigned = source.scope(), Builder.on_copy(source), dict[str, str]()
    weights = {node.input[1] for node in builder.graph.node if is_op(node, "Conv", "Gemm", "MatMul")}
    for node in (node for node in builder.graph.node if node.op_type in _PLACES):
        places = _PLACES[node.op_type]
        if len(node.input) <= places[1] or (node.op_type == "DequantizeLinear" and node.output[0] not in weights):
            continue
        arrays = [scope.value(node.input[place]) if scope.is_stored(node.input[place]) else None for place in places]
        signed = [array for array in arrays if array is not None and array.dtype == np.int8]
        for place, array in zip(places, signed, strict=True) if len(signed) == len(places) else ():
            if (name := node.input[place]) not in unsigned:
                unsigned[name] = builder.constant(name, np.asarray(array.astype(np.int16) + _OFFSET, np.uint8))
            node.input[place] = unsigned[name]
    drop_unused(builder.graph)
    return builder.source if unsigned else None
