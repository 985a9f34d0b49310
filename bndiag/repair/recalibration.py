"""Estimating running statistics again from the user's samples."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from bndiag.analysis.moments import moments_of
from bndiag.backends.program import Step, Value
from bndiag.comparison.batches import Batch
from bndiag.comparison.edits import LayerEdit
from bndiag.comparison.replay import Replay
from bndiag.errors import BndiagError
from bndiag.evidence import Moments
from bndiag.model import Layer
from bndiag.numerics.batch_norm import Parameters
from bndiag.numerics.formats import Array
from bndiag.rules.stale_statistics import is_stale
from bndiag.rules.untrained_statistics import is_untrained

_FEWEST_VALUES = 16
_REFINEMENTS = 2


class Recalibration:
    """Each layer is judged with those before it already mended, so one that only inherits keeps its statistics.

    `everywhere` asks for all layers, as when the running averages have not converged.
    """

    def __init__(self, layers: Mapping[str, Layer], edits: Mapping[str, LayerEdit], everywhere: bool) -> None:
        self._layers = {key: each for key, each in layers.items() if not each.missing and each.mode == "inference"}
        self._edits, self._everywhere = edits, everywhere
        self._channels: dict[str, Array] = {}
        self.statistics: dict[str, Parameters] = {}

    def run(self, batches: Callable[[], Iterable[Batch]]) -> None:
        """The first pass normalises by what each layer has seen so far. Several batches take more passes."""
        for _ in range(1 + _REFINEMENTS):
            seen: dict[str, Moments] = {}
            whole = True
            for batch in batches():
                self._observe(batch, seen)
                whole = batch.samples == batch.total
            chosen = [key for key, mask in self._channels.items() if mask.any()]
            if few := [key for key in chosen if seen[key].count < _FEWEST_VALUES]:
                raise BndiagError(
                    f"--recalibrate: {few[0]} sees only {seen[few[0]].count} values a channel; pass more samples"
                )
            self.statistics = {key: self._estimate(key, seen[key]) for key in chosen}
            if whole or not chosen:
                return

    def _estimate(self, layer: str, seen: Moments) -> Parameters:
        old, mask = self._layers[layer].parameters, self._channels[layer]
        return replace(
            old, mean=np.where(mask, seen.mean, old.mean), variance=np.where(mask, seen.variance, old.variance)
        )

    def _to_estimate(self, layer: Layer, seen: Moments, samples: int) -> Array:
        old = layer.parameters
        whole = self._everywhere or is_untrained(layer) or is_stale(layer, seen, samples)
        return whole | ~(np.isfinite(old.mean) & np.isfinite(old.variance) & (old.variance >= 0))

    def _observe(self, batch: Batch, seen: dict[str, Moments]) -> None:
        replay = Replay(batch.program, batch.actual)

        def visit(step: Step, values: Mapping[str, Value], results: dict[str, Value]) -> None:
            site = replay.sites.get(step.name)
            if site is None or (layer := self._layers.get(site.layer)) is None:
                return
            moments = moments_of(values[site.input], layer.channel_count)
            seen[layer.id] = seen[layer.id] + moments if layer.id in seen else moments
            if layer.id not in self._channels:
                self._channels[layer.id] = self._to_estimate(layer, moments, batch.samples)
            if self._channels[layer.id].any():
                estimate = self.statistics.get(layer.id) or self._estimate(layer.id, seen[layer.id])
                results[site.output] = LayerEdit(estimate).apply(values[site.input])

        replay.run(edits=self._edits, also=visit)
