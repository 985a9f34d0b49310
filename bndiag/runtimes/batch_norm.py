"""Batch norm in torch: the centred formula for exact runs, and the real kernel for actual ones."""

from collections.abc import Mapping
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from bndiag.graph.model import Layer, neutral
from bndiag.graph.steps import POSITIONS, Site
from bndiag.layers.batch_norm import BATCH_NORM
from bndiag.numerics.batch_norm import PARAMETER_NAMES, Parameters
from bndiag.runtimes.program import Program, Value, widen


def vectors_of(parameters: Parameters) -> list[Tensor]:
    """The scale, bias, mean and variance."""
    return [torch.from_numpy(getattr(parameters, name)) for name in PARAMETER_NAMES]


def per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.ndim - 2))


by_channel = BATCH_NORM.channels
"""`x` as (samples, channels, positions). Where each position has its own parameters, each is a channel."""


def batch_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each channel (axis 1)."""
    variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    return mean, variance


def centred(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    """Subtracts the mean first, so that a large mean * gain cannot swallow the bias."""
    gain, y = scale / torch.sqrt(variance + epsilon), x - per_channel(mean, x)
    may_overwrite = not any(tensor.requires_grad for tensor in (y, gain, bias)) and y.dtype == gain.dtype == bias.dtype
    return torch.addcmul(per_channel(bias, x), y, per_channel(gain, x), out=y if may_overwrite else None)


def kernel(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float, training: bool
) -> Tensor:
    """What `nn.BatchNorm` runs, but also for epsilon 0, which its Python wrapper refuses. Writes no statistics."""
    dtypes = {tensor.dtype for tensor in (scale, bias, mean, variance)}
    if dtypes != {x.dtype}:  # torch takes float32 parameters with a half input, and no other mix
        wide = torch.promote_types(x.dtype, torch.float32)
        scale, bias, mean, variance = (tensor.to(wide) for tensor in (scale, bias, mean, variance))
    stored = (None, None) if training else (mean, variance)
    return torch.batch_norm(x, scale, bias, stored[0], stored[1], training, 0.0, epsilon, torch.backends.cudnn.enabled)


def channel_first(x: Tensor, layer: Layer) -> Tensor:
    axis = layer.norm.channel_axis(x.ndim)
    return x if axis == 1 else x[None] if axis == 0 else x.movedim(axis, 1)


def as_rows(x: Tensor) -> Tensor:
    """A matrix with a row per position, which has the channel-last layout on any runtime."""
    return x.movedim(1, -1).reshape(-1, x.shape[1])


def from_rows(rows: Tensor, like: Tensor) -> Tensor:
    return rows.reshape(like.movedim(1, -1).shape).movedim(-1, 1)


def unfolded(layer: Layer, y: Tensor) -> Tensor:
    """The input that a folded layer would have had, from its output. A channel without a gain gets its mean."""
    assert layer.fold is not None
    vectors = layer.fold.gain, layer.fold.shift, layer.parameters.mean
    gain, shift, mean = (torch.from_numpy(vector).to(y.device)[:, None] for vector in vectors)
    x = (layer.norm.channels(y.double(), layer.channel_count) - shift) / torch.where(gain == 0, 1, gain)
    return torch.where(gain == 0, mean, x).reshape(y.shape)


def sum_before(program: Program, site: Site, values: Mapping[str, Tensor]) -> Tensor:
    """What a fused step normalises, in float64."""
    terms: list[Tensor] = []
    for name, rows in site.addends:
        x = widen(values[name]) if name in values else program.constant(name)
        if rows == POSITIONS:
            x = x[: terms[0].shape[1]]
        elif rows:
            x = x[(values[rows] if rows in values else program.constant(rows)).long()]
        terms.append(x)
    return reduce(torch.add, terms)


def input_of(layer: Layer, site: Site, values: Mapping[str, Tensor], y: Tensor) -> Tensor:
    """What the layer's formula is applied to, where it gives `y`. Written out, it may broadcast its input."""
    if site.folded:
        return unfolded(layer, y)
    return values[site.input].expand_as(y) if layer.site else values[site.input]


def uses_batch_statistics(site: Site, layer: Layer) -> bool:
    return not layer.norm.stores_statistics or (bool(site.operands) and not site.operands[2])


def site_parameters(program: Program, site: Site, layer: Layer, values: Mapping[str, Value]) -> Parameters:
    """The parameters of one call. Those that the graph computes are taken from `values`."""
    if not site.operands:
        return layer.parameters
    tensors = {
        key: (widen(values[name]) if name in values else program.constant(name)).detach().flatten()
        for key, name in zip(PARAMETER_NAMES, site.operands, strict=True)
        if name
    }
    vectors = dict(zip(tensors, torch.stack([*tensors.values()]).cpu().numpy() if tensors else (), strict=True))
    size = next((vector.size for vector in vectors.values()), layer.channel_count)
    scale, bias, mean, variance = (vectors.get(key, neutral(key, size, np.dtype(float))) for key in PARAMETER_NAMES)
    return Parameters(scale, bias, mean, variance, layer.epsilon)
