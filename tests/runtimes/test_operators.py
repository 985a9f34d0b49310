"""Older opsets and odd attributes, which the standard's cases leave out, against onnxruntime."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.graphs import Graph
from tests.reading import scanned, skipped_text

F = np.float32
NONE = np.zeros(0, F)
CASES = [
    (7, "Upsample", [], {"scales": [1.0, 1.0, 2.0, 3.0]}),
    (9, "Upsample", [F([1, 1, 2, 1.5])], {"mode": "linear"}),
    (10, "Resize", [F([1, 1, 0.6, 0.6])], {}),
    (10, "Resize", [F([1, 1, 1.7, 2])], {"mode": "linear"}),
    *[
        (opset, "Resize", [NONE if opset < 13 else "", *size], {"mode": mode, "coordinate_transformation_mode": how})
        for opset, size in ((11, [F([1, 1, 1.7, 0.7])]), (13, ["", [2, 4, 13, 4]]), (19, [F([1, 1, 3, 2])]))
        for mode in ("nearest", "linear", "cubic")
        for how in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    ],
    (13, "Resize", ["", "", [2, 4, 21, 27]], {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}),
    (9, "Softmax", [], {}),
    (11, "Softmax", [], {"axis": -2}),
    (11, "LogSoftmax", [], {"axis": 2}),
    (9, "Clip", [], {"min": 0.0, "max": 0.6}),
    (11, "Clip", ["", F(0.5)], {}),
    (9, "Pad", [], {"pads": [0, 0, 1, 2, 0, 0, 2, -1], "value": 0.3}),
    (9, "Pad", [], {"pads": [0, 0, 3, 2, 0, 0, 2, 1], "mode": "reflect"}),
    (9, "Slice", [], {"starts": [1, -3], "ends": [99, -1], "axes": [1, 3]}),
    (13, "Slice", [[-1], [-99], [2], [-2]], {}),
    (11, "Unsqueeze", [], {"axes": [-1, 0]}),
    (11, "Split", [], {"axis": 1, "split": [1, 3], "outputs": ["y", "z"]}),
    (11, "ReduceSum", [], {"axes": [0, -1], "keepdims": 0}),
    (9, "TopK", [], {"k": 3, "outputs": ["y", "z"]}),
    (9, "Dropout", [], {"ratio": 0.5}),
    (9, "LRN", [], {"size": 3, "alpha": 0.5}),
    (9, "PRelu", [F([0.1, 0.2, 0.3, 0.4]).reshape(4, 1, 1)], {}),
    (11, "AveragePool", [], {"kernel_shape": [3, 2], "strides": [3, 2], "ceil_mode": 1}),
    (19, "AveragePool", [], {"kernel_shape": [3, 2], "strides": [3, 2], "ceil_mode": 1, "count_include_pad": 1}),
    (11, "AveragePool", [], {"kernel_shape": [3, 3], "pads": [0, 1, 2, 1], "count_include_pad": 1}),
    (11, "AveragePool", [], {"kernel_shape": [8, 2], "strides": [3, 2]}),
    (11, "MaxPool", [], {"kernel_shape": [2, 2], "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    (11, "Conv", [np.ones((4, 2, 2, 4), F)], {"group": 2, "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    (11, "ConvTranspose", [np.ones((4, 1, 3, 3), F), F([1, 2])], {"group": 2, "strides": [2, 2], "pads": [1, 0, 2, 1]}),
    (11, "ConvTranspose", [np.ones((4, 1, 3, 3), F)], {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    (18, "GroupNormalization", [F([1, 2]), F([3, 4])], {"num_groups": 2}),
]


def assert_agrees(graph, path):
    report = scanned(graph.save(path), backend="onnxruntime")
    assert skipped_text(report) == ""
    assert report.drift.relative_error < 3e-6
    return report


@pytest.mark.parametrize(("opset", "op", "inputs", "attributes"), CASES)
def test_agrees_with_onnxruntime(tmp_path, opset, op, inputs, attributes):
    graph = Graph((2, 4, 7, 9), opset)
    graph.add(op, graph.norm("x"), *inputs, **attributes)
    assert assert_agrees(graph, tmp_path).drift.explained == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("RNN", 1, {"activations": ["Relu", "Tanh"]}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("LSTM", 4, {}),
        ("LSTM", 4, {"clip": 0.5, "input_forget": 1}),
    ],
)
def test_recurrent_heads_with_unequal_lengths(tmp_path, op, gates, attributes):
    graph = Graph((2, 4, 7))
    weights = [
        graph.random.normal(0, 0.4, shape).astype(F) for shape in ((2, 3 * gates, 4), (2, 3 * gates, 3), (2, 6 * gates))
    ]
    steps = graph.add("Transpose", graph.norm("x"), perm=[2, 0, 1])
    graph.add(op, steps, *weights, np.int32([7, 4]), hidden_size=3, direction="bidirectional", **attributes)
    assert assert_agrees(graph, tmp_path).drift.explained == pytest.approx(1, abs=0.02)


def test_errors_pass_through_sequences_and_shape_arithmetic(tmp_path):
    graph = Graph()
    part = graph.add("SequenceAt", graph.add("SplitToSequence", graph.norm("x"), np.int64(2), axis=1), np.int64(1))
    sizes = graph.add("Mul", graph.add("Cast", graph.add("Shape", part), to=TensorProto.FLOAT), F([1, 1, 1.5, 1.5]))
    graph.add("Resize", part, "", "", graph.add("Cast", graph.add("Floor", sizes), to=TensorProto.INT64))
    assert assert_agrees(graph, tmp_path).layers[0].share == pytest.approx(1)
