"""The values in an ONNX graph that do not depend on its inputs, in NumPy."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx

from bndiag.errors import BndiagError, summarize
from bndiag.formats.onnx.external_data import MAX_TENSOR_ELEMENTS, place_of
from bndiag.formats.onnx.graphs import STANDARD_DOMAINS, attributes, declared_shape, is_op, reads, subgraphs
from bndiag.numerics.formats import Array

_SLAB_ELEMENTS = 2**22
_OLDEST_EVALUATED = {"QuantizeLinear": 19, "DequantizeLinear": 19}
"""onnx's evaluator has no earlier version of these, and this one computes the same."""


def tensor_array(tensor: onnx.TensorProto, folder: Path, rows: slice = slice(None)) -> Array:
    """The tensor's values, or some rows of them. External data is read without being kept in the graph."""
    try:
        place, shape = place_of(tensor), tuple(tensor.dims)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if place and shape and place.length in (None, math.prod(shape) * dtype.itemsize) and dtype.kind in "fiub":
            (first, last, _), row = rows.indices(shape[0]), math.prod(shape[1:])
            offset = place.offset + first * row * dtype.itemsize
            values = np.fromfile(folder / place.location, dtype, count=(last - first) * row, offset=offset)
            return values.reshape(last - first, *shape[1:])
        if place:
            tensor = onnx.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=place.read(folder))
        array = onnx.numpy_helper.to_array(tensor)
        return array[rows] if shape else array
    except (ValueError, TypeError, LookupError, OSError) as error:
        raise BndiagError(
            f"the model's tensor {tensor.name!r} is damaged ({summarize(error, 120)}); save or download it again"
        ) from error


