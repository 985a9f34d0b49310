"""The short cut for a reference that is the very same model. It must find what the long way finds."""

import numpy as np
import onnx
import pytest

from tests.graphs import chain, images, make_constant
from tests.reading import causes, compared

X = images(4)
NOT_RUN = "the reference has the same graph and weights, so it was not run again"


def the_long_way(path, reference, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("bndiag.formats.onnx.likeness.are_identical", lambda *_: False)
        return compared(path, X, ref=reference)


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
    assert ([pair.model for pair in short.pairs], short.coverage) == (
        [pair.model for pair in long.pairs],
        long.coverage,
    )
    assert [step.local_error for step in report.trace] == [step.local_error for step in expected.trace]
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
