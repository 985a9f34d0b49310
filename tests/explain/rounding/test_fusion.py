"""Faults that exist only in the optimised run."""

import math

import numpy as np
import pytest

import bndiag
from tests.graphs import Graph, chain, images, with_epsilon
from tests.reading import alarms, causes, compared, findings, only, scanned
from tests.runtimes.vendors import Sound, fusing, use

X = images(4)
RULE = "optimization-error"


@pytest.mark.parametrize(
    "group", [("conv0", "bn0"), ("conv17", "bn17", "relu17"), ("bn30", "relu30", "add30"), ("add39", "head")]
)
def test_the_fused_group_is_named_in_few_runs(tmp_path, monkeypatch, group):
    graph = chain(40, residual=True)
    (report,) = bndiag.gate(graph.save(tmp_path), X, **use(monkeypatch, fusing(group))).models
    assert (report.status, causes(report)) == ("failed", [(RULE, group[0], "fusion")])
    assert only(report, RULE).steps == group
    assert len(Sound.optimized_runs) <= math.log2(len(graph.nodes)) + 10
    (rerun,) = report.drift.reruns
    assert rerun.drift_before == pytest.approx(report.drift.relative_error, rel=1e-3)
    cured = graph.save(tmp_path / "cured.onnx", "head_out", rerun.setting)
    assert bndiag.gate(cured, X, backend="vendor").models[0].status == "passed"


def test_the_drift_is_the_planted_one(tmp_path, monkeypatch):
    report = scanned(chain().save(tmp_path), X, **use(monkeypatch, fusing(("relu2", "head"), factor=1.02)))
    assert report.drift.reruns[0].drift_before == pytest.approx(0.02, rel=1e-3)


def test_several_groups_are_named_and_the_rest_is_announced(tmp_path, monkeypatch):
    path, groups = chain(6).save(tmp_path), [(f"conv{each}", f"bn{each}") for each in range(6)]
    report = scanned(path, X, **use(monkeypatch, fusing(groups[1], groups[4])))
    assert sorted(finding.steps for finding in findings(report, RULE)) == [groups[1], groups[4]]
    assert "more such groups" not in report.drift.summary
    report = scanned(path, X, **use(monkeypatch, fusing(*groups)))
    named = {finding.steps for finding in findings(report, RULE)}
    assert (len(named), named <= set(groups), "more such groups" in report.drift.summary) == (3, True, True)


def test_a_fusion_that_gives_nan_is_named(tmp_path, monkeypatch):
    report = scanned(chain().save(tmp_path), X, **use(monkeypatch, fusing(("relu2", "head"), factor=np.nan)))
    assert only(report, RULE).steps == ("relu2", "head")


def test_a_fusion_with_the_softmax_is_found_although_its_logits_are_judged(tmp_path, monkeypatch):
    graph = chain()
    graph.add("Softmax", "head_out", name="softmax", axis=1)
    report = scanned(graph.save(tmp_path), X, **use(monkeypatch, fusing(("head", "softmax"))))
    assert only(report, RULE).steps == ("head", "softmax")


def test_a_kernel_that_no_output_switches_off_is_named_by_its_own_error(tmp_path, monkeypatch):
    report = scanned(chain().save(tmp_path), X, **use(monkeypatch, fusing(("conv1",))))
    assert (causes(report), only(report, RULE).steps) == ([(RULE, "conv1", "kernel")], ("conv1",))


def test_only_the_batch_that_shows_it_is_searched(tmp_path, monkeypatch):
    graph = Graph()
    graph.add("Add", graph.add("Relu", graph.norm("x"), name="relu"), np.float32(1), name="shift")
    x = np.concatenate([np.full_like(X, -50), X, np.full_like(X, -50)])
    report = scanned(graph.save(tmp_path), x, batch_size=4, **use(monkeypatch, fusing(("bn", "relu"))))
    assert only(report, RULE).steps == ("bn", "relu")


def test_it_is_named_beside_a_mistake_in_the_model(tmp_path, monkeypatch):
    path, reference = chain().save(tmp_path), with_epsilon(chain(), 0.05).save(tmp_path / "reference.onnx")
    report = compared(path, X, ref=reference, **use(monkeypatch, fusing(("conv1", "bn1"))))
    assert {rule for rule, _, _ in causes(report)} == {"epsilon-mismatch", RULE}
    report = compared(path, X, ref=path, **use(monkeypatch, fusing(("conv1", "bn1"))))
    assert causes(report) == [(RULE, "conv1", "fusion")]


def test_a_dump_has_the_deployed_outputs(tmp_path, monkeypatch, cli):
    graph = chain()
    use(monkeypatch, fusing(("relu2", "head")))
    assert cli("dump", graph.save(tmp_path), "--backend", "vendor", "-o", tmp_path / "dump.npz").status == 0
    dump = np.load(tmp_path / "dump.npz")
    np.testing.assert_allclose(dump["head_out"], 1.05 * graph.run(dump["x"])[0], 1e-5, 1e-6)


def test_within_tolerance_it_is_a_note_and_a_sound_runtime_is_not_searched(tmp_path, monkeypatch):
    path = chain().save(tmp_path)
    report = scanned(path, X, tolerance=0.5, **use(monkeypatch, fusing(("conv1", "bn1"))))
    assert (alarms(report), only(report, RULE).severity) == ([], "note")
    report = scanned(path, X, vary=False, **use(monkeypatch, Sound))
    assert (report.findings, report.drift.reruns, Sound.optimized_runs) == ((), (), [1])


def test_it_is_found_where_torch_stands_in_for_the_layout(tmp_path, monkeypatch):
    path = chain().save(tmp_path)
    report = scanned(path, X, layout="channels-last", **use(monkeypatch, fusing(("conv1", "bn1"))))
    assert (causes(report), "torch" in only(report, RULE).message) == ([(RULE, "conv1", "fusion")], False)
    assert alarms(scanned(path, X, layout="channels-last", **use(monkeypatch, Sound))) == []
