"""Two ONNX graphs that have the same nodes, wired in the same way."""

from dataclasses import dataclass, field

import onnx

from bndiag.formats.onnx.constants import constant_array, tensor_array
from bndiag.formats.onnx.external_data import place_of
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.graphs import fed_inputs, is_op
from bndiag.numerics.formats import Array


@dataclass
class Likeness:
    """`values` has the first graph's name for each of the second's. The others count what differs."""

    values: dict[str, str] = field(default_factory=dict)
    weights: int = 0
    """The number of differing constants of rank 2 or more."""
    details: int = 0
    """The number of differences in other constants, in attributes, and in what the graphs declare."""

    @property
    def keeps_names(self) -> bool:
        return all(theirs == own for theirs, own in self.values.items())

    @property
    def is_identical(self) -> bool:
        return self.keeps_names and not (self.weights or self.details)

    def add_constants(self, own: Array, theirs: Array) -> None:
        if (own.dtype, own.shape) != (theirs.dtype, theirs.shape) or own.tobytes() != theirs.tobytes():
            self.weights += own.ndim > 1
            self.details += own.ndim <= 1


def likeness(own: OnnxSource, other: OnnxSource) -> Likeness | None:
    """None unless the graphs pair node for node, which subgraphs, sparse weights and external attributes prevent."""
    first, second = own.proto.graph, other.proto.graph
    if list(map(_outline, first.node)) != list(map(_outline, second.node)) or not all(map(_is_flat, (first, second))):
        return None
    stored = [{tensor.name: tensor for tensor in graph.initializer} for graph in (first, second)]
    inputs = [[value.name for value in fed_inputs(graph)] for graph in (first, second)]
    if len(inputs[0]) != len(inputs[1]):
        return None
    found = Likeness({"": "", **dict(zip(inputs[1], inputs[0], strict=True))})
    for node, theirs in zip(first.node, second.node, strict=True):
        for name, their_name in zip(node.input, theirs.input, strict=True):
            if name in stored[0] and their_name in stored[1]:
                found.add_constants(
                    tensor_array(stored[0][name], own.folder), tensor_array(stored[1][their_name], other.folder)
                )
            elif found.values.get(their_name) != name:
                return None
        if is_op(node, "Constant"):
            found.add_constants(constant_array(node, own.folder), constant_array(theirs, other.folder))
        else:
            found.details += node.attribute != theirs.attribute
        found.values.update(zip(theirs.output, node.output, strict=True))
    for name, their_name in ((a.name, b.name) for a, b in zip(first.output, second.output, strict=False)):
        if name in stored[0] or their_name in stored[1]:  # an output that no node computes
            return None
    found.details += _declared(own) != _declared(other)
    return found


def _outline(node: onnx.NodeProto) -> tuple[object, ...]:
    return node.op_type, node.domain, len(node.input), len(node.output)


def _is_flat(graph: onnx.GraphProto) -> bool:
    attributes = [entry for node in graph.node if not is_op(node, "Constant") for entry in node.attribute]
    has_graphs = any(attribute.HasField("g") or attribute.graphs for attribute in attributes)
    has_outside = any(place_of(tensor) for attribute in attributes for tensor in (attribute.t, *attribute.tensors))
    return not (has_graphs or has_outside or graph.sparse_initializer)


def _declared(source: OnnxSource) -> tuple[object, ...]:
    graph = source.proto.graph
    return source.proto.opset_import, graph.input, graph.output, graph.value_info
