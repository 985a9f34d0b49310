"""Between a file's nodes and `Node`, across opsets, and putting rewrites into a graph."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from bndiag.errors import Unsupported
from bndiag.formats.onnx.graphs import STANDARD_DOMAINS, attributes, reads, subgraphs
from bndiag.graph.nodes import Chain, Link, Node, Operand, Rewrite, link
from bndiag.numerics.formats import Array
from bndiag.support.wording import UniqueNames

_SETTINGS_AS_INPUTS = 11
"""From this opset on, Pad and Clip take their numbers as inputs, and Resize has its conventions as attributes."""
_WRAPS_SINCE, _ONE_AXIS_SINCE = 19, 13
"""Before the second, a Softmax takes all the axes from its own on as one."""


def described(node: onnx.NodeProto, opset: int) -> Node | None:
    """None if it is not standard, or has an attribute that is a tensor or a graph."""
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
        items = [_plain(each) for each in value]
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
    """Each is its input times a gate."""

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
    for each in (each for chain in chains for each in chain):
        in_opset(each, opset)


def _changed(rewrite: Rewrite, node: onnx.NodeProto, opset: int) -> Chain:
    if rewrite.source or not rewrite.changes_node:
        return ()
    if (plain := described(node, opset)) is None or len(node.output) > 1:
        raise Unsupported(f"this {node.op_type} cannot be written again")
    return (rewrite.applied_to(plain),)


class Rewriter:
    """`store` adds a constant under a name like the given one, and returns that name. Operands must be arrays."""

    def __init__(
        self, graph: onnx.GraphProto, opset: int, names: UniqueNames, store: Callable[[str, Array], str]
    ) -> None:
        self._graph, self._opset, self._names, self._store = graph, opset, names, store

    def apply(self, rewrites: Mapping[str, Rewrite]) -> None:
        """`rewrites` go by the first output of their node. Every output and every other node keeps its name."""
        graph, used_before = self._graph, _used(self._graph)
        nodes: list[onnx.NodeProto] = []
        for node in map(copy.deepcopy, graph.node):
            rewrite = rewrites.get(node.output[0]) if node.output else None
            nodes += self._in_place_of(node, rewrite) if rewrite else [node]
        passing = {output for output, each in rewrites.items() if each.source and not (each.instead or each.after)}
        nodes = _bypassed(nodes, passing - {each.name for each in graph.output})
        del graph.node[:]
        graph.node.extend(nodes)
        _drop_unused(graph, used_before)
        if any(rewrite.reshapes for rewrite in rewrites.values()):
            del graph.value_info[:]
            shapes = (each.type.tensor_type.shape.dim for each in graph.output)
            for size in (size for shape in shapes if len(shape) > 2 for size in shape[1:]):  # those with positions
                size.Clear()

    def _in_place_of(self, node: onnx.NodeProto, rewrite: Rewrite) -> Iterator[onnx.NodeProto]:
        stem, output = node.name or node.output[0], node.output[0]
        renamed = {}
        for value, chain in rewrite.before.items():
            renamed[value] = self._names.claim(f"{value}.fixed") if chain else value
            yield from self._chain(chain, value, renamed[value], f"{stem}.before", {})
        result = self._names.claim(f"{output}.unfixed") if rewrite.after else output
        if rewrite.source or rewrite.changes_node:
            chain = _changed(rewrite, node, self._opset) or rewrite.instead or (Node("Identity"),)
            source = rewrite.source or node.input[0]
            *first, last = self._chain(chain, renamed.get(source, source), result, stem, renamed)
            last.name = node.name
            last.metadata_props.extend(node.metadata_props)
            yield from (*first, last)
        else:
            node.input[:] = [renamed.get(name, name) for name in node.input]
            node.output[0] = result
            yield node
        yield from self._chain(rewrite.after, result, output, f"{stem}.after", {})

    def _chain(
        self, chain: Chain, start: str, result: str, stem: str, renamed: Mapping[str, str]
    ) -> Iterator[onnx.NodeProto]:
        previous = start
        for nodes_left, node in zip(range(len(chain), 0, -1), chain, strict=True):
            parts = in_opset(node, self._opset)
            own_start = previous if len(parts) > 1 else start  # a node that is written out starts a chain of its own
            for number, part in enumerate(parts, 1):
                name = self._names.claim(f"{stem}.{part.op}")
                links = {Link.START: own_start, Link.PREVIOUS: previous}
                inputs = [self._input(operand, links, name, renamed) for operand in part.operands]
                previous = result if nodes_left == 1 and number == len(parts) else self._names.claim(f"{name}.out")
                yield helper.make_node(part.op, inputs, [previous], name, **part.attributes)

    def _input(self, operand: Operand, links: Mapping[Link, str], stem: str, renamed: Mapping[str, str]) -> str:
        if isinstance(operand, np.ndarray):
            return self._store(f"{stem}.constant", operand)
        if isinstance(operand, Link):
            return links[operand]
        return "" if operand is None else renamed.get(str(operand), str(operand))


def _used(graph: onnx.GraphProto) -> set[str]:
    return {name for node in graph.node for name in reads(node)} | {each.name for each in graph.output}


def _bypassed(nodes: Sequence[onnx.NodeProto], outputs: set[str]) -> list[onnx.NodeProto]:
    """Without the Identity nodes that give these, unless a subgraph may read them."""
    outputs = outputs - {name for node in nodes if any(subgraphs(node)) for name in reads(node)}
    sources = {node.output[0]: node.input[0] for node in nodes if node.output and node.output[0] in outputs}
    for node in nodes:
        for place in range(len(node.input)):
            while node.input[place] in sources:
                node.input[place] = sources[node.input[place]]
    return [node for node in nodes if not (node.output and node.output[0] in sources)]


def _drop_unused(graph: onnx.GraphProto, used_before: set[str]) -> None:
    """Only what the rewrites have left unused. An initializer that is also an input stays."""
    while orphans := used_before - _used(graph):
        used_before, used = used_before - orphans, _used(graph)
        inputs = {each.name for each in graph.input}
        for node in [each for each in graph.node if orphans.intersection(each.output) and used.isdisjoint(each.output)]:
            graph.node.remove(node)
        for field in (graph.initializer, graph.value_info):
            for place in reversed([at for at, each in enumerate(field) if each.name in orphans - inputs]):
                del field[place]
