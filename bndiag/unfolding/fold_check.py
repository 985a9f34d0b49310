"""Checking a fold against its source, and naming the term that is wrong."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np

from bndiag.graph.folds import Departure, Fold
from bndiag.graph.model import SAME_EPSILON
from bndiag.numerics.batch_norm import PARAMETER_NAMES, Parameters
from bndiag.numerics.formats import Array
from bndiag.unfolding.candidates import Candidate
from bndiag.unfolding.epsilon import DEFAULT_EPSILONS, EpsilonFit, divisors, fit_constant, fit_epsilon, singles_out

_FEWEST_TO_NAME = 2
"""One channel fits some wrong formula by chance too easily."""

_WRONG_GAINS: dict[str, tuple[str, Callable[[Parameters], Array]]] = {
    "gain-not-applied": ("does not multiply the filters by the gain", lambda p: np.ones_like(p.scale)),
    "root-not-taken": ("divides by variance + epsilon, not by its root", lambda p: p.scale / (p.variance + p.epsilon)),
    "root-multiplied": ("multiplies by the root of the variance", lambda p: p.scale * np.sqrt(p.variance + p.epsilon)),
    "scale-ignored": ("leaves out the scale", lambda p: 1 / np.sqrt(p.variance + p.epsilon)),
    "variance-ignored": ("leaves out the variance", lambda p: p.scale),
    "sign-lost": ("drops the sign of the scale", lambda p: np.abs(p.gain)),
    "gain-twice": ("applies the gain twice", lambda p: p.gain**2),
}
_WRONG_BIASES: dict[str, tuple[str, Callable[[Parameters, Array, Array], Array]]] = {
    "conv-bias-dropped": ("leaves out the bias of the step itself", lambda p, b, g: p.bias - p.mean * g),
    "conv-bias-not-scaled": (
        "does not multiply the step's own bias by the gain",
        lambda p, b, g: b + p.bias - p.mean * g,
    ),
    "mean-ignored": ("leaves out the mean", lambda p, b, g: b * g + p.bias),
    "mean-not-scaled": ("does not multiply the mean by the gain", lambda p, b, g: b * g - p.mean + p.bias),
    "mean-added": ("adds the mean where it must subtract it", lambda p, b, g: (b + p.mean) * g + p.bias),
    "bias-ignored": ("leaves out the batch norm's bias", lambda p, b, g: (b - p.mean) * g),
    "bias-scaled": ("multiplies the batch norm's bias by the gain", lambda p, b, g: (b - p.mean + p.bias) * g),
    "bias-not-scaled": ("does not multiply conv_bias - mean by the gain", lambda p, b, g: b - p.mean + p.bias),
    "bias-not-folded": ("keeps the step's own bias as it was", lambda p, b, g: b),
    "bias-dropped": ("has no bias", lambda p, b, g: np.zeros_like(b)),
}
"""Each takes the source's parameters, the step's own bias and the gain."""


class FoldCheck:
    """Compares a candidate with the layer of the source whose parameters are `source`.

    Unless the source `has_epsilon`, its epsilon is a guess. `own` are its parameters with the fitted epsilon.
    """

    def __init__(self, candidate: Candidate, source: Parameters, has_epsilon: bool) -> None:
        self._candidate, self._source, self._has_epsilon = candidate, source, has_epsilon
        self.fit = fit_epsilon(candidate, source)
        if kept := candidate.kept:
            self.fit = EpsilonFit(kept.epsilon, kept.epsilon)
        self.own = replace(source, epsilon=self.fit.plainest(source.epsilon))
        self._gains_differ = self._gain_misfits(self.own)
        if not kept and self._gains_differ.mean() >= 1 / 2:  # Then no epsilon explains the gains.
            self.fit, self.own = EpsilonFit(), source
            self._gains_differ = self._gain_misfits(source)
        self._biases_differ = self._bias_misfits(self.own)

    @property
    def shows_epsilon(self) -> bool:
        is_likely = self.own.epsilon in (self._source.epsilon, *DEFAULT_EPSILONS) and np.isfinite(self.fit.high)
        return self.fit.is_known or bool(is_likely and singles_out(self._candidate, self.own, self.fit))

    def _slack(self, parameters: Parameters) -> Array:
        """How far the gain of these parameters moves within the range of epsilon, and by their own rounding."""
        floor, squares = self._candidate.rounding.floor, parameters.variance + parameters.epsilon
        width = self.fit.high - self.fit.low if np.isfinite(self.fit.high) else 0
        return np.abs(parameters.gain) * (width + floor) / np.abs(squares) + floor / np.sqrt(np.abs(squares))

    def _gain_misfits(self, parameters: Parameters, gain: Array | None = None) -> Array:
        candidate, gain = self._candidate, parameters.gain if gain is None else gain
        differs = _differs(candidate.gain, gain, candidate.gain_error + self._slack(parameters))
        return differs & (np.isfinite(candidate.gain_error) | ~np.isfinite(candidate.gain))

    def _bias_misfits(self, parameters: Parameters, gain: Array | None = None, offset: Array | None = None) -> Array:
        candidate, gain = self._candidate, parameters.gain if gain is None else gain
        before, rounding = candidate.bias_before, candidate.rounding
        offset = (before - parameters.mean) * gain + parameters.bias if offset is None else offset
        terms = np.abs(before) + np.abs(parameters.mean)
        slack = rounding.relative * (terms * np.abs(gain) + np.abs(parameters.bias)) + candidate.offset_error
        slack += np.abs(before - parameters.mean) * self._slack(parameters) + rounding.floor * (1 + 2 * np.abs(gain))
        return _differs(candidate.offset, offset, slack)

    def _fits(self, parameters: Parameters) -> bool:
        return not (self._gain_misfits(parameters).any() or self._bias_misfits(parameters).any())

    def fold(self) -> Fold:
        """Correct channels take their values from the formula, which is more precise than their rounded weights."""
        candidate, own = self._candidate, self.own
        gain = np.where(self._gains_differ, candidate.gain, own.gain)
        measured = candidate.offset - candidate.bias_before * gain
        shift = np.where(self._gains_differ | self._biases_differ, measured, own.bias - own.mean * gain)
        epsilons = self.fit.low, self.fit.high
        return Fold(candidate.steps, gain, shift, candidate.bias_before, epsilons, candidate.tensors)

    def departure(self, same_order: bool = False) -> Departure | None:
        """How the fold differs from the source. The text names each known fault, and `wanted` corrects them all.

        A dense layer's inputs must have the `same_order` unless the source flattens its channels last.
        """
        candidate, wanted = self._candidate, self._source if self._has_epsilon else self.own
        bent = candidate.bent & np.isfinite(self.own.gain)
        if not candidate.kept and (bent.any() or (candidate.reordered and (candidate.later_axes or same_order))):
            how = "has filters that are no multiples of the source's"
            how = how if bent.any() else "has the weights of each filter in another order"
            return Departure("parameter-mismatch", "filters", how, wanted, _indices(bent), False, corrects=False)
        differing = self._gains_differ | self._biases_differ
        if not differing.any():
            return Departure("epsilon-mismatch", "epsilon", "", wanted) if self._has_other_epsilon() else None
        named = next(self._known_faults(), None) if differing.sum() >= _FEWEST_TO_NAME or candidate.size == 1 else None
        named = named or next((fault for fault in self._known_faults() if fault[1] == "outside-root"), None)
        rule, cause, how = named or ("parameter-mismatch", "values", self._describe_unknown_fault())
        if self._has_other_epsilon():
            how += f", and uses epsilon {self.own.epsilon:.4g} in place of {wanted.epsilon:.4g}"
        rule = "parameter-mismatch" if candidate.kept and rule == "fold-mismatch" else rule
        return Departure(rule, cause, how, wanted, _indices(differing), is_named=bool(named))

    def _has_other_epsilon(self) -> bool:
        epsilon, floor = self._source.epsilon, self._candidate.rounding.floor
        slack = SAME_EPSILON * epsilon + floor
        return self._has_epsilon and not self.fit.low - slack <= epsilon <= self.fit.high + slack

    def _describe_unknown_fault(self) -> str:
        if not self._gains_differ.any():
            return "has another bias or mean"
        gains_explain = not self._bias_misfits(self.own, self._candidate.gain).any()
        return "has another scale or variance" if gains_explain else "has another gain and shift"

    def _known_faults(self) -> Iterator[tuple[str, str, str]]:
        """The rule, the cause and the description of each known fault that accounts for all channels."""
        candidate, own = self._candidate, self.own
        if candidate.is_unchanged:
            yield "fold-mismatch", "not-folded", "leaves this batch norm out"
        for first, second in combinations(PARAMETER_NAMES, 2):
            swapped = replace(own, **{first: getattr(own, second), second: getattr(own, first)})
            if self._fits(swapped):
                yield "parameter-mismatch", "swapped", f"has the {first} and the {second} swapped"
        for epsilon in (self._source.epsilon, *DEFAULT_EPSILONS):
            untrained = replace(own, mean=np.zeros(candidate.size), variance=np.ones(candidate.size), epsilon=epsilon)
            if self._gains_differ.any() and self._fits(untrained):
                yield "parameter-mismatch", "statistics-ignored", "has mean 0 and variance 1, as a new layer does"
        if not self._gains_differ.any():
            yield from (("fold-mismatch", *bias) for bias in self._wrong_biases(own.gain))
            return
        for rule, cause, how, parameters, gain in self._wrong_gains():
            if self._gain_misfits(parameters, gain).any():
                continue
            if not (self._bias_misfits(parameters, gain).any() and self._bias_misfits(parameters).any()):
                yield rule, cause, how
            yield from ((rule, cause, f"{how}, and {more}") for _, more in self._wrong_biases(gain))

    def _wrong_biases(self, gain: Array) -> Iterator[tuple[str, str]]:
        for cause, (how, formula) in _WRONG_BIASES.items():
            if not self._bias_misfits(self.own, gain, formula(self.own, self._candidate.bias_before, gain)).any():
                yield cause, how

    def _wrong_gains(self) -> Iterator[tuple[str, str, str, Parameters, Array]]:
        source = self._source
        defaults = () if self._has_epsilon else DEFAULT_EPSILONS
        for epsilon in dict.fromkeys((self.own.epsilon, source.epsilon, *defaults)):
            parameters = replace(source, epsilon=epsilon)
            for cause, (how, formula) in _WRONG_GAINS.items():
                yield "fold-mismatch", cause, how, parameters, formula(parameters)
        divisor, error = divisors(self._candidate, source)
        root = np.sqrt(source.variance)
        added = fit_constant(divisor - root, error * divisor, self._candidate.rounding.unit * divisor)
        if added.low > 0:
            epsilon = added.plainest(source.epsilon)
            how = f"divides by sqrt(variance) + {epsilon:.4g}, not by sqrt(variance + epsilon)"
            yield "epsilon-formula", "outside-root", how, source, source.scale / (root + epsilon)


def _differs(found: Array, expected: Array, slack: Array) -> Array:
    """A value that is NaN or Inf in the source is not finite in a correct fold either."""
    return np.where(np.isfinite(expected), ~(np.abs(found - expected) <= np.nan_to_num(slack)), np.isfinite(found))


def _indices(mask: Array) -> tuple[int, ...]:
    return tuple(np.flatnonzero(mask).tolist())
