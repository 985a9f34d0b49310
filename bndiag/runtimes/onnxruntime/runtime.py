"""onnxruntime as a runtime, and the actual run of an ONNX model in it."""

import math
import os
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper
from torch import Tensor

from bndiag.errors import BndiagError, CannotRun, OptionError, summarize
from bndiag.formats.onnx.constants import tensor_array
from bndiag.formats.onnx.external_data import loadable, place_of
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.graphs import STANDARD_DOMAINS, all_nodes, all_tensors, copy_of, names_in, reads
from bndiag.formats.onnx.random_nodes import RANDOM_OPERATORS
from bndiag.formats.pytorch.module import has_torch_dtype
from bndiag.graph.model import Layer, Model, batch_norms
from bndiag.graph.steps import Step
from bndiag.numerics.batch_norm import Parameters
from bndiag.numerics.formats import Array
from bndiag.options.runtimes import Provider
from bndiag.options.settings import Settings
from bndiag.runtimes.batch_norm import as_rows, from_rows
from bndiag.runtimes.onnx.engine import GraphEngine, batch_norm_feeds, lone_batch_norm
from bndiag.runtimes.onnxruntime.providers import CPU, CUDA, ON_CUDA, chosen_provider, onnxruntime_clash, short_name
from bndiag.runtimes.onnxruntime.session import Session
from bndiag.runtimes.program import Target, Value
from bndiag.runtimes.runtime import Engine, KernelRun, Layout, Runtime
from bndiag.support.memory import release_memory
from bndiag.support.wording import count, some

_NHWC = "prefer_nhwc"
_TF32_SWITCH = "NVIDIA_TF32_OVERRIDE"
"""TensorRT uses TF32 unless this is 0."""


