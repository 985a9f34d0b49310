import math

import numpy as np
import pytest
import torch
from onnx import TensorProto

from bndiag import BndiagError
from bndiag.runtimes import batch_norm
from tests.graphs import Graph, chain, images, make_constant
from tests.nets import FrozenBatchNorm2d, batch, small_net
from tests.reading import alarms, layer, only, scanned, skipped_text


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    graph = chain(40, residual=True)
    return graph, graph.save(tmp_path_factory.mktemp("deep"))


def break_kernel(monkeypatch, graph, *indices):
    """The kernel uses epsilon 1e-2 in these layers."""
    real, variances = batch_norm.kernel, [graph.weights[f"bn{index}.variance"] for index in indices]

    def kernel(x, scale, bias, mean, variance, epsilon, training):
        planted = any(np.array_equal(variance.numpy(), each) for each in variances)
        return real(x, scale, bias, mean, variance, epsilon + planted * 0.01 * variance.mean().item(), training)

    monkeypatch.setattr(batch_norm, "kernel", kernel)


@pytest.mark.parametrize("index", [pytest.param(at, marks=[pytest.mark.slow] * bool(at % 3)) for at in range(40)])
def test_an_error_planted_in_any_of_forty_layers_is_ranked_first(deep, monkeypatch, index):
    graph, path = deep
    break_kernel(monkeypatch, graph, index)
    report = scanned(path, images(), backend="torch", tolerance=1e-5)
    assert report.layers[0].id == f"bn{index}"
    assert report.layers[0].share == pytest.approx(1, abs=0.03)
    assert alarms(report) == [("unexplained-drift", f"bn{index}")]
    (substitution,) = report.drift.substitutions
    assert substitution.drift_after < 2e-6 < substitution.drift_before / 10


def test_two_faults_are_confirmed_together(deep, monkeypatch):
    graph, path = deep
    break_kernel(monkeypatch, graph, 30, 31)
    report = scanned(path, images(), backend="torch")
    assert {layer.id for layer in report.layers[:2]} == {"bn30", "bn31"}
    assert set(report.drift.substitutions[-1].layers) == {"bn30", "bn31"}
    assert report.drift.substitutions[-1].drift_after < 2e-6


def test_at_rounding_level_no_culprit_is_named(deep):
    report = scanned(deep[1], images(), tolerance=1e-12)
    assert report.drift.explained == pytest.approx(1, abs=0.02)
    assert (report.drift.substitutions, alarms(report)) == ((), [("rounding-noise", None)])


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_a_constant_channel_is_followed_to_the_output(tmp_path, backend):
    report = scanned(make_constant(chain(4), 1).save(tmp_path), images(), backend=backend, layer="bn1")
    assert (report.layers[0].id, only(report, "cancellation").severity) == ("bn1", "error")
    assert report.drift.summary.startswith("With bn1 computed exactly, the drift falls from")
    path = report.layers[0].path
    assert [step.name for step in path] == ["bn1", "relu1", "conv2", "bn2", "relu2", "conv3", "bn3", "relu3", "head"]
    assert path[1].local_error == 0
    assert math.prod(step.amplification for step in path[1:]) == pytest.approx(
        report.drift.outputs[0].traced_error / path[0].accumulated_error
    )
    assert layer(report, "bn2").local_error < 1e-6 < 1e-5 < layer(report, "bn2").accumulated_error


def test_a_frozen_layer_is_blamed_and_substituted_as_a_whole():
    net = small_net(FrozenBatchNorm2d)
    with torch.no_grad():
        net[3].weight[1], net[3].bias[1], net[4].running_mean[1], net[4].running_var[1] = 0, 9000.7, 9000.7, 0
    report = scanned(net, batch())
    assert alarms(report)[0] == ("cancellation", "4")
    assert report.drift.substitutions[0].drift_after < 1e-6


