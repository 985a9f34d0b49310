"""Estimating running statistics again from the user's samples."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bndiag.cases.batches import Batch
from bndiag.errors import BndiagError
from bndiag.exact.edits import LayerEdit
from bndiag.explain.rounding.moments import add_moments, moments_of
from bndiag.explain.statistics.layer_by_layer import run_layer_by_layer
from bndiag.graph.model import Layer
from bndiag.numerics.batch_norm import Parameters
from bndiag.numerics.formats import Array, format_of
from bndiag.repair.diagnosed import Diagnosed
from bndiag.repair.draft import Draft, StepPatch
from bndiag.rules.evidence import Moments
from bndiag.rules.misfit import is_stale, rescaling_factors
from bndiag.rules.stale_statistics import NAME
from bndiag.rules.untrained_statistics import is_untrained
from bndiag.support.wording import count, some

KIND = "recalibration"
KINDS = (KIND,)
ALL_LAYERS = ""
"""The place of its one patch."""
_FEWEST_VALUES = 16
"""Fewer values in a channel give no usable variance."""
_FEWEST_SAMPLES = 16
"""Fewer do not show how much the statistics vary between samples."""
_MOST_ERRORS, _CAPPED_ERRORS = 3, 10
"""A layer keeps its statistics if they lie within the first number of standard errors of the new ones, as a root mean
square over its channels. A channel counts for at most the second, since one that is rarely active has heavy tails."""
_FEWEST_STALE = 3
"""Once so many layers are stale, and they are most of those so far, no later one is trusted."""
_RESOLUTION = 1e-3
"""In deviations: a smaller difference does not count, however many samples show it."""
_MOST_GAP = 0.02
"""In deviations, as a root mean square over channels: how far a fresh run may be from the stored statistics."""
_RESCALED_GAP = 0.15
"""In deviations: how far the statistics of a rescaled layer may be from the samples'."""
_ROUNDINGS = 8
"""So many of the stored format come on top of the most gap."""


@dataclass(frozen=True)
class _Seen:
    """The moments of a layer's input: over all `values`, and between samples, of their own means and spreads."""

    values: Moments
    means: Moments
    spreads: Moments

    @classmethod
    def of(cls, x: Tensor, layer: Layer) -> "_Seen":
        """A sample's spread is its mean square distance from the stored mean."""
        rows = layer.norm.channels(x, layer.channel_count)
        centre = torch.from_numpy(np.nan_to_num(layer.parameters.mean, nan=0, posinf=0, neginf=0)).to(x)[:, None]
        by_sample = rows.mean(2), (rows - centre).square().mean(2)
        between = (
            Moments(len(tensor), tensor.mean(0).numpy(force=True), tensor.var(0, correction=0).numpy(force=True))
            for tensor in by_sample
        )
        return cls(moments_of(x, layer), *between)

    def __add__(self, other: "_Seen") -> "_Seen":
        return _Seen(self.values + other.values, self.means + other.means, self.spreads + other.spreads)

    def standard_errors(self, stored: Parameters) -> Array:
        """By how many each channel's mean or variance is off, whichever is more."""
        samples, unit = self.means.count, np.abs(stored.variance + stored.epsilon)
        of_mean = np.abs(self.means.mean - stored.mean) / np.sqrt(self.means.variance / samples + _RESOLUTION**2 * unit)
        noise = np.sqrt(self.spreads.variance / samples + (_RESOLUTION * unit) ** 2)
        return np.nan_to_num(np.maximum(of_mean, np.abs(self.spreads.mean - stored.variance) / noise))


def patches(diagnosed: Diagnosed, draft: Draft) -> Iterator[StepPatch]:
    """One for all layers, since the statistics of each hold only with those of the layers before it."""
    if not diagnosed.request.recalibrate:
        return
    stored = (layer for layer in draft.stored_layers() if layer.mode == "inference")
    layers = {layer.id: layer for layer in stored if diagnosed.request.wants(KIND, layer.id)}
    statistics: dict[str, Parameters] = {}
    stale: list[str] = []
    # Unless fresh statistics in all layers are shown to help, these samples may be unlike the training data.
    report = diagnosed.before.report
    is_local = (
        any(finding.rule == NAME for finding in report.findings) and report.statistics and not report.statistics.better
    )

    def estimate(name: str, inputs: Iterator[Tensor] | None) -> LayerEdit:
        if inputs is None:
            return LayerEdit(layers[name].parameters, norm=layers[name].norm)
        diagnosed.settings.progress("layers", len(statistics), len(layers))
        first, *others = (_Seen.of(x, layers[name]) for x in inputs)
        is_widespread = len(stale) >= _FEWEST_STALE and 2 * len(stale) > len(statistics)
        statistics[name], is_whole = _estimate(layers[name], sum(others, first), is_widespread, bool(is_local))
        stale.extend([name] * is_whole)
        return LayerEdit(statistics[name], norm=layers[name].norm)

    run_layer_by_layer(diagnosed.given_batches(), layers, draft.intended, draft.rewrites, estimate)
    batch_norms = (layer for layer in draft.layers.values() if layer.norm.stores_statistics)
    left_out = [layer.id for layer in batch_norms if layer.id not in statistics]
    left_out = [name for name in left_out if diagnosed.request.wants(KIND, name)]
    yield StepPatch(KIND, ALL_LAYERS, partial(_store, statistics, left_out))


