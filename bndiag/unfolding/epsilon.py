"""The epsilon that a fold used, from the gain of each channel."""

import math
from dataclasses import dataclass

import numpy as np

from bndiag.numerics.batch_norm import Parameters
from bndiag.numerics.formats import FP32, Array
from bndiag.unfolding.candidates import Candidate

DEFAULT_EPSILONS = (1e-5, 1e-3)
"""The first is that of PyTorch, and the second that of Keras."""
_MOST_UNSURE = 0.25
"""A gain with a larger relative error is left out of the fit."""
_TRIED_CHANNELS = 32
_KNOWN = 0.05
"""An epsilon is reported if its confidence interval lies within this fraction of it."""
_AS_GOOD_AS_ZERO = 1e-9
_SHARED_ROUNDINGS = 1.5
"""All channels share the rounding of variance + epsilon, and the bias of a fast reciprocal root."""
_RIVALS, _CLEAR_LEAD = (0, 1 / 2, 2), 9
"""A likely epsilon must fit better than these multiples of it, by three standard errors (9 when squared)."""
_STANDARD_ERRORS = {16: 4.5, 6: 8.0, 0: math.inf}
"""The interval is this many standard errors wide to each side, by the least number of channels in the fit."""


@dataclass(frozen=True)
class EpsilonFit:
    """The gains fit every epsilon from `low` to `high`."""

    low: float = 0.0
    high: float = math.inf

    @property
    def is_known(self) -> bool:
        return self.high <= _AS_GOOD_AS_ZERO or self.high * (1 - _KNOWN) <= self.low * (1 + _KNOWN)

    def allows(self, epsilon: float) -> bool:
        return self.low <= epsilon <= self.high

    def plainest(self, likely: float) -> float:
        """`likely` or a default if the range holds one, else the number of fewest digits near its middle."""
        if (usual := next(filter(self.allows, (likely, *DEFAULT_EPSILONS)), None)) is not None:
            return usual
        if self.high <= _AS_GOOD_AS_ZERO and not self.low:
            return 0.0
        middle = (self.low + self.high) / 2
        return next(filter(self.allows, (float(f"{middle:.{digits}g}") for digits in range(1, 9))), middle)


def divisors(candidate: Candidate, source: Parameters) -> tuple[Array, Array]:
    """Each channel's scale / gain, and its relative error. The error is infinite where the channel is unusable."""
    divisor = source.scale / candidate.gain
    error = candidate.gain_error / np.abs(candidate.gain) + candidate.rounding.floor / np.abs(source.scale)
    usable = (divisor > 0) & (error < _MOST_UNSURE) & np.isfinite(divisor * source.variance) & ~candidate.bent
    return divisor, np.where(usable, error, np.inf)


def fit_epsilon(candidate: Candidate, source: Parameters) -> EpsilonFit:
    divisor, error = divisors(candidate, source)
    squares, rounding = divisor**2, candidate.rounding
    # The sum of a variance and epsilon rounds alike in all channels of one size, so averaging does not remove that.
    shared = _SHARED_ROUNDINGS * rounding.unit * squares + rounding.floor
    return fit_constant(squares - source.variance, 2 * error * squares + rounding.floor, shared)


def singles_out(candidate: Candidate, source: Parameters, fit: EpsilonFit) -> bool:
    """Whether the gains clearly prefer this epsilon to none, to its half and to its double.

    Beside variances of 100, float32 keeps one or two bits of an epsilon of 1e-5, and no fit can give more.
    """
    divisor, error = divisors(candidate, source)
    usable = np.isfinite(error)
    rivals = [rival * source.epsilon for rival in _RIVALS if fit.allows(rival * source.epsilon)]
    if candidate.rounding.stored is not FP32 or (rivals and usable.sum() < max(_STANDARD_ERRORS)):
        return False
    squares, bounds = divisor[usable] ** 2, (error * divisor**2)[usable]

    def misfit(epsilon: float) -> float:
        exact = source.variance[usable] + epsilon
        return min(float(np.square((squares - total) / bounds).sum()) for total in (exact, FP32.round(exact)))

    own = misfit(source.epsilon)
    return all(misfit(rival) > own * (1 + _CLEAR_LEAD / usable.sum()) for rival in rivals)


def fit_constant(estimates: Array, bounds: Array, shared: Array) -> EpsilonFit:
    """A weighted mean of the estimates that agree within their `bounds`. Averaging leaves the `shared` error."""
    usable = np.flatnonzero(np.isfinite(bounds))
    usable = usable[np.argsort(bounds[usable])]
    if not usable.size:
        return EpsilonFit()
    tried = usable[:_TRIED_CHANNELS]
    agree = np.abs(estimates[usable] - estimates[tried, None]) <= bounds[usable] + bounds[tried, None]
    chosen = usable[agree[agree.sum(1).argmax()]]
    estimates, least = estimates[chosen], bounds[chosen[0]]
    weights = (least / bounds[chosen]) ** 2
    mean = np.average(estimates, weights=weights)
    variance = np.sum(weights * (estimates - mean) ** 2) / max(len(chosen) - 1, 1) / weights.sum()
    factor = next(multiple for fewest, multiple in _STANDARD_ERRORS.items() if len(chosen) >= fewest)
    width = np.fmin(least, factor * np.sqrt(variance) + np.average(shared[chosen], weights=weights))
    return EpsilonFit(max(float(mean - width), 0.0), max(float(mean + width), 0.0))
