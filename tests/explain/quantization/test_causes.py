"""Planted faults in quantised models, alone and together, and the sound models that must not be taken for them."""

import copy
import json

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from onnxruntime.quantization import QuantType
from torch import nn

import bndiag
from tests.explain.quantization.nets import (
    CALIBRATION,
    UNSIGNED,
    Files,
    X,
    drift,
    graph,
    with_dead_input,
    with_huge_gain,
    with_scale,
)
from tests.graphs import Graph, chain, images, make_constant, run_onnx
from tests.quantizers import folded, quantized
from tests.reading import alarms, causes, compared, only, scanned, skipped_text

RULE = "quantization-error"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def files(tmp_path):
    return Files.of(graph(), tmp_path)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["uint8", "operators", "dynamic"])
def test_a_dead_channel_that_sets_a_weights_range_is_traced_to_its_batch_norm(kind, device, tmp_path):
    files = Files.of(with_dead_input(graph()), tmp_path)
    report = compared(files.quantized(kind), X, ref=files.kept, device=device)
    assert causes(report) == [(RULE, "conv2", "channel-range")]
    finding = report.findings[0]
    assert (finding.channels, report.tensors[0].kind) == ((3,), "weight")
    assert "the batch norm bn2 has variance 0 " in finding.message


@pytest.mark.parametrize("kind", ["uint8", "operators"])
def test_the_source_names_the_batch_norm_where_the_reference_is_folded(kind, tmp_path):
    files = Files.of(with_dead_input(graph()), tmp_path)
    path = files.quantized(kind)
    assert "batch norm" not in only(compared(path, X, ref=files.folded), RULE).message
    report = compared(path, X, ref=files.folded, source=files.kept)
    assert causes(report) == [(RULE, "conv2", "channel-range")]
    assert "the batch norm bn2" in report.findings[0].message


def test_a_scan_sees_the_filters_that_were_rounded_away(tmp_path):
    files = Files.of(with_dead_input(graph()), tmp_path)
    assert ("folded-weight-range", "conv2") in alarms(scanned(files.quantized(), static=True))
    assert ("folded-weight-range", "conv2") not in alarms(scanned(files.quantized("per channel"), static=True))


def test_a_channel_that_sets_an_activations_range(tmp_path):
    files = Files.of(with_huge_gain(graph()), tmp_path)
    report = compared(files.quantized("per channel"), X, ref=files.kept)
    assert (causes(report)[0], report.findings[0].channels) == ((RULE, "conv2", "channel-range"), (3,))
    assert "activation relu2_out" in report.findings[0].message


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("factor", "cause"), [(100, "unused-range"), (0.1, "clipping")])
@pytest.mark.parametrize(("kind", "tensor"), [("uint8", "relu2_out"), ("operators", "bn2_out")])
def test_one_wrong_scale_is_one_error(files, kind, tensor, factor, cause, device):
    path = with_scale(files.quantized(kind, extra_options={"QuantizeBias": False}), tensor, factor)
    if kind == "operators":  # its next bias counts in steps of this scale
        model = onnx.load(path)
        node = next(node for node in model.graph.node if node.name == "conv3_quant")
        bias = next(weight for weight in model.graph.initializer if weight.name == node.input[8])
        bias.CopyFrom(numpy_helper.from_array((numpy_helper.to_array(bias) / factor).round().astype("i"), bias.name))
        onnx.save(model, path)
    for report in (compared(path, X, ref=files.folded, device=device), scanned(path, X, device=device)):
        assert causes(report) == [(RULE, "conv2", cause)]
        assert report.drift.explained == pytest.approx(1, abs=0.1)


def test_calibration_that_does_not_cover_the_data(files):
    report = compared(files.quantized(x=CALIBRATION / 5), X, ref=files.folded)
    assert causes(report)[0] == (RULE, "x", "clipping")
    assert "calibration does not cover" in report.findings[0].message
    assert report.tensors[0].clipped == pytest.approx(np.mean(np.abs(X) > np.abs(CALIBRATION).max() / 5), abs=0.03)


def test_a_dequantiser_with_another_scale(files):
    model = onnx.load(path := files.quantized())
    node = next(node for node in model.graph.node if node.name == "relu2_out_DequantizeLinear")
    scale = next(weight for weight in model.graph.initializer if weight.name == node.input[1])
    model.graph.initializer.append(numpy_helper.from_array(numpy_helper.to_array(scale) * np.float32(2), "other"))
    node.input[1] = "other"
    onnx.save(model, path)
    assert causes(compared(path, X, ref=files.folded)) == [(RULE, "conv2", "scales-differ")]


