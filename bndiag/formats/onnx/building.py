"""Adding nodes and constants to an ONNX model, rewiring it, and removing what is left unused."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx
from onnx import helper, numpy_helper

from bndiag.formats.onnx.file import OnnxSource, sort_nodes
from bndiag.formats.onnx.graphs import all_graphs, all_nodes, copy_of, names_in, reads, set_nodes
from bndiag.numerics.formats import Array
from bndiag.support.wording import UniqueNames

_FREE_INITIALIZERS_SINCE = 4
"""Before this IR version, every initializer had to be an input too."""


class Builder:
    """Changes the `source` in place, under names that it does not have yet.

    A new constant is stored at once. New nodes wait in `pending`, since only the caller knows where they belong.
    """

    def __init__(self, source: OnnxSource) -> None:
        self.source, self.graph = source, source.proto.graph
        self.pending: list[onnx.NodeProto] = []
        nodes = all_nodes(self.graph)
        declared = (value.name for graph in all_graphs(self.graph) for value in (*graph.input, *graph.initializer))
        self._values = UniqueNames([*declared, *(name for node in nodes for name in (*node.input, *node.output))])
        self._nodes = UniqueNames(node.name for node in nodes)

    @classmethod
    def on_copy(cls, source: OnnxSource) -> "Builder":
        proto = copy_of(source.proto)
        proto.ir_version = max(proto.ir_version, _FREE_INITIALIZERS_SINCE)
        return cls(replace(source, proto=proto, is_derived=True))

    def value(self, name: str) -> str:
        return self._values.claim(name)

    def node_name(self, name: str) -> str:
        return self._nodes.claim(name)

    def constant(self, name: str, values: Array) -> str:
        self.graph.initializer.append(tensor := numpy_helper.from_array(values, self.value(name)))
        if self.source.proto.ir_version < _FREE_INITIALIZERS_SINCE:
            self.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, values.shape))
        return tensor.name

    def node(self, op: str, inputs: Sequence[str], output: str, name: str = "", **options: Any) -> onnx.NodeProto:
        """Omitted inputs at the end are dropped."""
        given = list(inputs)
        while given and not given[-1]:
            given.pop()
        return helper.make_node(op, given, [output], self.node_name(name or f"{output}_{op}"), **options)

    def add(self, op: str, inputs: Sequence[str], output: str, name: str = "", **options: Any) -> str:
        """Puts a new node among the pending ones, and returns its output."""
        self.pending.append(self.node(op, inputs, output, name, **options))
        return output

    def add_barrier(self, value: str, name: str) -> str:
        """onnxruntime fuses nothing across a Sum of one operand, whereas it would remove an Identity first."""
        return self.add("Sum", [value], self.value(name))

    def take_pending(self) -> list[onnx.NodeProto]:
        nodes, self.pending = self.pending, []
        return nodes

    def with_nodes(self, nodes: Sequence[onnx.NodeProto]) -> OnnxSource:
        """Makes these the nodes of the graph, in running order."""
        set_nodes(self.graph, nodes)
        sort_nodes(self.graph)
        return self.source


def replace_inputs(node: onnx.NodeProto, instead: Mapping[str, str]) -> None:
    """A replacement that has a replacement of its own is followed to the end."""
    for place in range(len(node.input)):
        while node.input[place] in instead:
            node.input[place] = instead[node.input[place]]


def drop_unused(graph: onnx.GraphProto) -> None:
    """Removes the nodes, constants and declarations that no output needs."""
    needed = names_in(graph.output)
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if needed.isdisjoint(node.output):
            del graph.node[index]
        else:
            needed.update(reads(node), node.output)
    unused = names_in(graph.initializer) - needed
    needed |= names_in(graph.input) - unused
    for entries in (graph.initializer, graph.input, graph.value_info):
        for index in reversed(range(len(entries))):
            if entries[index].name not in needed:
                del entries[index]
