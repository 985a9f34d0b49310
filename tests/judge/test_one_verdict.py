"""Scan, gate and compare judge the same outputs in the same way, and no explanation changes their verdict."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import register_pytree_node

import bndiag
from bndiag import BndiagError
from tests.graphs import chain, images, make_constant, run_onnx
from tests.nets import Wrapped, batch
from tests.reading import compared, scanned

X = images(4)


def test_small_scores_beside_large_boxes_fail_in_the_gate_as_in_a_comparison(tmp_path):
    graph = make_constant(chain(), 1)
    scores, boxes = graph.nodes[-1].output[0], graph.add("Mul", graph.add("Abs", "x"), np.float32(1e5))
    graph.add("Concat", boxes, scores, axis=1)
    path, alone = graph.save(tmp_path), scanned(make_constant(chain(), 1).save(tmp_path / "scores.onnx"), X)
    assert alone.drift.relative_error > alone.run.tolerance
    (report,) = bndiag.gate(path, X, device="cpu").models
    assert report.status == "failed"
    assert report.drift.relative_error == pytest.approx(alone.drift.relative_error, rel=0.1)


EXPLAINERS = [
    "bndiag.explain.explainer.Explainer.explain",
    "bndiag.explain.knowledge.Knowledge.__init__",
    "bndiag.explain.comparison.with_original",
    "bndiag.explain.rounding.layer_checks.LayerChecks.add_run",
    "bndiag.explain.rounding.trace.Trace.__init__",
    "bndiag.explain.rounding.measure.conclude",
    "bndiag.explain.rounding.measure.with_reruns",
    "bndiag.explain.statistics.gap.Gap.__init__",
    "bndiag.explain.diff.differ.Differ.explain",
    "bndiag.sides.matching.matcher.Matcher.match",
]


def verdict(report):
    drifts = {output.name: output.relative_error for output in report.drift.outputs}
    return report.drift.differs(report.run.tolerance), drifts, report.run.tolerance, report.coverage.not_compared


@pytest.mark.parametrize("side", ["none", "model", "arrays", pytest.param("text", marks=pytest.mark.slow)])
@pytest.mark.parametrize("epsilon", [1e-5, 1e-2])
def test_when_every_explainer_raises_the_verdict_is_as_it_was(tmp_path, monkeypatch, side, epsilon):
    path, original = chain(epsilon=epsilon).save(tmp_path), chain().save(tmp_path / "original.onnx")
    (y,) = run_onnx(original, {"x": X})
    np.savetxt(tmp_path / "y.txt", y.ravel(), fmt="%.3f")
    ref = {"none": None, "model": original, "arrays": {"y": y}, "text": tmp_path / "y.txt"}[side]
    (expected,) = bndiag.gate(path, X, ref=ref, device="cpu").models
    monkeypatch.delenv("BNDIAG_DEBUG", raising=False)
    for explainer in EXPLAINERS:
        monkeypatch.setattr(explainer, lambda *_: 1 / 0)
    (report,) = bndiag.gate(path, X, ref=ref, device="cpu").models
    assert "explanation" in {skipped.kind for skipped in report.skipped}
    assert verdict(report) == verdict(expected)
    assert (report.run.tolerance > 1e-4) == (side == "text")


def test_verdict_only_gives_the_same_verdict_and_no_cause(tmp_path):
    path, original = chain(epsilon=1e-2).save(tmp_path), chain().save(tmp_path / "original.onnx")
    full, short = (compared(path, X, ref=original, verdict_only=only) for only in (False, True))
    assert (short.status, verdict(short)) == ("failed", verdict(full))
    assert ["epsilon-mismatch" in {finding.rule for finding in each.findings} for each in (full, short)] == [
        True,
        False,
    ]


class Cache:
    def __init__(self, keys):
        self.keys = keys


def with_cache(factor, kind):
    return Wrapped(lambda net, x: {"logits": net.head(net.bn(net.conv(x))), "cache": kind(factor * net.conv(x))})


def test_the_tensors_in_a_type_that_pytree_knows_are_compared():
    kind = type("RegisteredCache", (Cache,), {})
    register_pytree_node(kind, lambda cache: ([cache.keys], None), lambda leaves, _: kind(*leaves))
    statuses = [compared(with_cache(factor, kind), batch(), ref=with_cache(1, kind)).status for factor in (1, 5)]
    assert statuses == ["passed", "failed"]


class Layers(Cache):
    def __len__(self):
        return 1

    def __iter__(self):
        yield self.keys, None


def test_the_tensors_in_any_container_are_compared():
    statuses = [compared(with_cache(factor, Layers), batch(), ref=with_cache(1, Layers)).status for factor in (1, 5)]
    assert statuses == ["passed", "failed"]


def test_an_output_that_cannot_be_read_is_not_compared():
    module, reference = with_cache(5, Cache), with_cache(1, Cache)
    with pytest.raises(BndiagError, match="cache could not be compared"):
        compared(module, batch(), ref=reference)
    assert compared(module, batch(), ref=reference, outputs=["output.logits"]).status == "passed"


def by_size(factor):
    """Right only for one sample, unless the factor is 1."""
    return Wrapped(lambda net, x: net.head(net.bn(net.conv(x))) * (factor if len(x) > 1 else 1))


@pytest.mark.parametrize("shapes", [["1x3x8x8", "7x3x8x8"], ["7x3x8x8", "1x3x8x8"]])
def test_every_shape_is_checked(shapes):
    assert compared(by_size(2), ref=by_size(1), shape="1x3x8x8", vary=False).status == "passed"
    report = compared(by_size(2), ref=by_size(1), shape=shapes)
    assert (report.status, report.run.samples) == ("failed", 8)
    assert scanned(by_size(1), shape=shapes).run.samples == 8


def test_the_command_line_runs_at_every_shape(tmp_path, cli):
    result = cli("scan", chain().save(tmp_path), "--shape", "1x4x6x6", "--shape", "x=7x4x6x6", "--format", "json")
    assert result.json["models"][0]["run"]["inputs"].endswith("x 1x4x6x6; x 7x4x6x6")


def detector(threshold):
    graph = chain()
    scores = graph.add("Reshape", graph.nodes[-1].output[0], np.int64([-1]))
    graph.add("Compress", scores, graph.add("Greater", scores, np.float32(threshold)))
    return graph


def test_outputs_of_varying_length_are_compared_over_several_batches(tmp_path, cli):
    x, path = images(6), detector(0).save(tmp_path)
    np.save(tmp_path / "x.npy", x)
    assert cli("dump", path, "--input", tmp_path / "x.npy", "--batch-size", 2, "-o", tmp_path / "d.npz").status == 0
    other = detector(0.5).save(tmp_path / "other.onnx")
    for ref in (path, {"y": run_onnx(path, {"x": x})[0]}, tmp_path / "d.npz"):
        assert [compared(each, x, ref=ref, batch_size=2).status for each in (path, other)] == ["passed", "failed"]


def test_an_onnx_file_can_be_the_suspect(tmp_path):
    path, suspect = chain().save(tmp_path), chain(epsilon=1e-2).save(tmp_path / "suspect.onnx")
    assert compared(path, X, actual=path).status == "passed"
    report, (own,), (theirs,) = compared(path, X, actual=suspect), run_onnx(path, {"x": X}), run_onnx(suspect, {"x": X})
    assert report.drift.relative_error == pytest.approx(np.linalg.norm(theirs - own) / np.linalg.norm(own), rel=0.05)
    assert "epsilon-mismatch" in {finding.rule for finding in report.findings}


def test_a_reference_has_its_own_precision_and_backend(tmp_path):
    module, x = Wrapped(lambda net, x: net.head(net.bn(net.conv(x)))), batch()
    report = compared(module, x, ref=module, ref_precision="bf16")
    with torch.no_grad():
        own, narrow = module(x), Wrapped(module.function).bfloat16()(x.bfloat16()).float()
    assert report.status == "passed"
    assert report.drift.relative_error == pytest.approx(float((own - narrow).norm() / narrow.norm()), rel=0.2)
    path = chain().save(tmp_path)
    assert 0 < compared(path, X, ref=path, backend="onnxruntime", ref_backend="torch").drift.relative_error < 1e-5
