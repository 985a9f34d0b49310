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
