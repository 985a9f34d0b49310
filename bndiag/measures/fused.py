"""Reductions over large CUDA tensors in one pass, without a float64 copy of them.

Each function gives None where it does not apply or Triton does not work, and its caller then computes
the same with torch's operators. Maxima here pass over NaN, so a caller must look at the sums first.
"""

import math
from typing import Any

import torch
from torch import Tensor

LEAST_ELEMENTS = 2**20
"""Compiling a kernel takes about a second, which smaller tensors do not repay."""
_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_BLOCK, _SHORTEST_ROW = 4096, 16
"""The elements that one program reduces; and the row below which torch's own reductions are used."""
_MANY_SAMPLES, _LEAST_RUN, _THREADS = 128, 64, 2**19
"""From so many samples on, or more than a map has positions, a thread follows one position through a run of samples."""
_COLUMN_TILING = 256, 8, 4
_FIGURES, _SLICES = 7, 256
failures: list[str] = []
"""Why Triton could not be used, as without a C compiler. It is not tried again."""


def _suits(narrow: Tensor) -> bool:
    return narrow.is_cuda and narrow.dtype in _NARROW and narrow.numel() >= LEAST_ELEMENTS and not failures


def _launch(kernel: str, blocks: int | tuple[int, int], *arguments: Any, warps: int = 4) -> bool:
    try:
        from bndiag.measures import triton_kernels

        with torch.cuda.device_of(arguments[0]):
            getattr(triton_kernels, kernel)[blocks if isinstance(blocks, tuple) else (blocks,)](
                *arguments, num_warps=warps
            )
    except Exception as error:  # its import, its compiler and the system's each have their own
        failures.append(repr(error))
    return not failures


def batch_norm_figures(x: Tensor, y: Tensor, constants: Tensor) -> Tensor | None:
    """`x` and `y` are (samples, channels, positions); `constants` stacks mean, gain, bias and the least size.

    The result has a column for each channel. Its rows are the sums of the squared error and the squared size; the
    maxima of the absolute error, of that error over the power of two below the exact result, and of the input; and
    the input and the exact result where the error is largest.
    """
    samples, channels, length = x.shape
    by_columns = samples >= min(length, _MANY_SAMPLES)
    if not (_suits(x) and _suits(y)) or (length < _SHORTEST_ROW and not by_columns):
        return None
    tensors = x.contiguous(), y.contiguous(), constants
    if by_columns:
        columns, unroll, warps = _COLUMN_TILING
        run = min(samples, max(_LEAST_RUN, x.numel() // _THREADS))
        figures = constants.new_empty(_FIGURES, math.ceil(samples / run), channels, length)
        blocks, sizes = (math.ceil(channels * length / columns), figures.shape[1]), (samples, channels, length, run)
        ran = _launch("batch_norm_columns", blocks, *tensors, figures, *sizes, columns, unroll, warps=warps)
    else:
        rows, columns, warps = (1, 128, 1) if length >= 512 else (32, 8, 4)  # the fastest of fifteen on an H200
        figures, counts = constants.new_empty(_FIGURES, samples, channels, 1), (samples * channels, channels, length)
        ran = _launch(
            "batch_norm_rows", math.ceil(counts[0] / rows), *tensors, figures, *counts, rows, columns, warps=warps
        )
    by_channel, slices = constants.new_empty(_FIGURES, channels), figures.shape[1:]
    return by_channel if ran and _launch("join_slices", channels, figures, by_channel, *slices, _SLICES) else None


def difference(actual: Tensor, exact: Tensor, keep: bool) -> tuple[Tensor | None, Tensor] | None:
    """Gives the same results as `error_sums.start_difference`."""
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
