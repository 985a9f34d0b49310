"""Convolutions in float64, for which torch's own kernels are wasteful.

On a CPU, torch first copies each input element once for each place in the kernel: 4.8 GB for 64 channels at 1024x1024.
So a large convolution is computed a band of rows at a time. On a GPU it is one matrix product instead, since cuDNN on
an H200 takes 1.7 times as long for ResNet-50's forward pass, and four times as long for its backward pass.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

LEAST_ELEMENTS, BAND_ELEMENTS = 2**22, 2**20
"""The size of torch's copy from which on bands are used, and its size for one band."""
_MOST_ELEMENTS = 2**28
"""The limit for the GPU's matrix of windows, which repeats each input element once per place in the kernel."""
_LEAST_COARSE_PRODUCTS = 2**22
"""A convolution with fewer multiplications gains nothing in float32."""
Ints = Sequence[int]

_is_coarse = ContextVar("is_coarse", default=False)


@contextmanager
def coarse_convolutions() -> Iterator[None]:
    """For runs whose differences lie far above rounding. A CPU then convolves in float32, which is far faster."""
    token = _is_coarse.set(True)
    try:
        yield
    finally:
        _is_coarse.reset(token)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, strides: Ints, pads: Ints, dilations: Ints, groups: int
) -> Tensor | None:
    """Returns None where torch's own kernel serves as well."""
    if not x.dtype == weight.dtype == torch.float64:
        return None
    if x.is_cpu and _is_coarse.get() and _copied_elements(x, weight, strides) * len(weight) >= _LEAST_COARSE_PRODUCTS:
        narrow = x.float(), weight.float(), None if bias is None else bias.float()
        return torch.convolution(*narrow, strides, pads, dilations, False, [0] * len(pads), groups).double()
    if x.is_cuda and x.ndim == 4 and groups == 1 and x.numel() > 0:
        return as_matrix_product(x, weight, bias, strides, pads, dilations)
    if x.is_cpu and len(strides) == len(pads) == len(dilations) and _suits_bands(x, weight, bias, strides):
        return in_bands(x, weight, bias, strides, pads, dilations, groups)
    return None


def _copied_elements(x: Tensor, weight: Tensor, strides: Ints) -> int:
    return len(x) * math.prod(x.shape[2:]) // math.prod(strides) * weight[0].numel()


def _suits_bands(x: Tensor, weight: Tensor, bias: Tensor | None, strides: Ints) -> bool:
    is_fixed = not (weight.requires_grad or (bias is not None and bias.requires_grad))
    ranks_fit = x.ndim == weight.ndim == len(strides) + 2
    copies = math.prod(weight.shape[2:]) > 1 and weight.numel() > 0
    return ranks_fit and is_fixed and copies and _copied_elements(x, weight, strides) >= LEAST_ELEMENTS


@dataclass(frozen=True)
class _Bands:
    """Divides a convolution into `count` bands along its first spatial axis."""

    shape: torch.Size
    weight: Tensor
    strides: Ints
    pads: Ints
    dilations: Ints
    groups: int
    count: int

    def _reach(self, axis: int) -> int:
        return (self.weight.shape[2 + axis] - 1) * self.dilations[axis] + 1

    @property
    def sides(self) -> list[int]:
        padded = (size + 2 * pad for size, pad in zip(self.shape[2:], self.pads, strict=True))
        return [(size - self._reach(axis)) // self.strides[axis] + 1 for axis, size in enumerate(padded)]

    @property
    def options(self) -> tuple[Any, ...]:
        """The arguments of a band's convolution. A band brings its own padding along the first axis."""
        return self.strides, [0, *self.pads[1:]], self.dilations, False, [0] * len(self.pads), self.groups

    def __iter__(self) -> Iterator[tuple[slice, slice, int, int]]:
        """The output's rows, the input's, and the rows of zeros before and after those."""
        rows, height = self.sides[0], self.shape[2]
        step = math.ceil(rows / self.count)
        for first in range(0, rows, step):
            last = min(first + step, rows) - 1
            start, end = first * self.strides[0] - self.pads[0], last * self.strides[0] - self.pads[0] + self._reach(0)
            low, high = min(max(start, 0), height), min(max(end, 0), height)
            before = min(max(-start, 0), end - start)
            yield slice(first, last + 1), slice(low, high), before, end - start - before - (high - low)


class _Convolution(torch.autograd.Function):
    """Only the input gets a gradient, so no activation is saved for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, bands: _Bands) -> Tensor:
        ctx.bands, y = bands, x.new_empty(len(x), len(bands.weight), *bands.sides)
        for rows, read, before, after in bands:
            band = functional.pad(x[:, :, read], [0, 0] * (x.ndim - 3) + [before, after])
            y[:, :, rows] = torch.convolution(band, bands.weight, bias, *bands.options)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        bands, (gradient,) = ctx.bands, gradients
        total = gradient.new_zeros(bands.shape)
        for rows, read, before, after in bands:
            height = read.stop - read.start
            like = gradient.new_empty(*bands.shape[:2], before + height + after, *bands.shape[3:])
            part = torch.ops.aten.convolution_backward(
                gradient[:, :, rows], like, bands.weight, None, *bands.options, [True, False, False]
            )[0]
            total[:, :, read] += part[:, :, before : before + height]
        return total, None, None


def in_bands(
    x: Tensor, weight: Tensor, bias: Tensor | None, strides: Ints, pads: Ints, dilations: Ints, groups: int
) -> Tensor:
    count = math.ceil(_copied_elements(x, weight, strides) / BAND_ELEMENTS)
    return _Convolution.apply(x, bias, _Bands(x.shape, weight, strides, pads, dilations, groups, max(count, 1)))


def as_matrix_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, strides: Ints, pads: Ints, dilations: Ints
) -> Tensor:
    """Computes what `conv2d` does with one group."""
    strides, pads, dilations = (list(sizes) * (3 - len(sizes)) for sizes in (strides, pads, dilations))
    windows = functional.pad(x, (pads[1], pads[1], pads[0], pads[0])) if any(pads) else x
    for axis, size, stride, dilation in zip((2, 3), weight.shape[2:], strides, dilations, strict=True):
        if size == 1:  # A slice has a cheaper backward pass than a window.
            windows = windows[(*[slice(None)] * axis, slice(None, None, stride))] if stride > 1 else windows
            windows = windows[..., None]
        else:
            windows = windows.unfold(axis, (size - 1) * dilation + 1, stride)
            windows = windows[..., ::dilation] if dilation > 1 else windows
    if windows.numel() > _MOST_ELEMENTS:
        if len(x) == 1:
            return functional.conv2d(x, weight, bias, strides, pads, dilations)
        return torch.cat([as_matrix_product(half, weight, bias, strides, pads, dilations) for half in x.chunk(2)])
    samples, sides = len(x), windows.shape[2:4]
    columns = windows.permute(0, 1, 4, 5, 2, 3).reshape(samples, -1, math.prod(sides))
    y = torch.bmm(weight.flatten(1).expand(samples, -1, -1), columns).view(samples, -1, *sides)
    return y if bias is None else y + bias[:, None, None]
