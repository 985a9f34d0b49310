"""The norms of a runtime for ONNX models, under test as graphs of one node."""

from abc import ABC, abstractmethod

import numpy as np
import onnx
from onnx import helper

from bndiag.errors import CannotRun
from bndiag.layers.group_norm import GroupNorm
from bndiag.numerics.batch_norm import PARAMETER_NAMES
from bndiag.numerics.formats import FORMATS, Array, format_of, numpy_dtype
from bndiag.probing.cases import ProbeCase
from bndiag.probing.judging import Results
from bndiag.runtimes.backends.adapter import BackendRuntime, LoadedModel
from bndiag.runtimes.onnx.engine import model_of
from bndiag.runtimes.onnxruntime.providers import CPU, CUDA, short_name
from bndiag.runtimes.onnxruntime.session import Session
from bndiag.runtimes.program import Target
from bndiag.support.wording import spell_shape

_OUTPUTS = ("y", "running_mean", "running_variance", "saved_mean", "saved_inverse_std")
_TRAINING_MODE_OPSET = 15
"""Before it, five outputs mean training mode. From it on, an attribute does, and there are three."""
_NORM_OPERATORS = {
    "layer_norm": ("LayerNormalization", 17, ("scale", "bias")),
    "rms_norm": ("SimplifiedLayerNormalization", 17, ("scale",)),
    "group_norm": ("InstanceNormalization", 17, ("scale", "bias")),
}
"""Each with its opset and its parameters."""


def _model(node: onnx.NodeProto, feeds: dict[str, Array], opset: int) -> onnx.ModelProto:
    types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in feeds.items()}
    inputs = [helper.make_tensor_value_info(name, types[name], array.shape) for name, array in feeds.items()]
    if onnx.TensorProto.BFLOAT16 in types.values() and len(node.output) == 1:
        opset = max(opset, 15)
    return model_of([node], inputs, node.output, opset)


class OnnxKernel(ABC):
    """Without a channel-last mode, that layout is a matrix with a row per position."""

    name: str
    opset: int
    has_channels_last = False
    default_precision: str | None = None
    """What it says that it computes an fp32 model in, unless it is told."""

    @abstractmethod
    def _run(
        self,
        model: onnx.ModelProto,
        feeds: dict[str, Array],
        *,
        last: bool = False,
        flush: bool = False,
        as_default: bool = False,
    ) -> dict[str, Array]:
        """Raises `CannotRun`."""

    @abstractmethod
    def _widens(self, dtype: str) -> bool:
        """Whether it computes this half-precision type in fp32."""

    def run(self, case: ProbeCase, flush: bool) -> Results:
        """`flush` turns on the flushing of subnormals, which only a process's first session can do."""
        last, training = case.layout == "channels_last", case.mode != "inference"
        as_rows = last and not self.has_channels_last
        kernel = self.name + ", prefer_nhwc" * (last and not as_rows) + ", widened to fp32" * self._widens(case.dtype)
        if case.name == "no-running-statistics" or (case.mode == "batch" and case.name == "matrix"):
            return Results(kernel, refusal="ONNX has no batch norm without running statistics")
        x = np.moveaxis(case.x, 1, -1).reshape(-1, case.scale.size) if as_rows else case.x
        values = {"x": x} | {name: getattr(case, name) for name in PARAMETER_NAMES}
        feeds = {name: np.array(array, numpy_dtype(case.dtype), order="C") for name, array in values.items()}
        by_attribute = training and self.opset >= _TRAINING_MODE_OPSET
        names = _OUTPUTS[:3] if by_attribute else _OUTPUTS if training else _OUTPUTS[:1]
        node = helper.make_node("BatchNormalization", list(feeds), names, epsilon=case.epsilon, momentum=case.momentum)
        if by_attribute:
            node.attribute.append(helper.make_attribute("training_mode", 1))
        try:
            outputs = self._run(_model(node, feeds, self.opset), feeds, last=last and not as_rows, flush=flush)
        except CannotRun as error:
            return Results(kernel, refusal=str(error))
        if (outputs["y"].shape, outputs["y"].dtype) != (x.shape, feeds["x"].dtype):
            return Results(kernel, fault=f"the output is {outputs['y'].dtype} {spell_shape(outputs['y'].shape)}")
        arrays = {name: array.astype(np.float64) for name, array in outputs.items()}
        if as_rows:
            arrays["y"] = np.moveaxis(arrays["y"].reshape(np.moveaxis(case.x, 1, -1).shape), -1, 1)
        elif case.mode == "training":
            arrays["x"] = feeds["x"].astype(np.float64)
        return Results(kernel, arrays, no_backward=f"{self.name.partition(' ')[0]} has no backward pass")

    def run_norm(self, case: ProbeCase) -> Results:
        """A group norm as exporters write it: an InstanceNormalization of the groups. It has no scale and no bias."""
        assert case.norm is not None
        op, opset, parameters = _NORM_OPERATORS[case.norm.kind]
        values = {"x": case.x, "scale": case.scale, "bias": case.bias}
        if isinstance(case.norm, GroupNorm) and (count := case.norm.count):
            values = {"x": case.x.reshape(len(case.x), count, -1), "scale": np.ones(count), "bias": np.zeros(count)}
        feeds = {name: values[name].astype(numpy_dtype(case.dtype)) for name in ("x", *parameters)}
        kernel, node = f"{self.name} {op}", helper.make_node(op, list(feeds), ["y"], epsilon=case.epsilon)
        try:
            outputs = self._run(_model(node, feeds, opset), feeds)
        except CannotRun as error:
            return Results(kernel, refusal=str(error))
        return Results(kernel, {"y": outputs["y"].astype(np.float64)})

    def convolve(self, x: Array, weight: Array) -> Array:
        """With the runtime's default settings."""
        feeds = {"x": x.astype(np.float32), "weight": weight.astype(np.float32)}
        model = _model(helper.make_node("Conv", list(feeds), ["y"]), feeds, self.opset)
        return self._run(model, feeds, as_default=True)["y"]


