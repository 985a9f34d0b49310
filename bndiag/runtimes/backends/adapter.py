"""A `Backend` as a whole runtime: inner tensors, replaced values and single layers all come from its `load`."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from bndiag.errors import CannotRun, OptionError, last_line
from bndiag.formats.onnx.external_data import take_in_weights
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.pytorch.module import has_torch_dtype, to_tensor
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import Layer, Model
from bndiag.graph.steps import Step
from bndiag.numerics.batch_norm import Parameters
from bndiag.numerics.formats import FORMATS, Array
from bndiag.options.settings import Settings
from bndiag.runtimes.backends.backend import Backend
from bndiag.runtimes.batch_norm import as_rows, from_rows
from bndiag.runtimes.devices import CPU, torch_dtype
from bndiag.runtimes.onnx.engine import GraphEngine, batch_norm_feeds, lone_batch_norm
from bndiag.runtimes.program import Target, Value, cast_floats, is_float
from bndiag.runtimes.runtime import Engine, KernelRun, Layout, Runtime
from bndiag.supervise import watched
from bndiag.support.wording import spell_shape

_FLOATS: dict[int, torch.dtype] = {onnx.TensorProto.FLOAT: torch.float32, onnx.TensorProto.DOUBLE: torch.float64}
"""Results that the graph has in these types are brought to them, so that a runtime cannot set its own tolerance."""


@contextmanager
def _failures(name: str) -> Iterator[None]:
    try:
        with watched(name):
            yield
    except (CannotRun, MemoryError):
        raise
    except Exception as error:
        raise CannotRun(f"{name}: {last_line(error)}") from error


def _arrays(named: Iterable[tuple[str, Any]], has_optionals: bool) -> Iterator[tuple[str, Array]]:
    """Sequences and empty optionals are left out. Nothing else may be, or it would go unchecked."""
    for name, result in named:
        is_sequence = isinstance(result, list) and all(isinstance(item, np.ndarray | dict) for item in result)
        if is_sequence or (result is None and has_optionals):
            continue
        array = np.asarray(result).copy() if hasattr(result, "__array__") else None
        if array is None or (array.dtype == object and not all(isinstance(item, str | bytes) for item in array.flat)):
            raise ValueError(f"its result for {name} is no array of numbers ({type(result).__name__})")
        yield name, array


def _float_types(model: onnx.ModelProto) -> dict[str, torch.dtype]:
    """The float type of each output, as far as it can be inferred."""
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        outputs = onnx.shape_inference.infer_shapes(model).graph.output
        return {value.name: found for value in outputs if (found := _FLOATS.get(value.type.tensor_type.elem_type))}
    return {}


class LoadedModel:
    """A model loaded in the given precision, or else the target's. Any error of the backend becomes `CannotRun`."""

    def __init__(
        self, runtime: "BackendRuntime", model: onnx.ModelProto, optimize: bool = False, precision: str | None = None
    ) -> None:
        self._name, self._outputs = runtime.target.backend, [output.name for output in model.graph.output]
        self._has_optionals = any(node.op_type.startswith("Optional") for node in model.graph.node)
        with _failures(self._name):
            self._run = runtime.backend.load(model, precision or runtime.precision(runtime.target.precision), optimize)

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Inputs and results are copied, since a runtime may write to its buffers."""
        with _failures(self._name):
            results = self._run({name: np.array(array, order="C") for name, array in feeds.items()})
            if len(results) != len(self._outputs):
                raise ValueError(f"it gave {len(results)} results for {len(self._outputs)} outputs")
            return dict(_arrays(zip(self._outputs, results, strict=True), self._has_optionals))


class BackendRuntime(Runtime):
    def __init__(self, target: Target, backend: Backend) -> None:
        super().__init__(target)
        self.backend = backend
        self._layers: dict[tuple[object, ...], LoadedModel] = {}

    def precision(self, asked: str | None) -> str:
        try:
            chosen = self.backend.precision(asked)
        except Exception as error:
            raise OptionError(
                "backend", f"--backend {self.target.backend} does not start: {last_line(error)}"
            ) from error
        if chosen not in FORMATS:
            raise OptionError(
                "backend", f"--backend {self.target.backend} computes in {chosen!r}, which bndiag does not know"
            )
        return chosen

    def version(self) -> str:
        with suppress(AttributeError, ImportError, ValueError):
            self.package = self.backend.package
            return super().version().partition("-")[0]
        return "unknown"

    def place(self) -> str:
        return self.backend.device

    def settled(self, settings: Settings) -> Target:
        """Unless it is told a precision, it runs in the one that it chooses, as it does for its users."""
        if settings.device.startswith("cuda"):
            raise OptionError("backend", f"--backend {self.target.backend} chooses its own device; drop --device")
        target, chosen = dataclasses.replace(self.target, device=CPU), self.precision(settings.float_precision)
        if FORMATS[chosen].fraction_bits >= FORMATS[target.precision].fraction_bits:
            return target
        is_converted = target.converted or FORMATS[chosen].dtype != FORMATS[target.precision].dtype
        return dataclasses.replace(target, precision=chosen, converted=is_converted, narrowed_from=target.precision)

    def obstacle(self, model: Model) -> str | None:
        target = self.target
        if target.channels_last:
            return super().obstacle(model)
        chosen = self.precision(target.precision)
        if chosen != target.precision and target.precision != model.stored_format.name:
            return f"it computes in {chosen} on this machine when it is asked for {target.precision}"
        return None

    def assumptions(self) -> tuple[str, ...]:
        target, chosen = self.target, self.precision(self.target.precision)
        if target.narrowed_from:
            return (f"{target.backend} chose {chosen} by itself; the tolerance is still {target.narrowed_from}'s",)
        if chosen != target.precision:
            return (f"{target.backend} computes this {target.precision} model in {chosen} on this machine",)
        usual = self.precision(None)
        is_narrower = FORMATS[usual].fraction_bits < FORMATS[chosen].fraction_bits
        return (f"unless it is told {chosen}, {target.backend} computes in {usual} on this machine",) * is_narrower

    def engine(self, source: OnnxSource, steps: Sequence[Step]) -> Engine:
        return BackendEngine(self, source, steps)

    def batch_norm(self, layer: Layer, parameters: Parameters, x: Tensor, layout: Layout, training: bool) -> KernelRun:
        data = as_rows(x) if layout == "channels_last" else x
        data = data.to(getattr(torch, layer.variance.dtype.name)) if self.target.converted else data
        if (key := (data.dtype, data.ndim, parameters.epsilon, training)) not in self._layers:
            self._layers[key] = LoadedModel(self, lone_batch_norm(data, parameters.epsilon, training))
        feeds = {name: to_array(tensor) for name, tensor in batch_norm_feeds(data, parameters).items()}
        result = self._layers[key].run(feeds).get("y")
        if result is None or result.shape != data.shape:
            raise CannotRun(f"{self.target.backend}: its batch norm does not keep the shape {spell_shape(data.shape)}")
        y = to_tensor(result)
        return KernelRun((from_rows(y, x) if layout == "channels_last" else y).to(x.dtype), self.target.backend)


class BackendEngine(GraphEngine[LoadedModel]):
    """In a narrower precision than the stored one, the graph keeps its types, and the runtime narrows within."""

    def __init__(self, runtime: BackendRuntime, source: OnnxSource, steps: Sequence[Step]) -> None:
        super().__init__(source, runtime.target)
        self._runtime = runtime
        self._computed = {name for step in steps if not step.given for name in step.outputs}
        self._types: dict[str, torch.dtype] = {}
        self._norms = [step for step in steps if step.role == "batch norm"]
        self._channels = {tensor.name: tensor.dims[0] for tensor in self._graph.initializer if len(tensor.dims) == 1}
        names = [name for step in steps for name in step.outputs]
        self._floats = _float_types(self._model(names, {})) if steps else {}
        if steps:
            self._variant(names, {}, optimize=False)

    def run(
        self, inputs: Mapping[str, Tensor], keep: Collection[str], replace: Mapping[str, Tensor], optimize: bool
    ) -> dict[str, Value]:
        feeds = self._feeds(inputs)
        replace = {name: tensor.to(self._types.get(name, tensor.dtype)) for name, tensor in replace.items()}
        arrays = {name: to_array(tensor) for name, tensor in (feeds | replace).items()}
        results = self._variant(keep, replace, optimize).run(arrays)
        values = {name: to_tensor(array, share=True) for name, array in results.items() if has_torch_dtype(array)}
        if lost := [name for name in keep if name in self._floats and name not in values]:
            raise CannotRun(f"{self.target.backend}: its result for {lost[0]} is no array of numbers")
        values = {name: cast_floats(tensor, self._floats.get(name)) for name, tensor in values.items()}
        self._types |= {name: tensor.dtype for name, tensor in values.items()}
        if not optimize:
            self._check_shapes(feeds | values)
        if self.target.converted and not optimize:
            values |= {name: self._narrowed(values[name]) for name in self._computed & values.keys()}
        return {name: tensor.to(self.target.exact_device) for name, tensor in (feeds | values).items()}

    def _check_shapes(self, values: Mapping[str, Tensor]) -> None:
        """Batch norms are taken apart by channel before the exact run could notice a wrong shape."""
        for step in self._norms:
            x, y = values.get(step.inputs[0]), values.get(step.outputs[0])
            channels = self._channels.get(step.inputs[1])
            if x is None or y is None:
                continue
            if x.shape != y.shape or channels not in (None, x.shape[1] if x.ndim > 1 else 1):
                shapes = f"{spell_shape(x.shape)} before {step.name} and {spell_shape(y.shape)} after it"
                raise CannotRun(f"{self.target.backend}: it gave {shapes}, which does not fit that layer")

    def _narrowed(self, value: Tensor) -> Tensor:
        """Rounds a value as the next step reads it. If it would overflow, the runtime must have kept it wide."""
        if not is_float(value):
            return value
        narrow = value.to(torch_dtype(self.target.precision))
        return narrow if torch.equal(narrow.isfinite(), value.isfinite()) else value

    def _load(self, keep: Collection[str], replacements: Mapping[str, Tensor], optimize: bool) -> LoadedModel:
        model = self._model(keep, replacements)
        take_in_weights(model, self._source.folder)
        return LoadedModel(self._runtime, model, optimize)
