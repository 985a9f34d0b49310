"""Resize, GridSample and the grids that it reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from bndiag.errors import Unsupported
from bndiag.runtimes.onnx.operators.registry import Ints, along, as_list, at_least_float32, operator


@dataclass(frozen=True)
class _ResizeAxis:
    """`stretch` is the output size before it was rounded; `start` and `end` are the region of interest."""

    size: int
    output_size: int
    scale: float
    stretch: float
    start: float
    end: float

    def coordinates(self, mode: str, dtype: torch.dtype) -> Tensor:
        """Where in the input each output element lies."""
        index, last = torch.arange(self.output_size, dtype=dtype), self.size - 1
        several = self.output_size > 1
        match mode:
            case "asymmetric":
                return index / self.scale
            case "half_pixel":
                return (index + 0.5) / self.scale - 0.5
            case "half_pixel_symmetric":
                return self.size / 2 * (1 - self.output_size / self.stretch) + (index + 0.5) / self.scale - 0.5
            case "pytorch_half_pixel":
                return (index + 0.5) / self.scale - 0.5 if several else index
            case "tf_half_pixel_for_nn":
                return (index + 0.5) / self.scale
            case "align_corners":
                return index * last / (self.output_size - 1) if several else index
            case "tf_crop_and_resize":
                if not several:
                    return index + (self.start + self.end) * last / 2
                return self.start * last + index * (self.end - self.start) * last / (self.output_size - 1)
        raise Unsupported(f"the coordinate transformation {mode!r} is not covered")


def _nearest(coordinates: Tensor, mode: str, scale: float) -> Tensor:
    match mode:
        case "round_prefer_floor":
            return (coordinates - 0.5).ceil()
        case "round_prefer_ceil":
            return (coordinates + 0.5).floor()
        case "floor":
            return coordinates.floor()
        case "ceil":
            return coordinates.ceil()
        case "simple":  # before opset 11
            return coordinates.ceil() if scale < 1 else coordinates.floor()
    raise Unsupported(f"the nearest mode {mode!r} is not covered")


def _taps(coordinates: Tensor, mode: str, width: float, a: float) -> tuple[Tensor, Tensor]:
    """The input positions that each output element blends, and their weights before normalisation."""
    reach = math.ceil(width * {"linear": 1, "cubic": 2}[mode])
    positions = coordinates.floor()[:, None] + torch.arange(1 - reach, reach + 1)
    d = (positions - coordinates[:, None]).abs() / width
    if mode == "linear":
        return positions, (1 - d).clamp(min=0)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return positions, torch.where(d <= 1, near, torch.where(d < 2, far, 0))


def _plan(x: Tensor, axes: Ints, roi: list[float], scales: list[float], sizes: Ints, policy: str) -> list[_ResizeAxis]:
    inputs = [x.shape[axis] for axis in axes]
    if sizes:
        scales = [new / old for new, old in zip(sizes, inputs, strict=True)]
        if policy != "stretch":
            scales = [{"not_larger": min, "not_smaller": max}[policy](scales)] * len(axes)
            sizes = [math.floor(scale * old + 0.5) for scale, old in zip(scales, inputs, strict=True)]
    else:  # scales are float32, and so is their product in every runtime
        sizes = (torch.tensor(scales, dtype=torch.float32) * torch.tensor(inputs)).long().tolist()
    roi = roi or [0.0] * len(axes) + [1.0] * len(axes)
    return [
        _ResizeAxis(old, new, scale, scale * old, start, end)
        for old, new, scale, start, end in zip(inputs, sizes, scales, roi, roi[len(axes) :], strict=False)
    ]


@operator("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | Sequence[float] | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    axes, cropping = axes or range(x.ndim), coordinate_transformation_mode == "tf_crop_and_resize"
    plan = _plan(x, axes, as_list(roi) if cropping else [], as_list(scales), as_list(sizes), keep_aspect_ratio_policy)
    outside = torch.zeros((), dtype=torch.bool)
    y = x if mode == "nearest" else x.to(torch.promote_types(x.dtype, torch.float32))
    for axis, scaling in zip(axes, plan, strict=True):
        if scaling.scale == 1 and not cropping:
            continue
        # Which neighbour is nearest is a choice, not a rounding error: make it in float32, as runtimes do.
        dtype = torch.float32 if mode == "nearest" else torch.float64
        coordinates = scaling.coordinates(coordinate_transformation_mode, dtype)
        outside = outside | along((coordinates < 0) | (coordinates > scaling.size - 1), axis, x.ndim)
        if mode == "nearest":
            positions = _nearest(coordinates, nearest_mode, scaling.scale)
            y = y.index_select(axis, positions.long().clamp(0, scaling.size - 1).to(x.device))
            continue
        positions, weights = _taps(coordinates, mode, max(1, 1 / scaling.scale) if antialias else 1, cubic_coeff_a)
        if exclude_outside:
            weights = weights * ((positions >= 0) & (positions < scaling.size))
        weights = (weights / weights.sum(1, keepdim=True)).to(y)
        positions = positions.long().clamp(0, scaling.size - 1).to(x.device)
        y = (y.movedim(axis, -1)[..., positions] * weights).sum(-1).movedim(-1, axis)
    return (y.masked_fill(outside.to(x.device), extrapolation_value) if cropping else y).to(x.dtype)


@operator("Upsample", since=7)
@operator("Resize", since=10)
def upsample(
    x: Tensor, scales_input: Tensor | None = None, *, mode: str = "nearest", scales: Sequence[float] = ()
) -> Tensor:
    return resize(
        x,
        None,
        as_list(scales_input) or scales,
        coordinate_transformation_mode="asymmetric",
        mode=mode.replace("bilinear", "linear"),
        nearest_mode="simple",
    )


@operator("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    sizes, lines = size.tolist()[2:], []
    if align_corners and 1 in sizes:
        raise Unsupported("runtimes differ on where a single pixel lies between aligned corners")
    for pixels in sizes:
        index = torch.arange(pixels, dtype=at_least_float32(theta).dtype, device=theta.device)
        lines.append(2 * index / (pixels - 1) - 1 if align_corners else (2 * index + 1) / pixels - 1)
    coordinates = torch.meshgrid(*lines, indexing="ij")[::-1]  # x comes first
    points = torch.stack([*coordinates, torch.ones_like(coordinates[0])], -1)
    return torch.einsum("...j,nij->n...i", points, at_least_float32(theta)).to(theta.dtype)


@operator("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    if mode == "nearest" and x.dtype == torch.float64:  # a tie is settled in float32, as runtimes do
        numbered = torch.arange(1, x[0, 0].numel() + 1, dtype=torch.float32, device=x.device)
        numbered = numbered.reshape(x.shape[2:]).expand(len(x), 1, *x.shape[2:])
        picked = grid_sample(numbered, grid.detach(), align_corners=align_corners, mode=mode, padding_mode=padding_mode)
        padded = functional.pad(x.flatten(2), (1, 0))  # number 0 lies outside
        sampled = padded.gather(2, picked.long().flatten(2).expand(-1, x.shape[1], -1))
        return sampled.reshape(*x.shape[:2], *picked.shape[2:])
    return functional.grid_sample(x, grid.to(x.dtype), mode, padding_mode, bool(align_corners))
