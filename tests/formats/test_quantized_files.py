"""Every kind of quantised file is read, passes if it is sound, and has shares that add up."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime.quantization import QuantFormat, QuantType

import bndiag
from tests.explain.quantization.nets import CALIBRATION, KINDS, UNSIGNED, Files, X, drift, graph
from tests.graphs import Graph, images
from tests.quantizers import quantized
from tests.reading import alarms, compared, scanned, skipped_text

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Files.of(graph(), tmp_path_factory.mktemp("net"))


def assert_sound(report):
    assert (report.status, report.run.precision, alarms(report), report.skipped) == ("passed", "int8", [], ())
    assert report.drift.explained == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reference", ["folded", "kept"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_sound_model_passes_with_whole_shares(files, kind, reference, device):
    path = files.quantized(kind)
    report = compared(path, X, ref=getattr(files, reference), device=device)
    assert_sound(report)
    weights = {tensor.step for tensor in report.tensors if tensor.kind == "weight" and tensor.share is not None}
    assert weights == {"conv0", "conv1", "conv2", "conv3", "head"}
    if device == "cpu":
        assert report.drift.outputs[0].deployed_error == pytest.approx(drift(path, files.folded, X), rel=0.2)


@pytest.mark.parametrize("opset", [10, 11, 13, 19, 21])
@pytest.mark.parametrize("kind", ["uint8", "operators"])
def test_every_opset_is_read(opset, kind, tmp_path):
    files = Files.of(graph(opset), tmp_path)
    assert_sound(compared(files.quantized(kind), X, ref=files.kept))


@pytest.mark.parametrize(("option", "kind"), [("weight_type", "weight"), ("activation_type", "activation")])
def test_four_bits(option, kind, tmp_path):
    net = Graph(("n", 8, 8, 8), opset=21)
    net.add("Tanh", net.conv(net.add("Tanh", net.conv("x", 8)), 8))
    files = Files.of(net, tmp_path)
    narrow = {"activation_type": QuantType.QUInt16, "weight_type": QuantType.QUInt16, option: QuantType.QUInt4}
    report = compared(files.quantized("default", **narrow), X, ref=files.folded, tolerance=2)
    assert_sound(report)
    assert (report.tensors[0].kind, report.tensors[0].dtype) == (kind, "uint4")


def dense(tmp_path, opset=21):
    net, x = Graph(("n", 64), opset=opset), "x"
    for index in range(3):
        weight = net.constant(net.random.normal(0, 0.15, (64, 64)).astype(np.float32), f"w{index}")
        x = net.add("Tanh", net.add("Add", net.add("MatMul", x, weight, name=f"dense{index}"), np.full(64, 0.1, "f")))
    onnx.save(onnx.shape_inference.infer_shapes(net.model()), tmp_path / "dense.onnx")
    return tmp_path / "dense.onnx"


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("form", [QuantFormat.QOperator, QuantFormat.QDQ])
def test_blocks_of_four_bits(form, symmetric, tmp_path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    path, x = dense(tmp_path), images(16, shape=(64,))
    quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=32, is_symmetric=symmetric, quant_format=form)
    quantizer.process()
    quantizer.model.save_model_to_file(str(tmp_path / "q.onnx"))
    report = compared(tmp_path / "q.onnx", x, ref=path, tolerance=0.5)
    assert_sound(report)
    assert {(tensor.step, tensor.granularity) for tensor in report.tensors} == {
        (f"dense{n}", "block") for n in range(3)
    }
    (fixed,) = bndiag.fix(tmp_path / "q.onnx", tmp_path / "f.onnx", x, ref=path, keep_float=3, device="cpu").models
    assert drift(tmp_path / "f.onnx", path, x) < 1e-5 < fixed.repair.drift_before


def test_dynamic_quantisation_as_onnxruntime_fuses_it(tmp_path):
    import onnxruntime

    path, options = dense(tmp_path, 17), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(fused := tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(quantized(path, None, weight_type=QuantType.QUInt8), options, ["CPUExecutionProvider"])
    assert "DynamicQuantizeMatMul" in {node.op_type for node in onnx.load(fused).graph.node}
    report = compared(fused, images(16, shape=(64,)), ref=path)
    assert_sound(report)
    assert [tensor.kind for tensor in report.tensors].count("activation") == 3


def test_the_other_integer_operators(tmp_path):
    net = Graph(("n", 8, 8, 8))
    a = net.add("LeakyRelu", net.conv("x", 8, "a"), alpha=0.2)
    b = net.add("Mul", a, net.add("Sigmoid", net.add("GlobalAveragePool", a)))
    b = net.add("Pad", b, np.array([0, 0, 1, 1, 0, 0, 1, 1]), np.float32(0))
    x = net.add("Concat", net.add("AveragePool", b, kernel_shape=[3, 3]), a, axis=1)
    first, second = "first", "second"
    net.add("Split", net.add("Transpose", x, perm=[0, 1, 3, 2]), np.array([8, 8]), axis=1, outputs=[first, second])
    net.add("Softmax", net.add("Reshape", net.add("Add", first, second), np.array([0, -1, 4])))
    files = Files.of(net, tmp_path)
    path = files.quantized("operators")
    assert sum(node.op_type.startswith("QLinear") for node in onnx.load(path).graph.node) >= 8
    assert_sound(compared(path, X, ref=files.kept))


def test_an_embedding_table(tmp_path):
    net = Graph(("n", 6), dtype=np.int64)
    table = net.constant(net.random.normal(0, 1, (50, 16)).astype(np.float32), "table")
    net.add("MatMul", net.add("Gather", table, "x", name="lookup"), net.random.normal(0, 1, (16, 4)).astype("f"))
    files, x = Files.of(net, tmp_path), np.random.default_rng(0).integers(50, size=(16, 6))
    report = compared(files.quantized("dynamic"), x, ref=files.kept)
    assert_sound(report)
    assert ("table", "lookup") in [(tensor.name, tensor.step) for tensor in report.tensors]


def test_an_operator_that_cannot_be_taken_apart_is_listed(tmp_path):
    net = Graph((5, "n", 8))
    weights = (net.random.normal(0, 0.3, (1, 32, 8)).astype(np.float32) for _ in range(2))
    net.add("LSTM", "x", *weights, name="lstm", hidden_size=8)
    files = Files.of(net, tmp_path)
    report = compared(files.quantized("dynamic"), images(5, shape=(4, 8)), ref=files.kept, batch_size=5)
    assert (report.status, alarms(report)) == ("passed", [])
    assert "DynamicQuantizeLSTM" in skipped_text(report)
    report = compared(files.quantized("dynamic"), images(5, shape=(4, 8)), ref=files.kept, batch_size=5, tolerance=1e-4)
    assert "in float but those within lstm" in report.findings[0].message


def test_a_scan_ranks_the_activations_and_says_that_the_weights_are_left_out(files):
    report = scanned(files.quantized(), X)
    assert report.drift.explained == pytest.approx(1, abs=0.1)
    assert {tensor.kind for tensor in report.tensors if tensor.share is not None} == {"activation"}
    assert 1e-3 < report.drift.relative_error < 0.15
    assert "weights are left out" in skipped_text(report)


@pytest.mark.parametrize("options", [{}, {"static": True}, {"precision": "int8"}, {"precision": "fp32"}])
def test_a_scan_without_inputs(files, options):
    report = scanned(files.quantized("operators"), **options)
    tolerance = 0.15 if options.get("static") else 0.3  # Random inputs have a wider one.
    assert (report.run.precision, report.run.tolerance, alarms(report)) == (
        "int8",
        tolerance,
        [("no-batch-norm", None)],
    )


def test_batch_norms_that_stay_in_a_quantised_model_are_recomputed(files):
    report = compared(quantized(files.kept, CALIBRATION, **UNSIGNED), X, ref=files.kept)
    assert_sound(report)
    assert [layer.local_error < 1e-6 for layer in report.layers] == [True] * 4


def test_a_dequantised_input_does_not_make_a_model_quantised(tmp_path):
    net = Graph(dtype=np.uint8)
    net.dtype = np.float32
    net.norm(net.add("DequantizeLinear", net.add("Transpose", "x", perm=[0, 1, 3, 2]), np.float32(1 / 255)))
    assert scanned(net.save(tmp_path)).run.precision == "fp32"


def test_a_float_model_is_not_run_in_int8(files, cli):
    cli("scan", files.kept, "--precision", "int8").assert_refused("is not quantised")


def test_weights_outside_the_file(files, tmp_path):
    model = onnx.load(files.quantized())
    onnx.save(model, path := tmp_path / "outside.onnx", save_as_external_data=True, size_threshold=100)
    assert_sound(compared(path, X, ref=files.kept))
    (tmp_path / "elsewhere").mkdir()
    bndiag.fix(path, fixed := tmp_path / "elsewhere" / "fixed.onnx", X, ref=files.kept, keep_float=6, device="cpu")
    assert drift(fixed, files.kept) < drift(path, files.kept)


def test_an_output_of_labels_is_followed_by_its_scores(tmp_path):
    net = graph()
    net.add("ArgMax", "head_out", axis=1)
    model = net.model()
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(model.graph.output[0].name, TensorProto.INT64, None))
    net.model = lambda *_: model
    report = scanned(Files.of(net, tmp_path).quantized(), X)
    assert report.drift.explained == pytest.approx(1, abs=0.1)


def test_blocks_of_two_bits_have_four_levels(tmp_path):
    from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

    path, x = dense(tmp_path), images(16, shape=(64,))
    quantizer = MatMulNBitsQuantizer(onnx.load(path), bits=2, algo_config=DefaultWeightOnlyQuantConfig(32, bits=2))
    quantizer.process()
    quantizer.model.save_model_to_file(str(tmp_path / "q.onnx"))
    report = compared(tmp_path / "q.onnx", x, ref=path)
    assert {tensor.dtype for tensor in report.tensors} == {"uint2"}
    assert not any("256" in finding.message for finding in report.findings)
    (fixed,) = bndiag.fix(tmp_path / "q.onnx", tmp_path / "f.onnx", x, ref=path, keep_float=2, device="cpu").models
    assert drift(tmp_path / "f.onnx", path, x) < fixed.repair.drift_before


def test_the_gate_says_why_it_skips_float8(tmp_path):
    net = Graph(("n", 8), opset=19)
    grid = np.float32(0.1), np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT8E4M3FN))
    net.add("DequantizeLinear", net.add("QuantizeLinear", "x", *grid), *grid)
    assert "float8_e4m3fn is not covered" in bndiag.gate(net.save(tmp_path), device="cpu").models[0].error


def test_an_openvino_file_with_compressed_weights_is_quantised(tmp_path):
    from bndiag.formats.originals.openvino_ir import import_library

    openvino, path = import_library(), dense(tmp_path)
    ops, model = openvino.opset13, openvino.Core().read_model(path)
    for weight in (op for op in model.get_ops() if op.get_type_name() == "Constant" and len(op.shape) == 2):
        step = np.abs(weight.data).max() / 127
        levels = ops.convert(ops.constant(np.round(weight.data / step).astype(np.int8)), np.float32)
        weight.output(0).replace(ops.multiply(levels, np.float32(step)).output(0))
    openvino.save_model(model, tmp_path / "model.xml", compress_to_fp16=False)
    report = compared(tmp_path / "model.xml", images(16, shape=(64,)), ref=path)
    assert (report.run.precision, report.status, report.drift.relative_error > 1e-3) == ("int8", "passed", True)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_weights_beyond_protobufs_limit_go_through_a_file(tmp_path, monkeypatch, backend):
    monkeypatch.setattr("bndiag.formats.onnx.external_data._MOST_BYTES_INSIDE", 0)
    (report,) = bndiag.scan(dense(tmp_path), backend=backend, precision="fp32", device="cpu").models
    assert (report.run.backend, 0 < report.drift.relative_error < 1e-5) == (backend, True)
