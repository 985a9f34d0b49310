"""Large values beside an error must not hide it, and a narrow format must not pass for one."""

import numpy as np
import pytest

from tests.graphs import Graph, images
from tests.reading import compared

X = images(4, shape=(6,))


def scores(tmp_path, offsets):
    graph = Graph(("n", 6))
    graph.add("Add", "x", np.float32(offsets))
    return graph.save(tmp_path), X + np.float32(offsets)


@pytest.mark.parametrize("fills", [[-1e9], [-1e9, -2e9], [-1e9, -np.inf], [-1e4, -1e4]])
def test_a_mask_hides_no_error(tmp_path, fills):
    offsets = np.zeros(X.shape)
    offsets[0, : len(fills)] = fills
    path, right = scores(tmp_path, offsets)
    assert compared(path, X, ref={"output": right}).status == "passed"
    assert compared(path, X, ref={"output": right * np.float32([1, 1, 1, 1, 1, -2])}).status == "failed"


def test_a_large_negative_result_is_no_mask(tmp_path):
    path, right = scores(tmp_path, [-2e4, 0, 0, 0, 0, 0])
    assert compared(path, X, ref={"output": right + np.float32([150, 0, 0, 0, 0, 0])}).status == "failed"


@pytest.mark.parametrize("last", ["Identity", "Transpose", "Concat"])
def test_joined_parts_are_judged_behind_further_steps(tmp_path, last):
    def detector(gain):
        graph = Graph(("n", 6))
        boxes, odds = graph.add("Mul", "x", np.float32(6e3)), graph.add("Mul", "x", np.float32(gain))
        joined = graph.add("Concat", boxes, graph.add("Sigmoid", odds), axis=1)
        graph.add(last, *([boxes, joined] if last == "Concat" else [joined]), **{"axis": 1} if last == "Concat" else {})
        return graph

    path = detector(1).save(tmp_path)
    statuses = [compared(path, X, ref={"output": detector(gain).run(X)[0]}).status for gain in (1, 1.1)]
    assert statuses == ["passed", "failed"]


@pytest.mark.parametrize(("through", "saved_as"), [(np.float16, np.float32), (np.float32, np.longdouble)])
def test_a_saturated_softmax_saved_in_a_wider_type(tmp_path, through, saved_as):
    graph = Graph(("n", 6))
    graph.add("Softmax", graph.add("Mul", "x", np.float32(40)))
    output = graph.run(X)[0].astype(through).astype(saved_as)
    assert compared(graph.save(tmp_path), X, ref={"output": output}, tolerance=1e-2).status == "passed"
