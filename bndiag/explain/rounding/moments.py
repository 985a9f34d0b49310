"""The statistics that each layer really sees."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bndiag.exact.exact_run import exact_run
from bndiag.exact.spilling import evict
from bndiag.explain.rounding.trace import Trace
from bndiag.graph.model import Layer
from bndiag.graph.steps import Site, Step
from bndiag.numerics.formats import FP16, FP32, format_of
from bndiag.rules.evidence import Moments
from bndiag.runtimes import batch_norm
from bndiag.runtimes.program import Program, Value

_FEWEST_VALUES = 16
"""Below this many values in a channel, a batch's own statistics say too little to normalise with."""
_VISIBLE = 100
"""In roundings of a channel's output: the least spread from which its input's can be told."""


def moments_of(x: Tensor, layer: Layer) -> Moments:
    both = torch.stack(batch_norm.batch_moments(layer.norm.channels(x.detach(), layer.channel_count).double()))
    return Moments(x.numel() // layer.channel_count, *both.cpu().numpy())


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


@torch.no_grad()
def renormalized_moments(trace: Trace, samples: int) -> dict[str, Moments]:
    """Every layer normalises with its batch's statistics here, so stale ones do not distort later layers' inputs."""
    seen: dict[str, Moments] = {}
    ends = {site.steps[-1]: (site, layer) for site, layer in _comparable(trace.program)}

    def visit(step: Step, values: Mapping[str, Value], results: dict[str, Value]) -> None:
        if step.name not in ends:
            return
        site, layer = ends[step.name]
        x = batch_norm.input_of(layer, site, values, results[site.output])
        _add(seen, layer, without_repeats(x, trace.program, samples), FP32.unit_roundoff)
        has_channels = layer.site or (x.ndim > 1 and x.shape[1] == layer.channel_count)
        if has_channels and x.numel() >= _FEWEST_VALUES * layer.channel_count:
            scale, bias = (torch.from_numpy(array).to(x) for array in (layer.parameters.scale, layer.parameters.bias))
            results[site.output] = layer.norm.exact(x, scale, bias, layer.epsilon)

    exact_run(trace.program, trace.steps, trace.actual, (), visit)
    return seen
