"""The gap between the outputs on the stored statistics and those on the samples' own, and each layer's share of it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bndiag.cases.batches import Batch
from bndiag.cases.candidates import fixed_batch
from bndiag.cases.starting import Started
from bndiag.exact.replay import Replay
from bndiag.explain.statistics.samples import Samples
from bndiag.explain.statistics.ways import Contrast, Way, fresh, seen_in
from bndiag.graph.model import Layer, Model
from bndiag.graph.steps import Step
from bndiag.measures.criteria import Criteria
from bndiag.measures.drift import WHOLE, Term, judged_terms, wanted_outputs
from bndiag.measures.error_sums import worst
from bndiag.numerics.batch_norm import Parameters
from bndiag.options.settings import Settings
from bndiag.records import OtherStatistics, Recalibration, StaleLayer, StatisticsGap, StatisticsSource, Substitution
from bndiag.rules import stale_statistics
from bndiag.rules.evidence import Moments
from bndiag.runtimes.float64_convolution import coarse_convolutions
from bndiag.runtimes.program import Value, is_float

FEWEST_SAMPLES = 8
"""Fewer give no statistics worth comparing with."""
_BUDGET, _WITH_LABELS = 2**28, 4
"""The activations of the samples that are run, in elements. Labels are worth so many times more."""
_LEAST_SAMPLES, _MOST_SAMPLES = 32, 512
_BATCH, _RANKED = 32, 16
"""The samples of a batch in training, unless the user says otherwise; and those on which the layers are ranked."""
_POINTS = 4
_REPLACED, _SHOWN = 3, 6
"""So many of the first layers are replaced to confirm the ranking, and so many keep their statistics in the report."""
_CONFIRMED = 1 / 2


def stored_layers(layers: Iterable[Layer]) -> dict[str, Layer]:
    return {
        layer.id: layer
        for layer in layers
        if layer.norm.stores_statistics and layer.mode == "inference" and not layer.missing
    }


class Gap:
    """`first` is any batch of the model. Without labels, a budget limits the samples. With them, all are judged."""

    def __init__(self, model: Model, started: Started, first: Batch, criteria: Criteria, settings: Settings) -> None:
        self._model, self._criteria, self._settings = model, criteria, settings
        self._layers, feed = stored_layers(first.program.layers), started.feed
        self._is_narrow = started.runner.target.precision not in ("fp32", "fp64")
        self._is_wide = any(is_float(value) and value.dtype == torch.float64 for value in first.actual.values())
        elements = sum(value.numel() for value in first.actual.values() if is_float(value)) // first.program.batch_size
        most = int(np.clip(_BUDGET // max(elements, 1), _LEAST_SAMPLES, _MOST_SAMPLES))
        fixed = fixed_batch(model.inputs) if model.framework == "onnx" else None
        every = Samples(
            started.runner, feed, np.arange(feed.samples), fixed or settings.batch_size or _BATCH, bool(fixed)
        )
        self._fitted = every.at_most(most * (_WITH_LABELS if criteria.truth else 1))
        self._judged = every if criteria.truth else self._fitted
        self.seen: dict[str, Moments] = {}
        """The moments behind the fresh statistics."""

    def measured(self, is_sound: bool) -> StatisticsGap | None:
        """If the actual run `is_sound`, and needed no float64 for that, float32 will show a gap as well."""
        with coarse_convolutions() if is_sound and not self._is_wide else nullcontext():
            return self._measured()

    def _measured(self) -> StatisticsGap | None:
        way, self.seen = fresh(self._fitted, self._layers)
        if not way:
            return None
        ways: dict[StatisticsSource, Way] = {"fresh": way, "batch": seen_in(way, False)}
        if any(moments.count > len(self._fitted) for moments in self.seen.values()):  # A sample has several positions.
            ways["own"] = seen_in(way, True)
        contrasts, size = {source: Contrast(source, self._criteria) for source in ways}, 0
        for batch in self._judged.batches():
            terms, stored = self._run(batch, {})
            for source, edits in ways.items():
                contrasts[source].add(batch, terms, stored, self._run(batch, edits)[1])
            size = max(size, batch.samples)
        found = tuple(contrast.record() for contrast in contrasts.values())
        gap = StatisticsGap(samples=len(self._judged), batch_size=size, others=found)
        if stale_statistics.needs_the_noise(gap, self._layers, self.seen):
            gap = replace(gap, noise=self._held_back(way)[1])
        if suspicion := stale_statistics.suspicion(gap):
            batch = next(self._fitted.at_most(_RANKED).batches())
            layers, confirmed = ranked(batch, self._terms(batch), ways[suspicion.best.source], self.seen)
            paths = self._model.origin.module_paths
            layers = [replace(layer, module_path=paths.get(layer.id)) for layer in layers]
            gap = replace(gap, better=suspicion.best.source, layers=tuple(layers), substitution=confirmed)
        return gap

    def recalibrated(self, only: Collection[str]) -> Recalibration:
        """What it does to re-estimate `only` these layers."""
        self._layers = {name: layer for name, layer in self._layers.items() if name in only}
        way, before = fresh(self._fitted, self._layers)[0], Contrast("fresh", replace(self._criteria, truth=None))
        for batch in self._judged.batches():
            before.add(batch, *self._run(batch, {}), self._run(batch, way)[1])
        gain, after = self._held_back(way)
        return Recalibration(samples=len(self._judged), before=before.record(), after=after, score=gain.score)

    def _held_back(self, way: Way) -> tuple[OtherStatistics, OtherStatistics]:
        """Each half of the samples runs on the other half's statistics.

        Returns the stored statistics against that run, and that run against the fresh `way`.
        """
        halves, truth = self._judged.halves(), self._criteria.truth
        if truth and truth.labels is not None:
            truth = replace(truth, labels=truth.labels[np.concatenate([half.indices for half in halves])])
        gain = Contrast("held-back", replace(self._criteria, truth=truth))
        noise = Contrast("fresh", replace(self._criteria, truth=None))
        for half, other in (halves, halves[::-1]):
            edits = fresh(other.at_most(len(self._fitted)), self._layers)[0]
            for batch in half.batches():
                terms, outputs = self._run(batch, edits)
                gain.add(batch, terms, self._run(batch, {})[1], outputs)
                noise.add(batch, terms, outputs, self._run(batch, way)[1])
        return gain.record(), noise.record()

    def _terms(self, batch: Batch) -> list[Term]:
        program = batch.program
        return judged_terms(program, wanted_outputs(program, self._settings.outputs), batch.actual, batch.actual)

    def _run(self, batch: Batch, way: Way) -> tuple[Sequence[Term], Mapping[str, Value]]:
        """The actual run serves for the stored statistics, unless its rounding could pass for a gap."""
        terms = self._terms(batch)
        if not (way or self._is_narrow):
            return terms, batch.actual
        return terms, Replay(batch.program, batch.actual, is_whole=True).run({term.value for term in terms}, edits=way)


def ranked(
    batch: Batch, terms: Sequence[Term], way: Way, seen: Mapping[str, Moments]
) -> tuple[list[StaleLayer], Substitution | None]:
    """Each layer's share of the gap, as an integrated gradient on the way from the stored statistics to these.

    The largest comes first. Also returns this batch's gap with only the first few replaced; None without a gradient.
    """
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
