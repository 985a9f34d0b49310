"""The usual mistakes of a port, planted in a random graph.

Each takes the original and its port, may change both, and returns the rule and the steps that may be named for it.
It raises if the graph has no place for it.
"""

import copy

import numpy as np
from onnx import helper

from tests.random_graphs import ACTIVATIONS, CHOICES


def node_named(graph, name):
    return next(node for node in graph.nodes if node.name == name)


def settings(node):
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def change(node, op=None, **attributes):
    """An attribute of None is removed, and so are all of another operator."""
    kept = {**({} if op else settings(node)), **attributes}
    del node.attribute[:]
    node.attribute.extend(helper.make_attribute(key, each) for key, each in kept.items() if each is not None)
    node.op_type = op or node.op_type


def both(original, port, *ops, where=lambda node: True):
    """A node that the two still have in common."""
    names = [node.name for node in original.nodes if node.op_type in ops and where(node) and node in port.nodes]
    name = port.pick([name for name in names if name not in port.touched])
    port.touched.add(name)
    return node_named(original, name), node_named(port, name)


def insert_before(graph, node, op, *inputs, **options):
    graph.add(op, node.input[0], *inputs, name=f"before_{node.name}_{len(graph.nodes)}", **options)
    graph.nodes.insert(graph.nodes.index(node), added := graph.nodes.pop())
    node.input[0] = added.output[0]
    return added


