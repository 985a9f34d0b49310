"""A detector's boxes as a set."""

import numpy as np
import pytest

from bndiag import BndiagError
from bndiag.reports.phrases import verdict
from tests.graphs import Graph, run_onnx
from tests.reading import compared

RANDOM = np.random.default_rng(0)
CORNERS = RANDOM.uniform(0, 60, (1, 60, 2))
INPUTS = {
    "x": np.concatenate([CORNERS, CORNERS + RANDOM.uniform(15, 30, CORNERS.shape)], 2).astype("f"),
    "logits": RANDOM.normal(size=(1, 1, 60)).astype("f"),
}


def detector(path, overlap=0.5, least=0.3, scale=1.0):
    graph = Graph((1, 60, 4))
    scores, boxes = (
        graph.add("Sigmoid", graph.add_input("logits", (1, 1, 60))),
        graph.add("Mul", "x", np.float32(scale)),
    )
    limits = np.array([100]), np.float32([overlap]), np.float32([least])
    kept = graph.add("Gather", graph.add("NonMaxSuppression", boxes, scores, *limits, name="nms"), np.array(2), axis=1)
    boxes = graph.add("Gather", boxes, kept, axis=1, name="boxes")
    scores = graph.add("Gather", graph.add("Squeeze", scores, np.array([1])), kept, axis=1, name="scores")
    return graph.save(path, boxes, scores, graph.add("Shape", kept, name="count"))


def dump(path, rows=slice(None)):
    boxes, scores, _ = run_onnx(path, INPUTS)
    count = np.array([scores[0, rows].size])
    return INPUTS | {"boxes_out": boxes[:, rows], "scores_out": scores[:, rows], "count_out": count}


def test_their_order_does_not_count(tmp_path):
    path = detector(tmp_path / "m.onnx")
    report = compared(path, ref=dump(path, slice(None, None, -1)))
    assert (report.status, [finding for finding in report.findings if finding.severity != "note"]) == ("passed", [])


@pytest.mark.parametrize(
    ("precision", "lost", "status"), [("fp32", 1, "failed"), ("fp16", 1, "passed"), ("fp16", 15, "failed")]
)
def test_lost_ones_are_counted(tmp_path, precision, lost, status):
    path = detector(tmp_path / "m.onnx")
    total = run_onnx(path, INPUTS)[2].item()
    report = compared(path, actual=dump(path, slice(lost, None)), precision=precision)
    assert report.status == status
    assert f"{lost} of {total} detections changed" in verdict(report)


def test_another_overlap_is_the_same_up_to_nms(tmp_path):
    original = detector(tmp_path / "original.onnx")
    report = compared(detector(tmp_path / "port.onnx", overlap=0.2), INPUTS, ref=original)
    assert (report.status, "the same up to NMS" in verdict(report)) == ("failed", True)
    report = compared(detector(tmp_path / "port.onnx", scale=640), INPUTS, ref=original)
    assert (report.status, "up to NMS" in verdict(report)) == ("failed", False)


@pytest.mark.parametrize("name", ["boxes_out", "scores_out", "count_out"])
def test_matched_ones_are_still_compared(tmp_path, name):
    arrays = dump(path := detector(tmp_path / "m.onnx"), slice(None, None, -1))
    arrays[name] = arrays[name] + (1 if name == "count_out" else np.float32(0.1))
    assert compared(path, ref=arrays).coverage.different == (name,)


def test_no_detection_at_all_is_no_pass(tmp_path):
    original, port = (detector(tmp_path / f"{scale}.onnx", least=0.999, scale=scale) for scale in (1, 640))
    with pytest.raises(BndiagError, match="empty on these inputs"):
        compared(port, INPUTS, ref=original, verdict_only=True)
