"""Each layer's share of the gap, as an integrated gradient on the way from the stored statistics to others."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bndiag.cases.batches import Batch
from bndiag.exact.replay import Replay
from bndiag.explain.statistics.ways import Way
from bndiag.graph.steps import Step
from bndiag.measures.drift import WHOLE, Term
from bndiag.measures.error_sums import worst
from bndiag.numerics.batch_norm import Parameters
from bndiag.records import StaleLayer, Substitution
from bndiag.rules.evidence import Moments
from bndiag.runtimes.program import Value

_POINTS = 4
_REPLACED, _SHOWN = 3, 6
"""So many of the first layers are replaced to confirm the ranking, and so many keep their statistics in the report."""
_CONFIRMED = 1 / 2


def ranked(
    batch: Batch, terms: Sequence[Term], way: Way, seen: Mapping[str, Moments]
) -> tuple[list[StaleLayer], Substitution | None]:
    """Largest share first, and the gap of this batch with only the first few replaced. None if there is no gradient."""
    replay, terms = Replay(batch.program, batch.actual, is_whole=True), [term for term in terms if term.kind == WHOLE]
    keep = {term.value for term in terms}
    stored, target = replay.run(keep), replay.run(keep, edits=way)
    amounts = np.full(len(way), np.nan)
    with suppress(RuntimeError, NotImplementedError):  # A step may have no derivative.
        amounts = np.sum(
            [_slopes(replay, way, (point + 1 / 2) / _POINTS, stored, target) for point in range(_POINTS)], 0
        )
    if not (np.isfinite(amounts).all() and amounts.sum() > 0):
        return [], None
    shares = sorted(zip(way, amounts / amounts.sum(), strict=True), key=lambda pair: -pair[1])
    first = tuple(name for name, _ in shares[: min(_REPLACED, (len(shares) + 1) // 2)])
    before, after = (
        worst(*(term.metric.between(run[term.value], target[term.value]) for term in terms))
        for run in (stored, replay.run(keep, edits={name: way[name] for name in first}))
    )
    layers = [StaleLayer(name, float(share)) for name, share in shares]
    layers[:_SHOWN] = (
        _with_channels(layer, replay.layers[layer.id].parameters, seen[layer.id]) for layer in layers[:_SHOWN]
    )
    return layers, Substitution(
        layers=first, drift_before=before, drift_after=after, confirmed=after < _CONFIRMED * before
    )


def _with_channels(layer: StaleLayer, stored: Parameters, seen: Moments) -> StaleLayer:
    return replace(
        layer,
        stored_mean=tuple(stored.mean.tolist()),
        seen_mean=tuple(seen.mean.tolist()),
        stored_variance=tuple(stored.variance.tolist()),
        seen_variance=tuple(seen.variance.tolist()),
    )


def _slopes(
    replay: Replay, way: Way, point: float, stored: Mapping[str, Value], target: Mapping[str, Value]
) -> np.ndarray:
    """How fast each layer closes the gap, where all have gone this part of the way."""
    device = next(iter(target.values())).device
    amounts: Tensor = torch.full([len(way)], point, dtype=torch.float64, device=device, requires_grad=True)
    places = {name: place for place, name in enumerate(way)}

    def blend(step: Step, values: Mapping[str, Value], results: dict[str, Value]) -> None:
        if (site := replay.sites.get(step.name)) and site.layer in way:
            other = replay.program.finished(step, way[site.layer].apply(replay.layer_input(site, values, results)))
            results[site.output] = torch.lerp(results[site.output], other, amounts[places[site.layer]])

    with torch.enable_grad():
        found = replay.run(target.keys(), also=blend, gradients=True)
        along = torch.stack(
            [(found[name] * (y - stored[name])).sum() / y.square().sum() for name, y in target.items()]
        ).sum()
    return torch.autograd.grad(along, amounts)[0].numpy(force=True)