def test_a_fault_that_hides_another(tmp_path):
    files = Files.of(with_dead_input(graph()), tmp_path)
    report = compared(with_scale(files.quantized(), "x", 1000), X, ref=files.kept)
    assert sorted(causes(report)) == [(RULE, "conv2", "channel-range"), (RULE, "x", "unused-range")]


def test_an_error_that_is_spread_names_no_single_tensor(tmp_path):
    net = Graph(("n", 8, 8, 8))
    net.add("Sum", *(net.add("Tanh", net.conv("x", 8)) for _ in range(24)))
    files = Files.of(net, tmp_path)
    path = files.quantized(op_types_to_quantize=["Conv"], extra_options={"DedicatedQDQPair": True})
    report = compared(path, X, ref=files.folded, tolerance=0.01)
    assert [finding[::2] for finding in causes(report)] == [(RULE, "spread")]


@pytest.mark.parametrize("kind", ["uint8", "operators", "dynamic"])
def test_a_porting_mistake_under_quantisation_is_named_as_such(files, kind, tmp_path):
    wrong = graph()
    pool = next(node for node in wrong.nodes if node.name == "pool")
    pool.op_type = "AveragePool"
    report = compared(Files.of(wrong, tmp_path, "wrong").quantized(kind), X, ref=files.kept)
    assert [finding[:2] for finding in causes(report)] == [("pooling-mismatch", "pool")]


def test_a_porting_mistake_beside_a_wrong_scale(files, tmp_path):
    wrong = graph()
    next(node for node in wrong.nodes if node.name == "pool").op_type = "AveragePool"
    path = with_scale(Files.of(wrong, tmp_path, "wrong").quantized(), "relu3_out", 100)
    found = {finding[:2] for finding in causes(compared(path, X, ref=files.kept))}
    assert found == {("pooling-mismatch", "pool"), (RULE, "conv3")}


def test_a_small_mistake_does_not_hide_in_the_tolerance_of_int8(files, tmp_path):
    wrong = graph()
    next(node for node in wrong.nodes if node.name == "bn2").attribute.append(
        onnx.helper.make_attribute("epsilon", 0.05)
    )
    report = compared(Files.of(wrong, tmp_path, "wrong").quantized(), X, ref=files.kept)
    assert report.drift.relative_error < 0.15
    assert [finding[:2] for finding in causes(report)] == [("epsilon-mismatch", "conv2")]


def test_a_relu_that_is_really_missing_is_not_put_back(files, tmp_path):
    wrong = graph()
    next(node for node in wrong.nodes if node.name == "relu2").op_type = "Identity"
    report = compared(Files.of(wrong, tmp_path, "wrong").quantized(), X, ref=files.kept)
    assert [finding[0] for finding in causes(report)] == ["activation-mismatch"]


@pytest.mark.slow
def test_other_weights_are_not_blamed_on_quantisation(files, tmp_path):
    report = compared(Files.of(graph(seed=1), tmp_path, "other").quantized(), X, ref=files.folded)
    assert report.status == "failed"
    assert RULE not in [finding.rule for finding in report.findings]
    assert "has none that rounds to them" in skipped_text(report)


def test_a_dump_leaves_the_weights_out_and_says_so(files, tmp_path):
    dump = {"x": X, "head_out": run_onnx(files.folded, {"x": X})[0]}
    assert alarms(compared(files.quantized(), ref=dump)) == []
    assert causes(compared(with_scale(files.quantized(), "relu3_out", 100), ref=dump)) == [
        (RULE, "conv3", "unused-range")
    ]
    dead = Files.of(with_dead_input(graph()), tmp_path, "dead")
    report = compared(dead.quantized(), ref={"x": X, "head_out": run_onnx(dead.folded, {"x": X})[0]})
    assert "may be the rounding of the 10 weights" in only(report, "unexplained-drift").message


def test_two_quantised_models_are_compared_without_blaming_their_rounding(files, tmp_path):
    first = files.quantized(output=tmp_path / "first.onnx")
    assert alarms(compared(first, X, ref=first)) == []
    report = compared(files.quantized("operators"), X, ref=first)
    assert (report.status, report.run.precision) == ("passed", "int8")
    assert compared(with_scale(files.quantized(), "relu3_out", 100), X, ref=first).status == "failed"


