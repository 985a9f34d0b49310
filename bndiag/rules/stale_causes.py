"""Why stored statistics are stale, from the pattern in which they miss the fresh ones."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bndiag.graph.model import Layer
from bndiag.rules.evidence import Moments
from bndiag.rules.misfit import Live, live_channels
from bndiag.rules.untrained_statistics import is_untrained
from bndiag.support.wording import count

SMALL_BATCHES = "small-batches"
RECALIBRATE = "re-estimate the running statistics on representative data"
CHECK_INPUTS = f"check the inputs' scale and preprocessing; if they are right, {RECALIBRATE}"
_INITIAL_FRACTIONS = np.geomspace(1e-3, 1, 60)
_LEFT_BY_LAG, _MOST_LEFT = 0.6, 0.2
"""Lag must explain the misfit down to this part of it, and down to so many deviations."""
_APART = 3
"""So many times another misfit is clearly more than that one."""
_WIDEST_DROPOUT = 0.7
"""The widening when dropout makes a variance four times as large."""
_LEAST_MISFIT = 0.03


@dataclass(frozen=True)
class Cause:
    name: str | None
    evidence: str
    remedy: str


RELIES_ON_SMALL_BATCHES = Cause(
    SMALL_BATCHES,
    "the model does best where each sample is normalised alone, as after training on batches of one or two",
    "recalibration cannot help; normalise each sample alone in inference too (InstanceNorm with affine=True and these "
    "weights), or train again on larger batches or with GroupNorm",
)


def live_layers(layers: Mapping[str, Layer], seen: Mapping[str, Moments]) -> dict[str, Live]:
    """In running order."""
    return {name: live for name, moments in seen.items() if (live := live_channels(layers[name], moments))}


def cause_of(layers: Mapping[str, Layer], seen: Mapping[str, Moments]) -> Cause:
    """`seen` has each layer's moments with fresh statistics in those before it, so that none inherits a misfit."""
    untrained = sum(is_untrained(layers[name]) for name in seen)
    if 2 * untrained > len(seen):
        return Cause(
            "never-moved",
            f"{untrained} of {count(len(seen), 'layer')} still have mean 0 and variance 1, so the averages never moved",
            f"load the buffers with the weights, or {RECALIBRATE}; in training, use train() and a momentum above 0",
        )
    live = live_layers(layers, seen)
    found = (_lag(live) or _other_data(live) or _dropout(live) or _changed_weights(live)) if len(live) > 1 else None
    return found or Cause(None, "", CHECK_INPUTS)


def _lag(live: Mapping[str, Live]) -> Cause | None:
    """After n steps, (1 - momentum) ** n of every average is its initial value, in all layers alike."""
    left = np.mean([layer.misfits(_INITIAL_FRACTIONS) for layer in live.values()], axis=0)
    fraction = _INITIAL_FRACTIONS[left.argmin()]
    if left.min() > min(_LEFT_BY_LAG * np.mean([layer.misfit() for layer in live.values()]), _MOST_LEFT):
        return None
    return Cause(
        "lag",
        f"the running averages have not converged: in all layers, they are still {fraction:.0%} their initial values",
        f"{RECALIBRATE}; in training, take more steps, or raise PyTorch's momentum (its 0.01 is Keras's 0.99)",
    )


def _other_data(live: Mapping[str, Live]) -> Cause | None:
    (name, first), *later = ((name, layer.misfit()) for name, layer in live.items())
    if first < _APART * max(typical := float(np.median([misfit for _, misfit in later])), _LEAST_MISFIT):
        return None
    return Cause(
        "other-data",
        f"the statistics are from other data than these: the first layer, {name}, is off by {first:.2g} deviations, "
        f"and the later ones then by {typical:.1g}",
        CHECK_INPUTS,
    )


def _dropout(live: Mapping[str, Live]) -> Cause | None:
    """Dropout keeps the means, and adds variance in training alone."""
    misfits = [layer.misfit() for layer in live.values()]
    worst = [layer for layer, misfit in zip(live.values(), misfits, strict=True) if 2 * misfit >= max(misfits)]
    shift, widening = np.median([(layer.shift, layer.widening) for layer in worst], axis=0)
    if not _APART * max(shift, misfits[0], _LEAST_MISFIT) < widening < _WIDEST_DROPOUT:
        return None
    return Cause(
        "dropout",
        f"in {count(len(worst), 'layer')} the means fit and the stored variances are {np.exp(2 * widening):.2g} times "
        "too large, as when dropout comes before a norm",
        f"{RECALIBRATE}, with dropout off; in training, put dropout after the last batch norm",
    )


def _changed_weights(live: Mapping[str, Live]) -> Cause | None:
    """Other data shows first in the first layer. A layer's own weights show in that layer."""
    first, *later = (layer.misfit() for layer in live.values())
    if (worst := max(later)) < max(first / 2, _APART * _LEAST_MISFIT):
        return None
    off = sum(2 * misfit >= worst for misfit in later)
    return Cause(
        "weights-changed",
        f"{count(off, 'later layer')} stay off, by up to {worst:.2g} deviations, when those before are right, as when "
        "the weights change after the statistics (by averaging, or by fine-tuning with frozen norms)",
        f"{RECALIBRATE}, and again after every change of the weights",
    )
