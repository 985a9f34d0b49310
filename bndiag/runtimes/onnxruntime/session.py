"""onnxruntime sessions that run where they were asked to, or not at all."""

import contextlib
import io
import math
import os
import re
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import onnxruntime
import torch  # loaded first, so that onnxruntime finds the CUDA libraries that came with it

from bndiag.errors import BndiagError, CannotRun, summarize
from bndiag.formats.pytorch.weights import to_array
from bndiag.numerics.formats import Array
from bndiag.options.runtimes import Provider
from bndiag.runtimes.onnxruntime.providers import CPU, CUDA, add_providers, onnxruntime_clash
from bndiag.supervise import watched

_TYPESTRS = {
    "tensor(float)": "<f4", "tensor(float16)": "<f2", "tensor(double)": "<f8", "tensor(int64)": "<i8",
    "tensor(int32)": "<i4", "tensor(int8)": "|i1", "tensor(uint8)": "|u1", "tensor(bool)": "|b1",
}  # fmt: skip
_FATAL_ONLY = 4  # errors reach us as exceptions; logged too, they would clutter the terminal
_LOOP_NODE = b'"\x04Loop'
"""The field op_type of such a node, as protobuf stores it."""
_LOOP_LIMIT, _LOOP_SECONDS = "BNDIAG_LOOP_SECONDS", 60
"""The variable that sets the longest run of a graph with a Loop, and its default."""


def _loop_seconds() -> float:
    text = os.environ.get(_LOOP_LIMIT) or str(_LOOP_SECONDS)
    if not re.fullmatch(r"\d{1,9}(\.\d+)?", text):
        raise BndiagError(f"{_LOOP_LIMIT} is {text!r}; set it to a number of seconds")
    return float(text)


@contextlib.contextmanager
def _failures() -> Iterator[None]:
    try:
        with watched("onnxruntime"), contextlib.redirect_stdout(io.StringIO()):  # It prints advice if a provider fails.
            yield
    except BndiagError:
        raise
    except Exception as error:  # onnxruntime's errors have no common base
        if re.search("BFCArena.*Failed to allocate|out of memory|STATUS_ALLOC_FAILED", str(error), re.DOTALL):
            raise torch.OutOfMemoryError("onnxruntime is out of memory") from error
        text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h):\d+ .*?\)( const)? ", "", str(error))
        text = text.rpartition("Status Message: ")[2].rpartition(" was false. ")[2] or text
        raise CannotRun(f"onnxruntime: {summarize(Exception(text))}") from error


class Placed(NamedTuple):
    """A node, and the provider that took it."""

    provider: str
    domain: str
    op: str
    name: str

    @property
    def is_channels_last(self) -> bool:
        return "nhwc" in self.domain