def test_a_channel_that_magnifies_the_rounding_of_its_input(tmp_path):
    graph = chain()
    graph.weights["conv1.bias"][1] += 3000
    graph.weights["bn1.mean"][1] = np.float16(graph.weights["bn1.mean"][1] + 3000)
    report = scanned(graph.save(tmp_path), images(), precision="fp16")
    assert (report.layers[0].id, only(report, "cancellation").severity) == ("bn1", "error")
    assert report.drift.substitutions[-1].channels == (1,)


def test_drift_is_onnxruntimes_output_against_float64(tmp_path):
    graph, x = Graph(), images()
    graph.add("Mul", graph.norm("x"), np.float32(3))
    scale, bias, mean, variance = (
        graph.weights[f"bn.{key}"].astype(float)[:, None, None] for key in ("scale", "bias", "mean", "variance")
    )
    exact = 3 * ((x - mean) / np.sqrt(variance + float(np.float32(1e-5))) * scale + bias)
    (output,) = scanned(graph.save(tmp_path), x).drift.outputs
    assert output.traced_error == pytest.approx(
        np.linalg.norm(graph.run(x)[0] - exact) / np.linalg.norm(exact), rel=1e-6
    )
    assert output.relative_error == max(output.traced_error, output.deployed_error)


def test_a_healthy_sigmoid_near_zero_has_little_drift(tmp_path):
    graph = Graph()
    graph.add("Identity", graph.add("Sigmoid", graph.add("Sub", graph.norm("x"), np.float32(30))))
    (output,) = scanned(graph.save(tmp_path)).drift.outputs
    assert (output.activation, output.relative_error < 1e-5) == ("sigmoid", True)


def test_a_saturated_softmax_does_not_hide_wrong_logits(tmp_path):
    graph = make_constant(chain(), 2, value=9000.7)
    graph.add("Softmax", graph.add("Add", "head_out", np.float32([30, 0, 0, 0]).reshape(4, 1, 1)), axis=1)
    drift = scanned(graph.save(tmp_path), images()).drift
    assert drift.max_abs_error < 1e-6 < 1e-4 < drift.relative_error


def test_the_first_step_to_make_a_nan_is_named(tmp_path):
    graph = chain()
    graph.weights["conv1.weight"][0, 0, 1, 1] = np.nan
    report = scanned(graph.save(tmp_path))
    assert (report.drift.first_non_finite, report.steps[0].name) == ("conv1", "conv1")
    assert alarms(report) == [("non-finite-output", "conv1")]
    assert math.isnan(report.drift.relative_error)
    assert (report.drift.explained, report.layers[0].share) == (None, None)


def test_an_overflow_that_a_later_step_hides_is_still_blamed(tmp_path):
    graph = Graph()
    large = graph.add("Mul", graph.norm("x"), np.float32(6e4), name="grow")
    graph.add("Tanh", graph.add("Div", large, np.float32(6e4)))
    report = scanned(graph.save(tmp_path), precision="fp16")
    assert (only(report, "precision-overflow").layer, report.steps[0].name) == ("grow", "grow")
    assert report.steps[0].share == pytest.approx(1, abs=0.06)


def test_flipped_levels_of_a_quantiser_keep_the_shares_whole(tmp_path):
    graph = chain()
    graph.add(
        "DequantizeLinear",
        graph.add("QuantizeLinear", "head_out", np.float32(0.02), np.int8(0)),
        np.float32(0.02),
        np.int8(0),
    )
    report = scanned(graph.save(tmp_path), images(8), precision="bf16")
    assert report.drift.shares["flipped indices or levels"] == pytest.approx(1, abs=0.05)


def test_a_flipped_mask_does_not_take_the_blame_for_what_came_before(tmp_path):
    graph = chain()
    graph.add("Where", graph.add("Greater", "head_out", np.float32(0)), "head_out", np.float32(0))
    shares = scanned(graph.save(tmp_path), images(32), precision="bf16").drift.shares
    assert abs(shares["flipped indices or levels"]) < 0.05
    assert sum(shares.values()) == pytest.approx(1, abs=0.05)


