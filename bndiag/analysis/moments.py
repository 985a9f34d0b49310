"""The statistics that each layer really sees."""

from collections.abc import Mapping

import torch
from torch import Tensor

from bndiag.analysis.exact_run import exact_run
from bndiag.analysis.trace import Trace
from bndiag.graph.model import Layer
from bndiag.graph.steps import Site, Step
from bndiag.rules.evidence import Moments
from bndiag.runtimes import batch_norm
from bndiag.runtimes.program import Program, Value

_FEWEST_VALUES = 16
"""Below this many values in a channel, a batch's own statistics say too little to normalise with."""


def moments_of(x: Tensor, channel_count: int) -> Moments:
    both = torch.stack(batch_norm.batch_moments(batch_norm.by_channel(x.detach(), channel_count).double()))
    return Moments(x.numel() // channel_count, *both.cpu().numpy())


def without_repeats(x: Tensor, program: Program, samples: int) -> Tensor:
    """An activation of the first `samples` alone, where others repeat them to fill a fixed batch."""
    size = program.batch_size
    return x[: len(x) // size * samples] if samples < size and x.ndim and len(x) % size == 0 else x


def _comparable(program: Program) -> list[tuple[Site, Layer]]:
    layers = {layer.id: layer for layer in program.layers if not layer.missing and layer.mode == "inference"}
    return [(site, layers[site.layer]) for site in program.sites if site.layer in layers]


def _add(seen: dict[str, Moments], layer: Layer, x: Tensor) -> None:
    if x.numel() and (x.ndim < 2 or layer.channel_count in (x.shape[1], x[0].numel())):
        found = moments_of(x, layer.channel_count)
        seen[layer.id] = seen[layer.id] + found if layer.id in seen else found


def add_moments(seen: dict[str, Moments], program: Program, actual: Mapping[str, Value], samples: int) -> None:
    for site, layer in _comparable(program):
        if site.input in actual:
            _add(seen, layer, without_repeats(actual[site.input], program, samples))


@torch.no_grad()
def renormalized_moments(trace: Trace, samples: int) -> dict[str, Moments]:
    """What each layer sees when those before it use their batch's statistics, and so pass no staleness on."""
    seen: dict[str, Moments] = {}
    ends = {site.steps[-1]: (site, layer) for site, layer in _comparable(trace.program)}

    def visit(step: Step, values: Mapping[str, Value], results: dict[str, Value]) -> None:
        if step.name not in ends:
            return
        site, layer = ends[step.name]
        x = values[site.input]
        _add(seen, layer, without_repeats(x, trace.program, samples))
        if x.ndim > 1 and x.shape[1] == layer.channel_count and x.numel() >= _FEWEST_VALUES * layer.channel_count:
            scale, bias = (torch.from_numpy(each).to(x) for each in (layer.parameters.scale, layer.parameters.bias))
            results[site.output] = batch_norm.centred(x, scale, bias, *batch_norm.batch_moments(x), layer.epsilon)

    exact_run(trace.program, trace.steps, trace.actual, (), visit)
    return seen
