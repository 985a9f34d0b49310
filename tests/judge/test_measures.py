"""Ruined models that one pooled error lets through, and sound ones beside them. onnxruntime and NumPy judge."""

import re

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType
from PIL import Image

import bndiag
from bndiag import BndiagError
from bndiag.reports.phrases import verdict
from tests.graphs import Graph, run_onnx
from tests.quantizers import quantized
from tests.reading import compared

UINT8 = QuantType.QUInt8
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(256, 16)).astype("f")
WEIGHT = (RANDOM.normal(size=(16, 400)) / 2).astype("f")


def dense(path, weight, bias=0.0, last=None, **options):
    graph = Graph(("n", len(weight)))
    y = graph.add("Gemm", "x", weight.astype("f"), np.broadcast_to(np.float32(bias), weight.shape[1]).copy(), name="y")
    if last:
        graph.add(last, y, name="last", **options)
    model = graph.model()
    model.graph.output[0].type.tensor_type.elem_type = 7 if last == "ArgMax" else 1
    onnx.save(model, path)
    return path


def run(path, x=X):
    return run_onnx(path, {"x": x})[0]


def pooled(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def judged(path, y, x=X, **options):
    """The model against a suspect's output `y`."""
    return compared(path, actual={"x": x, "output": y}, verdict_only=True, **options)


def deciding(report):
    return report.drift.outputs[0].exceeded.name if report.status == "failed" else None


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.05), ("bf16", 0.3)])
def test_one_dead_class(tmp_path, precision, tolerance):
    expected = run(path := dense(tmp_path / "m.onnx", WEIGHT, -10))
    sound = expected.astype("e").astype("f")
    assert judged(path, sound, precision=precision).status == "passed"
    sound[:, 7] = -10
    assert pooled(sound, expected) < tolerance
    report = judged(path, sound, precision=precision)
    assert "class 7" in verdict(report)
    assert report.status == "failed"


@pytest.mark.parametrize("columns", [1, 2, 50])
def test_a_few_samples_of_zeros(tmp_path, columns):
    expected = run(path := dense(tmp_path / "m.onnx", WEIGHT[:, :columns]))
    y = expected * (1 + RANDOM.normal(size=expected.shape) / 300).astype("f")
    assert judged(path, y, precision="bf16").status == "passed"
    y[240:248] = 0
    assert pooled(y, expected) < 0.3
    report = judged(path, y, precision="bf16")
    assert report.status == "failed"
    assert 240 <= report.drift.outputs[0].worst_sample.index < 248


def test_a_small_column_beside_a_large_one(tmp_path):
    expected = run(path := dense(tmp_path / "m.onnx", WEIGHT[:, :2] * [1e3, 1e-2]))
    assert pooled(expected * [1, -1], expected) < 1e-4
    assert judged(path, expected).status == "passed"
    assert judged(path, expected * np.float32([1, -1])).status == "failed"


@pytest.mark.parametrize(("shift", "status"), [(0, "passed"), (2, "failed"), (-2, "failed")])
def test_rare_events(tmp_path, shift, status):
    original, port = (dense(tmp_path / f"{at}.onnx", WEIGHT[:, :1] / 5, -13.5 + at, "Sigmoid") for at in (0.0, shift))
    assert np.abs(run(port) - run(original)).max() < 1e-4
    assert compared(port, X, ref=original).status == status
    exact = 1 / (1 + np.exp(13.5 - X.astype(float) @ (WEIGHT[:, :1] / 5)))
    assert compared(port, ref={"x": X, "output": exact.astype("f")}).status == status


@pytest.mark.parametrize("offsets", [[290], [290, 1000]])
def test_a_regressor_that_has_become_a_constant(tmp_path, offsets):
    original = dense(tmp_path / "m.onnx", 4 * WEIGHT[:, : len(offsets)], np.float32(offsets))
    assert (
        compared(quantized(original, X, weight_type=UINT8, activation_type=UINT8), X, ref=original).status == "passed"
    )
    ruined = quantized(original, X / 100)
    assert pooled(run(ruined), run(original)) < 0.05
    report = compared(ruined, X, ref=original)
    assert (deciding(report) in ("regression", "variation"), report.findings[0].cause) == (True, "clipping")


def noisy(expected, size):
    return (expected + size * np.random.default_rng(1).normal(size=expected.shape)).astype("f")


