"""The short cuts for two graphs that pair node for node. Each must find what the long way finds."""

import numpy as np
import onnx
import pytest
from onnx import helper

from bndiag.sides.matching.matcher import Matcher
from tests.graphs import chain, images, make_constant
from tests.reading import alarms, causes, compared

X = images(4)
NOT_RUN = "the reference has the same graph and weights, so it was not run again"


def the_long_way(path, reference, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("bndiag.formats.onnx.likeness.likeness", lambda *_: None)
        return compared(path, X, ref=reference)


def epsilon(graph):
    graph.nodes[5].attribute.append(helper.make_attribute("epsilon", 0.05))


def variance(graph):
    graph.weights["bn2.variance"][1] *= 2


def transposed(graph):
    graph.weights["conv1.weight"] = graph.weights["conv1.weight"].swapaxes(2, 3).copy()


def one_bit(graph):
    graph.weights["head.weight"].flat[0] = np.nextafter(graph.weights["head.weight"].flat[0], np.float32(9))


def mean_moved(graph):
    graph.weights["conv1.bias"] -= graph.weights["bn1.mean"]
    graph.weights["bn1.mean"][:] = 0


def rewired(graph):
    graph.nodes[7].input[0] = "x"


def renamed(graph):
    epsilon(graph)
    for node in graph.nodes[:-1]:
        node.output[0] += "_"
    for node in graph.nodes:
        node.name, node.input[:] = f"{node.name}_", [each.replace("_out", "_out_") for each in node.input]


@pytest.mark.parametrize(
    ("change", "is_paired"),
    [
        (epsilon, True),
        (variance, True),
        (transposed, True),
        (renamed, True),
        (one_bit, False),
        (mean_moved, False),
        (rewired, False),
    ],
)
def test_the_short_cut_finds_the_same(tmp_path, monkeypatch, change, is_paired):
    change(other := chain(residual=True))
    path, reference, known = chain(residual=True).save(tmp_path), other.save(tmp_path / "other.onnx"), []
    expected, match = the_long_way(path, reference, monkeypatch), Matcher.match
    monkeypatch.setattr(Matcher, "match", lambda matcher: known.append(matcher._are_known) or match(matcher))
    report = compared(path, X, ref=reference)
    assert (report.status, alarms(report), report.drift.relative_error) == (
        expected.status,
        alarms(expected),
        expected.drift.relative_error,
    )
    assert (NOT_RUN in report.run.assumptions, known[0]) == (False, is_paired)


@pytest.mark.parametrize("is_faulty", [False, True])
def test_an_identical_reference_is_not_run_but_the_model_is_still_judged(tmp_path, monkeypatch, is_faulty):
    graph = make_constant(chain(), 1) if is_faulty else chain()
    path, reference = graph.save(tmp_path), tmp_path / "other.onnx"
    graph.save(reference, save_as_external_data=True, location="weights", size_threshold=0)
    expected = the_long_way(path, reference, monkeypatch)
    report = compared(path, X, ref=reference)
    assert (report.status, causes(report), NOT_RUN in report.run.assumptions) == (
        expected.status,
        causes(expected),
        True,
    )
    (short,), (long,) = report.comparisons, expected.comparisons
    assert ([each.model for each in short.pairs], short.coverage) == (
        [each.model for each in long.pairs],
        long.coverage,
    )
    assert [each.local_error for each in report.trace] == [each.local_error for each in expected.trace]
    assert NOT_RUN not in compared(path, X, ref=reference, precision="fp16").run.assumptions


@pytest.mark.parametrize("place", ["output", "attribute"])
def test_no_stored_tensor_goes_unseen(tmp_path, place):
    paths = []
    for value in (1, 5):
        graph, stored = chain(), np.full(1, value, np.float32)
        if place == "output":
            second = graph.constant(stored, "anchors")
        else:
            second = graph.add("ConstantOfShape", graph.add("Shape", "x"), value=onnx.numpy_helper.from_array(stored))
        (folder := tmp_path / str(value)).mkdir()
        outside = {"save_as_external_data": True, "location": "data", "size_threshold": 0, "convert_attribute": True}
        paths.append(graph.save(folder, "head_out", second, **outside))
    assert compared(paths[0], X, ref=paths[1]).status == "failed"


def test_the_same_file_with_other_weights_beside_it_is_not_identical(tmp_path):
    for name, seed in (("a", 0), ("b", 1)):
        (tmp_path / name).mkdir()
        chain(seed=seed).save(tmp_path / name, save_as_external_data=True, location="weights", size_threshold=0)
    paths = [tmp_path / each / "model.onnx" for each in "ab"]
    assert onnx.load(paths[0], load_external_data=False) == onnx.load(paths[1], load_external_data=False)
    assert compared(paths[0], X, ref=paths[1]).status == "failed"
