"""Guesses that are far off are screened in float32, and the cause is confirmed in float64."""

import numpy as np

from bndiag.runtimes import float64_convolution
from tests.graphs import Graph, images, run_onnx
from tests.reading import compared, only


def wide_net(epsilon):
    graph, x = Graph((2, 32, 80, 80)), "x"
    for index in range(3):
        y = graph.norm(graph.conv(x, 32, f"conv{index}"), f"bn{index}", 32, epsilon=epsilon if index == 1 else 1e-5)
        x = graph.add("Relu", y)
    return graph


def test_the_cause_of_a_large_residual_leaves_only_rounding(tmp_path, monkeypatch):
    x, convolve, are_coarse = images(2, shape=(32, 80, 80)), float64_convolution.convolve, []

    def noting(*arguments):
        are_coarse.append(float64_convolution._is_coarse.get())
        return convolve(*arguments)

    monkeypatch.setattr(float64_convolution, "convolve", noting)
    (y,) = run_onnx(wide_net(0.3).save(tmp_path / "original.onnx"), {"x": x})
    report = compared(wide_net(1e-5).save(tmp_path), x, ref={"y": y})
    finding = only(report, "epsilon-mismatch")
    assert (finding.layer, "0.3" in finding.message, np.mean(are_coarse) > 1 / 4) == ("bn1", True, True)
