import numpy as np
import pytest

import bndiag
from bndiag.rules import RULES, _module, manual_entry
from tests.graphs import Graph, chain, images, make_constant
from tests.reading import alarms, findings, only, scanned


@pytest.mark.parametrize("name", RULES)
def test_every_rule_has_a_whole_manual_entry(name, cli):
    assert name == _module(name).NAME
    entry, shown = manual_entry(name), cli("explain", name).words
    assert all(part and part in shown for part in (entry.summary, entry.why, entry.example, entry.remedy))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("samples", [1, 32])
def test_healthy_nets_raise_no_alarm(tmp_path, seed, samples):
    assert alarms(scanned(chain(6, seed).save(tmp_path), images(samples, seed))) == []


def test_cancellation_is_an_error_only_over_tolerance(tmp_path):
    path = make_constant(chain(), 1).save(tmp_path)
    assert only(scanned(path, images()), "cancellation").severity == "error"
    assert only(scanned(path, images(), tolerance=0.1), "cancellation").severity == "warning"


def test_cancellation_that_does_not_reach_the_output_is_not_blamed(tmp_path):
    graph = make_constant(chain(), 1)
    graph.weights["conv2.weight"][:, 1] = 0
    assert only(scanned(graph.save(tmp_path), images(), tolerance=1e-12), "cancellation").severity == "warning"


def test_a_static_error_accounts_for_its_nan(tmp_path):
    graph = chain()
    graph.weights["bn1.variance"][0] = -1
    report = scanned(graph.save(tmp_path))
    assert (alarms(report), report.drift.first_non_finite) == ([("negative-variance", "bn1")], "bn1")


def test_inputs_scaled_by_255(tmp_path):
    finding = only(scanned(chain().save(tmp_path), images(1) * 255), "stale-statistics")
    assert (finding.layer, "preprocessing" in finding.remedy) == ("bn0", True)


@pytest.mark.parametrize("factor", [4, 0.2])
@pytest.mark.parametrize("index", range(4))
def test_enough_samples_name_the_stale_layer(tmp_path, index, factor):
    graph = chain(4)
    graph.weights[f"conv{index}.weight"] *= factor
    assert only(scanned(graph.save(tmp_path), images(32), batch_size=5), "stale-statistics").layer == f"bn{index}"


def test_made_up_inputs_say_nothing_about_staleness(tmp_path):
    graph = chain()
    graph.weights["conv0.weight"] *= 100
    assert findings(scanned(graph.save(tmp_path)), "stale-statistics") == []


@pytest.mark.parametrize(
    ("inputs", "precision", "severity"),
    [(None, None, "note"), (images(), None, "note"), (images(), "fp16", "error")],
)
def test_an_activation_beyond_fp16(tmp_path, inputs, precision, severity):
    graph = Graph()
    graph.add("Mul", graph.norm("x"), np.float32(6e4), name="grow")
    report = scanned(graph.save(tmp_path), inputs, precision=precision)
    assert [(finding.rule, finding.layer, finding.severity) for finding in report.findings] == [
        ("precision-overflow", "grow", severity)
    ]


def test_variances_that_were_rescaled_for_fp16_are_not_stale(tmp_path):
    graph = chain()
    graph.weights["conv1.weight"] *= 3000
    report = bndiag.fix(
        graph.calibrate(images(64)).save(tmp_path), tmp_path / "fixed.onnx", images(32), precision="fp16"
    )
    assert ([change.kind for change in report.models[0].repair.changes], alarms(report.models[0])) == (
        ["rescaling"],
        [],
    )