@np.errstate(all="ignore")
def _estimate(layer: Layer, seen: _Seen, is_widespread: bool, is_local: bool) -> tuple[Parameters, bool]:
    """Rounded as the file will hold them, and whether all channels are new.

    Statistics that these samples cannot tell from their own are kept, unless most earlier layers were stale. If the
    fault `is_local`, so are all that are not far off.
    """
    old, samples = layer.parameters, seen.means.count
    factors = _rescaling_factors(layer, seen.values)
    is_valid = np.isfinite(old.mean) & np.isfinite(old.variance) & (old.variance >= 0)
    errors = seen.standard_errors(replace(old, variance=old.variance * factors))[is_valid].clip(max=_CAPPED_ERRORS)
    differs = not is_local and samples >= _FEWEST_SAMPLES and np.square(errors).sum() > _MOST_ERRORS**2 * errors.size
    is_whole = bool(is_widespread or differs or is_untrained(layer) or is_stale(layer, seen.values, samples))
    mask = ~is_valid | is_whole
    if mask.any() and seen.values.count < _FEWEST_VALUES:
        raise BndiagError(
            f"--recalibrate: {layer.id} sees only {count(seen.values.count, 'value')} a channel; pass more samples"
        )
    mean = np.where(mask, seen.values.mean.astype(layer.mean.dtype), layer.mean)
    variance = np.where(mask, (seen.values.variance / factors).astype(layer.variance.dtype), layer.variance)
    return replace(old, mean=mean.astype(float), variance=variance.astype(float)), is_whole


def _rescaling_factors(layer: Layer, seen: Moments) -> Array:
    """Where every channel looks rescaled for fp16, only a good fit with the factors tells that from staleness."""
    factors, stored = rescaling_factors(layer, seen), layer.parameters
    shift = np.abs(seen.mean - stored.mean) / np.sqrt(seen.variance)
    gaps = np.maximum(shift, np.abs(np.sqrt(stored.variance * factors / seen.variance) - 1))
    return factors if (factors == 1).any() or np.median(gaps) < _RESCALED_GAP else np.ones_like(factors)


def _store(statistics: Mapping[str, Parameters], left_out: Collection[str], draft: Draft) -> None:
    for name, new in statistics.items():
        layer = draft.layers[name]
        if (changed := draft.store(layer, mean=new.mean, variance=new.variance)) is None:
            draft.skip(f"the recalibration of {name}", "the file cannot hold other statistics for it")
        elif changed.any():
            draft.note(layer, KIND, "re-estimated mean and variance, which changes the function", changed)
            draft.intend(name)
            draft.recalibrated[name] = draft.layers[name], changed
    if left_out:
        reason = "it is folded, uses its batch's statistics, feeds itself, or is no step of its own in the run"
        draft.skip(f"the recalibration of {some(left_out, 2)}", reason)


@np.errstate(all="ignore")
def objection(draft: Draft, fresh_run: Iterable[Batch]) -> str | None:
    """Why not every re-estimated layer of the copy sees the statistics that it stores, if that is so."""
    seen: dict[str, Moments] = {}
    for batch in fresh_run:
        add_moments(seen, batch.program, batch.actual, batch.samples)
    for name, (planned, channels) in draft.recalibrated.items():
        # A later repair may have moved the mean, or rescaled the variance.
        layer, moments = draft.layers[name], seen[name]
        deviation = np.sqrt((planned.parameters.variance + layer.epsilon) * rescaling_factors(planned, moments))
        shift = np.abs(moments.mean - layer.parameters.mean) / deviation
        gaps = np.maximum(shift, np.abs(np.sqrt(moments.variance + layer.epsilon) / deviation - 1))
        rounding = (
            _ROUNDINGS
            * format_of(layer.variance.dtype).unit_roundoff
            * (1 + np.abs(planned.parameters.mean) / deviation)
        )
        if not (gap := np.sqrt(np.square((gaps - rounding).clip(min=0)[channels]).mean())) <= _MOST_GAP:
            return f"{name} would see statistics that are {gap:.2g} deviations from those that it stores"
    return None
