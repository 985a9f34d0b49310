"""The table of ONNX operators.

An operator is one function. It takes the node's inputs by position (None for an omitted one) and
its attributes as keywords with the standard's defaults, and computes in the dtype of its inputs.
One that needs more asks for the keyword `context`.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from onnx import TensorProto
from torch import Tensor

from bndiag.errors import Unsupported
from bndiag.formats.onnx.graphs import STANDARD_DOMAINS

NEWEST_OPSET = 29
"""The operators have been checked against the standard up to this version."""

MICROSOFT = "com.microsoft"
"""The domain of onnxruntime's own operators. It has a single version."""

Function = TypeVar("Function", bound=Callable[..., Any])
Ints = Sequence[int]

_DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.UINT8: torch.uint8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.UINT32: torch.uint32,
    TensorProto.UINT64: torch.uint64,
    TensorProto.BOOL: torch.bool,
}


@dataclass(frozen=True)
class Context:
    """`floats` is the dtype that stands for every float type, or None to keep each as it is written.

    `exact` asks for the most accurate formula instead of the backend's kernel.
    """

    device: torch.device
    floats: torch.dtype | None
    exact: bool
    output_count: int

    def dtype(self, element_type: int) -> torch.dtype:
        if element_type not in _DTYPES:
            raise Unsupported(f"the type {TensorProto.DataType.Name(element_type)} is not covered")
        dtype = _DTYPES[element_type]
        return self.floats if self.floats and dtype.is_floating_point else dtype


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    needs_context: bool


OPERATORS: dict[str, dict[int, Operator]] = defaultdict(dict)
"""By `full_name`, then by the first opset."""


def full_name(op_type: str, domain: str) -> str:
    """A standard operator goes by its type alone, any other as in "com.microsoft.Gelu"."""
    return op_type if domain in STANDARD_DOMAINS else f"{domain}.{op_type}"


def operator(*op_types: str, since: int = 1, domain: str = "") -> Callable[[Function], Function]:
    """Registers a function for these operators, from opset `since` until a later one takes over."""

    def register(function: Function) -> Function:
        needs_context = inspect.isfunction(function) and "context" in inspect.signature(function).parameters
        for op_type in op_types:
            OPERATORS[full_name(op_type, domain)][since] = Operator(function, needs_context)
        return function

    return register


def find_operator(op_type: str, opset: int, domain: str = "") -> Operator | None:
    name = full_name(op_type, domain)
    versions = [since for since in OPERATORS.get(name, ()) if since <= opset]
    return OPERATORS[name][max(versions)] if versions else None


def as_list(values: Tensor | Sequence[Any] | None) -> list[Any]:
    """Numbers that some opsets give as an attribute and later ones as an input."""
    if values is None:
        return []
    return values.flatten().tolist() if isinstance(values, Tensor) else list(values)


def at_least_float32(x: Tensor) -> Tensor:
    """For an operator of several steps, whose half-precision kernels round only the result."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector shaped to broadcast along one axis."""
    return vector.reshape([-1 if place == axis % rank else 1 for place in range(rank)])
