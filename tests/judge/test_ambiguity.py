"""What a hand-made dump leaves open is asked, and the answer settles it."""

import re

import numpy as np
import pytest

from bndiag import BndiagError
from tests.graphs import Graph, images
from tests.reading import compared

X = images(shape=(4, 5, 6))


@pytest.fixture
def heads(tmp_path):
    graph = Graph(("n", 4, 5, 6))
    trunk = graph.norm(graph.conv("x"))
    outputs = graph.add("Tanh", trunk, name="first"), graph.add("Sigmoid", trunk, name="second")
    return graph.save(tmp_path, *outputs), graph.run(X, trunk, *outputs)


def assert_asks(path, dump):
    with pytest.raises(BndiagError, match="--map") as refusal:
        compared(path, ref=dump)
    pairs = dict(re.findall(r"--map (\w+)=(\w+)", str(refusal.value)))
    assert compared(path, ref=dump, map=pairs).status == "passed"


def test_heads_in_the_other_order(heads):
    path, (_, first, second) = heads
    assert compared(path, ref={"x": X, "mean": first, "spread": second}).status == "passed"
    assert_asks(path, {"x": X, "mean": second, "spread": first})
    assert compared(path, ref={"x": X, "second_out": second, "first_out": first}).status == "passed"


def test_files_have_no_order(heads, tmp_path):
    path, (_, first, second) = heads
    (tmp_path / "dump").mkdir()
    for name, array in {"x": X, "a": first, "b": second}.items():
        np.save(tmp_path / "dump" / name, array)
    assert_asks(path, tmp_path / "dump")


def test_an_output_that_is_an_inner_tensor_of_the_dump(heads):
    path, (trunk, first, second) = heads
    assert_asks(path, {"x": X, "trunk": trunk, "head": second, "output": first})


@pytest.mark.parametrize("turn", [lambda y: np.moveaxis(y, 1, -1), lambda y: y.reshape(-1)])
def test_an_output_in_another_layout_than_the_input(tmp_path, turn):
    graph = Graph(("n", 4, 5, 6))
    graph.norm(graph.conv("x"))
    (y,), path = graph.run(X), graph.save(tmp_path)
    assert_asks(path, {"x": X, "output": turn(y)})
    assert compared(path, ref={"x": turn(X), "output": turn(y)}).status == "passed"


def test_an_output_is_not_ground_truth_for_the_word_label(tmp_path):
    graph = Graph(("n", 4, 5, 6))
    graph.norm(graph.conv("x"))
    (y,), path = graph.run(X), graph.save(tmp_path)
    assert compared(path, ref={"x": X, "features": y, "labels": np.eye(2, 3, dtype="f") / 2}).status == "passed"
    with pytest.raises(BndiagError, match="label_scores"):
        compared(path, ref={"x": X, "features": y, "label_scores": images(shape=(3,))})
