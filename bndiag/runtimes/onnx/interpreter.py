"""Running ONNX nodes with torch."""

from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch

from bndiag.errors import CannotRun, StepFailed, Unsupported, summarize
from bndiag.formats.onnx.constants import constant_array, sparse_array, tensor_array
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.graphs import STANDARD_DOMAINS, attributes, is_op, reads
from bndiag.formats.pytorch.module import has_torch_dtype, to_tensor
from bndiag.numerics.formats import FP16, Array
from bndiag.runtimes.devices import round_to_tf32
from bndiag.runtimes.onnx.operators import NEWEST_OPSET, Context, find_operator, full_name
from bndiag.runtimes.onnxruntime.node import NodeRuntime, picks_neighbours
from bndiag.runtimes.program import Value, cast_floats, is_float

CONVOLUTIONS = ("Conv", "ConvTranspose", "com.microsoft.FusedConv")
MATRIX_PRODUCTS = ("Gemm", "MatMul", "Einsum", "com.microsoft.FusedGemm", "com.microsoft.FusedMatMul")
# Their later inputs say how to compute and are no data, so converters leave them in float32.
_WITH_SETTINGS = ("Resize", "Upsample", "QuantizeLinear", "DequantizeLinear")
_SMALL_WEIGHT, _OFTEN = 10_000, 6


def uncovered(node: onnx.NodeProto, opset: int) -> str | None:
    """Why there is no function for this node, if there is none."""
    if node.domain not in STANDARD_DOMAINS:
        known = find_operator(node.op_type, opset, node.domain)
        return None if known else f"{node.domain}.{node.op_type} is not a standard operator"
    if node.op_type != "Constant" and find_operator(node.op_type, opset) is None:
        return f"{node.op_type} (opset {opset}) has no differentiable float64 version in bndiag"
    may_have_changed = opset > NEWEST_OPSET and onnx.defs.has(node.op_type)
    if may_have_changed and onnx.defs.get_schema(node.op_type, opset).since_version > NEWEST_OPSET:
        return f"{node.op_type} changed after opset {NEWEST_OPSET}, the newest that bndiag knows"
    return None


def _as_converted(value: Value, floats: torch.dtype | None) -> Value:
    """An operand in the run's type. fp16 converters clamp a constant, so that it stays finite and non-zero."""
    if floats == torch.float16 and is_float(value) and value.itemsize > 2:
        clamped = value.abs().clamp(FP16.smallest_subnormal, FP16.largest).copysign(value)
        value = torch.where(value.isfinite() & (value != 0), clamped, value)
    return cast_floats(value, floats)


class _Parsed:
    """Reading a node's fields from protobuf takes longer than most small operators do, so it is done once."""

    def __init__(self, node: onnx.NodeProto, opset: int) -> None:
        self.node, self.op, self.reads, self.attributes = node, node.op_type, reads(node), attributes(node)
        self.inputs, self.outputs = list(node.input), list(node.output)
        self.uncovered, self.operator = uncovered(node, opset), find_operator(node.op_type, opset, node.domain)
        self.is_constant, self.picks_neighbours = is_op(node, "Constant"), picks_neighbours(node)