class OrtEngine(GraphEngine[Session]):
    """With `steps`, the graph is loaded at once for runs step by step, and the target gains what that has shown."""

    def __init__(self, source: OnnxSource, steps: Sequence[Step], target: Target) -> None:
        if target.converted and target.precision == "fp16":
            source = replace(source, proto=_to_float16(source), is_derived=True)
        super().__init__(source, target)
        draws_noise = any(node.op_type in RANDOM_OPERATORS for node in all_nodes(self._graph))
        self._outputs, self._file_runs = names_in(self._graph.output), source.runs_as_file and not draws_noise
        everything = [name for step in steps for name in step.outputs]
        if steps and target.provider:
            self._prepare_provider(everything, target.provider)
        elif steps:
            self._prepare(everything, shape_arithmetic={step.op for step in steps if step.given})

    def _assume(self, note: str) -> None:
        self.target = replace(self.target, assumptions=(*self.target.assumptions, note))

    def _prepare(self, everything: Collection[str], shape_arithmetic: Collection[str]) -> None:
        try:
            traced = self._variant(everything, {}, optimize=False)
        except CannotRun:
            if self.target.device.type != "cpu" or all(node.domain in STANDARD_DOMAINS for node in self._nodes):
                raise  # the CPU provider may have the kernel
            self._nodes = _before_custom_operators(self._nodes)
            traced = self._variant(everything, {}, optimize=False)
        on_cpu = Counter(
            node.op for node in traced.placement if node.provider == CPU and node.op not in shape_arithmetic
        )
        if self.target.channels_last and not any(placement.is_channels_last for placement in traced.placement):
            raise CannotRun("onnxruntime has no channel-last kernel for any node of this model")
        if on_cpu.keys() & {"BatchNormalization", "Conv"}:
            raise CannotRun(f"onnxruntime would run {some(on_cpu)} on the CPU")
        if on_cpu:
            self._assume(f"onnxruntime ran {count(on_cpu.total(), 'node')} on the CPU: {some(on_cpu)}")

    def _prepare_provider(self, everything: Collection[str], provider: Provider) -> None:
        """Nothing stands in for a provider that the user has named."""
        try:
            self._variant(self._outputs, {}, optimize=True)
            traced = self._variant(everything, {}, optimize=False)
        except CannotRun as error:
            raise BndiagError(f"{self._source.path} does not load with --provider {provider.name}: {error}") from error
        if on_cpu := [placement.op for placement in traced.placement if placement.provider == CPU != provider.name]:
            self._assume(f"step by step, {count(len(on_cpu), 'node')} ran on the CPU: {some(dict.fromkeys(on_cpu))}")

    def run(
        self, inputs: Mapping[str, Tensor], keep: Collection[str], replace: Mapping[str, Tensor], optimize: bool
    ) -> dict[str, Value]:
        feeds = self._feeds(inputs)
        results = self._variant(keep, replace, optimize).run_tensors({**feeds, **replace})
        values = {name: self._value(result) for name, result in (feeds | results).items()}
        return {name: value for name, value in values.items() if value is not None}

    def _value(self, result: Any) -> Value:
        """None for what is neither a numeric tensor nor a sequence of them."""
        if isinstance(result, list):
            parts = [self._value(part) for part in result]
            return None if any(part is None for part in parts) else parts
        if isinstance(result, Tensor):
            return result.to(self.target.exact_device)
        if isinstance(result, np.ndarray) and has_torch_dtype(result):
            return torch.from_numpy(result).to(self.target.exact_device)
        return None

    def _load(self, keep: Collection[str], replacements: Mapping[str, Tensor], optimize: bool) -> Session:
        release_memory()
        target, is_deployed = self.target, optimize and set(keep) == self._outputs
        open_session = partial(
            Session,
            device=target.device,
            optimize=optimize,
            tf32=target.precision == "tf32",
            channels_last=target.channels_last,
            provider=target.provider,
        )
        if is_deployed and self._file_runs:
            session = open_session(self._source.path)  # the user's own file, so that nothing we tidy hides a refusal
        else:
            folder = self._source.folder.resolve()
            with loadable(self._model(keep, replacements), folder) as content:
                is_file = isinstance(content, Path)
                session = (
                    open_session(content)
                    if is_file
                    else open_session(content, folder=folder, weights=self._handed_weights())
                )
        if is_deployed:
            self.placement = session.nodes_by_provider()
        return session

    def _handed_weights(self) -> dict[str, Array]:
        """onnxruntime cannot map the data in the model's own file, which is not aligned, and follows no link."""
        folder = self._source.folder
        weights, content = {}, cache(lambda location: np.memmap(folder / location, mode="c"))
        for tensor in self._initializers():
            place, dtype = place_of(tensor), helper.tensor_dtype_to_np_dtype(tensor.data_type)
            size = math.prod(tensor.dims) * dtype.itemsize
            if not place or dtype.kind not in "fiub" or place.length not in (None, size):
                continue
            if place.location == self._source.path.name or (folder / place.location).is_symlink():
                weights[tensor.name] = np.ndarray(tensor.dims, dtype, content(place.location), place.offset)
        return weights


