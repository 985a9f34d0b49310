"""Single ONNX nodes in onnxruntime: those that have no exact form, and the index arithmetic of Resize."""

import itertools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from bndiag.errors import CannotRun
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.graphs import attributes, is_op
from bndiag.formats.pytorch.module import has_torch_dtype
from bndiag.formats.pytorch.weights import to_array
from bndiag.runtimes.devices import CPU
from bndiag.runtimes.onnx.engine import READABLE_IR_VERSION, element_type
from bndiag.runtimes.program import Value, cast_floats

if TYPE_CHECKING:
    from bndiag.runtimes.onnxruntime.session import Session

_FLOAT_TYPES = (torch.float64, torch.float32, torch.float16)
"""A node runs in the widest of these that the runtime has a kernel for."""


def picks_neighbours(node: onnx.NodeProto) -> bool:
    """Whether each of the node's output elements is a copy of the nearest input element."""
    if not is_op(node, "Resize", "Upsample"):
        return False
    options = attributes(node)
    cropping = options.get("coordinate_transformation_mode") == b"tf_crop_and_resize"
    return options.get("mode", b"nearest") == b"nearest" and not cropping


class NodeRuntime:
    """Runs nodes of one model on `device`, or else on the CPU. `runs` counts the calls of `run` that worked."""

    def __init__(self, source: OnnxSource, device: torch.device) -> None:
        self._source, self._devices = source, list(dict.fromkeys([device, CPU]))
        self._sessions: dict[tuple[object, ...], tuple[Session, torch.dtype]] = {}
        self._neighbours: dict[tuple[object, ...], list[Tensor]] = {}
        self._masks: dict[tuple[object, ...], list[Tensor]] = {}
        self.runs = 0

    def run(self, node: onnx.NodeProto, values: Mapping[str, Value]) -> list[Tensor]:
        """`values` holds all that the node reads; an array is a constant whose type torch lacks. Raises `CannotRun`."""
        results = self._dropout(node, values) if is_op(node, "Dropout") else self._run(node, values)
        self.runs += 1
        return results

    def _dropout(self, node: onnx.NodeProto, values: Mapping[str, Value]) -> list[Tensor]:
        """All runs share one mask, or their differences would pass for rounding."""
        x = values[node.input[0]]
        if (key := (node.name, x.shape)) not in self._masks:
            self._masks[key] = self._run(node, {**values, node.input[0]: torch.ones_like(x)})
        factors, *others = self._masks[key]
        return [x * factors.to(x), *others]

    def resize(self, node: onnx.NodeProto, values: Mapping[str, Value]) -> Tensor:
        """A nearest-neighbour Resize, differentiable in its data.

        Which neighbour wins a tie differs between versions and providers, so the runtime is asked.
        """
        x = values[node.input[0]]
        settings = {name: values[name] for name in node.input[1:] if name}
        key = (node.name, x.shape, *(tuple(setting.flatten().tolist()) for setting in settings.values()))
        if key not in self._neighbours:
            numbered = torch.arange(x.numel(), dtype=torch.int32).reshape(x.shape)
            (picked,) = self._run(node, {node.input[0]: numbered, **settings})
            self._neighbours[key] = [_sources_along(picked, x.shape, axis) for axis in range(x.ndim)]
        for axis, sources in enumerate(self._neighbours[key]):
            if not torch.equal(sources, torch.arange(x.shape[axis])):
                x = x.index_select(axis, sources.to(x.device))
        return x

    def _run(self, node: onnx.NodeProto, values: Mapping[str, Value]) -> list[Tensor]:
        tensors = {name: tensor.detach() for name, tensor in values.items() if isinstance(tensor, Tensor)}
        if any(isinstance(value, list) for value in values.values()):
            raise CannotRun("a sequence cannot be passed to a single node")
        key = (node.name, *(tensor.is_floating_point() for tensor in tensors.values()))
        if key not in self._sessions:
            self._sessions[key] = self._first_session(node, values)
        session, floats = self._sessions[key]
        results = session.run(
            {name: to_array(cast_floats(tensor, floats).contiguous()) for name, tensor in tensors.items()}
        )
        if not all(isinstance(result, np.ndarray) and has_torch_dtype(result) for result in results.values()):
            raise CannotRun("its result is no numeric tensor")
        return [torch.from_numpy(result) for result in results.values()]

    def _first_session(self, node: onnx.NodeProto, values: Mapping[str, Value]) -> tuple["Session", torch.dtype]:
        from bndiag.runtimes.onnxruntime.session import Session

        failures = []
        for floats, device in itertools.product(_FLOAT_TYPES, self._devices):
            try:
                return Session(self._model(node, values, floats), device, folder=self._source.folder.resolve()), floats
            except CannotRun as error:
                failures.append(error)
        raise failures[0]

    def _model(self, node: onnx.NodeProto, values: Mapping[str, Value], floats: torch.dtype) -> bytes:
        inputs, constants = [], []
        for name, value in values.items():
            if isinstance(value, Tensor):
                element = element_type(cast_floats(value.new_empty(0).detach(), floats))
                inputs.append(helper.make_tensor_value_info(name, element, None))
            else:
                constants.append(numpy_helper.from_array(value, name))
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        graph = helper.make_graph([node], "node", inputs, outputs, constants)
        opsets = self._source.proto.opset_import
        return helper.make_model(graph, ir_version=READABLE_IR_VERSION, opset_imports=opsets).SerializeToString()


def _sources_along(picked: Tensor, shape: torch.Size, axis: int) -> Tensor:
    """`picked` has each output element's flat position in the input. This gives the input indices along one axis."""
    if not picked.numel():
        return torch.zeros(picked.shape[axis], dtype=torch.long)
    line = picked[tuple(slice(None) if other == axis else 0 for other in range(picked.ndim))].long()
    return line // math.prod(shape[axis + 1 :]) % shape[axis]