@dataclass(frozen=True)
class Interpreter:
    """`floats` and `exact` are as in `Context`. `simulate_tf32` rounds the operands of products.

    `runtime` takes the nodes that torch cannot run. `observe` sees each node that runs in a branch or a loop's body,
    with the values that it has read and made.
    """

    source: OnnxSource
    device: torch.device
    floats: torch.dtype | None = None
    exact: bool = False
    simulate_tf32: bool = False
    runtime: NodeRuntime | None = None
    observe: Callable[[onnx.NodeProto, Mapping[str, Value]], None] | None = None
    _parsed: dict[int, _Parsed] = field(default_factory=dict, compare=False)

    def tensor(self, array: Array) -> torch.Tensor:
        """The array on the device, in its own dtype."""
        if not has_torch_dtype(array):
            raise Unsupported(f"the type {array.dtype.name} is not covered")
        return to_tensor(array, share=True).to(self.device)

    def initializers(self, graph: onnx.GraphProto) -> dict[str, Any]:
        """Maps each initializer's name to a function that reads its values."""
        folder = self.source.folder
        dense = {tensor.name: partial(tensor_array, tensor, folder) for tensor in graph.initializer}
        return dense | {part.values.name: partial(sparse_array, part, folder) for part in graph.sparse_initializer}

    def node(self, node: onnx.NodeProto, inputs: Sequence[Value]) -> list[Value]:
        """`inputs` are the values of `reads(node)`. Returns one value per named output that it computes.

        Raises `Unsupported` for what neither the operator's function nor the runtime can do.
        """
        if (parsed := self._parsed.get(id(node))) is None:  # It holds the node, so no other gets that id.
            parsed = self._parsed[id(node)] = _Parsed(node, self.source.opset)
        values = dict(zip(parsed.reads, inputs, strict=True))
        try:
            return self._in_torch(parsed, values)
        except Unsupported as reason:
            # A kernel that fails in the actual run is a finding about that device, so nothing stands in for it.
            if self.runtime and (self.exact or not isinstance(reason, StepFailed)):
                with suppress(CannotRun):
                    return self._in_runtime(self.runtime, node, values)
            raise

    def _in_runtime(self, runtime: NodeRuntime, node: onnx.NodeProto, values: Mapping[str, Value]) -> list[Value]:
        floats = self.floats or next((value.dtype for value in values.values() if is_float(value)), None)
        return [cast_floats(tensor.to(self.device), floats) for tensor in runtime.run(node, values)]

    def _in_torch(self, parsed: _Parsed, values: Mapping[str, Value]) -> list[Value]:
        if parsed.uncovered:
            raise Unsupported(parsed.uncovered)
        if parsed.is_constant:
            return [self.tensor(constant_array(parsed.node, self.source.folder))]
        for array in (value for value in values.values() if isinstance(value, np.ndarray)):
            raise Unsupported(f"the type {array.dtype.name} is not covered")
        try:
            results = self._apply(parsed, values)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise StepFailed(f"{parsed.op} failed in torch: {summarize(error, 160)}") from error
        return [cast_floats(result, self.floats) for name, result in zip(parsed.outputs, results, strict=False) if name]

    def _apply(self, parsed: _Parsed, values: Mapping[str, Value]) -> tuple[Value, ...]:
        node, operator = parsed.node, parsed.operator
        assert operator is not None
        inputs: list[Value] = [values[name] if name else None for name in parsed.inputs]
        data = 1 if parsed.op in _WITH_SETTINGS and not self.exact else len(inputs)
        inputs[:data] = [_as_converted(value, self.floats) for value in inputs[:data]]
        if self.runtime and parsed.picks_neighbours:
            with suppress(CannotRun):
                return (self.runtime.resize(node, {**values, node.input[0]: inputs[0]}),)
        if self.simulate_tf32 and full_name(node.op_type, node.domain) in CONVOLUTIONS + MATRIX_PRODUCTS:
            inputs[:2] = [round_to_tf32(value) for value in inputs[:2]]
        options = {name: self._attribute(value, values) for name, value in parsed.attributes.items()}
        if operator.needs_context:
            options["context"] = Context(self.device, self.floats, self.exact, len(node.output))
        try:
            results = operator.function(*inputs, **options)
        except NotImplementedError:
            narrow = next((value.dtype for value in inputs if is_float(value) and value.itemsize == 2), None)
            if narrow is None:
                raise
            # torch lacks this half-precision kernel; those that it has compute in float32 too.
            wide = replace(self, floats=torch.float32)._apply(
                parsed, {k: cast_floats(v, narrow) for k, v in values.items()}
            )
            return tuple(cast_floats(list(wide), narrow))
        return results if isinstance(results, tuple) else (results,)

    def _attribute(self, value: Any, outer: Mapping[str, Value]) -> Any:
        if isinstance(value, bytes):
            return value.decode()
        if isinstance(value, list):
            return [self._attribute(item, outer) for item in value]
        if isinstance(value, onnx.TensorProto):
            return self.tensor(tensor_array(value, self.source.folder))
        if isinstance(value, onnx.GraphProto):
            weights = {name: self.tensor(read()) for name, read in self.initializers(value).items()}
            return partial(self._subgraph, value, {**outer, **weights})
        return value

    def _subgraph(self, graph: onnx.GraphProto, outer: dict[str, Value], *inputs: Value) -> tuple[Value, ...]:
        own = {declared.name: value for declared, value in zip(graph.input, inputs, strict=False)}
        values: MutableMapping[str, Value] = ChainMap(own, outer)
        for node in graph.node:
            results = self.node(node, [values[name] for name in reads(node)])
            values.update(zip(filter(None, node.output), results, strict=False))
            if self.observe:
                self.observe(node, values)
        return tuple(values[output.name] for output in graph.output)


class Constants:
    """The values of the main graph that do not depend on its inputs, each computed on first use.

    A cast of a constant rounds even in the exact run, since it defines the weight. On a CPU, a large
    weight is kept only once it is used often, so a model that runs a few times is never in memory whole.
    """

    def __init__(self, interpreter: Interpreter) -> None:
        graph = interpreter.source.proto.graph
        self._interpreter = interpreter
        self._readers = interpreter.initializers(graph)
        self._producers = {name: node for node in graph.node for name in node.output}
        self._values: dict[str, Value] = {}
        self._uses = Counter[str]()

    def stored_as(self, name: str) -> str:
        """Follows the first operand of each node, as through a Transpose, a Cast or a DequantizeLinear."""
        while name in self._producers and self._producers[name].input:
            name = self._producers[name].input[0]
        return name

    def __getitem__(self, name: str) -> Value:
        if name in self._values:
            return self._values[name]
        interpreter = self._interpreter
        if name in self._readers:
            if not has_torch_dtype(array := self._readers[name]()):
                return array  # for the runtime
            found = {name: interpreter.tensor(array)}
            self._uses[name] += 1
            if self._uses[name] < _OFTEN and found[name].numel() > _SMALL_WEIGHT and not found[name].is_cuda:
                return cast_floats(found[name], interpreter.floats)
        else:
            node = self._producers[name]
            evaluator = replace(interpreter, floats=None) if is_op(node, "Cast") else interpreter
            results = evaluator.node(node, [self[read] for read in reads(node)])
            found = dict(zip(filter(None, node.output), results, strict=False))
        self._values.update({key: cast_floats(value, interpreter.floats) for key, value in found.items()})
        return self._values[name]
