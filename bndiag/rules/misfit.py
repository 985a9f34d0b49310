"""How far a batch norm's stored statistics are from the moments of what it sees."""

import math
from typing import NamedTuple

import numpy as np

from bndiag.graph.model import Layer
from bndiag.numerics.formats import CLAMPS, Array
from bndiag.rules.evidence import Moments

_FEW_SAMPLES, _MANY_SAMPLES = 2, 32
_FEW_SAMPLES_LIMIT, _MANY_SAMPLES_LIMIT = 8, 2.5
"""In stored deviations. A few samples can all be unusual, so they are allowed more."""
SPREAD_SAMPLES = 16
"""Fewer say too little of a spread."""
NARROWEST = 1 / 3
"""The limit on the spread, which should be about 1."""


class Live(NamedTuple):
    """The stored and the seen statistics of the channels that are not dead. Both variances include epsilon."""

    mean: Array
    variance: Array
    seen_mean: Array
    seen_variance: Array

    @property
    def shift(self) -> float:
        """How far the median channel's mean is off, in seen deviations."""
        return float(np.median(np.abs(self.mean - self.seen_mean) / np.sqrt(self.seen_variance)))

    @property
    def widening(self) -> float:
        """The logarithm of the median channel's stored deviation over its seen one."""
        return float(np.median(np.log(self.variance / self.seen_variance))) / 2

    def misfit(self) -> float:
        """Shift and widening together."""
        return float(self.misfits(np.zeros(1))[0])

    def misfits(self, fractions: Array) -> Array:
        """The misfit that is left if each of these fractions of the stored statistics is still the initial 0 and 1."""
        initial = fractions[:, None]
        shift = (self.mean - (1 - initial) * self.seen_mean) / np.sqrt(self.seen_variance)
        widening = np.log(self.variance / ((1 - initial) * self.seen_variance + initial)) / 2
        return np.median(np.hypot(shift, widening), axis=1)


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


def live_channels(layer: Layer, seen: Moments) -> Live | None:
    stored = layer.parameters
    columns = np.stack([stored.mean, stored.variance + layer.epsilon, seen.mean, seen.variance + layer.epsilon])
    columns[1] *= rescaling_factors(layer, seen)
    live = ~stored.dead & np.isfinite(columns).all(0) & (columns[1] > 0) & (columns[3] > 0)
    return Live(*columns[:, live]) if live.any() else None


def distance(layer: Layer, seen: Moments) -> float:
    if (live := live_channels(layer, seen)) is None:
        return 1.0
    mean, variance, seen_mean, seen_variance = live
    return float(np.median(np.sqrt((seen_variance + (seen_mean - mean) ** 2) / variance)))


def spread(layer: Layer, seen: Moments) -> float:
    live = live_channels(layer, seen)
    return 1.0 if live is None else float(np.median(np.sqrt(live.seen_variance / live.variance)))


def is_stale(layer: Layer, seen: Moments, samples: int) -> bool:
    """For a layer whose inputs owe nothing to stale layers before it."""
    narrow = samples >= SPREAD_SAMPLES and spread(layer, seen) < NARROWEST
    return narrow or distance(layer, seen) > distance_limit(samples)
