"""Operators that pick or place elements."""

import torch
from torch import Tensor

from bndiag.runtimes.onnx.operators.registry import Ints, along, as_list, operator

_SCATTER_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _wrap(indices: Tensor, size: int) -> Tensor:
    """Negative indices count from the end. Checked here, since a bad index is fatal on a GPU."""
    indices = indices.long()
    if ((indices < -size) | (indices >= size)).any():
        raise IndexError(f"an index is outside an axis of size {size}")
    return torch.where(indices < 0, indices + size, indices)


@operator("Slice")
def slice_by_attributes(x: Tensor, *, starts: Ints, ends: Ints, axes: Ints = ()) -> Tensor:
    return slice_by_inputs(x, starts, ends, axes)


@operator("Slice", since=10)
def slice_by_inputs(
    x: Tensor,
    starts: Tensor | Ints,
    ends: Tensor | Ints,
    axes: Tensor | Ints | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts = as_list(starts)
    chosen, strides = as_list(axes) or range(len(firsts)), as_list(steps) or [1] * len(firsts)
    for axis, start, end, step in zip(chosen, firsts, as_list(ends), strides, strict=True):
        size = x.shape[axis]
        start, end, _ = slice(max(start, -size), end, step).indices(size)
        if step < 0:  # torch has no negative steps
            x, start, end = x.flip(axis), size - 1 - start, size - 1 - end
        x = x[(slice(None),) * (axis % x.ndim) + (slice(start, end, abs(step)),)]
    return x


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    picked = x.index_select(axis, _wrap(indices, x.shape[axis]).flatten())
    return picked.reshape([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _wrap(indices, x.shape[axis]))


def _rows(shape: Ints, indices: Tensor) -> Tensor:
    """Index tuples (the last axis of `indices`) as positions among the flattened leading axes."""
    rows = indices.new_zeros(indices.shape[:-1], dtype=torch.int64)
    for size, index in zip(shape, indices.unbind(-1), strict=False):
        rows = rows * size + _wrap(index, size)
    return rows


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    for axis in reversed(range(batch_dims)):
        own = along(torch.arange(x.shape[axis], device=x.device), axis, indices.ndim)
        indices = torch.cat([own.expand(*indices.shape[:-1], 1), indices], -1)
    return x.flatten(0, indices.shape[-1] - 1)[_rows(x.shape, indices)]


@operator("Scatter", "ScatterElements")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    indices = _wrap(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _SCATTER_REDUCTIONS[reduction])


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    table, rows = x.flatten(0, indices.shape[-1] - 1), _rows(x.shape, indices).flatten()
    updates = updates.reshape(len(rows), *table.shape[1:])
    spread = along(rows, 0, updates.ndim).expand_as(updates)
    return scatter_elements(table, spread, updates, reduction=reduction).reshape(x.shape)


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    kept = condition.nonzero().flatten()
    return gather(x.flatten(), kept) if axis is None else gather(x, kept, axis=axis)


@operator("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return x.nonzero().T


@operator("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    size, indices = int(depth), indices.long().unsqueeze(axis)
    classes = along(torch.arange(size, device=indices.device), axis, indices.ndim)
    return torch.where(torch.where(indices < 0, indices + size, indices) == classes, values[1], values[0])


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    times = along(torch.arange(x.shape[time_axis], device=x.device), time_axis, x.ndim)
    lengths = along(lengths.long(), batch_axis, x.ndim)
    return x.gather(time_axis, torch.where(times < lengths, lengths - 1 - times, times).expand_as(x))