def test_predictions_that_an_offset_hides(tmp_path):
    expected = run(path := dense(tmp_path / "m.onnx", WEIGHT, -10))
    assert judged(path, noisy(expected, 0.2), tolerance=0.15).status == "passed"
    y = noisy(expected, 0.9)
    report, changed = judged(path, y, tolerance=0.15), np.sum(y.argmax(1) != expected.argmax(1))
    assert report.drift.relative_error == pytest.approx(pooled(y, expected), rel=1e-2)
    assert report.drift.relative_error < 0.15
    assert verdict(report).startswith("FAILED")
    assert f"{changed} of 256 predictions changed" in verdict(report)
    assert judged(path, y, tolerance=1).status == "passed"


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_label_may_flip_at_a_tie_alone(tmp_path, precision):
    weight = WEIGHT[:, :5].copy()
    weight[:, 1] = weight[:, 0] * np.float32(1 + 1e-7)
    path = dense(tmp_path / "m.onnx", weight, last="ArgMax", axis=1, keepdims=0)
    labels, scores = run(path), np.sort(X @ weight, 1)
    tied, clear = np.flatnonzero(labels < 2)[0], np.argsort(scores[:, -2] - scores[:, -1])[:40]
    labels[tied] = 1 - labels[tied]
    report = judged(path, labels, precision=precision)
    assert (report.status, " of 256 labels changed" in verdict(report)) == ("passed", True)
    labels[clear[: 1 if precision == "fp32" else 40]] += 1
    assert judged(path, labels, precision=precision).status == "failed"


def test_a_model_whose_scores_are_all_zero_has_no_ties(tmp_path):
    port = dense(tmp_path / "m.onnx", 0 * WEIGHT[:, :2], last="ArgMax", axis=1, keepdims=0)
    assert compared(port, ref={"x": X, "output": (X[:, 0] > 1).astype(np.int64)}).status == "failed"


def test_an_output_of_zeros_has_no_cosine_similarity(tmp_path):
    path = dense(tmp_path / "m.onnx", WEIGHT[:, :3], -60, "Sigmoid")
    assert bndiag.scan(path, X, device="cpu", backend="torch").models[0].drift.outputs[0].cosine_similarity is None


class TestLabels:
    @pytest.fixture
    def net(self, tmp_path):
        path = dense(tmp_path / "m.onnx", WEIGHT[:, :10] / 40, 1)
        return path, run(path), run(path).argmax(1)

    def test_a_drop_counts_once_the_samples_prove_it(self, net):
        path, expected, labels = net
        order = np.argsort(np.diff(np.sort(expected, 1)[:, -2:])[:, 0])
        for lost, status in ((3, "passed"), (20, "failed")):
            y = expected.copy()
            y[order[:lost], labels[order[:lost]]] -= 0.01
            report = judged(path, y, precision="bf16", labels=labels)
            assert report.status == status
            assert judged(path, y, precision="bf16").status == "passed"
            assert (report.drift.score.model, report.drift.score.reference) == (1 - lost / 256, 1)
        assert judged(path, y, precision="bf16", labels=labels, max_drop=0.2).status == "passed"

    def test_a_metric_gets_the_outputs_and_the_labels(self, net):
        path, expected, _ = net

        def closeness(outputs, labels):
            return -np.abs(outputs - labels).mean()

        y = noisy(expected, 0.005)
        report = judged(path, y, precision="bf16", labels=expected, metric=closeness, max_drop=0.001)
        assert report.drift.score.model == pytest.approx(closeness(y, expected), rel=1e-3)
        assert (report.drift.score.name, deciding(report)) == ("closeness", "score")

    @pytest.mark.parametrize(
        ("options", "words"),
        [
            ({"labels": np.zeros(3)}, "3 labels"),
            ({"labels": np.full(256, 10)}, "not the classes"),
            ({"labels": ["cat"] * 256}, "numbers"),
            ({"metric": "no_such_module:score"}, "failed"),
            ({"metric": lambda outputs, labels: 1 / 0}, "ZeroDivisionError"),
        ],
    )
    def test_bad_ones_are_refused(self, net, options, words):
        with pytest.raises(BndiagError, match=words):
            judged(net[0], net[1], **options)

    def test_class_folders_give_their_own(self, tmp_path, cli):
        graph = Graph(("n", 3, 4, 4))
        graph.add("Flatten", graph.add("GlobalAveragePool", "x"))
        original = graph.save(tmp_path / "original.onnx")
        graph.add("Gather", graph.nodes[-1].output[0], np.array([0, 2, 1]), axis=1)
        for channel, name in enumerate(("a-red", "b-green", "c-blue")):
            (tmp_path / "photos" / name).mkdir(parents=True)
            for level in range(200, 204):
                colour = tuple(level * (at == channel) for at in range(3))
                Image.new("RGB", (4, 4), colour).save(tmp_path / "photos" / name / f"{level}.png")
        result = cli("compare", graph.save(tmp_path / "port.onnx"), "--ref", original, "--input", tmp_path / "photos")
        assert "accuracy 33.3% against 100.0% on 12 samples" in result.words
        assert "8 of 12 predictions changed" in result.words
        assert re.search(r"worstin[^;]*/(b-green|c-blue)/20\d\.png", "".join(result.out.split()))
