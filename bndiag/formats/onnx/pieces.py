"""A few nodes as a model of their own: cut out of one graph, and put into another in place of its own steps."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.compose
import onnx.version_converter
from onnx import helper, numpy_helper

from bndiag.errors import Unsupported, summarize
from bndiag.formats.onnx.building import Builder
from bndiag.formats.onnx.constants import tensor_array
from bndiag.formats.onnx.external_data import take_in_weights
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.graphs import STANDARD_DOMAINS, all_nodes, copy_of, names_in, reads, subgraphs
from bndiag.formats.onnx.rewriting import forget_shapes

Typed = tuple[np.dtype[Any], Sequence[int | None] | None]
"""The type and the shape of a value."""


def declared(name: str, typed: Typed) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(typed[0]), typed[1])


def cut_out(source: OnnxSource, inputs: Mapping[str, Typed], outputs: Mapping[str, Typed]) -> onnx.ModelProto:
    """The nodes and constants that give these outputs from these inputs, with all their weights within."""
    graph, needed, nodes = source.proto.graph, set(outputs) - set(inputs), []
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            nodes.append(copy_of(node))
            needed.update(name for name in reads(node) if name not in inputs)
            nodes[-1].output[:] = [f"{name}.unused" if name in inputs else name for name in node.output]
    stored = [tensor for tensor in graph.initializer if tensor.name in needed]
    weights = [numpy_helper.from_array(tensor_array(tensor, source.folder), tensor.name) for tensor in stored]
    ends = ([declared(*end) for end in side.items()] for side in (inputs, outputs))
    piece = helper.make_model(
        helper.make_graph(nodes[::-1], "piece", next(ends), next(ends), weights),
        opset_imports=source.proto.opset_import,
        ir_version=max(source.proto.ir_version, 4),
    )
    take_in_weights(piece, source.folder)
    return piece


def in_opset(piece: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """Converts the piece if an operator of it has changed between the two opsets. Raises `Unsupported`."""
    own = next(entry.version for entry in piece.opset_import if entry.domain in STANDARD_DOMAINS)
    ops = {node.op_type for node in all_nodes(piece.graph) if node.domain in STANDARD_DOMAINS}

    def version(op: str, within: int) -> int | None:
        return onnx.defs.get_schema(op, within).since_version if onnx.defs.has(op, within) else None

    if all(version(op, own) == version(op, opset) for op in ops):
        return piece
    try:
        return onnx.version_converter.convert_version(piece, opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise Unsupported(f"the reference's steps cannot be written in opset {opset} ({summarize(error)})") from error


def put_in(builder: Builder, piece: onnx.ModelProto, inputs: Sequence[str], stem: str) -> str:
    """Adds the piece's nodes to the pending ones, reading these values. Returns the name of its result."""
    prefix = builder.value(stem) + "/"
    graph = onnx.compose.add_prefix_graph(piece.graph, prefix)
    names = {value.name: own for value, own in zip(graph.input, inputs, strict=True)}
    names |= {tensor.name: builder.constant(tensor.name, numpy_helper.to_array(tensor)) for tensor in graph.initializer}
    names |= {name: builder.value(name) for node in graph.node for name in node.output if name}
    for node in all_nodes(graph):
        node.input[:] = [names.get(name, name) for name in node.input]
    for node in graph.node:
        node.output[:] = [names.get(name, name) for name in node.output]
        node.name = builder.node_name(node.name or f"{prefix}{node.op_type}")
        builder.pending.append(node)
    imported = builder.source.proto.opset_import
    known = {*STANDARD_DOMAINS, *(entry.domain for entry in imported)}
    used = {node.domain for node in all_nodes(graph)}
    imported.extend(entry for entry in piece.opset_import if entry.domain in used - known)
    return names[graph.output[0].name]


def redirect(builder: Builder, value: str, other: str, readers: Collection[onnx.NodeProto], is_output: bool) -> None:
    """Makes these nodes read `other` in place of `value`. An output keeps its name, so the old value gets a new one."""
    for node in (inner for reader in readers for inner in _with_inner(reader)):
        node.input[:] = [other if name == value else name for name in node.input]
    if is_output:
        old = builder.value(f"{value}.replaced")
        for node in (*all_nodes(builder.graph), *builder.pending):
            node.input[:] = [old if name == value else name for name in node.input]
            node.output[:] = [old if name == value else name for name in node.output]
        builder.add("Identity", [old if other == value else other], value)


def _with_inner(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    return [node, *(inner for graph in subgraphs(node) for inner in all_nodes(graph))]


@dataclass(frozen=True, eq=False)
class Splice:
    """The `piece` reads these `inputs`, each a value or an earlier splice, and its result stands in for `value`.

    It does so for the `readers`, or for all if they are None, and for the graph's output if it `gives_the_output`.
    """

    piece: onnx.ModelProto
    inputs: "tuple[str | Splice, ...]"
    value: str
    readers: Collection[str] | None
    gives_the_output: bool
    reshapes: bool


def apply_splices(builder: Builder, splices: Sequence[Splice]) -> None:
    """The nodes that a rewrite has made of a reader have its name before theirs, and count as that reader."""
    results: dict[Splice, str] = {}
    for splice in splices:
        inputs = [operand if isinstance(operand, str) else results[operand] for operand in splice.inputs]
        results[splice] = put_in(builder, splice.piece, inputs, "reference")
    graph = builder.graph
    for splice in splices:
        stems = tuple(f"{reader}." for reader in splice.readers or ())
        readers = [node for node in graph.node if splice.readers is None or f"{node.name}.".startswith(stems)]
        is_output = splice.gives_the_output and splice.value in names_in(graph.output)
        redirect(builder, splice.value, results[splice], readers, is_output)
    builder.with_nodes([*map(copy_of, graph.node), *builder.take_pending()])
    del graph.value_info[:]  # It may state sizes that the new steps no longer hold fixed.
    if any(splice.reshapes for splice in splices):
        forget_shapes(graph)
