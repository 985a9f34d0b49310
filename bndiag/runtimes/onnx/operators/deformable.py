"""DeformConv."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from bndiag.runtimes.onnx.operators.registry import Ints, along, at_least_float32, operator


def _regular_places(offsets: Tensor, kernel: Ints, strides: Ints, pads: Ints, dilations: Ints) -> list[Tensor]:
    """For each spatial axis, where an ordinary convolution reads: (kernel elements, output positions)."""

    def counted(sizes: Ints) -> list[Tensor]:
        lines = [torch.arange(size, device=offsets.device) for size in sizes]
        return [tensor.flatten() for tensor in torch.meshgrid(*lines, indexing="ij")]

    axes = zip(counted(kernel), counted(offsets.shape[2:]), strides, pads, dilations, strict=False)
    return [element[:, None] * gap + position * stride - pad for element, position, stride, pad, gap in axes]


def _sampled(maps: Tensor, places: list[Tensor]) -> Tensor:
    """Linear interpolation in `maps`, (maps, channels, *sizes), which are zero outside.

    `places` has a (maps, points) tensor for each spatial axis. The result is (maps * points, channels).
    """
    pixels = torch.arange(len(maps), device=maps.device).reshape(-1, 1, 1)
    weights = maps.new_ones(1, 1, 1)
    for place, size in zip(places, maps.shape[2:], strict=True):
        place = place.clamp(-1, size)  # onto the border of zeros that is added below
        low = place.detach().nan_to_num(0).floor().clamp(max=size - 1)
        fraction = place - low
        neighbours = torch.stack([low + 1, low + 2], -1).long()
        shares = torch.stack([1 - fraction, fraction], -1)
        pixels = (pixels[..., None] * (size + 2) + neighbours[:, :, None]).flatten(2)
        weights = (weights[..., None] * shares[:, :, None]).flatten(2)
    table = functional.pad(maps, [1, 1] * len(places)).movedim(1, -1).flatten(0, -2).contiguous()
    return functional.embedding_bag(pixels.flatten(0, 1), table, mode="sum", per_sample_weights=weights.flatten(0, 1))


@operator("DeformConv")
def deformable_convolution(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    samples, rank, kernel = len(x), x.ndim - 2, weight.shape[2:]
    shape = (samples, len(weight), *offsets.shape[2:])
    if samples == 0:
        return x.new_zeros(shape)
    elements, positions = math.prod(kernel), math.prod(offsets.shape[2:])
    maps = at_least_float32(x).reshape(samples * offset_group, -1, *x.shape[2:])
    regular = _regular_places(offsets, kernel, strides or [1] * rank, pads or [0] * rank, dilations or [1] * rank)
    shifts = offsets.to(maps.dtype).reshape(len(maps), elements, rank, positions).unbind(2)
    places = [(place + shift).flatten(1) for place, shift in zip(regular, shifts, strict=True)]

    columns = _sampled(maps, places)
    if mask is not None:
        columns = columns * mask.reshape(-1, 1)
    columns = columns.reshape(len(maps), elements, positions, -1).movedim(-1, 1).reshape(samples, group, -1, positions)
    filters = at_least_float32(weight).reshape(group, len(weight) // group, -1)
    y = (filters @ columns).reshape(shape)
    return (y if bias is None else y + along(bias, 1, y.ndim)).to(x.dtype)
