"""Operators that make, reshape, join, split or pad tensors."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from bndiag.errors import Unsupported
from bndiag.runtimes.onnx.operators.registry import Context, Ints, as_list, operator


@operator("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@operator("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64, device=x.device)


@operator("Size")
def size_of(x: Tensor) -> Tensor:
    return torch.tensor(x.numel(), device=x.device)


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Tensor | None = None, context: Context) -> Tensor:
    if value is None:
        value = torch.zeros((), dtype=context.floats or torch.float32, device=context.device)
    return value.reshape(()).expand(as_list(shape)).contiguous()


@operator("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    size = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
    return (start + torch.arange(size, device=start.device) * delta).to(start.dtype)


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0, context: Context) -> Tensor:
    ones = torch.ones_like(x, dtype=x.dtype if dtype is None else context.dtype(dtype))
    return ones.triu(k).tril(k)


@operator("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return (torch.triu if upper else torch.tril)(x, 0 if k is None else int(k))


@operator("Reshape", since=5)
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(as_list(shape))])


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Tensor, axes_input: Tensor | None = None, *, axes: Ints = ()) -> Tensor:
    chosen = as_list(axes_input) or list(axes)
    return x.squeeze(chosen) if chosen else x.squeeze()


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes_input: Tensor | None = None, *, axes: Ints = ()) -> Tensor:
    chosen = as_list(axes_input) or list(axes)
    for axis in sorted([axis % (x.ndim + len(chosen)) for axis in chosen]):
        x = x.unsqueeze(axis)
    return x


@operator("Transpose")
def transpose(x: Tensor, *, perm: Ints = ()) -> Tensor:
    return x.permute(list(perm or reversed(range(x.ndim))))


@operator("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, tuple(as_list(shape))))


@operator("Tile", since=6)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return x.repeat(as_list(repeats))


@operator("Concat", since=4)
def concatenate(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@operator("Split", since=2)
def split_up(
    x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, split: Ints = (), num_outputs: int = 0, context: Context
) -> tuple[Tensor, ...]:
    length, parts = x.shape[axis], context.output_count
    step = math.ceil(length / parts)
    even = [max(0, min(step, length - index * step)) for index in range(parts)]
    return x.split(as_list(sizes) or list(split) or even, axis)


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    y = functional.pixel_unshuffle(x, blocksize)
    return y.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else y


@operator("Pad", since=2)
def pad_by_attributes(x: Tensor, *, pads: Ints, mode: str = "constant", value: float = 0.0) -> Tensor:
    return pad(x, torch.tensor(pads), torch.tensor(value, dtype=torch.float64), mode=mode)


@operator("Pad", since=11)
def pad(
    x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None, *, mode: str = "constant"
) -> Tensor:
    chosen, amounts = as_list(axes) or list(range(x.ndim)), as_list(pads)
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        if not (before or after):
            continue
        x = x.movedim(axis, -1)
        if mode == "constant":
            fill = value.item() if value is not None and value.numel() else 0
            x = functional.pad(x, (max(before, 0), max(after, 0)), value=fill)
            x = x[..., max(-before, 0) : x.shape[-1] - max(-after, 0)]
        else:
            x = x[..., max(-before, 0) : x.shape[-1] - max(-after, 0)]
            positions = torch.arange(-max(before, 0), x.shape[-1] + max(after, 0), device=x.device)
            x = x[..., _fold(positions, x.shape[-1], mode)]
        x = x.movedim(-1, axis)
    return x


def _fold(positions: Tensor, size: int, mode: str) -> Tensor:
    """Where each position outside 0..size-1 takes its value from."""
    if mode == "edge" or size == 1:
        return positions.clamp(0, size - 1)
    if mode == "wrap":
        return positions % size
    if mode == "reflect":
        return size - 1 - (positions % (2 * size - 2) - (size - 1)).abs()
    raise Unsupported(f"the mode {mode!r} is not covered")