def test_a_quantised_reference_is_one_finding_for_a_float_model(files):
    report = compared(files.folded, X, ref=files.quantized())
    assert [finding[0] for finding in alarms(report)] == ["unexplained-drift"]
    assert "is quantised" in report.findings[0].message


def test_a_module_as_the_reference(tmp_path):
    torch.manual_seed(0)
    blocks = [each for _ in range(3) for each in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU6())]
    net = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(512, 10))
    for _ in range(30):
        net(torch.from_numpy(CALIBRATION))
    torch.onnx.export(net.eval(), (torch.from_numpy(X),), path := tmp_path / "net.onnx", dynamo=False,
                      input_names=["x"], dynamic_axes={"x": {0: "n"}})  # fmt: skip
    report = compared(quantized(path, CALIBRATION, **UNSIGNED), X, ref=net)
    assert (report.status, alarms(report), report.skipped) == ("passed", [], ())
    assert {tensor.module_path for tensor in report.tensors if tensor.kind == "weight"} == {"0", "3", "6", "10"}


def test_scores_that_are_joined_with_boxes_and_rounded_away_fail(tmp_path):
    net = Graph(("n", 8, 8, 8))
    boxes = net.add("Mul", net.conv("x", 8, "boxes"), np.float32(200))
    scores = net.add("Sigmoid", net.add("Sub", net.conv("x", 8, "scores"), np.float32(5)))
    net.add("Concat", boxes, scores, axis=1, name="join")
    files = Files.of(net, tmp_path)
    assert causes(compared(files.quantized(), X, ref=files.kept))[0][:2] == (RULE, "join")


def test_many_classes_do_not_hide_wrong_predictions(tmp_path):
    net = Graph(("n", 8, 8, 8))
    weight = net.random.normal(0, 0.1, (512, 1000)).astype(np.float32)
    net.add("Softmax", net.add("MatMul", net.add("Flatten", net.conv("x", 8)), weight))
    files = Files.of(net, tmp_path)
    assert compared(with_scale(files.quantized(), "x", 100), X, ref=files.kept).status == "failed"


def test_a_baseline_that_recorded_a_comparison_as_fp32_still_holds(files, tmp_path):
    path, options = files.quantized(), {"ref": files.folded, "baseline": tmp_path / "baseline.json", "device": "cpu"}
    bndiag.gate(path, X, update_baseline=True, **options)
    recorded = options["baseline"].read_text()
    options["baseline"].write_text(recorded.replace('"int8"', '"fp32"'))
    assert json.loads(recorded) != json.loads(options["baseline"].read_text())
    (report,) = bndiag.gate(path, X, strict=True, **options).models
    assert report.status == "passed"


def test_the_terminal_shows_the_ranking_and_the_next_command(cli, tmp_path):
    files = Files.of(with_dead_input(graph()), tmp_path)
    np.save(x := tmp_path / "x.npy", X)
    arguments = ("compare", files.quantized(), "--ref", files.kept, "--input", x, "--device", "cpu")
    result = cli(*arguments, "--report", tmp_path / "r.html", "--report", tmp_path / "r.md")
    assert result.status == 1
    for words in ("as deployed and", "conv2 weight uint8/tensor", "next bndiag fix"):
        assert words in result.words
    assert all("uint8/tensor" in (tmp_path / name).read_text() for name in ("r.html", "r.md"))
    assert cli(*arguments, "--layer", "conv1").words.count("uint8/tensor") == 2
    assert cli(*arguments, "--all").words.count("/tensor") == len(cli(*arguments, "--format", "json").model["tensors"])


def test_another_calibration_than_the_quantised_references_is_a_warning(files, tmp_path):
    first = files.quantized(output=tmp_path / "first.onnx")
    report = compared(with_scale(files.quantized(), "relu3_out", 4), X, ref=first)
    assert (RULE, "conv3") in alarms(report)


def with_an_int8_weight(net, name):
    weight = net.weights.pop(name)
    step = np.abs(weight).max() / weight.dtype.type(127)
    net.add("DequantizeLinear", np.round(weight / step).astype(np.int8), step, outputs=[name])
    return net


def test_a_quantised_weight_does_not_hide_a_fault_in_float(tmp_path):
    net = with_an_int8_weight(make_constant(chain(), 1), "head.weight")
    report = scanned(net.save(tmp_path, "head_out"), images(8))
    assert (causes(report)[0][:2], report.run.tolerance) == (("cancellation", "bn1"), 1e-4)
    assert "weights are left out" in skipped_text(report)