def preprocessing(original, port):
    assert "x" not in port.touched
    port.touched.add("x")
    first, kind = original.nodes[0], port.pick(["-1..1", "255", "imagenet", "bgr", "own numbers"])
    mean, deviation = (np.float32(each)[:, None, None] for each in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    steps = {
        "-1..1": [("Mul", np.float32(2)), ("Sub", np.float32(1))],
        "255": [("Div", np.float32(255))],
        "imagenet": [("Sub", mean), ("Div", deviation)],
        "bgr": [("Gather", np.array([2, 1, 0]))],
        "own numbers": [("Sub", np.float32(0.13)), ("Div", np.float32(0.31))],
    }
    for op, constant in steps[kind]:
        insert_before(original, first, op, constant, **{"axis": 1} if op == "Gather" else {})
    return "input-mismatch", None


def padding(original, port):
    theirs, own = both(original, port, "Conv", "MaxPool", "AveragePool", "Pad", where=is_padded)
    if own.op_type == "Pad":
        change(
            theirs,
            mode=port.pick(
                [each for each in ("constant", "reflect", "edge") if each.encode() != settings(own)["mode"]]
            ),
        )
    elif own.op_type == "Conv" and settings(own)["strides"][0] == 2 and port.shape_of(own.input[0])[2] % 2 == 0:
        change(theirs, pads=None, auto_pad="SAME_UPPER")
    elif (kind := port.pick(["shift", "reflect", "edge", "dilation"])) == "shift" or own.op_type != "Conv":
        change(theirs, pads=port.pick([[0, 0, 2, 2], [2, 2, 0, 0]]))
    elif kind == "dilation":
        change(theirs, pads=[2] * 4, dilations=[2, 2])
    else:
        change(theirs, pads=[0] * 4)
        insert_before(original, theirs, "Pad", np.array([0, 0, 1, 1] * 2), mode=kind)
    return "padding-mismatch", {own.name}


def is_padded(node):
    return node.op_type == "Pad" or any(settings(node)["pads"])


def activation(original, port):
    theirs, own = both(original, port, *ACTIVATIONS, "Clip", where=lambda node: node.output[0] not in port.outputs)
    if "alpha" in settings(own) and port.pick([True, False]):
        change(theirs, alpha=port.pick([0.01, 0.3, 1 / 6, 0.37]))
    elif own.op_type == "Clip":
        theirs.input[1:] = [original.constant(np.float32(0)), original.constant(np.float32(port.pick([1, 6])))]
    else:
        op = port.pick([each for each in (*ACTIVATIONS, "Selu", "Softplus", "Mish") if each != own.op_type])
        change(theirs, op, **ACTIVATIONS.get(op, {}))
    return "activation-mismatch", {own.name}


def missing_activation(original, port):
    theirs, own = both(original, port, "BatchNormalization", "Add", where=lambda node: is_inner(port, node))
    op = port.pick(["Relu", "Relu", "LeakyRelu", "HardSwish"])
    original.insert_after(theirs, op, **ACTIVATIONS[op])
    return "activation-mismatch", {own.name, *(node.name for node in port.nodes if own.output[0] in node.input)}


def extra_activation(original, port):
    _, own = both(original, port, "BatchNormalization", "Conv", where=lambda node: is_inner(port, node))
    port.insert_after(own, "Relu")
    return "activation-mismatch", {port.nodes[port.nodes.index(own) + 1].name}


def is_inner(graph, node):
    return node.output[0] not in graph.outputs


def pooling(original, port):
    theirs, own = both(original, port, "MaxPool", "AveragePool", "GlobalAveragePool")
    if own.op_type == "GlobalAveragePool":
        change(theirs, "GlobalMaxPool")
    elif own.op_type == "AveragePool" and port.pick([True, False]):
        change(theirs, count_include_pad=1 - settings(own)["count_include_pad"])
    else:
        change(theirs, "MaxPool" if own.op_type == "AveragePool" else "AveragePool", kernel_shape=[3, 3], pads=[1] * 4)
    return "pooling-mismatch", {own.name}


def resize(original, port):
    theirs, own = both(original, port, "Resize")
    key = port.pick(["mode", "coordinate_transformation_mode", "nearest_mode"])
    change(theirs, **{key: port.pick(CHOICES[key][: 2 if key == "mode" else 3])})
    return "resize-mismatch", {own.name}


def kernel(original, port):
    _, own = both(original, port, "Conv", "Gemm")
    weight = port.weights[own.input[1]]
    if weight.ndim == 2:
        wrong = weight.T.reshape(weight.shape)
    else:
        reshaped = weight.transpose(2, 3, 1, 0).reshape(weight.shape)
        wrong = port.pick([weight.swapaxes(2, 3), np.flip(weight, (2, 3)), reshaped])
    port.weights[own.input[1]] = np.ascontiguousarray(wrong)
    return "weight-layout", {own.name}


def flatten_order(original, port):
    theirs, own = both(original, port, "Flatten")
    insert_before(original, theirs, "Transpose", perm=[0, 2, 3, 1])
    return "weight-layout", {own.name}


def bias(original, port):
    """Before another shift, it cannot be told from a fault there; nor confirmed in a dense layer by one sample."""
    shifts = ("BatchNormalization", "Mul", "Add", "Sub")
    shifted = {name for node in port.nodes if node.op_type in shifts for name in node.input}
    ops = ("Conv", "Gemm") if len(port.x) > 1 else ("Conv",)
    theirs, own = both(original, port, *ops, where=lambda node: node.output[0] not in shifted)
    del port.pick([theirs, own]).input[2]
    return "weight-layout", {own.name}


def epsilon(original, port):
    theirs, own = both(original, port, "BatchNormalization")
    change(theirs, epsilon=1e-3 if settings(own)["epsilon"] < 1e-4 else 1e-5)
    return "epsilon-mismatch", {own.name}


def last_step(original, port):
    last = next(node for node in original.nodes if node.output[0] == original.outputs[0])
    assert last.op_type == "Gemm"
    original.outputs[0] = original.last_step(original.outputs[0], ["Softmax", "Sigmoid"])
    return "output-mismatch", None


MISTAKES = [
    *[padding, activation, pooling, resize, kernel] * 2,
    *[preprocessing, missing_activation, extra_activation, flatten_order, bias, epsilon, last_step],
]


def with_mistakes(graph, count, differs):
    """The original, its port, and each mistake's name, rule and steps. Each must make a pair that `differs`."""
    original, port, planted = copy.deepcopy(graph), copy.deepcopy(graph), []
    port.touched = set()
    for _ in range(100):
        mistake, trial = graph.pick(MISTAKES), (copy.deepcopy(original), copy.deepcopy(port))
        trial[1].random = graph.random
        try:
            rule, steps = mistake(*trial)
            outputs = [[each.deployed() for each in pair] for pair in zip(trial, (original, port), strict=True)]
        except Exception:  # there was no such node
            continue
        if any(differs(*output) for output in outputs):
            (original, port), planted = trial, [*planted, (mistake.__name__, rule, steps)]
        if len(planted) == count:
            break
    return original, port, planted
