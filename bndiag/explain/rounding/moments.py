"""The statistics that each layer really sees."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bndiag.exact.spilling import evict
from bndiag.graph.model import Layer
from bndiag.graph.steps import Site
from bndiag.numerics.formats import FP16, format_of
from bndiag.rules.evidence import Moments
from bndiag.runtimes import batch_norm
from bndiag.runtimes.program import Program, Value

_VISIBLE = 100
"""In roundings of a channel's output: the least spread from which its input's can be told."""


def moments_of(x: Tensor, layer: Layer) -> Moments:
    data = layer.norm.channels(x.detach(), layer.channel_count)
    origin = data[:1, :, :1].double()  # Measured from one of its values, a constant channel has exactly no variance.
    mean, variance = torch.batch_norm_update_stats(data.to(origin, copy=True).sub_(origin), None, None, 0.0)
    return Moments(x.numel() // layer.channel_count, *torch.stack([mean + origin.flatten(), variance]).cpu().numpy())


def without_repeats(x: Tensor, program: Program, samples: int) -> Tensor:
    """Drops the copies that fill up a batch of fixed size, and keeps the first `samples`."""
    size = program.batch_size
    return x[: len(x) // size * samples] if samples < size and x.ndim and len(x) % size == 0 else x


def _comparable(program: Program) -> list[tuple[Site, Layer]]:
    layers = {layer.id: layer for layer in program.layers if not layer.missing and layer.mode == "inference"}
    return [(site, layers[site.layer]) for site in program.sites if site.layer in layers]


def _add(seen: dict[str, Moments], layer: Layer, x: Tensor, roundoff: float) -> None:
    """`roundoff` is that of the run. A folded layer's output does not show its input where the bias drowns it."""
    if x.numel() and (layer.site or x.ndim < 2 or layer.channel_count in (x.shape[1], x[0].numel())):
        found, own = moments_of(x, layer), layer.parameters
        if layer.fold:
            visible = np.abs(own.scale) > _VISIBLE * (roundoff * np.abs(own.bias) + FP16.smallest_subnormal)
            found = replace(found, mean=np.where(visible, found.mean, np.nan))
        seen[layer.id] = seen[layer.id] + found if layer.id in seen else found


def add_moments(seen: dict[str, Moments], program: Program, actual: Mapping[str, Value], samples: int) -> None:
    for site, layer in _comparable(program):
        evict()
        if site.input in actual and (y := actual.get(site.output)) is not None:
            x = batch_norm.input_of(layer, site, actual, y)
            roundoff = format_of(y.dtype).unit_roundoff if layer.fold else 0
            _add(seen, layer, without_repeats(x, program, samples), roundoff)
