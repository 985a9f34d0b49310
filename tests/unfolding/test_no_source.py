"""What folded weights show by themselves."""

import numpy as np

import bndiag
from tests.folds import Net, X
from tests.reading import causes, only, scanned


def test_a_healthy_folded_model_shows_nothing_and_asks_for_its_source(tmp_path):
    (finding,) = scanned(Net().folded().save(tmp_path), X).findings
    assert (finding.rule, "--source" in finding.remedy) == ("no-batch-norm", True)


def test_a_dead_channel_leaves_a_large_gain_and_a_large_bias(tmp_path):
    net = Net(epsilon=1e-5)
    net.norms["depthwise"]["variance"][5], net.norms["depthwise"]["mean"][5] = 0, 4
    report = scanned(net.folded().save(tmp_path), static=True)
    for rule in ("dead-channel", "cancellation", "folded-weight-range"):
        assert (only(report, rule).layer, only(report, rule).channels) == ("depthwise", (5,))
    assert "gains far above their neighbours' in 1 step" in only(report, "no-batch-norm").message


def test_what_fp16_cannot_hold_is_an_error_in_fp16(tmp_path):
    net = Net(epsilon=1e-5)
    net.norms["alone"]["variance"][2], net.norms["alone"]["mean"][2] = 0, 900
    path = net.folded().save(tmp_path)
    assert only(scanned(path, static=True), "precision-overflow").severity == "note"
    assert causes(scanned(path, static=True, precision="fp16")) == [("precision-overflow", "alone/mul", "folded")]
    with_source = scanned(path, static=True, precision="fp16", source=net.checkpoint(tmp_path))
    assert causes(with_source) == [("precision-overflow", "alone_bn", "folded")]


def test_the_gate_needs_something_to_check_it_against(cli, tmp_path):
    graph, baseline = Net().folded(), ("--baseline", tmp_path / "baseline.json")
    path = graph.save(tmp_path)
    cli("gate", path).assert_refused("--source")
    cli("gate", path, *baseline, "--update-baseline", "--static").assert_refused("--source")
    assert cli("gate", path, *baseline, "--update-baseline").status == cli("gate", path, *baseline).status == 0
    cli("gate", path, *baseline, "--static").assert_refused("--source")
    cli("gate", graph.save(tmp_path / "other.onnx"), *baseline).assert_refused("--source")
    graph.weights["up.bias"] += np.float32(0.01)
    report = bndiag.gate(graph.save(tmp_path), baseline=baseline[1], device="cpu").models[0]
    assert causes(report) == [("baseline-change", "up", "outputs")]
