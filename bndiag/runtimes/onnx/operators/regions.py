"""RoiAlign.

Each bin of a region blends a few pixels, its taps. They are read straight from the feature map, so the memory that is
kept for the derivative grows with the taps and with the result, and never with taps times channels.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bndiag.errors import Unsupported
from bndiag.runtimes.onnx.operators.registry import at_least_float32, operator

_TAPS_PER_SAMPLE = 4
_ELEMENTS_AT_ONCE = 2**22
"""Regions are pooled in portions whose temporary tensors are about this large."""
_MOST_TAPS = 2**26
"""Of one region. Only a box that is far larger than any feature map has more."""


@dataclass(frozen=True)
class _RegionAxis:
    """One spatial axis: the `size` of the feature map, and the number of `bins` into which each region is cut."""

    size: int
    bins: int
    scale: float
    half_pixel: bool

    def _start_and_bin(self, ends: Tensor) -> tuple[Tensor, Tensor]:
        start, end = (ends * self.scale - (0.5 if self.half_pixel else 0)).unbind(1)
        length = end - start if self.half_pixel else (end - start).clamp(min=1)
        return start, length / self.bins

    def samples(self, ends: Tensor, sampling_ratio: int) -> list[int]:
        """How many to a bin, for each region. That is a choice and no rounding error: runtimes make it in float32."""
        if sampling_ratio > 0:
            return [sampling_ratio] * len(ends)
        _, bin_size = self._start_and_bin(ends.detach().float().cpu())
        return bin_size.ceil().nan_to_num(0).clamp(0, _MOST_TAPS).long().tolist()

    def _coordinates(self, ends: Tensor, samples: int) -> Tensor:
        start, bin_size = (tensor[:, None, None] for tensor in self._start_and_bin(ends))
        bins = torch.arange(self.bins, dtype=ends.dtype, device=ends.device)[:, None]
        centres = torch.arange(samples, dtype=ends.dtype, device=ends.device) + 0.5
        return start + bins * bin_size + centres * bin_size / samples

    def taps(self, ends: Tensor, samples: int) -> tuple[Tensor, Tensor]:
        """Pixels and weights, each (regions, bins, 2 * samples). A sample over a pixel outside the map counts as 0."""
        as_in_runtime = self._coordinates(ends.detach().float(), samples)
        outside = (as_in_runtime < -1) | (as_in_runtime > self.size)
        coordinates = self._coordinates(ends, samples).clamp(0, self.size - 1)
        low = coordinates.detach().nan_to_num(0).floor()
        fraction = coordinates - low
        pixels = torch.stack([low, (low + 1).clamp(max=self.size - 1)], -1).long()
        weights = torch.stack([1 - fraction, fraction], -1).masked_fill(outside[..., None], 0)
        return pixels.flatten(2), weights.flatten(2)


def _portions(grids: list[tuple[int, int]], bins: int) -> Iterator[list[int]]:
    """The numbers of regions that have the same grid of samples in each bin."""
    alike = defaultdict(list)
    for region, grid in enumerate(grids):
        alike[grid].append(region)
    for (rows, columns), regions in alike.items():
        taps = _TAPS_PER_SAMPLE * rows * columns * bins
        if taps > _MOST_TAPS:
            raise Unsupported("a region is too large to be sampled")
        step = max(1, _ELEMENTS_AT_ONCE // max(1, taps))
        yield from (regions[start : start + step] for start in range(0, len(regions), step))


def _crossed(down: Tensor, across: Tensor) -> tuple[Tensor, Tensor]:
    """Shaped to broadcast to (regions, rows of bins, columns of bins, taps down, taps across)."""
    return down[:, :, None, :, None], across[:, None, :, None, :]


@torch.no_grad()
def _largest_taps(table: Tensor, pixels: Tensor, weights: Tensor) -> Tensor:
    """For each bin and channel, which of the bin's taps is the largest once it is weighted."""
    step = max(1, _ELEMENTS_AT_ONCE // (pixels.shape[1] * table.shape[1]))
    parts = zip(pixels.split(step), weights.split(step), strict=True)
    return torch.cat([(table[rows] * factors[..., None]).max(1).indices for rows, factors in parts])


def _pool(table: Tensor, pixels: Tensor, weights: Tensor, mode: str) -> Tensor:
    """`table` has a row per pixel and a column per channel; `pixels` and `weights` have a row of taps per bin.

    As in the standard's cases and in onnxruntime, "max" takes the largest weighted tap, not the largest sample.
    """
    taps = pixels.shape[1]
    if taps == 0:  # a box of no size, or one that is inside out
        return table.new_zeros(len(pixels), table.shape[1])
    if mode == "max":
        largest = _largest_taps(table, pixels, weights)
        return table.gather(0, pixels.gather(1, largest)) * weights.gather(1, largest)
    sums = functional.embedding_bag(pixels, table, mode="sum", per_sample_weights=weights)
    return sums / (taps // _TAPS_PER_SAMPLE)


@operator("RoiAlign", since=16)
def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    if mode not in ("avg", "max"):
        raise Unsupported(f"the pooling mode {mode!r} is not covered")
    _, channels, height, width = x.shape
    if len(boxes) == 0:
        return x.new_zeros(0, channels, output_height, output_width)
    half_pixel = coordinate_transformation_mode == "half_pixel"
    down = _RegionAxis(height, output_height, spatial_scale, half_pixel)
    across = _RegionAxis(width, output_width, spatial_scale, half_pixel)
    table = at_least_float32(x).movedim(1, -1).reshape(-1, channels).contiguous()
    ys, xs = boxes[:, 1::2].to(table.dtype), boxes[:, 0::2].to(table.dtype)
    grids = list(zip(down.samples(ys, sampling_ratio), across.samples(xs, sampling_ratio), strict=True))

    order, pooled = [], []
    for regions in _portions(grids, output_height * output_width):
        samples_down, samples_across = grids[regions[0]]
        rows, row_weights = down.taps(ys[regions], samples_down)
        columns, column_weights = across.taps(xs[regions], samples_across)
        row_starts = (images[regions, None, None] * height + rows) * width
        pixels = torch.add(*_crossed(row_starts, columns)).flatten(3).flatten(0, 2)
        weights = torch.mul(*_crossed(row_weights, column_weights)).flatten(3).flatten(0, 2)
        pooled.append(_pool(table, pixels, weights, mode))
        order += regions
    y = torch.cat(pooled).reshape(-1, output_height, output_width, channels)
    return y[torch.tensor(order, device=x.device).argsort()].movedim(-1, 1).to(x.dtype).contiguous()


@operator("RoiAlign", since=10)
def roi_align_without_shift(x: Tensor, boxes: Tensor, images: Tensor, **options: Any) -> Tensor:
    return roi_align(x, boxes, images, **{"coordinate_transformation_mode": "output_half_pixel", **options})
