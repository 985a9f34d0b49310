"""torch as a runtime, for its own modules and for ONNX models."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from bndiag.errors import CannotRun, summarize
from bndiag.graph.model import Layer
from bndiag.graph.steps import Step
from bndiag.numerics.batch_norm import Parameters
from bndiag.runtimes import batch_norm
from bndiag.runtimes.runtime import Engine, KernelRun, Layout, Runtime

if TYPE_CHECKING:
    from bndiag.formats.onnx.file import OnnxSource


class Torch(Runtime):
    package = "torch"
    frameworks = ("onnx", "pytorch", "keras")

    def assumptions(self) -> tuple[str, ...]:
        note = "TF32 is simulated, by rounding the operands of convolutions and matrix multiplications"
        return (note,) if self.target.simulated else ()

    def engine(self, source: "OnnxSource", steps: Sequence[Step]) -> Engine:
        from bndiag.runtimes.pytorch.engine import TorchEngine  # imports onnx

        return TorchEngine(source, steps, self.target)

    def batch_norm(self, layer: Layer, parameters: Parameters, x: Tensor, layout: Layout, training: bool) -> KernelRun:
        device, dtype, epsilon = self.target.device, self.target.dtype_of(layer), parameters.epsilon
        scale, bias, mean, variance = (each.to(device, dtype) for each in batch_norm.vectors_of(parameters))
        x = x.to(device)
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if layout == "channels_last" else x.contiguous()
        if layer.frozen:
            gain = scale * (variance + epsilon).rsqrt()
            y = x * batch_norm.per_channel(gain, x) + batch_norm.per_channel(bias - mean * gain, x)
            return KernelRun(y.to(x.dtype), "torch multiply and add")
        try:
            y = batch_norm.kernel(x, scale, bias, mean, variance, epsilon, training)
        except (RuntimeError, ValueError) as error:
            raise CannotRun(f"torch: {summarize(error, 120)}") from error
        if not x.is_cuda:
            return KernelRun(y, "torch CPU")
        chosen = torch._C._select_batch_norm_backend(x, scale, bias, mean, variance, training, epsilon)
        return KernelRun(y, "cuDNN" if chosen.name == "Cudnn" else "torch native CUDA")
