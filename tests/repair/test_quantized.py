"""Tensors back in float, and a float model made ready for int8. onnxruntime alone judges the files."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType

import bndiag
from bndiag.errors import BndiagError
from tests.explain.quantization.nets import (
    CALIBRATION,
    KINDS,
    UNSEEN,
    Files,
    X,
    drift,
    graph,
    quantized_sources,
    with_dead_input,
    with_huge_gain,
    with_scale,
)
from tests.graphs import Graph, run_onnx
from tests.quantizers import folded, quantized
from tests.reading import alarms, compared

CURES = ("per-channel", "ranges")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def fixed(path, inputs=X, **options):
    output = path.with_name("fixed.onnx")
    (report,) = bndiag.fix(path, output, inputs, **{"device": "cpu", "force": True, "skip": CURES, **options}).models
    return output, report


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["default", "uint8", "pairs", "operators", "dynamic"])
def test_one_bad_weight_goes_back_in_float_and_stays_so_as_deployed(kind, device, tmp_path):
    files = Files.of(with_dead_input(graph()), tmp_path)
    output, report = fixed(path := files.quantized(kind), ref=files.kept, device=device)
    mixed = report.repair.mixed_precision
    assert (report.status, [change.layer for change in report.repair.changes if change.kind == "float"]) == (
        "passed",
        ["conv2"],
    )
    assert drift(output, files.kept) < 0.15 < drift(path, files.kept)
    assert (mixed.unseen_samples, mixed.unseen_drift) == (4, pytest.approx(drift(output, files.kept, X[12:]), rel=0.3))
    assert mixed.narrow_weights == pytest.approx(1 - 576 / (4 * 576 + 1280), abs=0.01)
    assert mixed.narrow_multiply_adds == pytest.approx(1 - 16 * 576 / (160 * 576 + 1280))
    again = files.quantized(kind, nodes_to_exclude=list(mixed.nodes_to_exclude))
    assert drift(again, files.kept) < 0.15


@pytest.mark.parametrize("kind", KINDS)
def test_with_everything_in_float_the_model_is_the_original(kind, tmp_path):
    """So each Relu and Clip that the quantiser has removed is back."""
    files = Files.of(graph(), tmp_path)
    output, _ = fixed(files.quantized(kind), ref=files.kept, keep_float=100)
    assert drift(output, files.kept) < 1e-5
    assert not any("uantize" in node.op_type or "QLinear" in node.op_type for node in onnx.load(output).graph.node)


@pytest.mark.parametrize("most", [0, 1, 3, 8])
def test_no_more_tensors_go_into_float_than_are_allowed(most, tmp_path):
    files = Files.of(graph(), tmp_path)
    output, report = fixed(path := files.quantized(), ref=files.folded, keep_float=most)
    assert len(quantized_sources(path) - quantized_sources(output)) == most == len(report.repair.changes)
    assert drift(output, files.folded) <= drift(path, files.folded)


def test_an_activation_goes_into_float_with_the_copies_of_its_levels(tmp_path):
    files = Files.of(graph(), tmp_path)
    path = with_scale(files.quantized(extra_options={"QuantizeBias": False}), "add_out", 100)
    output, report = fixed(path, ref=files.folded)
    assert report.repair.mixed_precision.in_float == ("add_out", "pool_out")
    assert drift(output, files.folded) < 0.15


def test_the_other_integer_operators_stay_as_they_are(tmp_path):
    files = Files.of(with_dead_input(graph()), tmp_path)
    output, _ = fixed(files.quantized("operators"), ref=files.folded)
    assert [node.op_type for node in onnx.load(output).graph.node].count("QLinearConv") == 3


def test_a_tighter_tolerance_takes_more_tensors(tmp_path):
    files = Files.of(graph(), tmp_path)
    path, counts = files.quantized(), []
    for tolerance in (0.15, 0.02, 0.005):
        output, report = fixed(path, ref=files.folded, tolerance=tolerance)
        assert drift(output, files.folded, X) <= tolerance
        counts.append(len(report.repair.changes))
    assert 0 == counts[0] < counts[1] < counts[2] < len(quantized_sources(path))


def test_too_few_tensors_for_the_tolerance_fail_but_are_written(tmp_path):
    files = Files.of(graph(), tmp_path)
    output, report = fixed(files.quantized(), ref=files.folded, tolerance=1e-3, keep_float=2)
    assert (report.status, output.exists()) == ("failed", True)


def test_what_float_cannot_cure_is_refused(tmp_path):
    path = Files.of(graph(seed=1), tmp_path, "other").quantized()
    with pytest.raises(BndiagError, match="drift is still"):
        fixed(path, ref=Files.of(graph(), tmp_path).folded)
    assert not (tmp_path / "fixed.onnx").exists()


def test_bad_requests(cli, tmp_path):
    files = Files.of(graph(), tmp_path)
    path, out = files.quantized(), ("-o", tmp_path / "out.onnx")
    cli("fix", path, *out).assert_refused("--ref", "--input")
    cli("fix", path, *out, "--ref", files.kept, "--keep-float", -1).assert_refused("0 or more")
    cli("fix", files.kept, *out, "--keep-float", 2).assert_refused("quantised or fp16")
    cli("fix", files.kept, *out, "--convert").assert_refused("fp16 or bf16")
    cli("fix", path, *out, "--convert", "--precision", "fp16").assert_refused("float32 model")


def in_int8(path, tmp_path):
    return Files(path, folded(onnx.load(path), tmp_path / "again.onnx")).quantized()


@pytest.mark.parametrize("inputs", [X, None], ids=["given", "random"])
@pytest.mark.parametrize("form", ["folded", "kept"])
@pytest.mark.parametrize(("fault", "kind"), [(with_huge_gain, "equalization"), (with_dead_input, "dead-channel")])
def test_a_prepared_model_computes_the_same_and_quantises_well(fault, kind, form, inputs, tmp_path):
    files = Files.of(fault(graph()), tmp_path)
    output, report = fixed(getattr(files, form), inputs, precision="int8")
    assert kind in {change.kind for change in report.repair.changes}
    assert drift(output, files.kept) < 1e-5
    assert drift(in_int8(output, tmp_path), files.kept) < 0.08 < 0.2 < drift(files.quantized(), files.kept)
    assert any("quantised per tensor" in claim for claim in report.repair.proved) == (inputs is not None)
    assert alarms(compared(in_int8(output, tmp_path), X, ref=files.kept)) == []


def uneven(net, name, factors):
    net.weights[f"{name}.weight"] *= factors.reshape(-1, 1, 1, 1)
    net.weights[f"{name}.bias"] *= factors


BETWEEN = {
    "relu": (lambda net, x: net.add("Relu", x), True),
    "leaky relu and pool": (lambda net, x: net.add("MaxPool", net.add("LeakyRelu", x), kernel_shape=[2, 2]), True),
    "added constant": (lambda net, x: net.add("Relu", net.add("Add", x, np.float32(0.5))), True),
    "residual": (lambda net, x: net.add("Add", x, net.conv(net.add("Relu", x), 8, "inner")), True),
    "gate": (lambda net, x: net.add("Mul", x, net.add("Sigmoid", net.conv(net.add("GlobalAveragePool", x), 8))), True),
    "relu6": (lambda net, x: net.add("Clip", x, np.float32(0), np.float32(6)), False),
    "swish": (lambda net, x: net.add("Mul", x, net.add("Sigmoid", x)), False),
    "square": (lambda net, x: net.add("Mul", x, x), False),
    "input added": (lambda net, x: net.add("Add", x, "x"), False),
    "padded with ones": (lambda net, x: net.add("Pad", x, np.array([0, 0, 1, 1] * 2), np.float32(1)), False),
}


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("reader", ["Conv", "grouped", "ConvTranspose", "Gemm"])
def test_equalisation_keeps_every_bit_and_goes_only_where_the_steps_allow(between, reader, tmp_path):
    (build, allows), net = BETWEEN[between], Graph(("n", 8, 8, 8))
    factors = np.array([1, 1, 64, 1, 1, 1 / 32, 1, 1], np.float32)
    x = build(net, net.conv("x", 8, "first"))
    uneven(net, "first", factors)
    if between == "residual":
        uneven(net, "inner", factors)
        net.weights["inner.weight"] /= factors.reshape(-1, 1, 1)
    weight = net.random.normal(0, 0.2, (8, 8, 3, 3)).astype(np.float32)
    if reader == "Gemm":
        net.add("Gemm", net.add("Flatten", net.add("GlobalAveragePool", x)), weight[..., 0, 0] / factors, transB=1)
    elif reader == "grouped":
        net.add("Conv", x, weight[:, :4] / factors.reshape(2, 4).repeat(4, 0)[..., None, None], group=2)
    else:
        net.add(reader, x, weight / factors.reshape((-1, 1, 1) if reader == "Conv" else (-1, 1, 1, 1)))
    path = Files.of(net, tmp_path).kept
    output, report = fixed(path, None, precision="int8")
    assert ("first" in [change.layer for change in report.repair.changes], report.skipped) == (allows, ())
    np.testing.assert_array_equal(*(run_onnx(each, {"x": UNSEEN})[0] for each in (path, output)))


def test_a_channel_that_wakes_on_one_sample_keeps_its_filter(tmp_path):
    net = Graph(("n", 8, 8, 8))
    net.add("Tanh", net.conv("x", 8, "first"))
    net.weights["first.weight"][2] = 0
    net.weights["first.weight"][2, 0] = 300
    path, x = Files.of(net, tmp_path).kept, CALIBRATION.copy()
    x[:, 0] = 0
    assert [change.channels for change in fixed(path, x, precision="int8")[1].repair.changes] == [(2,)]
    x[-1, 0, 3, 3] = 1e-3
    assert fixed(path, x, precision="int8", batch_size=8)[1].repair.changes == ()


def test_a_rarely_active_channel_is_not_taken_for_a_dead_one(tmp_path):
    net = Graph(("n", 8, 8, 8))
    net.add("Tanh", net.conv("x", 8, "first"))
    net.weights["first.weight"][2] = 0
    net.weights["first.weight"][2, 0] = 1.5
    x = X.copy()
    x[:, 0] = 0
    assert fixed(Files.of(net, tmp_path).kept, x, precision="int8")[1].repair.changes == ()


@pytest.mark.parametrize("reference", ["float", "quantised"])
def test_the_usual_repairs_come_first(reference, tmp_path):
    right, wrong = Files.of(graph(), tmp_path), graph()
    next(node for node in wrong.nodes if node.name == "bn2").attribute.append(
        onnx.helper.make_attribute("epsilon", 0.5)
    )
    options = {"activation_type": KINDS["uint8"]["activation_type"], "op_types_to_quantize": ["Gemm"]}
    path = quantized(Files.of(wrong, tmp_path, "wrong").kept, CALIBRATION, **options)
    references = {
        "float": right.kept,
        "quantised": quantized(right.kept, CALIBRATION, **options),
    }
    output, report = fixed(path, ref=references[reference], tolerance=0.05)
    assert ("bn2", "epsilon") in [(change.layer, change.kind) for change in report.repair.changes]
    assert drift(output, right.kept) < 0.05


def test_a_dump_gives_the_inputs_and_lets_activations_go_back_in_float(tmp_path):
    files = Files.of(graph(), tmp_path)
    dump = {"x": X, "head_out": run_onnx(files.folded, {"x": X})[0]}
    output, report = fixed(with_scale(files.quantized(), "relu2_out", 100), None, ref=dump)
    assert report.repair.mixed_precision.in_float == ("relu2_out",)
    assert drift(output, files.folded) < 0.15


def ops(path):
    return sorted(node.op_type for node in onnx.load(path).graph.node)


@pytest.mark.parametrize("kind", ["default", "uint8", "pairs", "operators"])
def test_scales_per_channel_come_before_any_float(kind, tmp_path):
    files = Files.of(with_dead_input(graph()), tmp_path)
    output, report = fixed(path := files.quantized(kind), ref=files.kept, skip=())
    assert drift(output, files.kept, UNSEEN) < 0.15 < drift(path, files.kept, UNSEEN)
    mixed, kinds = report.repair.mixed_precision, [change.kind for change in report.repair.changes]
    assert (mixed.in_float, ops(output), "per-channel" in kinds) == ((), ops(path), True) or kind == "pairs"
    assert (mixed.costs["copy"].bytes, mixed.costs["copy"].latency > 0) == (output.stat().st_size, True)


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
@pytest.mark.parametrize("gain", [0.05, 60])
def test_ranges_come_from_the_given_samples(form, gain, tmp_path):
    files, unsigned = Files.of(graph(), tmp_path), QuantType.QUInt8
    options = {"per_channel": True, "activation_type": unsigned, "weight_type": unsigned, "quant_format": form}
    path = quantized(folded(graph().model(), tmp_path / "f.onnx"), CALIBRATION * gain, **options)
    output, report = fixed(path, ref=files.kept, skip=())
    assert drift(output, files.kept, UNSEEN) < 0.15 < drift(path, files.kept, UNSEEN)
    assert (report.repair.changes[0].kind, ops(output)) == ("ranges", ops(path))


def test_a_dynamic_models_matrices_get_scales_per_channel(tmp_path):
    net, random = Graph(("n", 32)), np.random.default_rng(0)
    first, second = random.normal(size=(2, 32, 32)).astype("f")
    first[:, 0], second[0] = first[:, 0] * 300, 0
    net.add("MatMul", net.add("Tanh", net.add("MatMul", "x", first / 6)), second)
    x, original = random.normal(size=(32, 32)).astype("f"), folded(net.model(), tmp_path / "f.onnx")
    output, report = fixed(path := quantized(original, None, weight_type=QuantType.QUInt8), x, ref=original, skip=())
    assert drift(output, original, x) < 0.05 < 0.15 < drift(path, original, x)
    assert ([change.kind for change in report.repair.changes], ops(output)) == (["per-channel"], ops(path))
