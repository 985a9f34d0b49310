"""Between a file's nodes and `Node`, across the opsets in which an operator has changed its form."""

import math
from typing import Any

import numpy as np
import onnx

from bndiag.errors import Unsupported
from bndiag.formats.onnx.graphs import STANDARD_DOMAINS, attributes
from bndiag.graph.nodes import Chain, Link, Node, link

_SETTINGS_AS_INPUTS = 11
"""From this opset on, Pad and Clip take their numbers as inputs, and Resize has its conventions as attributes."""
_WRAPS_SINCE, _ONE_AXIS_SINCE = 19, 13
"""Before the second, a Softmax takes all the axes from its own on as one."""


def described(node: onnx.NodeProto, opset: int) -> Node | None:
    """None if it is not standard, or has an attribute that is a tensor or a graph."""
    options = {name: _plain(value) for name, value in attributes(node).items()}
    if node.domain not in STANDARD_DOMAINS or any(each is None for each in options.values()):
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
    numbers = [each.tolist() for each in node.operands[1:] if isinstance(each, np.ndarray)]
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
