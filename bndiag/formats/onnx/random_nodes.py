"""ONNX's random operators as nodes that give the fixed draws, which any runtime can then run."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bndiag.formats.onnx.graphs import all_graphs, attributes, is_op, set_nodes
from bndiag.numerics.draws import Distribution, table

RANDOM_OPERATORS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_SLICE_WITH_INPUTS, _CAST_LIKE_SINCE = 10, 15


def distribution_of(op: str, options: Mapping[str, Any]) -> tuple[Distribution, float, float]:
    """Also its scale and its shift."""
    if "Normal" in op:
        return "normal", options.get("scale", 1.0), options.get("mean", 0.0)
    return "uniform", options.get("high", 1.0) - options.get("low", 0.0), options.get("low", 0.0)


def fix_draws(model: onnx.GraphProto, opset: int) -> None:
    for graph in list(all_graphs(model))[::-1] if opset >= _SLICE_WITH_INPUTS else ():
        if any(is_op(node, *RANDOM_OPERATORS) for node in graph.node):
            parts = (_fixed(node, opset) if is_op(node, *RANDOM_OPERATORS) else [node] for node in graph.node)
            set_nodes(graph, [node for part in parts for node in part])


def _fixed(node: onnx.NodeProto, opset: int) -> list[onnx.NodeProto]:
    options, nodes = attributes(node), list[onnx.NodeProto]()
    distribution, scale, shift = distribution_of(node.op_type, options)

    def add(op: str, *inputs: str | np.ndarray, **own: Any) -> str:
        names = [x if isinstance(x, str) else add("Constant", value=numpy_helper.from_array(x)) for x in inputs]
        name = f"{node.output[0]}:draws:{len(nodes)}"
        nodes.append(helper.make_node(op, names, [name], name, **own))
        return name

    numbers, one = table(distribution) * np.float32(scale) + np.float32(shift), np.ones(1, np.int64)
    shape = add("Shape", node.input[0]) if node.input else add("Identity", np.array(options["shape"], np.int64))
    size = add("ReduceProd", add("Concat", shape, one, axis=0))
    repeated = add("Tile", numbers, add("Add", add("Div", size, one * len(numbers)), one))
    drawn = add("Reshape", add("Slice", repeated, one * 0, size), shape)
    if node.input and "dtype" not in options and opset >= _CAST_LIKE_SINCE:
        add("CastLike", drawn, node.input[0])
    else:
        add("Cast", drawn, to=options.get("dtype", onnx.TensorProto.FLOAT))
    nodes[-1].name, nodes[-1].output[0] = node.name, node.output[0]
    return nodes
