"""The QDQ form of integer operators, against onnxruntime's kernels for them."""

import numpy as np
import pytest
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import bndiag
from bndiag.formats import load_model
from bndiag.formats.onnx.quantized.lowering import lower
from bndiag.options.settings import Settings
from tests.graphs import Graph, images, run_onnx

GRID, PROBABILITIES = (np.float32(0.05), np.uint8(128)), (np.float32(1 / 256), np.uint8(0))
MICROSOFT = "com.microsoft"


def lowered(graph, folder):
    return lower(load_model(graph.save(folder), Settings()).source)


def assert_same(graph, found, step):
    np.testing.assert_allclose(run_onnx(found.source.proto, {"x": images()})[0], graph.run(images())[0], atol=step)


@pytest.mark.parametrize(
    ("opset", "options", "unread"),
    [
        (11, {"opset": 11}, 0),
        (11, {"opset": 11, "axis": 1}, 0),
        (17, {"opset": 11}, 0),
        (17, {"opset": 11, "axis": 1}, 1),
        (11, {"opset": 13, "axis": 1}, 1),
    ],
)
def test_a_softmax_has_its_own_opset_and_default_axis(tmp_path, opset, options, unread):
    graph = Graph(opset=opset)
    levels = graph.add("QuantizeLinear", "x", *GRID)
    levels = graph.add("QLinearSoftmax", levels, *GRID, *PROBABILITIES, domain=MICROSOFT, **options)
    graph.add("DequantizeLinear", levels, *PROBABILITIES)
    assert_same(graph, found := lowered(graph, tmp_path), PROBABILITIES[0])
    assert len(found.unread) == unread


def test_levels_are_padded_with_the_level_0(tmp_path):
    graph = Graph()
    padded = graph.add("Pad", graph.add("QuantizeLinear", "x", *GRID), np.array([0, 0, 1, 1] * 2))
    graph.add("DequantizeLinear", padded, *GRID)
    assert_same(graph, lowered(graph, tmp_path), 0)


@pytest.mark.parametrize("case", ["prepacked", "given zero points", "bitsandbytes"])
def test_weights_that_cannot_be_unpacked_are_listed_as_unread(tmp_path, case):
    graph, packed, scales = Graph((1, 16)), np.zeros((2, 1, 8), np.uint8), np.ones(2, np.float32)
    options = {"K": 16, "N": 2, "block_size": 16, "domain": MICROSOFT}
    if case == "prepacked":
        graph.add("MatMulNBits", "x", packed, scales, weight_prepacked=1, **options)
    elif case == "given zero points":
        graph.add("MatMulNBits", "x", packed, scales, graph.add_input("zeros", [2], np.uint8), **options)
    else:
        graph.add("MatMulBnb4", "x", packed.ravel(), scales, quant_type=1, **options)
    assert len(lowered(graph, tmp_path).unread) == 1


def test_a_kernel_that_quantises_its_input_is_judged_as_int8(tmp_path):
    graph, random = Graph(("n", 64)), np.random.default_rng(0)
    graph.add("MatMul", "x", random.normal(size=(64, 32)).astype("f"))
    quantizer = MatMulNBitsQuantizer(graph.model(), block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path := tmp_path / "int4.onnx"))
    x = random.normal(size=(16, 64)).astype("f")
    (report,) = bndiag.gate(path, x, device="cpu", allow_no_batch_norm=True).models
    assert (report.status, report.run.precision) == ("passed", "int8")
    assert bndiag.compare(path, x, ref=graph.save(tmp_path), device="cpu").models[0].status == "passed"