def test_scores_that_change_places_are_no_drift(tmp_path):
    graph = chain()
    scores = graph.add("Flatten", "head_out", name="scores")
    graph.add("TopK", scores, [100], outputs=["top", "order"])
    graph.add("GatherElements", graph.add("Flatten", "x"), "order", axis=1)
    drift = scanned(graph.save(tmp_path), images(), precision="bf16").drift
    assert drift.relative_error < 0.03
    assert "scores" in [output.name for output in drift.outputs]


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
@pytest.mark.parametrize("stop", ["NonMaxSuppression", "Mystery"])
def test_an_operator_without_an_exact_form_runs_in_the_runtime_or_gives_a_partial_result(tmp_path, stop, backend):
    graph = make_constant(chain(), 1)
    boxes = graph.add("Reshape", "head_out", [1, -1, 4], name="boxes")
    if stop == "Mystery":
        after = graph.add(stop, boxes, domain="custom")
    else:
        scores = graph.add("Reshape", graph.add("ReduceMax", boxes, axes=[2]), [1, 1, -1])
        after = graph.add("Cast", graph.add(stop, boxes, scores, [5]), to=TensorProto.FLOAT)
    graph.norm(after, "later", channels=3)
    report = scanned(graph.save(tmp_path), backend=backend)
    lost = stop == "Mystery"
    assert (report.run.backend, report.drift.partial, report.layers[0].id) == (backend, lost, "bn1")
    assert stop in (skipped_text(report) if lost else " ".join(report.run.assumptions))
    assert list(report.coverage.not_compared) == ["later_out"] * lost
    assert "boxes" in [output.name for output in report.drift.outputs]
    assert layer(report, "later").input_source == ("statistics" if lost else "run")


def test_outputs_picks_the_tensors_to_judge(tmp_path):
    path = make_constant(chain(), 2).save(tmp_path)
    report = scanned(path, outputs=["relu1_out", "conv0"])
    assert [output.name for output in report.drift.outputs] == ["relu1_out", "conv0"]
    assert (report.drift.relative_error < 1e-6, layer(report, "bn2").share) == (True, 0)
    with pytest.raises(BndiagError, match="head_out"):
        scanned(path, outputs=["nothing"])


def test_a_module_and_its_onnx_export_get_the_same_findings(tmp_path):
    net = small_net()
    with torch.no_grad():
        net[0].weight[1], net[0].bias[1], net[1].running_mean[1], net[1].running_var[1] = 0, 900.7, 900.7, 1e-40
        net[1].bias[1], net[4].running_var[2], net[4].running_var[3] = 0.3, 1e6, 0
    torch.onnx.export(net, (batch(),), tmp_path / "net.onnx", dynamo=False, do_constant_folding=False)
    reports = scanned(net, batch(), tolerance=1), scanned(tmp_path / "net.onnx", batch(), tolerance=1)
    live, exported = (
        sorted((finding.rule, finding.severity, finding.channels) for finding in r.findings) for r in reports
    )
    assert live == exported
    assert {"cancellation", "folded-weight-range", "precision-overflow"} <= {rule for rule, _, _ in live}


def test_errors_that_cancel_name_no_cause(tmp_path):
    report = scanned(make_constant(chain(), 1).save(tmp_path), images(), precision="fp16")
    assert "happen to cancel" in report.drift.summary
    assert "rounding-noise" not in [finding.rule for finding in report.findings]


def test_masked_logits_are_no_drift(tmp_path):
    graph = chain()
    graph.add("Softmax", graph.add("Add", "head_out", np.float32([0, 0, 0, 0, 0, -1e9])))
    assert scanned(graph.save(tmp_path), images(), precision="fp16").drift.relative_error < 5e-3


def test_a_drift_that_stops_before_every_layer_is_not_reported(tmp_path):
    graph = Graph()
    graph.norm(graph.add("Mystery", graph.add("Relu", "x"), domain="custom"))
    assert scanned(graph.save(tmp_path)).drift is None
