"""Runtimes that other packages add, their precision, and the other layout."""

import tomllib

import numpy as np
import onnx
import pytest

import bndiag
from tests.docs import ROOT, blocks
from tests.graphs import chain, images, make_constant
from tests.nets import batch, small_net
from tests.reading import alarms, causes, compared, layer, only, scanned, skipped_text
from tests.runtimes.vendors import Failing, Narrowing, WrongInRows, use

X = images(4)


@pytest.fixture
def installed_example(tmp_path, monkeypatch):
    """The manual's class and entry point, as pip would leave them."""
    page, site = ROOT / "docs/runtimes.md", tmp_path / "site"
    ((group, points),) = tomllib.loads(blocks(page, "toml")[0])["project"]["entry-points"].items()
    (info := site / "my_runtime-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-runtime\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in points.items()))
    (site / "my_runtime.py").write_text(blocks(page, "python")[0])
    monkeypatch.syspath_prepend(site)


def test_the_manuals_runtime_is_found_and_measured(tmp_path, installed_example, cli):
    result = cli("gate", chain().save(tmp_path), "--backend", "evaluator", "--strict", "--format", "json")
    run = result.model["run"]
    assert (result.status, run["backend"], run["versions"]["evaluator"]) == (0, "evaluator", onnx.__version__)
    assert all(0 < layer["local_error"] < 1e-6 and len(layer["layouts"]) == 2 for layer in result.model["layers"])
    assert result.model["drift"]["explained"] == pytest.approx(1, abs=0.05)


def test_the_manuals_runtime_is_probed(installed_example):
    probes = bndiag.probe(backend="evaluator").probes
    plain = [probe for probe in probes if (probe.name, probe.dtype, probe.mode) == ("matrix", "float32", "inference")]
    assert {each.status for each in plain if each.direction == "forward"} == {"pass"}


def test_a_backend_that_is_unknown_or_fails_is_no_pass(tmp_path, monkeypatch, cli):
    path = chain().save(tmp_path)
    cli("gate", path, "--backend", "npu").assert_refused("--backend", "openvino")
    use(monkeypatch, Failing)
    result = cli("gate", path, "--backend", "vendor")
    assert (result.status, "the driver is too old" in result.err + result.words) == (2, True)
    with pytest.raises(bndiag.BndiagError, match="only ONNX models"):
        bndiag.scan(small_net(), batch(), backend="vendor")


def test_a_precision_that_the_runtime_chose_is_named_as_the_cause(tmp_path, monkeypatch):
    path, options = chain().save(tmp_path), use(monkeypatch, Narrowing)
    (report,) = bndiag.gate(path, X, **options).models
    assert (report.status, report.run.precision, report.run.tolerance) == ("failed", "bf16", 1e-4)
    assert alarms(report) == [("runtime-precision", None)]
    (rerun,) = report.drift.reruns
    assert rerun.drift_after < 1e-6 < 1e-3 < rerun.drift_before
    assert causes(compared(path, X, ref=path, **options)) == [("runtime-precision", None, "bf16")]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_precision_that_is_asked_for_is_judged_as_such(tmp_path, monkeypatch, precision):
    (report,) = bndiag.gate(chain().save(tmp_path), X, precision=precision, **use(monkeypatch, Narrowing)).models
    assert (report.status, report.run.backend, report.run.precision) == ("passed", "vendor", precision)
    assert (report.drift.relative_error > 1e-3) == (precision == "bf16")
    assert any("computes in bf16" in note for note in report.run.assumptions) == (precision == "fp32")


def test_the_other_layouts_error_is_followed_to_the_output(tmp_path, monkeypatch):
    graph = chain(1)
    report = scanned(graph.save(tmp_path), X, **use(monkeypatch, WrongInRows))
    assert (alarms(report), report.drift.relative_error < 1e-6) == ([("layout-error", "bn0")], True)
    (sound,) = graph.run(X)
    for name in ("bn0.scale", "bn0.bias"):
        graph.weights[name] = graph.weights[name] * np.float32(1.01)
    expected = np.linalg.norm(graph.run(X)[0] - sound) / np.linalg.norm(sound)
    assert report.drift.reruns[0].drift_after == pytest.approx(expected, rel=1e-3)


def test_a_cancelling_layer_says_it_in_its_own_finding(tmp_path, monkeypatch):
    report = scanned(make_constant(chain(1), 0, value=2).save(tmp_path), X, **use(monkeypatch, WrongInRows))
    assert alarms(report) == [("cancellation", "bn0")]
    assert "with --layout channels-last the drift would be" in only(report, "cancellation").message


def test_a_module_runs_channels_last_and_is_left_as_it_was():
    net, strides = small_net(), []
    net[1].register_forward_pre_hook(lambda _, inputs: strides.append(inputs[0].stride(1)))
    report = scanned(net, batch(), layout="channels-last")
    assert (report.run.layout, set(strides), alarms(report), skipped_text(report)) == ("channels_last", {1}, [], "")
    assert all(parameter.is_contiguous() for parameter in net.parameters())


def test_torch_stands_in_for_channels_last_on_a_cpu(tmp_path):
    report = scanned(make_constant(chain(), 1).save(tmp_path), X, layout="channels-last")
    assert (report.run.backend, "stand in" in report.run.assumptions[0]) == ("torch", True)
    assert (causes(report)[0][:2], layer(report, "bn1").share > 0.9) == (("cancellation", "bn1"), True)
