"""The quantised tensors of a file."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx

from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.graphs import is_op, readers_in
from bndiag.formats.onnx.quantized import QUANTIZERS
from bndiag.formats.onnx.quantized.lowering import MOVERS, lower
from bndiag.records import TensorKind

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_ADDED_TO_NAMES = re.compile(r"(_quantized|_QuantizeLinear_Input|_DQ_Q\d)(#\d+)?$|#\d+$")


@dataclass(frozen=True, eq=False)
class Quantized:
    """One weight, bias or activation: the `dequantizers` of the same `levels`.

    `node` computes the activation, or is the first to read the constant. It is None for an input of the model.
    """

    levels: str
    kind: TensorKind
    quantizer: onnx.NodeProto | None
    dequantizers: Sequence[onnx.NodeProto]
    node: onnx.NodeProto | None

    @property
    def real(self) -> str:
        """The value that the file quantises. If it stores the levels, their name."""
        return self.quantizer.input[0] if self.quantizer else self.levels

    @property
    def name(self) -> str:
        """The name that the tensor had before quantisation, as far as the file shows."""
        return _ADDED_TO_NAMES.sub("", self.real)

    @property
    def is_constant(self) -> bool:
        return self.kind != "activation"

    @property
    def is_dynamic(self) -> bool:
        return self.quantizer is not None and self.quantizer.op_type == "DynamicQuantizeLinear"


class Inventory:
    """`tensors` are those of the main graph in QDQ form, and `readers` has the nodes that read each value."""

    def __init__(self, saved: OnnxSource) -> None:
        self.saved, self.lowered = saved, lower(saved)
        self.source = self.lowered.source
        self.graph, self.scope = self.source.proto.graph, self.source.scope()
        self.readers = readers_in(self.graph)
        dequantizers = defaultdict(list)
        for node in self.graph.node:
            if node.op_type == "DequantizeLinear":
                dequantizers[node.input[0]].append(node)
        self.tensors = [found for levels, nodes in dequantizers.items() if (found := self._tensor(levels, nodes))]
        self.by_value = {node.output[0]: tensor for tensor in self.tensors for node in tensor.dequantizers}

    def _tensor(self, levels: str, dequantizers: Sequence[onnx.NodeProto]) -> Quantized | None:
        producer = self.scope.producer(levels)
        quantizer = producer if producer is not None and producer.op_type in QUANTIZERS else None
        is_dynamic = quantizer is not None and quantizer.op_type == "DynamicQuantizeLinear"
        parameters = (name for node in (quantizer, *dequantizers) if node for name in node.input[1:] if name)
        own = quantizer.output[1:] if quantizer and is_dynamic else ()
        if not all(name in own or self.scope.value(name) is not None for name in parameters):
            return None
        if not self.scope.is_constant(levels):
            node = self.scope.producer(quantizer.input[0]) if quantizer else None
            return Quantized(levels, "activation", quantizer, dequantizers, node) if quantizer else None
        if is_dynamic or self.scope.value(quantizer.input[0] if quantizer else levels) is None:
            return None
        value = dequantizers[0].output[0]
        while (node := next(iter(self.readers[value]), None)) and self.scope.is_constant(node.output[0]):
            value = node.output[0]
        is_bias = is_op(node, *PRODUCTS) and value in node.input[2:]
        return Quantized(levels, "bias" if is_bias else "weight", quantizer, dequantizers, node)

    def users(self, tensor: Quantized) -> list[onnx.NodeProto]:
        return [reader for node in tensor.dequantizers for reader in self.readers[node.output[0]]]

    @cached_property
    def origins(self) -> dict[Quantized, Quantized]:
        """For each tensor that only repeats another's levels, after a Reshape or a MaxPool, the first of them."""
        found: dict[Quantized, Quantized] = {}
        for tensor in self.tensors:
            node = tensor.node
            if tensor.quantizer is None or tensor.is_constant or not is_op(node, *MOVERS):
                continue
            earlier = self.by_value.get(node.input[0])
            if earlier and node.op_type != "Concat" and self._same_grid(earlier.dequantizers[0], tensor.quantizer):
                found[tensor] = found.get(earlier, earlier)
        return found

    def with_copies(self, tensor: Quantized) -> list[Quantized]:
        """Putting a tensor back in float gains nothing while a later quantiser rounds it in the same way."""
        return [tensor, *(copy for copy, origin in self.origins.items() if origin is tensor)]

    def _same_grid(self, first: onnx.NodeProto, second: onnx.NodeProto) -> bool:
        if first.input[1:] == second.input[1:]:
            return True
        numbers = [[self.scope.value(name) for name in node.input[1:] if name] for node in (first, second)]
        listed = [[array.astype(float).ravel().tolist() for array in one if array is not None] for one in numbers]
        return bool(listed[0]) and listed[0] == listed[1]