class OrtKernel(OnnxKernel):
    opset = 13  # the CUDA provider does not take the later form of training mode

    def __init__(self, target: Target) -> None:
        self._target = target
        self._provider = target.provider.name if target.provider else CUDA if target.device.type == "cuda" else CPU
        self.name, self.has_channels_last = f"onnxruntime {short_name(self._provider)}", self._provider == CUDA

    def _widens(self, dtype: str) -> bool:
        return self._provider == CPU and dtype == "float16"

    def _run(
        self,
        model: onnx.ModelProto,
        feeds: dict[str, Array],
        *,
        last: bool = False,
        flush: bool = False,
        as_default: bool = False,
    ) -> dict[str, Array]:
        session = Session(
            model.SerializeToString(),
            self._target.device,
            provider=self._target.provider,
            channels_last=last,
            flush_subnormals=flush,
            tf32=None if as_default else False,
        )
        if any(placement.provider == CPU != self._provider for placement in session.placement):
            raise CannotRun("onnxruntime would run it on the CPU")
        if last and not any(placement.is_channels_last for placement in session.placement):
            raise CannotRun("onnxruntime has no channel-last CUDA kernel for this")
        return session.run(feeds)


class BackendKernel(OnnxKernel):
    opset = _TRAINING_MODE_OPSET

    def __init__(self, runtime: BackendRuntime) -> None:
        self._runtime, self.name, self.default_precision = runtime, runtime.target.backend, runtime.precision(None)

    def _widens(self, dtype: str) -> bool:
        return dtype in ("float16", "bfloat16") and self._runtime.precision(format_of(dtype).name) == "fp32"

    def _run(
        self,
        model: onnx.ModelProto,
        feeds: dict[str, Array],
        *,
        last: bool = False,
        flush: bool = False,
        as_default: bool = False,
    ) -> dict[str, Array]:
        stored = format_of(feeds["x"].dtype)
        chosen = self._runtime.precision(None if as_default else stored.name)
        if FORMATS[chosen].fraction_bits < stored.fraction_bits and not as_default:
            raise CannotRun(f"{self.name} computes {stored.name} in {chosen}")
        return LoadedModel(self._runtime, model, precision=chosen).run(feeds)
