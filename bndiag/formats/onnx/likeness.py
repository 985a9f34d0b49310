"""Whether two ONNX files hold the very same model."""

import onnx

from bndiag.formats.onnx.constants import constant_array, tensor_array
from bndiag.formats.onnx.external_data import place_of
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.graphs import is_op
from bndiag.numerics.formats import Array


def are_identical(own: OnnxSource, other: OnnxSource) -> bool:
    """Subgraphs, sparse weights and external attributes are not looked into, so graphs with those never are."""
    first, second = own.proto.graph, other.proto.graph
    if _outline(own) != _outline(other) or not (_is_flat(first) and _is_flat(second)):
        return False
    constants = ((a, b) for a, b in zip(first.node, second.node, strict=True) if is_op(a, "Constant"))
    stored = zip(*(sorted(graph.initializer, key=lambda x: x.name) for graph in (first, second)), strict=True)
    return all(
        _are_equal(constant_array(a, own.folder), constant_array(b, other.folder)) for a, b in constants
    ) and all(_are_equal(tensor_array(a, own.folder), tensor_array(b, other.folder)) for a, b in stored)


def _are_equal(own: Array, theirs: Array) -> bool:
    return (own.dtype, own.shape) == (theirs.dtype, theirs.shape) and own.tobytes() == theirs.tobytes()


def _outline(source: OnnxSource) -> tuple[object, ...]:
    """All but the numbers of the weights."""
    graph = source.proto.graph
    nodes = [
        (node.op_type, node.domain, node.input, node.output, is_op(node, "Constant") or node.attribute)
        for node in graph.node
    ]
    stored = sorted(tensor.name for tensor in graph.initializer)
    return nodes, stored, source.proto.opset_import, graph.input, graph.output, graph.value_info


def _is_flat(graph: onnx.GraphProto) -> bool:
    attributes = [entry for node in graph.node if not is_op(node, "Constant") for entry in node.attribute]
    has_graphs = any(attribute.HasField("g") or attribute.graphs for attribute in attributes)
    has_outside = any(place_of(tensor) for attribute in attributes for tensor in (attribute.t, *attribute.tensors))
    return not (has_graphs or has_outside or graph.sparse_initializer)
