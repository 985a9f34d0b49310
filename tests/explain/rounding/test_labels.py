"""Integer outputs that are wrong although their scores are right."""

import numpy as np
import pytest

from tests.graphs import chain
from tests.runtimes.test_misbehaving_backends import gated, giving
from tests.runtimes.vendors import Sound


def shifted(y):
    return y if y.dtype.kind == "f" else ~y if y.dtype == bool else (y + 1) % 4


@pytest.mark.parametrize("only_deployed", [False, True])
@pytest.mark.parametrize("node", [("ArgMax",), ("Greater", np.float32(0))])
def test_wrong_labels_fail(tmp_path, monkeypatch, node, only_deployed):
    graph = chain()
    graph.add("Identity", graph.add(node[0], "head_out", *node[1:]), name="labels")
    assert gated(graph.save(tmp_path), monkeypatch, Sound).status == "passed"
    report = gated(graph.save(tmp_path), monkeypatch, giving(shifted, only_deployed))
    assert (report.status, report.coverage.different) == ("failed", ("labels_out",))


@pytest.mark.parametrize("spread", [0, 1e-6])
def test_a_near_tie_may_go_either_way(tmp_path, monkeypatch, spread):
    graph = chain()
    graph.add("ArgMax", graph.add("Add", graph.add("Mul", "head_out", np.float32(spread)), np.float32(1)), axis=1)
    assert gated(graph.save(tmp_path), monkeypatch, giving(shifted, only_deployed=True)).status == "passed"
