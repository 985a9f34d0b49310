"""onnxruntime as a runtime."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from onnx import ValueInfoProto, helper
from torch import Tensor

from bndiag.errors import CannotRun
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import Layer, Model
from bndiag.graph.steps import Step
from bndiag.numerics.batch_norm import PARAMETER_NAMES, Parameters
from bndiag.runtimes.batch_norm import vectors_of
from bndiag.runtimes.onnxruntime.installation import onnxruntime_clash
from bndiag.runtimes.program import Target
from bndiag.runtimes.runtime import Engine, KernelRun, Layout, Runtime

if TYPE_CHECKING:
    from bndiag.runtimes.onnxruntime.session import Session


class OnnxRuntime(Runtime):
    package = "onnxruntime"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._sessions: dict[tuple[object, ...], Session] = {}

    def obstacle(self, model: Model) -> str | None:
        target = self.target
        if target.precision == "bf16":
            return "it has no bf16 batch norm"
        if target.converted and (model.stored_format.name, target.precision) != ("fp32", "fp16"):
            return f"it cannot convert {model.stored_format.name} to {target.precision}"
        if target.device.type == "cpu" and target.precision == "fp16":
            return "its CPU provider widens fp16 to fp32"
        return "its CPU provider has no TF32" if target.simulated else None

    def assumptions(self) -> tuple[str, ...]:
        return tuple(filter(None, [onnxruntime_clash()]))

    def engine(self, source: OnnxSource, steps: Sequence[Step]) -> Engine:
        from bndiag.runtimes.onnxruntime.engine import OrtEngine

        engine = OrtEngine(source, self.target)
        engine.prepare(steps)
        return engine

    def batch_norm(self, layer: Layer, parameters: Parameters, x: Tensor, layout: Layout, training: bool) -> KernelRun:
        vectors, epsilon = vectors_of(parameters), parameters.epsilon
        on_gpu, last = self.target.device.type == "cuda", layout == "channels_last"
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
        session = Session(model.SerializeToString(), self.target.device, channels_last=channels_last)
        if any(provider == CPU for provider, _, _ in session.placement):
            raise CannotRun("onnxruntime would run this layer on the CPU")
        return session
