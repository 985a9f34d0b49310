"""Every batch is judged, but only those that tell something new are traced."""

import numpy as np
import pytest

from tests.graphs import Graph, chain, images
from tests.reading import alarms, layer, only, scanned

ALIKE = "the steps' errors and shares are those of"


@pytest.fixture
def one_batch_traced(monkeypatch):
    monkeypatch.setattr("bndiag.explain.rounding.scan._ALWAYS_TRACED", 1)


def test_the_verdict_and_the_layers_cover_the_batches_that_are_not_traced(tmp_path, request):
    path, x = chain().save(tmp_path), images(6)
    whole = scanned(path, x, batch_size=2)
    request.getfixturevalue("one_batch_traced")
    short = scanned(path, x, batch_size=2)
    assert [any(ALIKE in note for note in report.run.assumptions) for report in (whole, short)] == [False, True]
    assert (short.drift.relative_error, short.run.elements) == (whole.drift.relative_error, whole.run.elements)
    assert layer(short, "bn1").local_error == layer(whole, "bn1").local_error
    assert short.drift.explained == pytest.approx(1, abs=0.05)


@pytest.mark.usefixtures("one_batch_traced")
def test_a_fault_that_only_the_last_batch_shows_is_blamed(tmp_path):
    graph = Graph(("n", 4, 6, 6))
    gate = graph.add("Relu", graph.add("Sub", graph.add("ReduceMax", "x"), np.float32(50)))
    y = graph.add("Add", graph.norm("x", "bn0", 4), offset := graph.add("Mul", gate, np.float32(1e6)), name="lossy")
    graph.add("Sub", y, offset)
    x = images(6)
    x[-1, 0, 0, 0] = 60
    report = scanned(graph.save(tmp_path), x, batch_size=2)
    assert report.drift.relative_error > report.run.tolerance
    assert (report.steps[0].name, report.steps[0].share) == ("lossy", pytest.approx(1, abs=0.05))


@pytest.mark.usefixtures("one_batch_traced")
def test_an_overflow_that_only_the_last_batch_has_and_hides_is_found(tmp_path):
    graph = Graph(("n", 4, 6, 6))
    graph.add("Tanh", graph.add("Mul", graph.norm("x", "bn0", 4), np.float32(1e3), name="wide"))
    path, x = graph.save(tmp_path), images(6)
    assert not alarms(scanned(path, x, batch_size=2, precision="fp16"))
    x[-1, 0, 0, 0] = 1e3
    assert only(scanned(path, x, batch_size=2, precision="fp16"), "precision-overflow").layer == "wide"


def test_a_step_can_be_named_where_nothing_is_explained(tmp_path):
    assert scanned(chain().save(tmp_path), verdict_only=True, layer="conv0").step_path[0].name == "conv0"


@pytest.mark.usefixtures("one_batch_traced")
def test_a_batch_that_breaks_a_limit_is_traced(tmp_path, monkeypatch):
    monkeypatch.setattr("bndiag.explain.rounding.scan._AS_USUAL", np.inf)
    graph = Graph(("n", 4, 6, 6))
    peaks = graph.add("GlobalMaxPool", "x")
    offset = graph.add("Mul", graph.add("Relu", graph.add("Sub", peaks, np.float32(5))), np.float32(1e5))
    graph.add("Sub", graph.add("Add", graph.norm("x", "bn0", 4), offset, name="lossy"), offset)
    x = images(2048).clip(max=4)
    x[-1, :, 0, 0] = 6
    report = scanned(graph.save(tmp_path), x, batch_size=1024)
    assert (report.drift.relative_error < report.run.tolerance, report.drift.outputs[0].exceeded.name) == (
        True,
        "sample",
    )
    assert report.steps[0].name == "lossy"


def test_the_sample_that_overflows_is_the_worst(tmp_path):
    x = images(6)
    x[4] *= 1e5
    report = scanned(chain().save(tmp_path), x, batch_size=2, precision="fp16")
    assert report.drift.outputs[0].worst_sample.index == 4