def _before_custom_operators(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    kept, lost = [], set[str]()
    for node in nodes:
        if node.domain in STANDARD_DOMAINS and lost.isdisjoint(reads(node)):
            kept.append(node)
        else:
            lost.update(node.output)
    return kept


def _to_float16(source: OnnxSource) -> onnx.ModelProto:
    """The model as onnxruntime's own converter deploys it. Every value keeps its name."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    copy = copy_of(source.proto)
    try:
        for tensor in filter(place_of, all_tensors(copy.graph)):
            tensor.CopyFrom(onnx.numpy_helper.from_array(tensor_array(tensor, source.folder), tensor.name))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return convert_float_to_float16(copy)
    except Exception as error:
        raise CannotRun(f"onnxruntime's fp16 converter failed: {summarize(error)}") from error


class OnnxRuntime(Runtime):
    package = "onnxruntime"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._sessions: dict[tuple[object, ...], Session] = {}

    @property
    def _provider(self) -> str:
        if self.target.provider:
            return self.target.provider.name
        return CUDA if self.target.device.type == "cuda" else CPU

    def settled(self, settings: Settings) -> Target:
        """Two of the CUDA provider's options say the same as --precision tf32 and --layout channels-last."""
        if not settings.provider:
            return self.target
        provider, device = chosen_provider(settings)
        options, target = dict(provider.options), replace(self.target, provider=provider, device=device)
        if provider.name != CUDA:
            uses_tf32 = provider.name in ON_CUDA and os.environ.get(_TF32_SWITCH) != "0"
            return replace(target, precision="tf32") if uses_tf32 and target.precision == "fp32" else target
        uses_tf32, is_last = (options.get(key, "0") != "0" for key in ("use_tf32", _NHWC))
        if (target.precision == "tf32" and "use_tf32" in options and not uses_tf32) or (
            target.channels_last and _NHWC in options and not is_last
        ):
            raise OptionError(
                ("provider", "precision", "layout"),
                f"--provider {settings.provider} contradicts --precision or --layout; drop one",
            )
        precision = "tf32" if uses_tf32 and target.precision == "fp32" else target.precision
        return replace(target, precision=precision, channels_last=target.channels_last or is_last)

    def place(self) -> str:
        return self._provider if self._provider not in (CPU, *ON_CUDA) else super().place()

    def obstacle(self, model: Model) -> str | None:
        target = self.target
        if target.channels_last and self._provider != CUDA:
            return "only its CUDA provider has a channel-last mode"
        ranks = {layer.rank for layer in batch_norms(model.layers) if not (layer.site or layer.fold)}
        if target.channels_last and target.precision == "fp16" and not ranks <= {2, 4, 5}:
            return "its channel-last fp16 batch norm aborts at rank 3, which this model may have"
        if target.precision == "bf16":
            return "it has no bf16 batch norm"
        if target.converted and (model.stored_format.name, target.precision) != ("fp32", "fp16"):
            return f"it cannot convert {model.stored_format.name} to {target.precision}"
        if self._provider == CPU and target.precision == "fp16":
            return "its CPU provider widens fp16 to fp32"
        return f"its {short_name(self._provider)} provider has no TF32" if target.simulated else None

    def assumptions(self) -> tuple[str, ...]:
        is_tensorrt = self._provider in ON_CUDA and self._provider != CUDA and self.target.precision == "tf32"
        return tuple(filter(None, [onnxruntime_clash(), f"TensorRT uses TF32 unless {_TF32_SWITCH}=0" * is_tensorrt]))

    def engine(self, source: OnnxSource, steps: Sequence[Step]) -> Engine:
        return OrtEngine(source, steps, self.target)

    def batch_norm(self, layer: Layer, parameters: Parameters, x: Tensor, layout: Layout, training: bool) -> KernelRun:
        on_gpu, last = self._provider == CUDA, layout == "channels_last"
        if last and on_gpu and x.dtype == torch.float16 and x.ndim != 4:
            raise CannotRun("onnxruntime's channel-last fp16 kernel is only sound at rank 4; see `bndiag probe`")
        by_rows = last and not on_gpu
        data = as_rows(x) if by_rows else x
        key = (x.dtype, data.ndim, parameters.epsilon, last and on_gpu, training)
        if key not in self._sessions:
            self._sessions[key] = self._session(data, parameters.epsilon, last and on_gpu, training)
        session = self._sessions[key]
        if last and on_gpu and not any(placement.is_channels_last for placement in session.placement):
            raise CannotRun("onnxruntime has no channel-last CUDA kernel for this input")
        y = torch.as_tensor(session.run_tensors(batch_norm_feeds(data, parameters))["y"])
        y = from_rows(y, x) if by_rows else y
        return KernelRun(y, f"onnxruntime {short_name(self._provider)}" + (", prefer_nhwc" if last and on_gpu else ""))

    def _session(self, x: Tensor, epsilon: float, channels_last: bool, training: bool) -> Session:
        model, provider = lone_batch_norm(x, epsilon, training).SerializeToString(), self.target.provider
        if provider:  # each layout is tried, whichever the model runs in
            provider = replace(provider, options=tuple(option for option in provider.options if option[0] != _NHWC))
        return Session(model, self.target.device, channels_last=channels_last, provider=provider)
