"""One node in the interpreter, held against onnxruntime."""

from pathlib import Path

import numpy as np
import pytest
import torch

from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.graphs import reads
from bndiag.runtimes.onnx.interpreter import Interpreter
from tests.graphs import Graph

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


class SingleNode:
    """An omitted input is ""."""

    def __init__(self, op, x, *others, opset=19, **attributes):
        self.x, self.graph = x, Graph(x.shape, opset, x.dtype)
        self.graph.add(op, "x", *others, **attributes)
        self.node = self.graph.nodes[0]
        self.outputs = [name for name in self.node.output if name]
        arrays = {"x": x, **self.graph.weights}
        self.operands = [torch.from_numpy(arrays[name]) for name in reads(self.node)]

    def interpreted(self, operands=None, device="cpu", **options):
        """The interpreter has no runtime to fall back on."""
        source = OnnxSource(self.graph.model(*self.outputs), Path(), self.graph.opset)
        interpreter = Interpreter(source, torch.device(device), **options)
        return interpreter.node(self.node, [each.to(device) for each in operands or self.operands])

    def exact(self, operands=None, device="cpu"):
        return self.interpreted(operands, device, floats=torch.float64, exact=True)

    def assert_agrees(self, device="cpu", expected=None):
        """In float64, float32 and float16."""
        expected = expected or self.graph.run(self.x, *self.outputs)
        for floats, tolerance in ((torch.float64, 1e-5), (torch.float32, 1e-5), (torch.float16, 2e-2)):
            results = self.interpreted(device=device, floats=floats, exact=floats == torch.float64)
            for result, wanted in zip(results, expected, strict=True):
                assert (result.dtype, result.device.type, result.shape) == (floats, device, wanted.shape)
                limit = tolerance * np.abs(wanted).max(initial=0)
                np.testing.assert_allclose(result.cpu().double().numpy(), wanted, rtol=0, atol=limit)

    def assert_differentiable(self):
        """In every float operand, against finite differences."""
        operands = [each.double().requires_grad_() if each.is_floating_point() else each for each in self.operands]
        assert torch.autograd.gradcheck(lambda *given: self.exact(given)[0], operands, fast_mode=True)
