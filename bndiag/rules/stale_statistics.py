"""On the user's inputs, the stored statistics are not what the layer sees.

Why: The layer then does not normalise, and accuracy suffers although every runtime agrees. It is a
warning. Three things are tested, over the channels that are not dead. The median distance of the
inputs from the stored mean, in stored deviations, should be about 1; the limit is 8 for one or two
samples and falls to 2.5 for 32. From 16 samples on, the inputs' own spread, against the stored one,
should not drop to under a third of what every earlier layer had. And across the model, the seen
means should not be over 1.5 times the stored ones, as they are when the running averages have not
converged. Only the first layer that fails is named, since the later ones inherit from it.

Example: Images are fed as 0 to 255 to a model trained on 0 to 1. Or fine-tuning grew a
convolution's weights while its batch norm was frozen.

Remedy: Check the preprocessing first. If it is right, estimate the running statistics again on
representative data.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from bndiag.graph.model import Layer
from bndiag.numerics.formats import CLAMPS, Array
from bndiag.records import Finding
from bndiag.rules.evidence import Evidence, Moments
from bndiag.rules.untrained_statistics import is_untrained
from bndiag.support.wording import count

NAME = "stale-statistics"
_FEW_SAMPLES, _MANY_SAMPLES = 2, 32
_FEW_SAMPLES_LIMIT, _MANY_SAMPLES_LIMIT = 8, 2.5
"""In stored deviations. A few samples can all be unusual, so they are allowed more."""
_NAMING_SAMPLES = _FEWEST_VALUES = 16
"""Fewer samples say too little of a spread, and fewer values in a channel too little of its mean."""
_NARROWEST, _STEEPEST = 1 / 3, 1.5
"""The limits on the spread and on the slope, both of which should be about 1."""
_LEAST_SQUARED_MEAN = 1e-6
"""In stored variances. A slope against smaller means would be noise."""
_FEWEST_LAYERS = 3
"""The median of fewer slopes can be set by one odd layer."""
_RECALIBRATE = "re-estimate the running statistics on representative data"
_CHECK_INPUTS = f"check the inputs' scale and preprocessing; if they are right, {_RECALIBRATE}"


class _Live(NamedTuple):
    """The stored and the seen statistics of the channels that are not dead. Both variances include epsilon."""

    mean: Array
    variance: Array
    seen_mean: Array
    seen_variance: Array


def distance_limit(samples: int) -> float:
    """Geometric between the limits for few and for many samples."""
    progress = min(max(math.log2(samples / _FEW_SAMPLES) / math.log2(_MANY_SAMPLES / _FEW_SAMPLES), 0), 1)
    return _FEW_SAMPLES_LIMIT * (_MANY_SAMPLES_LIMIT / _FEW_SAMPLES_LIMIT) ** progress


@np.errstate(all="ignore")
def rescaling_factors(layer: Layer, seen: Moments) -> Array:
    """For each channel, the power of four by which its stored variance was divided for fp16, and else 1.

    Rescaling leaves a variance just under a converter's limit. If most other channels are off too, the layer is stale.
    """
    stored = layer.parameters.variance
    powers = np.nan_to_num(np.round(np.log2(seen.variance / stored) / 2), posinf=0, neginf=0).clip(min=0)
    just_under = np.any([(limit / 4 < stored) & (stored <= limit) for limit in CLAMPS], axis=0)
    is_stale_anyway = 2 * np.count_nonzero(powers[~just_under]) > np.count_nonzero(~just_under)
    return np.where(just_under & (not is_stale_anyway), 4**powers, 1)


def _live(layer: Layer, seen: Moments) -> _Live | None:
    stored = layer.parameters
    columns = np.stack([stored.mean, stored.variance + layer.epsilon, seen.mean, seen.variance + layer.epsilon])
    columns[1] *= rescaling_factors(layer, seen)
    live = ~stored.dead & np.isfinite(columns).all(0) & (columns[1] > 0)
    return _Live(*columns[:, live]) if live.any() else None


def distance(layer: Layer, seen: Moments) -> float:
    if (live := _live(layer, seen)) is None:
        return 1.0
    mean, variance, seen_mean, seen_variance = live
    return float(np.median(np.sqrt((seen_variance + (seen_mean - mean) ** 2) / variance)))


def spread(layer: Layer, seen: Moments) -> float:
    live = _live(layer, seen)
    return 1.0 if live is None else float(np.median(np.sqrt(live.seen_variance / live.variance)))


def slope(layer: Layer, seen: Moments) -> float | None:
    """How many times the stored means the seen ones are; None where the stored ones are all but 0."""
    if seen.count < _FEWEST_VALUES or (live := _live(layer, seen)) is None:
        return None
    mean, variance, seen_mean, _ = live
    size = np.sum(mean**2 / variance)
    return float(np.sum(seen_mean * mean / variance) / size) if size > _LEAST_SQUARED_MEAN * mean.size else None


def is_stale(layer: Layer, seen: Moments, samples: int) -> bool:
    """For a layer whose inputs owe nothing to stale layers before it."""
    narrow = samples >= _NAMING_SAMPLES and spread(layer, seen) < _NARROWEST
    return narrow or distance(layer, seen) > distance_limit(samples)


def check(evidence: Evidence) -> Iterator[Finding]:
    seen, samples = evidence.measured.seen, evidence.measured.run.samples or 1
    layers = {layer.id: layer for layer in evidence.layers}
    ran = [layers[each] for each in seen]  # in running order
    # As run, one stale layer raises the slope of all later ones; with batch statistics it does not.
    everywhere = _unconverged(ran, evidence.measured.seen_renormalized)
    as_run = None if any(map(is_untrained, ran)) else _unconverged(ran, seen)
    if finding := everywhere or _first_stale(evidence, ran, samples) or as_run:
        yield finding


def _first_stale(evidence: Evidence, ran: list[Layer], samples: int) -> Finding | None:
    seen, limit = evidence.measured.seen, distance_limit(samples)
    reasons, narrowest = {}, 1.0
    for layer in ran:
        far, width = distance(layer, seen[layer.id]), spread(layer, seen[layer.id])
        if far > limit:
            reasons[layer.id] = f"its inputs lie {far:.3g} stored deviations from the stored mean (limit {limit:.2g})"
        # Samples that are all alike narrow the spread too, but little by little.
        elif samples >= _NAMING_SAMPLES and width < _NARROWEST * narrowest:
            reasons[layer.id] = f"its inputs spread only {width:.2g} times as widely as stored"
        narrowest = min(narrowest, width)
    if not reasons:
        return None
    first, reason = next(iter(reasons.items()))
    later = f"; {count(len(reasons) - 1, 'later layer')} too" if len(reasons) > 1 else ""
    at_input = first == ran[0].id or samples < _NAMING_SAMPLES
    return Finding(
        rule=NAME,
        severity="warning",
        layer=first,
        message=f"on {count(samples, 'sample')}, in the median channel, {reason}{later}",
        remedy=_CHECK_INPUTS if at_input else _RECALIBRATE,
    )


def _unconverged(ran: list[Layer], seen: Mapping[str, Moments]) -> Finding | None:
    slopes = [each for layer in ran if layer.id in seen and (each := slope(layer, seen[layer.id])) is not None]
    if len(slopes) < _FEWEST_LAYERS or (typical := float(np.median(slopes))) <= _STEEPEST:
        return None
    return Finding(
        rule=NAME,
        severity="warning",
        message=f"in the median of {len(slopes)} layers, the means seen are {typical:.3g} times the stored "
        f"ones (limit {_STEEPEST}), as when the running averages have not converged or the inputs are too large",
        remedy=_CHECK_INPUTS,
    )
