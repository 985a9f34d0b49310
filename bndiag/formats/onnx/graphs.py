"""Reading the nodes, attributes, connections and shapes of an ONNX graph."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard, TypeVar

import onnx
from google.protobuf.message import Message
from onnx import helper

STANDARD_DOMAINS = ("", "ai.onnx")
MICROSOFT = "com.microsoft"
Part = TypeVar("Part", bound=Message)
Size = int | str | None
"""The size of an axis is a number, a symbol, or unknown."""
_LONGEST_SHAPE = 16
"""A larger constant is no shape, so shape inference needs no copy of its values."""


def is_op(node: onnx.NodeProto | None, *op_types: str) -> TypeGuard[onnx.NodeProto]:
    return node is not None and node.op_type in op_types and node.domain in STANDARD_DOMAINS


def names_in(entries: Iterable[onnx.ValueInfoProto | onnx.TensorProto | onnx.AttributeProto]) -> set[str]:
    return {entry.name for entry in entries}


def copy_of(message: Part) -> Part:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def set_nodes(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> None:
    del graph.node[:]
    graph.node.extend(nodes)


def node_name(node: onnx.NodeProto) -> str:
    name = node.name or next((output for output in node.output if output), node.op_type)
    return name.decode(errors="replace") if isinstance(name, bytes) else name  # bytes: not valid UTF-8


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    return [node for inner in all_graphs(graph) for node in inner.node]


def all_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """Initializers and tensor attributes, in subgraphs too."""
    for inner in all_graphs(graph):
        yield from inner.initializer
        for node in inner.node:
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def all_parts(message: Message, kind: type[Part]) -> Iterator[Part]:
    """Finds every message of this kind, also in sparse tensors, lists, functions and their defaults."""
    for field, value in message.ListFields():
        if field.message_type is None or field.message_type.name == "ValueInfoProto":
            continue
        for part in [value] if isinstance(value, Message) else value:
            if isinstance(part, kind):
                yield part
            if not isinstance(part, onnx.TensorProto):  # listing its fields would copy its data
                yield from all_parts(part, kind)


def reads(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, then the outer values that its subgraphs use. Omitted inputs are left out."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = names_in(graph.input) | names_in(graph.initializer)
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in reads(inner)] + [v.name for v in graph.output]
        names += [name for name in dict.fromkeys(used) if name not in own]
    return names


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """An input that is also an initializer has a default, and needs no feeding."""
    defaults = names_in(graph.initializer)
    return [value for value in graph.input if value.name not in defaults]


def count_uses(graph: onnx.GraphProto) -> Counter[str]:
    """Being an output counts as a use."""
    return Counter([*(name for node in graph.node for name in reads(node)), *(value.name for value in graph.output)])


def readers_in(graph: onnx.GraphProto) -> dict[str, list[onnx.NodeProto]]:
    """The nodes that read each value. A node that reads it twice is listed once."""
    readers = defaultdict(list)
    for node in graph.node:
        for name in dict.fromkeys(reads(node)):
            readers[name].append(node)
    return readers


def declared_shape(value: onnx.ValueInfoProto) -> tuple[int | None, ...] | None:
    """None for an unknown rank, and for each dimension that is symbolic, absent or not positive."""
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)


def inferred_shapes(
    graph: onnx.GraphProto, opset: int, given: Mapping[str, Sequence[int]] | None = None
) -> dict[str, list[Size]]:
    """The shape of each value whose rank ONNX can infer. Shapes `given` for the inputs override all declared ones."""
    bare = onnx.GraphProto(node=graph.node, input=graph.input, output=graph.output, value_info=graph.value_info)
    if given:
        del bare.output[:], bare.value_info[:]
        for value in (value for value in bare.input if value.name in given):
            element = value.type.tensor_type.elem_type
            value.CopyFrom(helper.make_tensor_value_info(value.name, element, given[value.name]))
    inputs = names_in(graph.input)
    for tensor in graph.initializer:
        if math.prod(tensor.dims) <= _LONGEST_SHAPE and tensor.data_location != onnx.TensorProto.EXTERNAL:
            bare.initializer.append(tensor)
        elif tensor.name not in inputs:
            bare.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    versions = {node.domain: 1 for node in graph.node} | {"": opset}
    opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
    try:
        bare = onnx.shape_inference.infer_shapes(helper.make_model(bare, opset_imports=opsets), data_prop=True).graph
    except onnx.shape_inference.InferenceError:
        bare = graph
    types = {value.name: value.type.tensor_type for value in (*bare.input, *bare.output, *bare.value_info)}
    return {name: list(map(_size, kind.shape.dim)) for name, kind in types.items() if kind.HasField("shape")}


def _size(dim: onnx.TensorShapeProto.Dimension) -> Size:
    return dim.dim_value if dim.dim_value > 0 else dim.dim_param or None
