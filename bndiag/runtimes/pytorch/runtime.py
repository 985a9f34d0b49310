"""torch as a runtime: for its own modules, and node by node for ONNX models."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from bndiag.errors import CannotRun, StepFailed, Unsupported, summarize
from bndiag.formats.onnx.file import OnnxSource
from bndiag.graph.model import Layer
from bndiag.graph.steps import Step
from bndiag.numerics.batch_norm import Parameters
from bndiag.runtimes import batch_norm
from bndiag.runtimes.devices import CPU, in_channels_last, tf32, torch_dtype
from bndiag.runtimes.onnx.interpreter import Constants, Interpreter
from bndiag.runtimes.onnxruntime.node import NodeRuntime
from bndiag.runtimes.program import Target, Value, cast_floats
from bndiag.runtimes.runtime import Engine, KernelRun, Layout, Runtime, runtime_for

_WITH_LAYOUTS = ("convolution", "batch norm")
"""torch's other kernels keep the layout that these give them."""


class TorchEngine(Engine):
    def __init__(self, source: OnnxSource, steps: Sequence[Step], target: Target) -> None:
        runtime = NodeRuntime(source, CPU)
        self._source, self._steps, self.target = source, steps, target
        self._stood_in_for: Engine | None = None
        self._nodes = {node.name: node for node in source.proto.graph.node}
        floats = torch_dtype(target.precision) if target.converted else None
        self._as_stored = Interpreter(source, target.device, runtime=runtime)
        self._converted = Interpreter(source, target.device, floats, simulate_tf32=target.simulated, runtime=runtime)
        self._constants = Constants(self._as_stored)
        self._variables = {name for step in steps for name in step.outputs}

    def rest(self) -> None:
        self._constants, self._stood_in_for = Constants(self._as_stored), None

    def _deployed(self, inputs: Mapping[str, Tensor], keep: Collection[str]) -> dict[str, Value]:
        """torch optimises nothing. But where it only stands in, the other runtime must take the file too."""
        target = self.target
        if not target.stands_in_for or (target.precision == "bf16" and not target.converted):
            return {}
        as_stored = dataclasses.replace(target, backend=target.stands_in_for, converted=False, channels_last=False)
        self._stood_in_for = self._stood_in_for or runtime_for(as_stored).engine(self._source, ())
        results = self._stood_in_for.run(inputs, keep, {}, optimize=True)
        lacks_layout = target.channels_last and target.stands_in_for == "onnxruntime"  # the others choose their own
        return {} if target.converted or target.simulated or lacks_layout else results

    def run(
        self, inputs: Mapping[str, Tensor], keep: Collection[str], replace: Mapping[str, Tensor], optimize: bool
    ) -> dict[str, Value]:
        if optimize:
            return self._deployed(inputs, keep)
        device = self.target.device
        values = {name: cast_floats(value.to(device), self._converted.floats) for name, value in inputs.items()}
        with torch.no_grad(), tf32(self.target.precision == "tf32"):
            for step in self._steps:
                if any(name in self._variables and name not in values for name in step.inputs):
                    continue
                try:
                    operands = [values[name] if name in values else self._constants[name] for name in step.inputs]
                    if self.target.channels_last and step.role in _WITH_LAYOUTS:
                        operands = [in_channels_last(operand) for operand in operands]
                    interpreter = self._as_stored if step.given else self._converted
                    results = interpreter.node(self._nodes[step.name], operands)
                except StepFailed as error:
                    raise CannotRun(f"at {step.name}, {error}") from error
                except Unsupported:
                    continue  # the exact run stops here too, and says why
                values.update(zip(step.outputs, results, strict=False))
                values.update({name: replace[name].to(device) for name in step.outputs if name in replace})
        return values


class Torch(Runtime):
    package = "torch"
    frameworks = ("onnx", "pytorch", "keras")

    def assumptions(self) -> tuple[str, ...]:
        note = "TF32 is simulated, by rounding the operands of convolutions and matrix multiplications"
        return (note,) if self.target.simulated else ()

    def engine(self, source: OnnxSource, steps: Sequence[Step]) -> Engine:
        return TorchEngine(source, steps, self.target)

    def batch_norm(self, layer: Layer, parameters: Parameters, x: Tensor, layout: Layout, training: bool) -> KernelRun:
        device, dtype, epsilon = self.target.device, self.target.dtype_of(layer), parameters.epsilon
        scale, bias, mean, variance = (tensor.to(device, dtype) for tensor in batch_norm.vectors_of(parameters))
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
