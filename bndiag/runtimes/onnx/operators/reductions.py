"""Operators that reduce, rank or accumulate along axes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from bndiag.runtimes.onnx.operators.registry import Ints, as_list, operator


def _extreme(x: Tensor, largest: bool) -> Tensor:
    if x.shape[-1]:
        return x.amax(-1) if largest else x.amin(-1)
    if x.dtype == torch.bool:
        return x.any(-1) if largest else x.all(-1)
    return x.new_full(x.shape[:-1], -math.inf if largest else math.inf)


# Each reduces the last axis.
_REDUCERS: dict[str, Callable[[Tensor], Tensor]] = {
    "ReduceL1": lambda x: x.abs().sum(-1),
    "ReduceL2": lambda x: torch.linalg.vector_norm(x, dim=-1),
    "ReduceLogSum": lambda x: x.sum(-1).log(),
    "ReduceLogSumExp": lambda x: x.logsumexp(-1),
    "ReduceMax": lambda x: _extreme(x, largest=True),
    "ReduceMean": lambda x: x.mean(-1) if x.is_floating_point() else x.double().mean(-1),
    "ReduceMin": lambda x: _extreme(x, largest=False),
    "ReduceProd": lambda x: x.prod(-1),
    "ReduceSum": lambda x: x.sum(-1),
    "ReduceSumSquare": lambda x: (x * x).sum(-1),
}


def _reduction(reducer: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor,
        axes_input: Tensor | None = None,
        *,
        axes: Ints = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        chosen = [axis % x.ndim for axis in as_list(axes_input) or axes]
        if not chosen and not noop_with_empty_axes:
            chosen = list(range(x.ndim))
        kept = [axis for axis in range(x.ndim) if axis not in chosen]
        shape = [*(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in chosen)]
        y = reducer(x.permute([*kept, *chosen]).reshape(shape)).to(x.dtype)
        return y.reshape([1 if axis in chosen else n for axis, n in enumerate(x.shape)]) if keepdims else y

    return reduce


for _name, _reducer in _REDUCERS.items():
    operator(_name)(_reduction(_reducer))


def _position(find: Callable[..., Tensor], x: Tensor, axis: int, keepdims: int, last: int) -> Tensor:
    if last:
        return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
    return find(x, axis, bool(keepdims))


@operator("ArgMax")
def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return _position(torch.argmax, x, axis, keepdims, select_last_index)


@operator("ArgMin")
def arg_min(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return _position(torch.argmin, x, axis, keepdims, select_last_index)


@operator("TopK")
def top_k(
    x: Tensor, k_input: Tensor | None = None, *, axis: int = -1, k: int = 0, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    values, indices = x.sort(dim=axis, descending=bool(largest), stable=True)  # ties go to the lower index
    size = k if k_input is None else int(k_input)
    return values.narrow(axis, 0, size), indices.narrow(axis, 0, size)


@operator("CumSum")
def cumulative_sum(x: Tensor, axis_input: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = int(axis_input)
    x = x.flip(axis) if reverse else x
    if exclusive:
        x = torch.cat([torch.zeros_like(x.narrow(axis, 0, 1)), x.narrow(axis, 0, x.shape[axis] - 1)], axis)
    y = x.cumsum(axis, dtype=x.dtype)
    return y.flip(axis) if reverse else y
