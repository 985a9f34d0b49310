"""What the runtimes share that load whole ONNX graphs.

They hand over only a graph's outputs and take only its inputs. So an inner tensor is read by making it an output, and
replaced by making it an input, and each such variant of the graph is loaded on its own.
"""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Generic, TypeVar

import onnx
import torch
from onnx import helper
from torch import Tensor

from bndiag.errors import CannotRun
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.graphs import STANDARD_DOMAINS, all_nodes, attributes, names_in, reads
from bndiag.formats.onnx.random_nodes import fix_draws
from bndiag.formats.pytorch.weights import to_array
from bndiag.numerics.batch_norm import PARAMETER_NAMES, Parameters
from bndiag.runtimes.batch_norm import vectors_of
from bndiag.runtimes.program import Target
from bndiag.runtimes.runtime import Engine

READABLE_IR_VERSION = 10
Loaded = TypeVar("Loaded")


class GraphEngine(Engine, Generic[Loaded]):
    """Keeps each variant that it has loaded, unless a value in it is replaced. Only the `_nodes` are run."""

    def __init__(self, source: OnnxSource, target: Target) -> None:
        self.target, self._source, self._graph = target, source, source.proto.graph
        self._nodes, self._opsets = list(self._graph.node), _lowest_opsets(source.proto, source.opset)
        self._variants: dict[tuple[frozenset[str], bool], Loaded] = {}

    @abstractmethod
    def _load(self, keep: Collection[str], replacements: Mapping[str, Tensor], optimize: bool) -> Loaded:
        """Raises `CannotRun`."""

    def _variant(self, keep: Collection[str], replacements: Mapping[str, Tensor], optimize: bool) -> Loaded:
        if replacements:
            return self._load(keep, replacements, optimize)
        if (key := (frozenset(keep), optimize)) not in self._variants:
            self._variants[key] = self._load(keep, {}, optimize)
        return self._variants[key]

    def rest(self) -> None:
        self._variants.clear()

    def _feeds(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The inputs, cast to the types that the graph declares."""
        types = {value.name: value.type.tensor_type.elem_type for value in self._graph.input}
        return {
            name: value.to(getattr(torch, helper.tensor_dtype_to_np_dtype(types[name]).name))
            for name, value in inputs.items()
        }

    def _initializers(self) -> list[onnx.TensorProto]:
        """Unused initializers are left out, since onnxruntime drops them and then refuses their values."""
        used = {name for node in self._nodes for name in reads(node)}
        return [tensor for tensor in self._graph.initializer if tensor.name in used]

    def _model(self, keep: Collection[str], replacements: Mapping[str, Tensor]) -> onnx.ModelProto:
        """The model has `keep` as its outputs, and each replaced value as a further input."""
        original, version = self._graph, min(self._source.proto.ir_version, READABLE_IR_VERSION)
        model = onnx.ModelProto(ir_version=version, opset_import=self._opsets)
        graph = model.graph
        graph.name = "bndiag"
        graph.node.extend(self._nodes)
        graph.initializer.extend(self._initializers())
        unused = names_in(original.initializer) - names_in(graph.initializer)
        graph.input.extend(value for value in original.input if value.name not in unused)
        for dimension in (dim for value in graph.input for dim in value.type.tensor_type.shape.dim):
            if dimension.dim_value <= 0:  # some converters write an open dimension as 0
                dimension.ClearField("dim_value")
        graph.sparse_initializer.extend(original.sparse_initializer)
        produced = {name for node in self._nodes for name in node.output} - _of_four_bits(original)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(keep) if name in produced)
        if not graph.output:
            raise CannotRun("the runtime can run no node of this graph")
        for node in graph.node if replacements else ():
            node.output[:] = [f"{name}:replaced" if name in replacements else name for name in node.output]
        for name, tensor in replacements.items():
            graph.input.append(helper.make_tensor_value_info(name, element_type(tensor), tuple(tensor.shape)))
        fix_draws(graph, self._opsets[0].version)
        return model


def element_type(tensor: Tensor) -> int:
    return helper.np_dtype_to_tensor_dtype(to_array(tensor.new_empty(0)).dtype)


def lone_batch_norm(x: Tensor, epsilon: float, training: bool) -> onnx.ModelProto:
    """The model takes any input of this type and rank. Its parameters are inputs too, under their usual names."""
    inputs = [helper.make_tensor_value_info("x", element_type(x), [None] * x.ndim)]
    inputs += [helper.make_tensor_value_info(name, element_type(x), [None]) for name in PARAMETER_NAMES]
    outputs = ["y", "new_mean", "new_variance"] if training else ["y"]
    node = helper.make_node(
        "BatchNormalization", ["x", *PARAMETER_NAMES], outputs, epsilon=epsilon, training_mode=int(training)
    )
    return model_of([node], inputs, ["y"], 15)


def batch_norm_feeds(x: Tensor, parameters: Parameters) -> dict[str, Tensor]:
    """The inputs of `lone_batch_norm`, all in the type of `x`."""
    vectors = (vector.to(x.dtype) for vector in vectors_of(parameters))
    return {"x": x, **dict(zip(PARAMETER_NAMES, vectors, strict=True))}


def model_of(
    nodes: Sequence[onnx.NodeProto], inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[str], opset: int
) -> onnx.ModelProto:
    graph = helper.make_graph(nodes, "bndiag", inputs, [onnx.ValueInfoProto(name=name) for name in outputs])
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)])


def _lowest_opsets(proto: onnx.ModelProto, opset: int) -> list[onnx.OperatorSetIdProto]:
    """The oldest opset that gives each node the same meaning; onnxruntime lags behind the standard."""
    nodes = [node for node in all_nodes(proto.graph) if node.domain in STANDARD_DOMAINS]
    try:
        needed = max(onnx.defs.get_schema(op, opset).since_version for op in {node.op_type for node in nodes})
    except (onnx.defs.SchemaError, ValueError, TypeError):
        needed = opset
    others = [entry for entry in proto.opset_import if entry.domain not in STANDARD_DOMAINS]
    # Up to 21 every supported onnxruntime loads the graph as it is.
    return [helper.make_opsetid("", max(needed, min(opset, 21))), *others]


def _of_four_bits(graph: onnx.GraphProto) -> set[str]:
    """onnxruntime computes 4-bit tensors, but cannot hand them over as outputs."""
    types = (onnx.TensorProto.INT4, onnx.TensorProto.UINT4)
    zero_points = {tensor.name for tensor in graph.initializer if tensor.data_type in types}
    quantizers = (node for node in graph.node if node.op_type == "QuantizeLinear")
    return {
        node.output[0]
        for node in quantizers
        if not zero_points.isdisjoint(node.input[2:]) or attributes(node).get("output_dtype") in types
    }