def sparse_array(sparse: onnx.SparseTensorProto, folder: Path) -> Array:
    values, indices = tensor_array(sparse.values, folder), tensor_array(sparse.indices, folder)
    dense = np.zeros(_checked(sparse.dims), values.dtype)
    if indices.ndim == 1:
        dense.flat[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return dense


def constant_array(node: onnx.NodeProto, folder: Path) -> Array:
    """The value of a Constant node, whichever attribute holds it."""
    ((name, value),) = attributes(node).items()
    if isinstance(value, onnx.TensorProto):
        return tensor_array(value, folder)
    if isinstance(value, onnx.SparseTensorProto):
        return sparse_array(value, folder)
    return np.array(value, np.float32 if name.startswith("value_float") else None)


def _checked(sizes: Iterable[int]) -> tuple[int, ...]:
    shape = tuple(int(size) for size in sizes)
    if math.prod(shape) > MAX_TENSOR_ELEMENTS:
        raise ValueError(f"it asks for a constant of shape {shape}, over the limit of {MAX_TENSOR_ELEMENTS:,} elements")
    return shape


class Scope:
    """One graph's values, with those of the graphs around it."""

    def __init__(self, graph: onnx.GraphProto, opset: int, folder: Path, outer: "Scope | None" = None) -> None:
        self.opset, self.folder, self._outer = opset, folder, outer
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}
        self._sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        self._producers = {name: node for node in graph.node for name in node.output}
        self._declared = {value.name: value for value in (*graph.value_info, *graph.input, *graph.output)}
        self._variable: set[str] = set(outer._variable) if outer else set()
        self._variable.update(value.name for value in graph.input if value.name not in self._initializers)
        for node in graph.node:
            used = node.input[:1] if is_op(node, "CastLike") else reads(node)
            if self._known_shape(node) is None and not self._variable.isdisjoint(used):
                self._variable.update(node.output)

    def producer(self, name: str) -> onnx.NodeProto | None:
        return self._producers.get(name) or (self._outer.producer(name) if self._outer else None)

    def declared(self, name: str) -> onnx.ValueInfoProto | None:
        return self._declared.get(name) or (self._outer.declared(name) if self._outer else None)

    def shape(self, name: str) -> tuple[int | None, ...] | None:
        """The shape that the graph declares for a value. None if it declares no rank."""
        declared = self.declared(name)
        return declared_shape(declared) if declared else None

    def inner(self, graph: onnx.GraphProto) -> "Scope":
        return Scope(graph, self.opset, self.folder, self)

    def is_constant(self, name: str) -> bool:
        return name not in self._variable

    def is_stored(self, name: str) -> bool:
        """Whether the file holds this value as it is."""
        node = self.producer(name)
        return name not in self._variable and (node is None or is_op(node, "Constant"))

    def derives_from(self, name: str, origin: str) -> bool:
        """Whether `name` is computed from the values (not only the shape) of `origin`."""
        pending, seen = [name], set()
        while pending:
            current = pending.pop()
            if current == origin:
                return True
            node = self.producer(current)
            if current in self._variable and current not in seen and node and not is_op(node, "Shape"):
                seen.add(current)
                pending += reads(node)
        return False

    def value(self, name: str) -> Array | None:
        """None if it depends on the model's inputs, or on an operator outside the standard."""
        if name in self._variable:
            return None
        if name in self._initializers:
            return tensor_array(self._initializers[name], self.folder)
        if name in self._sparse:
            return sparse_array(self._sparse[name], self.folder)
        if name in self._producers:
            return self._evaluate(self._producers[name], name)
        return self._outer.value(name) if self._outer else None

    def slabs(self, name: str) -> Iterator[Array]:
        """The value in parts along its first axis, so that a large weight is never in memory whole."""
        tensor = self._initializers.get(name)
        if tensor is not None and place_of(tensor) and math.prod(tensor.dims) > _SLAB_ELEMENTS:
            rows = max(1, _SLAB_ELEMENTS // math.prod(tensor.dims[1:]))
            for first in range(0, tensor.dims[0], rows):
                yield tensor_array(tensor, self.folder, slice(first, first + rows))
        elif (value := self.value(name)) is not None:
            yield value

    def fill_value(self, name: str) -> Array | None:
        """The one number that fills `name`, where only its shape depends on the inputs."""
        node = self.producer(name)
        if is_op(node, "ConstantOfShape"):
            return self._fill(node)
        value = self.value(node.input[0]) if is_op(node, "Expand") else None
        return value.reshape(()) if value is not None and value.size == 1 else None

    def _fill(self, node: onnx.NodeProto) -> Array:
        tensor = attributes(node).get("value")
        if isinstance(tensor, onnx.TensorProto):
            return tensor_array(tensor, self.folder).reshape(())
        return np.zeros((), np.float32)

    def _known_shape(self, node: onnx.NodeProto) -> Array | None:
        """The result of a Shape node, where the graph declares it."""
        shape = self.shape(node.input[0]) if is_op(node, "Shape") else None
        if shape is None:
            return None
        options = attributes(node)
        sizes = shape[options.get("start") : options.get("end")]
        return None if None in sizes else np.array(sizes, np.int64)

    def _evaluate(self, node: onnx.NodeProto, name: str) -> Array | None:
        if node.domain not in STANDARD_DOMAINS or any(subgraphs(node)) or node.op_type.startswith("Random"):
            return None
        if node.op_type == "Constant":
            return constant_array(node, self.folder)
        if (shape := self._known_shape(node)) is not None:
            return shape
        first = self.value(node.input[0])
        if first is None or node.op_type == "Identity":
            return first
        if node.op_type == "ConstantOfShape":
            return np.broadcast_to(self._fill(node), _checked(first))
        if node.op_type in ("Cast", "CastLike"):
            return self._cast(node, first)
        inputs = {read: self.value(read) for read in node.input[1:] if read} | {node.input[0]: first}
        if any(value is None for value in inputs.values()):
            return None
        from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

        graph = onnx.helper.make_graph([node], "constant", [], [])
        opset = max(self.opset, _OLDEST_EVALUATED.get(node.op_type, 1))
        try:
            evaluator = ReferenceEvaluator(graph, opsets={"": opset})
        except (NotImplementedError, RuntimeError):  # it lacks this version of the operator
            return None
        with np.errstate(all="ignore"):
            return np.asarray(evaluator.run([name], inputs)[0])  # type: ignore[index]

    def _cast(self, node: onnx.NodeProto, value: Array) -> Array:
        element = attributes(node).get("to")
        if node.op_type == "CastLike":
            if (like := self.value(node.input[1])) is not None:
                element = onnx.helper.np_dtype_to_tensor_dtype(like.dtype)
            elif declared := self.declared(node.input[1]):
                element = declared.type.tensor_type.elem_type
        with np.errstate(over="ignore"):
            return value.astype(onnx.helper.tensor_dtype_to_np_dtype(element)) if element else value


def scoped_nodes(graph: onnx.GraphProto, scope: Scope) -> Iterator[tuple[onnx.NodeProto, Scope]]:
    """Every node with its graph's scope, those in branches and loop bodies too."""
    for node in graph.node:
        yield node, scope
        for inner in subgraphs(node):
            yield from scoped_nodes(inner, scope.inner(inner))
