"""Reductions over large CUDA tensors in one pass, without a float64 copy of them.

Each function gives None where it does not apply or Triton does not work, and its caller then computes
the same with torch's operators. Maxima here pass over NaN, so a caller must look at the sums first.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

LEAST_ELEMENTS = 2**20
"""Compiling a kernel takes about a second, which smaller tensors do not repay."""
_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_BLOCK, _SHORTEST_ROW = 4096, 16
"""The elements that one program reduces; and the row below which torch's own reductions are used."""
failures: list[str] = []
"""Why Triton could not be used, as without a C compiler. It is not tried again."""


class RowFigures(NamedTuple):
    """Each is shaped (samples, channels). `scaled_error` is over the power of two below the exact result."""

    squared_error: Tensor
    squared_size: Tensor
    max_abs_error: Tensor
    scaled_error: Tensor
    peak: Tensor
    x_at_worst: Tensor
    exact_at_worst: Tensor


def _suits(narrow: Tensor) -> bool:
    return narrow.is_cuda and narrow.dtype in _NARROW and narrow.numel() >= LEAST_ELEMENTS and not failures


def _launch(kernel: str, blocks: int, *arguments: Any, warps: int = 4) -> bool:
    try:
        from bndiag.analysis import triton_kernels

        with torch.cuda.device_of(arguments[0]):
            getattr(triton_kernels, kernel)[(blocks,)](*arguments, num_warps=warps)
    except Exception as error:  # its import, its compiler and the system's each have their own
        failures.append(repr(error))
    return not failures


def batch_norm_rows(x: Tensor, y: Tensor, constants: Tensor) -> RowFigures | None:
    """`x` and `y` are (samples, channels, positions); `constants` stacks mean, gain, bias and the least size."""
    samples, channels, length = x.shape
    if not (_suits(x) and _suits(y)) or length < _SHORTEST_ROW:
        return None
    figures = constants.new_empty(len(RowFigures._fields), samples, channels)
    rows, columns, warps = (1, 128, 1) if length >= 512 else (32, 8, 4)  # the fastest of fifteen tilings on an H200
    arguments = (x.contiguous(), y.contiguous(), constants, figures, samples * channels, channels, length)
    ran = _launch("batch_norm_rows", math.ceil(samples * channels / rows), *arguments, rows, columns, warps=warps)
    return RowFigures(*figures) if ran else None


def difference(actual: Tensor, exact: Tensor, keep: bool) -> tuple[Tensor | None, Tensor] | None:
    """As `error_sums.start_difference`."""
    if not _suits(actual) or exact.dtype != torch.float64:
        return None
    blocks, actual = math.ceil(actual.numel() / _BLOCK), actual.contiguous()
    error = torch.empty_like(actual, dtype=torch.float32) if keep else actual
    figures = exact.new_empty(3, blocks)
    if not _launch(
        "difference_blocks", blocks, actual, exact.contiguous(), error, figures, actual.numel(), keep, _BLOCK
    ):
        return None
    return error if keep else None, torch.cat([figures[:2].sum(1), figures[2:].amax(1)])


def dot(wide: Tensor, narrow: Tensor) -> Tensor | None:
    if not _suits(narrow) or wide.dtype != torch.float64:
        return None
    sums = wide.new_empty(math.ceil(wide.numel() / _BLOCK))
    ran = _launch("dot_blocks", len(sums), wide.contiguous(), narrow.contiguous(), sums, wide.numel(), _BLOCK)
    return sums.sum() if ran else None
