"""One batch norm alone on the actual backend, in a chosen memory layout."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from bndiag.errors import CannotRun, summarize
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import Layer
from bndiag.numerics.batch_norm import PARAMETER_NAMES, Parameters
from bndiag.runtimes import batch_norm
from bndiag.runtimes.devices import torch_dtype
from bndiag.runtimes.program import Target

if TYPE_CHECKING:
    from bndiag.runtimes.onnxruntime.session import Session

Layout = Literal["channels_first", "channels_last"]
LAYOUTS: tuple[Layout, ...] = ("channels_first", "channels_last")


@dataclass(frozen=True)
class KernelRun:
    output: Tensor
    kernel: str


class Kernels:
    """The batch-norm kernels of a target."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._sessions: dict[tuple[object, ...], Session] = {}

    def dtype(self, layer: Layer) -> torch.dtype:
        """The type in which the target holds this layer's parameters."""
        return (
            torch_dtype(self._target.precision) if self._target.converted else getattr(torch, layer.variance.dtype.name)
        )

    def run(self, layer: Layer, parameters: Parameters, x: Tensor, layout: Layout, training: bool) -> KernelRun:
        """Raises `CannotRun` where the backend has no such kernel."""
        vectors = [torch.from_numpy(getattr(parameters, name)) for name in PARAMETER_NAMES]
        if self._target.backend == "onnxruntime":
            run = self._onnxruntime(x, vectors, parameters.epsilon, layout, training)
        else:
            vectors = [each.to(self._target.device, self.dtype(layer)) for each in vectors]
            run = _torch(x.to(self._target.device), vectors, parameters.epsilon, layout, training, layer.frozen)
        return KernelRun(run.output.to(x.device), run.kernel)

    def _onnxruntime(
        self, x: Tensor, vectors: list[Tensor], epsilon: float, layout: Layout, training: bool
    ) -> KernelRun:
        on_gpu, last = self._target.device.type == "cuda", layout == "channels_last"
        if last and on_gpu and x.dtype == torch.float16 and x.ndim != 4:
            raise CannotRun("onnxruntime's channel-last fp16 kernel is only sound at rank 4; see `bndiag probe`")
        # The CPU provider has no channel-last kernel, but a matrix with a row per position has that layout.
        as_rows = last and not on_gpu
        data = x.movedim(1, -1).reshape(-1, x.shape[1]) if as_rows else x
        feeds = {name: each.to(x.dtype) for name, each in zip(("x", *PARAMETER_NAMES), (data, *vectors), strict=True)}
        key = (x.dtype, data.ndim, epsilon, last and on_gpu, training)
        if key not in self._sessions:
            self._sessions[key] = self._session(data, epsilon, last and on_gpu, training)
        session = self._sessions[key]
        if last and on_gpu and not any("nhwc" in domain for _, domain, _ in session.placement):
            raise CannotRun("onnxruntime has no channel-last CUDA kernel for this input")
        y = torch.as_tensor(session.run_tensors(feeds)["y"])
        if as_rows:
            y = y.reshape(x.movedim(1, -1).shape).movedim(-1, 1)
        return KernelRun(y, "onnxruntime CUDA" + (", prefer_nhwc" if last else "") if on_gpu else "onnxruntime CPU")

    def _session(self, x: Tensor, epsilon: float, channels_last: bool, training: bool) -> "Session":
        from onnx import ValueInfoProto, helper

        from bndiag.runtimes.onnxruntime.session import CPU, Session

        element = helper.np_dtype_to_tensor_dtype(to_array(x.new_empty(0)).dtype)
        inputs = [helper.make_tensor_value_info("x", element, [None] * x.ndim)]
        inputs += [helper.make_tensor_value_info(name, element, [None]) for name in PARAMETER_NAMES]
        outputs = ["y", "new_mean", "new_variance"] if training else ["y"]
        node = helper.make_node(
            "BatchNormalization", ["x", *PARAMETER_NAMES], outputs, epsilon=epsilon, training_mode=int(training)
        )
        graph = helper.make_graph([node], "layer", inputs, [ValueInfoProto(name="y")])
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 15)])
        session = Session(model.SerializeToString(), self._target.device, channels_last=channels_last)
        if any(provider == CPU for provider, _, _ in session.placement):
            raise CannotRun("onnxruntime would run this layer on the CPU")
        return session


def _torch(x: Tensor, vectors: list[Tensor], epsilon: float, layout: Layout, training: bool, frozen: bool) -> KernelRun:
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if layout == "channels_last" else x.contiguous()
    scale, bias, mean, variance = vectors
    if frozen:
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
