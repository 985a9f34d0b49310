"""The measures beside the drift, against NumPy on onnxruntime's outputs."""

import numpy as np
import onnxruntime
import pytest

from tests.graphs import Graph
from tests.reading import compared, scanned

X = np.random.default_rng(0).normal(size=(64, 8)).astype("f")
WEIGHT = np.random.default_rng(1).normal(size=(8, 5)).astype("f")


def classifier(path, weight=WEIGHT, name="head", softmax=False):
    graph = Graph(shape=("n", 8))
    scores = graph.add("MatMul", "x", weight, name=name)
    if softmax:
        graph.add("Softmax", scores, name="softmax")
    return graph.save(path)


def run(path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {"x": X})[0].astype(float)


def cosine(a, b):
    return np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.mark.parametrize("softmax", [False, True])
def test_a_comparison_adds_them_up_over_its_batches(tmp_path, softmax):
    port = classifier(tmp_path / "port.onnx", WEIGHT + np.float32(0.5) * WEIGHT[::-1], softmax=softmax)
    original = classifier(tmp_path / "original.onnx", softmax=softmax)
    actual, expected = run(port), run(original)
    (output,) = compared(port, X, ref=original, batch_size=24).drift.outputs
    assert 0 < output.top1_agreement == np.mean(actual.argmax(1) == expected.argmax(1)) < 1
    assert output.cosine_similarity == pytest.approx(cosine(actual, expected), abs=1e-6)
    assert output.max_abs_error == pytest.approx(np.abs(actual - expected).max(), abs=1e-5)


def test_a_scan_measures_them_against_float64(tmp_path):
    graph = Graph(shape=("n", 8))
    large = np.float32(2**23)  # float32 keeps little or nothing of a fraction beside it
    graph.add("Sub", graph.add("Add", "x", large), large)
    path = graph.save(tmp_path)
    actual = run(path)
    (output,) = scanned(path, X, batch_size=24).drift.outputs
    assert 0 < output.top1_agreement == np.mean(actual.argmax(1) == X.argmax(1)) < 1
    assert output.cosine_similarity == pytest.approx(cosine(actual, X.astype(float)), abs=1e-9)


def test_only_class_scores_have_a_top_1_agreement(tmp_path):
    feature_maps = Graph()
    feature_maps.conv("x")
    for path in (classifier(tmp_path / "a.onnx", name="embedding"), feature_maps.save(tmp_path / "b.onnx")):
        (output,) = scanned(path).drift.outputs
        assert (output.top1_agreement, output.cosine_similarity) == (None, pytest.approx(1))
