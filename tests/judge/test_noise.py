"""Models that draw random numbers."""

import numpy as np
import pytest
import torch
from torch import nn

from bndiag import BndiagError
from tests.graphs import Graph, images, run_onnx
from tests.reading import alarms, compared, scanned

X = images()


def noisy(path, op, gain=1.0, more=0):
    graph = Graph((2, 4, 6, 6))
    y = graph.norm(graph.conv("x", name="conv"))
    for _ in range(more):
        y = graph.add("Identity", y)
    noise = graph.add(op, y) if "Like" in op else graph.add(op, shape=[2, 4, 6, 6])
    graph.add("Add", y, graph.add("Mul", noise, np.float32(gain)), name="y")
    return graph.save(path)


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
@pytest.mark.parametrize("op", ["RandomNormalLike", "RandomUniformLike", "RandomNormal", "RandomUniform"])
def test_both_sides_get_the_same_draws(tmp_path, op, backend):
    original = noisy(tmp_path / "original.onnx", op)
    report = compared(noisy(tmp_path / "port.onnx", op, more=2), X, ref=original, backend=backend)
    assert (report.status, alarms(report)) == ("passed", [])
    assert compared(noisy(tmp_path / "port.onnx", op, gain=1.01), X, ref=original, backend=backend).status == "failed"
    assert scanned(original, X, backend=backend).drift.relative_error < 1e-6


class Sampler(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return x.tanh() + self.gain * torch.randn_like(x) * x.exp() + torch.rand_like(x)


def test_a_module_draws_as_its_export_does(tmp_path):
    torch.onnx.export(Sampler().eval(), (torch.tensor(X),), path := tmp_path / "m.onnx", dynamo=False)
    assert compared(path, X, ref=Sampler().eval()).status == "passed"
    assert compared(path, X, ref=Sampler(0.9).eval()).status == "failed"


def test_a_dump_with_other_draws_is_not_compared(tmp_path):
    (y,) = run_onnx(path := noisy(tmp_path / "m.onnx", "RandomNormalLike"), {"x": X})
    assert np.isfinite(y).all()
    with pytest.raises(BndiagError, match="other random numbers"):
        compared(path, ref={"x": X, "y_out": y})
