"""Estimating running statistics again from the user's samples."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from bndiag.analysis.moments import moments_of, without_repeats
from bndiag.comparison.batches import Batch
from bndiag.comparison.search.edits import LayerEdit
from bndiag.comparison.search.replay import Replay
from bndiag.errors import BndiagError
from bndiag.graph.model import Layer
from bndiag.graph.steps import Step
from bndiag.numerics.batch_norm import Parameters
from bndiag.repair.diagnosed import Diagnosed
from bndiag.repair.draft import Draft, Patch
from bndiag.rules.evidence import Moments
from bndiag.rules.stale_statistics import is_stale
from bndiag.rules.untrained_statistics import is_untrained
from bndiag.runtimes.program import Value

KIND = "recalibration"
KINDS = (KIND,)
_FEWEST_VALUES = 16
"""Fewer values in a channel give no usable variance."""
_MOST_PASSES = 8
"""Each reads all the samples again."""
_SETTLED = 1e-4
"""Another pass is made while an estimate moves by more than this part of a standard deviation."""


def patches(diagnosed: Diagnosed, draft: Draft) -> Iterator[Patch]:
    if diagnosed.recalibrate:
        findings = diagnosed.before.report.findings
        everywhere = any(each.rule == "stale-statistics" and each.layer is None for each in findings)
        statistics = Recalibration(draft.layers, draft.intended, everywhere).run(diagnosed.given_batches)
        yield from (Patch(KIND, layer, partial(_store, each)) for layer, each in statistics.items())


def _store(new: Parameters, draft: Draft, layer: Layer) -> None:
    changed = draft.store(layer, mean=new.mean, variance=new.variance)
    if changed is not None and changed.any():
        draft.note(layer, KIND, "re-estimated mean and variance, which changes the function", changed)
        draft.intend(layer.id)


class Recalibration:
    """Each layer is judged with those before it already repaired, so one that only inherits keeps its statistics.

    `everywhere` asks for all layers, as when the running averages have not converged.
    """

    def __init__(self, layers: Mapping[str, Layer], edits: Mapping[str, LayerEdit], everywhere: bool) -> None:
        stored = (each for each in layers.values() if not (each.missing or each.fold))
        self._layers = {each.id: each for each in stored if each.mode == "inference"}
        self._edits, self._everywhere = edits, everywhere

    def run(self, batches: Callable[[], Iterable[Batch]]) -> dict[str, Parameters]:
        """The first pass goes by what each layer has seen so far, and each later one by all samples of the last."""
        statistics: dict[str, Parameters] | None = None
        for _ in range(_MOST_PASSES):
            seen: dict[str, Moments] = {}
            for batch in batches():
                self._observe(batch, seen, statistics)
            estimates = {key: self._estimate(key, each, batch.total) for key, each in seen.items()}
            before, statistics = statistics, {key: each for key, each in estimates.items() if each}
            if batch.samples == batch.total or (before is not None and _agree(before, statistics)):
                break
        assert statistics is not None
        for key in (key for key in statistics if seen[key].count < _FEWEST_VALUES):
            raise BndiagError(f"--recalibrate: {key} sees only {seen[key].count} values a channel; pass more samples")
        return statistics

    def _estimate(self, key: str, seen: Moments, samples: int) -> Parameters | None:
        """None if the layer is to keep its statistics."""
        layer = self._layers[key]
        old = layer.parameters
        whole = self._everywhere or is_untrained(layer) or is_stale(layer, seen, samples)
        mask = whole | ~(np.isfinite(old.mean) & np.isfinite(old.variance) & (old.variance >= 0))
        new = replace(
            old, mean=np.where(mask, seen.mean, old.mean), variance=np.where(mask, seen.variance, old.variance)
        )
        return new if mask.any() else None

    def _observe(self, batch: Batch, seen: dict[str, Moments], statistics: Mapping[str, Parameters] | None) -> None:
        replay = Replay(batch.program, batch.actual)

        def visit(step: Step, values: Mapping[str, Value], results: dict[str, Value]) -> None:
            site = replay.sites.get(step.name)
            if site is None or (layer := self._layers.get(site.layer)) is None:
                return
            x = replay.layer_input(site, values, results)
            moments = moments_of(without_repeats(x, batch.program, batch.samples), layer)
            seen[layer.id] = seen[layer.id] + moments if layer.id in seen else moments
            if statistics is None:
                estimate = self._estimate(layer.id, seen[layer.id], batch.first + batch.samples)
            else:
                estimate = statistics.get(layer.id)
            if estimate:
                results[site.output] = LayerEdit(estimate, norm=layer.norm).apply(x)

        replay.run(edits=self._edits, also=visit)


def _agree(before: Mapping[str, Parameters], now: Mapping[str, Parameters]) -> bool:
    def close(a: Parameters, b: Parameters) -> bool:
        deviations = np.sqrt(a.variance + a.epsilon), np.sqrt(b.variance + b.epsilon)
        moved = np.abs(a.mean - b.mean) + np.abs(deviations[0] - deviations[1])
        return bool((moved <= _SETTLED * deviations[1]).all())

    return before.keys() == now.keys() and all(close(before[key], now[key]) for key in now)
