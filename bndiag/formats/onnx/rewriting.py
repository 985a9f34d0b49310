"""Translating between a file's nodes and `Node` in any opset, and putting rewrites into a graph."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from bndiag.errors import Unsupported
from bndiag.formats.onnx.building import Builder, replace_inputs
from bndiag.formats.onnx.graphs import STANDARD_DOMAINS, attributes, copy_of, names_in, reads, set_nodes, subgraphs
from bndiag.graph.nodes import Chain, Link, Node, Rewrite, link

_SETTINGS_AS_INPUTS = 11
"""From this opset on, Pad and Clip take their numbers as inputs, and Resize has its conventions as attributes."""
_WRAPS_SINCE, _ONE_AXIS_SINCE = 19, 13
"""Pad can wrap since opset 19. Before opset 13, a Softmax flattens all the axes from its own on."""


def described(node: onnx.NodeProto, opset: int) -> Node | None:
    """Returns None for a node that is not standard, or that has a tensor or a graph as an attribute."""
    options = {name: _plain(value) for name, value in attributes(node).items()}
    if node.domain not in STANDARD_DOMAINS or any(option is None for option in options.values()):
        return None
    operands = tuple(name or None for name in node.input)
    if node.op_type == "Pad" and opset < _SETTINGS_AS_INPUTS:
        numbers = np.array(options.get("pads", ())), np.array(options.get("value", 0.0))
        return Node("Pad", (operands[0], *numbers), {"mode": options.get("mode", "constant")})
    if node.op_type == "Upsample" or (node.op_type == "Resize" and opset < _SETTINGS_AS_INPUTS):
        scales = np.array(options["scales"]) if "scales" in options else operands[1]
        mode = options.get("mode", "nearest").replace("bilinear", "linear")
        convention = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return Node("Resize", (operands[0], None, scales), convention)
    return Node(node.op_type, operands, options, opset)


def _plain(value: object) -> Any:
    if isinstance(value, list):
        items = [_plain(item) for item in value]
        return None if None in items else items
    return value.decode() if isinstance(value, bytes) else value if isinstance(value, int | float) else None


def in_opset(node: Node, opset: int) -> Chain:
    """Nodes that this opset has, and that compute the same. Raises `Unsupported`."""
    known = onnx.defs.has(node.op, opset)
    if node.opset is None and not known and (written := _written_out(node)):
        return written
    if node.opset is None and opset < _SETTINGS_AS_INPUTS:
        node = _with_attributes(node)
    wraps = node.attributes.get("mode") == "wrap" and opset < _WRAPS_SINCE
    flattens = node.op.endswith("Softmax") and node.attributes.get("axis") != -1 and opset < _ONE_AXIS_SINCE
    lacking = [
        name for name in node.attributes if known and name not in onnx.defs.get_schema(node.op, opset).attributes
    ]
    if not known or lacking or wraps or (flattens and node.opset is None):
        raise Unsupported(f"opset {opset} has no such {node.op}; export the model with a newer one")
    return (node,)


def _with_attributes(node: Node) -> Node:
    numbers = [operand.tolist() for operand in node.operands[1:] if isinstance(operand, np.ndarray)]
    if node.op == "Clip":
        return Node("Clip", node.operands[:1], dict(zip(("min", "max"), numbers, strict=True)))
    if node.op == "Pad":
        settings = dict(zip(("pads", "value"), numbers, strict=False))
        return Node("Pad", node.operands[:1], {**node.attributes, **settings})
    return node


def _written_out(node: Node) -> Chain:
    """An activation that the opset lacks is written as its input times a gate."""

    def by(op: str, number: float) -> Node:
        return link(op, np.array(number, node.floats))

    times_input = link("Mul", Link.START)
    gate: Chain
    match node.op:
        case "HardSwish":
            gate = (link("HardSigmoid", alpha=1 / 6, beta=0.5),)
        case "Mish":
            gate = link("Softplus"), link("Tanh")
        case "Gelu" if node.attributes.get("approximate") == "tanh":
            cubic = times_input, by("Mul", 0.044715), by("Add", 1.0), times_input
            gate = *cubic, by("Mul", math.sqrt(2 / math.pi)), link("Tanh"), by("Add", 1.0), by("Mul", 0.5)
        case "Gelu":
            gate = by("Div", math.sqrt(2)), link("Erf"), by("Add", 1.0), by("Mul", 0.5)
        case _:
            return ()
    return *gate, times_input


def check(rewrite: Rewrite, node: onnx.NodeProto, opset: int) -> None:
    """Raises `Unsupported` if this opset cannot hold the change."""
    chains = rewrite.instead, rewrite.after, *rewrite.before.values(), _changed(rewrite, node, opset)
    for part in itertools.chain(*chains):
        in_opset(part, opset)


def _changed(rewrite: Rewrite, node: onnx.NodeProto, opset: int) -> Chain:
    if rewrite.source or not rewrite.changes_node:
        return ()
    if (plain := described(node, opset)) is None or len(node.output) > 1:
        raise Unsupported(f"this {node.op_type} cannot be written again")
    return (rewrite.applied_to(plain),)


def apply_rewrites(builder: Builder, rewrites: Mapping[str, Rewrite]) -> None:
    """`rewrites` go by the first output of their node, and their constants must be arrays.

    Every output and every other node keeps its name.
    """
    graph, used_before = builder.graph, used_values(builder.graph)
    for node in map(copy_of, graph.node):
        if node.output and node.output[0] in rewrites:
            _add_rewritten(builder, node, rewrites[node.output[0]])
        else:
            builder.pending.append(node)
    passing = {name for name, rewrite in rewrites.items() if rewrite.source and not (rewrite.instead or rewrite.after)}
    set_nodes(graph, _bypassed(builder.take_pending(), passing - names_in(graph.output)))
    drop_orphans(graph, used_before)
    if any(rewrite.reshapes for rewrite in rewrites.values()):
        forget_shapes(graph)


def forget_shapes(graph: onnx.GraphProto) -> None:
    """For a graph in which a step now gives another shape."""
    del graph.value_info[:]
    shapes = (value.type.tensor_type.shape.dim for value in graph.output)
    for size in (size for shape in shapes if len(shape) > 2 for size in shape[1:]):  # Only these have positions.
        size.Clear()


def _add_rewritten(builder: Builder, node: onnx.NodeProto, rewrite: Rewrite) -> None:
    stem, output = node.name or node.output[0], node.output[0]
    renamed = {value: builder.value(f"{value}.fixed") for value, chain in rewrite.before.items() if chain}
    for value, fixed in renamed.items():
        add_chain(builder, rewrite.before[value], value, fixed, f"{stem}.before", {})
    result = builder.value(f"{output}.unfixed") if rewrite.after else output
    if rewrite.source or rewrite.changes_node:
        chain = _changed(rewrite, node, builder.source.opset) or rewrite.instead or (Node("Identity"),)
        source = rewrite.source or node.input[0]
        add_chain(builder, chain, renamed.get(source, source), result, stem, renamed)
        builder.pending[-1].name = node.name
        builder.pending[-1].metadata_props.extend(node.metadata_props)
    else:
        replace_inputs(node, renamed)
        node.output[0] = result
        builder.pending.append(node)
    add_chain(builder, rewrite.after, result, output, f"{stem}.after", {})


def add_chain(builder: Builder, chain: Chain, start: str, result: str, stem: str, renamed: Mapping[str, str]) -> None:
    previous = start
    for node in chain:
        parts = in_opset(node, builder.source.opset)
        own_start = previous if len(parts) > 1 else start  # A node that is written out starts a chain of its own.
        for part in parts:
            made = builder.node(part.op, [], "", f"{stem}.{part.op}", **part.attributes)
            for operand in part.operands:
                if isinstance(operand, np.ndarray):
                    made.input.append(builder.constant(f"{made.name}.constant", operand))
                elif isinstance(operand, Link):
                    made.input.append(own_start if operand is Link.START else previous)
                else:
                    made.input.append("" if operand is None else renamed.get(str(operand), str(operand)))
            previous = made.output[0] = builder.value(f"{made.name}.out")
            builder.pending.append(made)
    if chain:
        builder.pending[-1].output[0] = result


def used_values(graph: onnx.GraphProto) -> set[str]:
    return {name for node in graph.node for name in reads(node)} | names_in(graph.output)


def _bypassed(nodes: Sequence[onnx.NodeProto], outputs: set[str]) -> list[onnx.NodeProto]:
    """Leaves out the Identity nodes that give these outputs, unless a subgraph may read them."""
    outputs = outputs - {name for node in nodes if any(subgraphs(node)) for name in reads(node)}
    sources = {node.output[0]: node.input[0] for node in nodes if node.output and node.output[0] in outputs}
    for node in nodes:
        replace_inputs(node, sources)
    return [node for node in nodes if not (node.output and node.output[0] in sources)]


def drop_orphans(graph: onnx.GraphProto, used_before: set[str]) -> None:
    """Removes only what the rewrites have left unused. An initializer that is also an input stays."""
    while orphans := used_before - used_values(graph):
        used_before, used = used_before - orphans, used_values(graph)
        inputs = names_in(graph.input)
        for node in [node for node in graph.node if orphans.intersection(node.output) and used.isdisjoint(node.output)]:
            graph.node.remove(node)
        for field in (graph.initializer, graph.value_info):
            for place in reversed([at for at, entry in enumerate(field) if entry.name in orphans - inputs]):
                del field[place]