class Session:
    """`placement` has each node as it was assigned, unless it runs on the CPU and no `provider` is named.

    The `provider` has its full name. By default it is that of the device.
    With `tf32` None, onnxruntime's default holds. External data is read from `weights`, or else from `folder`.
    """

    def __init__(
        self,
        model: bytes | Path,
        device: torch.device,
        *,
        optimize: bool = False,
        tf32: bool | None = False,
        flush_subnormals: bool = False,
        channels_last: bool = False,
        provider: Provider | None = None,
        folder: Path | None = None,
        weights: Mapping[str, Array] | None = None,
    ) -> None:
        self._device, on_gpu = device, device.type == "cuda"
        self._has_loop = isinstance(model, bytes) and _LOOP_NODE in model
        is_placed = on_gpu or provider is not None
        provider = provider or Provider(CUDA if on_gpu else CPU)
        if provider.name == CUDA and CUDA not in onnxruntime.get_available_providers():
            advice = onnxruntime_clash() or "install onnxruntime-gpu in its place"
            raise CannotRun(f"this onnxruntime has no CUDA provider; {advice}")
        onnxruntime.set_default_logger_severity(_FATAL_ONLY)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False  # an arena would keep every traced tensor's memory for good
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores next
        options.add_session_config_entry("session.record_ep_graph_assignment_info", str(int(is_placed)))
        if folder is not None:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        if weights:  # the session copies them as it starts
            values = [onnxruntime.OrtValue.ortvalue_from_numpy(weight) for weight in weights.values()]
            options.add_external_initializers(list(weights), values)
        cuda: dict[str, object] = {"device_id": device.index, "prefer_nhwc": int(channels_last)}
        cuda["arena_extend_strategy"] = "kSameAsRequested"  # by default it doubles, and leaves torch no room
        cuda |= {} if tf32 is None else {"use_tf32": int(tf32)}
        if flush_subnormals:
            options.add_session_config_entry("session.set_denormal_as_zero", "1")
        with _failures():
            providers = add_providers(options, provider, cuda)
            self._session = onnxruntime.InferenceSession(model, options, providers, enable_fallback=0)
        self.placement = self._placement(provider.name) if is_placed else []

    def _placement(self, wanted: str) -> list[Placed]:
        if wanted not in self._session.get_providers():
            libraries = "its CUDA and cuDNN versions" if wanted == CUDA else "its options and the libraries it needs"
            raise CannotRun(f"onnxruntime could not start its {wanted}; check {libraries}")
        placement = [
            Placed(part.ep_name, node.domain, node.op_type, node.name)
            for part in self._session.get_provider_graph_assignment_info()
            for node in part.get_nodes()
        ]
        if not any(node.provider == wanted for node in placement):
            others = " and ".join(dict.fromkeys(node.provider for node in placement))
            raise CannotRun(f"{wanted} takes no node, and {others or CPU} would run them all")
        return placement

    def nodes_by_provider(self) -> dict[str, tuple[str, ...]]:
        providers = dict.fromkeys(placement.provider for placement in self.placement)
        return {
            provider: tuple(node.name or node.op for node in self.placement if node.provider == provider)
            for provider in providers
        }

    @contextlib.contextmanager
    def _running(self) -> Iterator[onnxruntime.RunOptions | None]:
        """Gives the options through which an endless Loop is stopped."""
        if not self._has_loop:
            with _failures():
                yield None
            return
        options, seconds = onnxruntime.RunOptions(), _loop_seconds()
        timer = threading.Timer(seconds, setattr, (options, "terminate", True))
        timer.start()
        try:
            with _failures():
                yield options
        except CannotRun:
            if not options.terminate:
                raise
            raise BndiagError(
                f"onnxruntime did not get to the end of a Loop in {seconds:g} s; "
                f"check its condition and the inputs, or allow more with {_LOOP_LIMIT}"
            ) from None
        finally:
            timer.cancel()

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        names = [output.name for output in self._session.get_outputs()]
        with self._running() as options:
            return dict(zip(names, self._session.run(names, dict(feeds), options), strict=True))

    def run_tensors(self, feeds: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """On a GPU, inputs and outputs stay there, if torch has a type for each output. Else arrays come back."""
        outputs = {output.name: _TYPESTRS.get(output.type) for output in self._session.get_outputs()}
        if self._device.type != "cuda" or not all(outputs.values()):
            return self.run({name: to_array(tensor.contiguous()) for name, tensor in feeds.items()})
        feeds = {name: tensor.to(self._device).contiguous() for name, tensor in feeds.items()}
        torch.cuda.synchronize(self._device)  # onnxruntime works on a stream of its own
        with self._running() as options:
            binding = self._session.io_binding()
            for name, tensor in feeds.items():
                if tensor.numel():
                    dtype = to_array(torch.empty(0, dtype=tensor.dtype)).dtype.type
                    binding.bind_input(name, "cuda", self._device.index, dtype, tensor.shape, tensor.data_ptr())
                else:
                    binding.bind_cpu_input(name, to_array(tensor))
            for name in outputs:
                binding.bind_output(name, "cuda", self._device.index)
            self._session.run_with_iobinding(binding, options)
            binding.synchronize_outputs()
            # The list belongs to the binding, and keeps every output alive for as long as one is in use.
            values = dict(zip(outputs, binding.get_outputs(), strict=True))
        return {name: _tensor(value, outputs[name], (binding, feeds, self)) for name, value in values.items()}


def _tensor(value: Any, typestr: str | None, owners: object) -> torch.Tensor:
    """A view of an OrtValue on a GPU."""
    if not (value.data_ptr() and math.prod(value.shape()) and value.device_name().lower() == "cuda"):
        return torch.from_numpy(value.numpy())
    interface = {"shape": tuple(value.shape()), "typestr": typestr, "data": (value.data_ptr(), False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface, owners=(value, owners)))
