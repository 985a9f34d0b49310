"""A float64 convolution on a GPU as one matrix product.

On an H200, cuDNN takes 1.7 times as long for ResNet-50's forward pass, and four times for its backward pass.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

_MOST_ELEMENTS = 2**28
"""Of the matrix of windows, which repeats each input element once per place in the kernel."""


def suits(x: Tensor, weight: Tensor, groups: int) -> bool:
    return x.is_cuda and x.dtype == weight.dtype == torch.float64 and x.ndim == 4 and groups == 1 and x.numel() > 0


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, strides: Sequence[int], pads: Sequence[int], gaps: Sequence[int]
) -> Tensor:
    """As `conv2d` with one group. `gaps` are the dilations."""
    strides, pads, gaps = (list(each) * (3 - len(each)) for each in (strides, pads, gaps))
    windows = functional.pad(x, (pads[1], pads[1], pads[0], pads[0])) if any(pads) else x
    for axis, size, stride, gap in zip((2, 3), weight.shape[2:], strides, gaps, strict=True):
        if size == 1:  # a slice has a cheaper backward pass than a window
            windows = (windows[(*[slice(None)] * axis, slice(None, None, stride))] if stride > 1 else windows)[
                ..., None
            ]
        else:
            windows = windows.unfold(axis, (size - 1) * gap + 1, stride)
            windows = windows[..., ::gap] if gap > 1 else windows
    if windows.numel() > _MOST_ELEMENTS:
        return functional.conv2d(x, weight, bias, strides, pads, gaps)
    samples, sides = len(x), windows.shape[2:4]
    columns = windows.permute(0, 1, 4, 5, 2, 3).reshape(samples, -1, math.prod(sides))
    y = torch.bmm(weight.flatten(1).expand(samples, -1, -1), columns).view(samples, -1, *sides)
    return y if bias is None else y + bias[:, None, None]
