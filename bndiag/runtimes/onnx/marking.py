"""The graphs that a runtime is given: a model with chosen values as its outputs, or one node alone."""

from collections.abc import Collection, Mapping, Sequence

import onnx
import torch
from onnx import helper
from torch import Tensor

from bndiag.errors import CannotRun
from bndiag.formats.onnx.graphs import STANDARD_DOMAINS, all_graphs, attributes, reads
from bndiag.formats.pytorch.weights import to_array
from bndiag.numerics.batch_norm import PARAMETER_NAMES

READABLE_IR_VERSION = 10


class MarkedGraph:
    """`nodes` are those of `proto` that are to run."""

    def __init__(self, proto: onnx.ModelProto, opset: int) -> None:
        self.proto, self.nodes = proto, list(proto.graph.node)
        self._opsets = _lowest_opsets(proto, opset)

    def feeds(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """In the types that the graph declares."""
        types = {value.name: value.type.tensor_type.elem_type for value in self.proto.graph.input}
        return {
            name: value.to(getattr(torch, helper.tensor_dtype_to_np_dtype(types[name]).name))
            for name, value in inputs.items()
        }

    def initializers(self) -> list[onnx.TensorProto]:
        """Those that are used. onnxruntime drops the others, and then refuses their values."""
        used = {name for node in self.nodes for name in reads(node)}
        return [each for each in self.proto.graph.initializer if each.name in used]

    def model(self, keep: Collection[str], replacements: Mapping[str, Tensor]) -> onnx.ModelProto:
        """With `keep` as its outputs, and with each replaced value turned into an input."""
        original = self.proto.graph
        model = onnx.ModelProto(ir_version=min(self.proto.ir_version, READABLE_IR_VERSION), opset_import=self._opsets)
        graph = model.graph
        graph.name = "bndiag"
        graph.node.extend(self.nodes)
        graph.initializer.extend(self.initializers())
        unused = {each.name for each in original.initializer} - {each.name for each in graph.initializer}
        graph.input.extend(each for each in original.input if each.name not in unused)
        for dimension in (each for value in graph.input for each in value.type.tensor_type.shape.dim):
            if dimension.dim_value <= 0:  # some converters write an open dimension as 0
                dimension.ClearField("dim_value")
        graph.sparse_initializer.extend(original.sparse_initializer)
        produced = {name for node in self.nodes for name in node.output} - _of_four_bits(original)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(keep) if name in produced)
        if not graph.output:
            raise CannotRun("the runtime can run no node of this graph")
        for node in graph.node if replacements else ():
            node.output[:] = [f"{name}:replaced" if name in replacements else name for name in node.output]
        for name, tensor in replacements.items():
            graph.input.append(helper.make_tensor_value_info(name, element_type(tensor), tuple(tensor.shape)))
        return model


def element_type(tensor: Tensor) -> int:
    return helper.np_dtype_to_tensor_dtype(to_array(tensor.new_empty(0)).dtype)


def lone_batch_norm(x: Tensor, epsilon: float, training: bool) -> onnx.ModelProto:
    """For any input of this type and rank. Its parameters are inputs too, under their usual names."""
    inputs = [helper.make_tensor_value_info("x", element_type(x), [None] * x.ndim)]
    inputs += [helper.make_tensor_value_info(name, element_type(x), [None]) for name in PARAMETER_NAMES]
    outputs = ["y", "new_mean", "new_variance"] if training else ["y"]
    node = helper.make_node(
        "BatchNormalization", ["x", *PARAMETER_NAMES], outputs, epsilon=epsilon, training_mode=int(training)
    )
    return model_of([node], inputs, ["y"], 15)


def model_of(
    nodes: Sequence[onnx.NodeProto], inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[str], opset: int
) -> onnx.ModelProto:
    graph = helper.make_graph(nodes, "bndiag", inputs, [onnx.ValueInfoProto(name=name) for name in outputs])
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)])


def _lowest_opsets(proto: onnx.ModelProto, opset: int) -> list[onnx.OperatorSetIdProto]:
    """The oldest opset that gives each node the same meaning; onnxruntime lags behind the standard."""
    nodes = [node for graph in all_graphs(proto.graph) for node in graph.node if node.domain in STANDARD_DOMAINS]
    try:
        needed = max(onnx.defs.get_schema(op, opset).since_version for op in {node.op_type for node in nodes})
    except (onnx.defs.SchemaError, ValueError, TypeError):
        needed = opset
    others = [each for each in proto.opset_import if each.domain not in STANDARD_DOMAINS]
    # Up to 21 every supported onnxruntime loads the graph as it is.
    return [helper.make_opsetid("", max(needed, min(opset, 21))), *others]


def _of_four_bits(graph: onnx.GraphProto) -> set[str]:
    """The levels that onnxruntime computes, but cannot hand over."""
    types = (onnx.TensorProto.INT4, onnx.TensorProto.UINT4)
    zero_points = {each.name for each in graph.initializer if each.data_type in types}
    quantizers = (node for node in graph.node if node.op_type == "QuantizeLinear")
    return {
        node.output[0]
        for node in quantizers
        if not zero_points.isdisjoint(node.input[2:]) or attributes(node).get("output_dtype") in types
    }
