"""Batch norms that a file writes out as arithmetic."""

import numpy as np
import pytest
import torch

import bndiag
from tests.folds import FORMS, LAYERS, Net, X, write_out
from tests.graphs import Graph, run_onnx
from tests.nets import FrozenBatchNorm2d, batch, small_net
from tests.reading import alarms, causes, compared, findings, layer, only, scanned

NET = Net()


def distance(path, graph):
    expected = graph.run(X)[0]
    return np.linalg.norm(run_onnx(path, {"x": X})[0] - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("form", FORMS)
def test_every_order_is_a_layer_in_both_layouts(form, tmp_path):
    report = scanned(NET.written_out(form).save(tmp_path), X, exact=True)
    assert (sorted(layer.name for layer in report.layers), alarms(report), report.skipped) == (sorted(LAYERS), [], ())
    for norm in report.layers:
        assert (norm.epsilon, norm.min_variance) == (
            pytest.approx(1e-3),
            NET.norms[norm.name[:-3]]["variance"].min(),
        )
        assert (norm.input_source, norm.mpmath_checked, norm.local_error < 1e-6) == ("run", norm.elements, True)
    assert report.drift.explained == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["depthwise", "alone"])
def test_faults_are_found_and_repaired_in_place(form, name, tmp_path):
    swapped = {"mean": NET.norms["dense"]["bias"], "bias": NET.norms["dense"]["mean"]}
    path = NET.written_out(form, **{name: {"epsilon": 1e-5}}, dense=swapped).save(tmp_path)
    assert sorted(causes(compared(path, ref=NET.dump()))) == [
        ("epsilon-mismatch", f"{name}_bn", "epsilon"),
        ("parameter-mismatch", "dense_bn", "swapped"),
    ]
    report = bndiag.fix(path, tmp_path / "fixed.onnx", X, ref=NET.original(tmp_path), device="cpu").models[0]
    assert (report.status, len(report.layers), distance(tmp_path / "fixed.onnx", NET.kept()) < 1e-5) == (
        "passed",
        6,
        True,
    )


@pytest.mark.parametrize("name", ["dense", "alone"])
def test_only_a_form_that_cancels_is_blamed_and_centred(name, tmp_path):
    net, step = Net(), "dense" if name == "dense" else "depthwise"
    net.filters[step][1], net.biases[step][1] = 0, 30000.7
    net.norms[step]["mean"][1], net.norms[step]["variance"][1] = 30000.7, 0
    net.norms[name]["bias"][1] = 0.3
    if name == "alone":
        net.norms[step]["bias"][1] = net.norms[name]["mean"][1] = 30000.7
        net.norms[step]["mean"][1] = net.biases[step][1] = net.norms[name]["variance"][1] = 0
    assert findings(scanned(net.written_out("divide").save(tmp_path), X), "cancellation") == []
    path = net.written_out("shift").save(tmp_path)
    finding = only(scanned(path, X), "cancellation")
    assert (finding.severity, finding.layer, finding.channels) == ("error", f"{name}_bn", (1,))
    report = bndiag.fix(path, tmp_path / "fixed.onnx", X, device="cpu").models[0]
    assert (report.status, len(report.layers)) == ("passed", 6)
    assert (
        distance(tmp_path / "fixed.onnx", net.written_out("divide")) < 1e-5 < distance(path, net.written_out("divide"))
    )


def test_stale_statistics_are_seen_and_estimated_again_channel_last(tmp_path):
    path = NET.written_out("shift", alone={"mean": NET.norms["alone"]["mean"] + 50}).save(tmp_path)
    assert findings(scanned(path, X), "stale-statistics")[0].layer == "alone_bn"
    report = bndiag.fix(path, tmp_path / "fixed.onnx", X, recalibrate=True, device="cpu").models[0]
    assert ([change.layer for change in report.repair.changes], findings(report, "stale-statistics")) == (
        ["alone_bn"],
        [],
    )


@pytest.mark.parametrize("options", [{"optimize": False}, {"dynamo": False, "do_constant_folding": False}])
def test_frozen_layers_as_torch_exports_them(options, tmp_path):
    net = small_net(FrozenBatchNorm2d)
    torch.onnx.export(net, (batch(),), tmp_path / "net.onnx", **options)
    report = scanned(tmp_path / "net.onnx", batch())
    assert sorted(layer.min_variance for layer in report.layers) == sorted(
        net[at].running_var.min().item() for at in (1, 4)
    )
    if "dynamo" in options:
        assert layer(report, "/4").epsilon == pytest.approx(1e-3)


def test_other_arithmetic_is_no_batch_norm(tmp_path):
    vector = np.float32([0.5, 1, 2, 3]).reshape(4, 1, 1)
    graph = Graph()
    x = graph.add("Div", graph.add("Sub", "x", vector), graph.add("Sqrt", vector))  # standardised inputs
    x = graph.add("Mul", graph.add("Relu", x), graph.add("Sqrt", graph.add("Add", vector, np.float32(1e-3))))
    outside = graph.add("Add", graph.add("Sqrt", vector), np.float32(1e-3))
    graph.add(
        "Add",
        graph.add("Mul", graph.add("Div", graph.add("Sub", graph.add("Relu", x), vector), outside), vector),
        vector,
    )
    assert scanned(graph.save(tmp_path)).layers == ()


def test_a_layer_that_broadcasts_its_input(tmp_path):
    graph = Graph(("n", 1, 6, 6))
    write_out(
        graph,
        "x",
        "bn",
        {key: np.reshape(each, (-1, 1, 1)) for key, each in NET.norms["stem"].items()} | {"epsilon": 1e-3},
        "divide",
    )
    (found,) = scanned(graph.save(tmp_path), X[:, :1]).layers
    assert (found.channel_count, found.local_error < 1e-6) == (8, True)


@pytest.mark.gpu
def test_written_out_layers_on_a_gpu(tmp_path):
    path = NET.written_out("shift", alone={"epsilon": 1e-5}).save(tmp_path)
    assert causes(compared(path, ref=NET.dump(), device="cuda")) == [("epsilon-mismatch", "alone_bn", "epsilon")]