def test_an_overflow_in_the_floats_of_a_quantised_model_is_named(tmp_path):
    def net():
        built = Graph(opset=19, dtype=np.float16)
        built.conv(built.add("Mul", built.conv("x"), np.float16(6e4), name="up"), name="head")
        return built

    path, x = with_an_int8_weight(net(), "head.weight").save(tmp_path, "head_out"), images(4) * 4
    for report in (scanned(path, x), compared(path, x, ref=net().save(tmp_path / "float.onnx"))):
        assert ("precision-overflow", "up") in [finding[:2] for finding in causes(report)]


def test_bias_correction_goes_by_the_range_before_a_pool(tmp_path):
    """The pool's result has no quantiser of its own, and a range that calls for a large correction."""
    nets = graph(), graph()
    for net in nets:
        net.weights["bn0.scale"] *= 100
    nets[1].weights["bn2.bias"] += np.float32(0.6)
    original, moved = (Files.of(net, tmp_path, name) for net, name in zip(nets, ("original", "moved"), strict=True))
    model = onnx.load(path := moved.quantized(**UNSIGNED, extra_options={"QuantizeBias": False}))
    nodes = {node.name: node for node in model.graph.node}
    nodes["conv2"].input[0] = nodes["pool"].output[0]
    for each in [node for node in model.graph.node if node.name.startswith("pool_out_")]:
        model.graph.node.remove(each)
    onnx.save(model, path)
    assert any("bias correction" in note for note in compared(path, X, ref=original.folded).run.assumptions)


@pytest.mark.parametrize("quantize_bias", [False, True])
@pytest.mark.parametrize(("shift", "expected"), [(0.01, []), (1, [("weight-mismatch", "conv2")])])
def test_bias_correction_is_no_fault_and_a_wrong_bias_is(files, quantize_bias, shift, expected, tmp_path):
    moved = graph()
    moved.weights["bn2.bias"] += np.linspace(-shift, shift, 8, dtype=np.float32)
    path = Files.of(moved, tmp_path, "moved").quantized(extra_options={"QuantizeBias": quantize_bias})
    report = compared(path, X, ref=files.folded)
    assert alarms(report) == expected
    if not expected:
        assert (report.drift.explained, report.skipped) == (pytest.approx(1, abs=0.1), ())
        bndiag.fix(path, tmp_path / "fixed.onnx", X, ref=files.folded, keep_float=99, device="cpu")
        assert drift(tmp_path / "fixed.onnx", files.folded) < 1e-5


@pytest.mark.parametrize("is_dump", [False, True])
def test_another_function_fails_within_the_tolerance_of_int8(is_dump, tmp_path):
    original, port = graph(), graph()
    port.add("Mul", port.add("Sin", port.nodes[-1].output[0]), np.float32(0.15), name="wobble")
    port.add("Add", original.nodes[-1].output[0], "wobble_out")
    options = {"per_channel": True, "activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
    sound, faulty = (
        quantized(folded(net.model(), tmp_path / f"{name}.onnx"), CALIBRATION, **options)
        for name, net in (("original", original), ("port", port))
    )
    reference = {"x": X, "output": original.run(X)[0]} if is_dump else tmp_path / "original.onnx"
    assert compared(sound, X, ref=reference).status == "passed"
    report = compared(faulty, X, ref=reference)
    assert (report.status, report.drift.relative_error < 0.15) == ("failed", True)


def test_swapped_filters_are_the_cause_and_no_repair_is_claimed(tmp_path):
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 24)).eval(), torch.randn(32, 16)
    port = copy.deepcopy(net)
    port[2].weight.data[[3, 7]] = net[2].weight.data[[7, 3]]
    torch.onnx.export(port, (x,), tmp_path / "port.onnx", input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)
    path = quantized(tmp_path / "port.onnx", x.numpy(), **UNSIGNED)
    (finding,) = (finding for finding in compared(path, x, ref=net).findings if finding.fails)
    assert (finding.rule, "2.weight" in finding.message, "bndiag fix" in finding.remedy) == (
        "weight-mismatch",
        True,
        False,
    )
    with pytest.raises(bndiag.BndiagError, match="bndiag compare says why"):
        bndiag.fix(path, tmp_path / "fixed.onnx", x, ref=net, device="cpu")
