"""Files as onnxruntime's optimiser and its transformer tools write them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnxruntime import GraphOptimizationLevel
from onnxruntime.transformers.optimizer import optimize_model

from tests.graphs import Graph, images
from tests.reading import alarms, compared, scanned
from tests.runtimes.single_nodes import normal

F = np.float32
IMAGES, TOKENS = images(2, shape=(16, 6, 6)), normal(2, 5, 16)


def conv_net():
    graph = Graph(IMAGES.shape)
    first = graph.add("Relu", graph.norm(graph.conv("x", 16, "conv0"), "bn0", 16))
    x = graph.add("Clip", graph.conv(first, 16, "conv1"), F(0), F(6))
    x = graph.add("Relu", graph.add("Add", graph.conv(x, 16, "conv2"), first))
    x = graph.add("LeakyRelu", graph.conv(x, 16, "conv3"), alpha=0.1)
    x = graph.conv(x, 16, "conv4")
    x = graph.add("Mul", x, graph.add("Sigmoid", x))
    x = graph.add("Flatten", graph.add("GlobalAveragePool", x))
    x = graph.add("Relu", graph.add("Gemm", x, normal(12, 16), normal(12), transB=1, name="hidden"))
    graph.add("Mul", graph.add("MatMul", x, normal(12, 5)), F(0.25), outputs=["y"])
    return graph.calibrate(images(64, 1, (16, 6, 6))[:2])


def transformer_block():
    """As PyTorch exports a layer of BERT."""
    graph = Graph(TOKENS.shape)

    def floats(*shape):
        return graph.random.normal(0, 0.25, shape).astype(F)

    def linear(x):
        return graph.add("Add", floats(16), graph.add("MatMul", x, floats(16, 16)))

    def norm(x, **options):
        return graph.add("LayerNormalization", x, 1 + floats(16), floats(16), axis=-1, epsilon=1e-5, **options)

    def heads(x, order):
        return graph.add("Transpose", graph.add("Reshape", linear(x), [0, 0, 2, 8]), perm=order)

    x = norm("x")
    scores = graph.add("MatMul", heads(x, [0, 2, 1, 3]), heads(x, [0, 2, 3, 1]))
    weights = graph.add("Softmax", graph.add("Div", scores, F(8**0.5)), axis=3)
    mixed = graph.add("Transpose", graph.add("MatMul", weights, heads(x, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    x = norm(graph.add("Add", linear(graph.add("Reshape", mixed, [0, 0, 16])), x))
    hidden = linear(x)
    gate = graph.add("Add", graph.add("Erf", graph.add("Div", hidden, F(2**0.5))), F(1))
    hidden = graph.add("Mul", graph.add("Mul", hidden, gate), F(0.5))
    norm(graph.add("Add", linear(hidden), x), outputs=["y"])
    return graph


def saved(graph, path):
    """With a typed output, which the transformer tools need."""
    model = graph.model()
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, None))
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return path


def by_session(original, level=GraphOptimizationLevel.ORT_ENABLE_EXTENDED):
    path = original.with_suffix(".optimised.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(path)
    options.log_severity_level = 4
    onnxruntime.InferenceSession(original, options, ["CPUExecutionProvider"])
    return path


def by_transformer_tools(original):
    path = original.with_suffix(".optimised.onnx")
    optimize_model(str(original), "bert", num_heads=2, hidden_size=16, opt_level=0).save_model_to_file(str(path))
    return path


def faults(report):
    """A scan also warns that the file has no batch norm, which is true."""
    return [finding for finding in alarms(report) if finding[0] != "no-batch-norm"]


FILES = {
    "conv net": (conv_net, by_session, IMAGES, {"FusedConv", "FusedGemm", "FusedMatMul", "QuickGelu"}),
    "block by session": (transformer_block, by_session, TOKENS, {"Gelu", "FusedMatMul"}),
    "block by tools": (
        transformer_block,
        by_transformer_tools,
        TOKENS,
        {"Attention", "BiasGelu", "SkipLayerNormalization"},
    ),
}


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
@pytest.mark.parametrize("name", FILES)
def test_every_step_is_recomputed(tmp_path, name, backend):
    build, optimise, x, fused = FILES[name]
    original = saved(build(), tmp_path / "original.onnx")
    optimised = optimise(original)
    assert {node.op_type for node in onnx.load(optimised).graph.node} >= fused
    report = scanned(optimised, x, backend=backend)
    assert "own result" not in str(report.run.assumptions)
    assert (faults(report), report.drift.partial, report.drift.explained) == ([], False, pytest.approx(1, abs=0.02))
    assert report.drift.relative_error < 3e-6
    report = compared(optimised, x, ref=original, backend=backend)
    assert (report.status, alarms(report)) == ("passed", [])


@pytest.mark.parametrize("name", FILES)
def test_blame_adds_up_in_fp16(tmp_path, name):
    build, optimise, x, _ = FILES[name]
    report = scanned(optimise(saved(build(), tmp_path / "original.onnx")), x, precision="fp16")
    assert 1e-5 < report.drift.relative_error < 5e-3
    assert (faults(report), report.drift.explained) == ([], pytest.approx(1, abs=0.05))


def test_a_file_laid_out_for_this_cpu_raises_no_alarm(tmp_path):
    original = saved(conv_net(), tmp_path / "original.onnx")
    optimised = by_session(original, GraphOptimizationLevel.ORT_ENABLE_ALL)
    report = scanned(optimised, IMAGES)
    assert (faults(report), report.drift.explained) == ([], pytest.approx(1, abs=0.02))
    report = compared(optimised, IMAGES, ref=original)
    assert (report.status, alarms(report)) == ("passed", [])
