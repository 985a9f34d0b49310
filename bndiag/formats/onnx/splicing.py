"""Putting pieces of other models into a graph, in place of its own steps."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx

from bndiag.formats.onnx.building import Builder
from bndiag.formats.onnx.graphs import copy_of, names_in
from bndiag.formats.onnx.pieces import put_in, redirect
from bndiag.formats.onnx.rewriting import forget_shapes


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
