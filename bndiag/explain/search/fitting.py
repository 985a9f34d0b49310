"""Fitting the numbers of guessed causes by least squares, and choosing among the hypotheses that fit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from bndiag.exact.edits import Edits, LayerEdit
from bndiag.explain.causes.layer import VARIANTS
from bndiag.explain.causes.variant import Variant
from bndiag.explain.search.explanation import Guess, guessed_edits
from bndiag.numerics.formats import FP32

Error = Callable[[Edits], Tensor]
"""It gives the relative error that is left with these edits made."""

ITERATIONS = 10
PROGRESS = 0.9
"""The iteration stops after a step that leaves more than this fraction of the error."""
SINGULAR = 1e-12
"""A singular value below this fraction of the largest counts as zero."""
_DIFFERENCE_STEP, _TRUST_RADIUS = 1e-3, 2.5
"""Both apply to a number's logarithm, so one iteration changes the number by a factor of 12 at most."""
_LINE_SEARCH = (1, 0.3)
"""A step that overshoots is tried once more, at the second of these lengths."""
_AS_GOOD, _TIED = 1.3, 1.05
"""Rounding alone can make the leftovers of two right answers differ by the first ratio. Within the second, they tie."""
_LEFTOVER_FLOOR = 1e-9
"""Leftovers below this count as equal."""
_DIGITS = (1, 2, 4)
_USUAL_ROUNDINGS = 2
"""A number that is fitted to few values absorbs some of their rounding, so a usual number may leave a little more."""
_FALSE_POSITIVE_RATE = 1e-3
"""This is the accepted probability that one of all the guesses fits by chance."""
_MOST_FREEDOM = 100
"""Further degrees of freedom would not change the decision."""


AnyGuess = TypeVar("AnyGuess")


@dataclass(frozen=True, eq=False)
class Hypothesis(Generic[AnyGuess]):
    """Guesses that are tried together, and the `leftover`: the relative error that remains with them corrected."""

    guesses: tuple[AnyGuess, ...]
    leftover: float

    def without(self, guess: AnyGuess) -> tuple[AnyGuess, ...]:
        return tuple(other for other in self.guesses if other is not guess)

    def replacing(self, index: int, guess: AnyGuess) -> tuple[AnyGuess, ...]:
        return *self.guesses[:index], guess, *self.guesses[index + 1 :]


LayerFit = Hypothesis[Guess]


class Fitter:
    """Evaluates guesses about layers. `originals` holds each layer's identity edit, and `runs` counts evaluations."""

    def __init__(self, error: Error, originals: Mapping[str, LayerEdit]) -> None:
        self._error, self.originals, self.runs = error, originals, 0

    def error(self, edits: Edits) -> Tensor:
        self.runs += 1
        return self._error(edits).flatten()

    def check(self, guesses: Sequence[Guess]) -> LayerFit:
        return Hypothesis(tuple(guesses), self.error(guessed_edits(guesses, self.originals)).norm().item())

    def from_scratch(self, variant: Variant, layers: tuple[str, ...]) -> LayerFit:
        starts = (self.check([Guess(variant, layers, value)]) for value in variant.starts or (0.0,))
        best = min(starts, key=lambda fit: fit.leftover)
        return self.refine(best.guesses) if variant.starts else best

    def refine(self, guesses: Sequence[Guess]) -> LayerFit:
        """Fits the causes' numbers together, by their logarithms."""
        free = [guess for guess in guesses if guess.variant.starts]

        def at(logs: np.ndarray) -> list[Guess]:
            values = dict(zip(free, np.exp(logs).tolist(), strict=True))
            return [replace(guess, value=values.get(guess, guess.value)) for guess in guesses]

        logs, leftover = gauss_newton(
            lambda logs: self.error(guessed_edits(at(logs), self.originals)), np.log([c.value for c in free])
        )
        return Hypothesis(tuple(at(logs)), leftover)

    def tidy(self, fit: LayerFit) -> LayerFit:
        """Replaces each fitted number by a usual one, or by one with fewer digits, where that fits as well."""
        for index in range(len(fit.guesses)):
            fit = self._tidy(fit, index)
        return fit

    def _tidy(self, fit: LayerFit, index: int) -> LayerFit:
        guess = fit.guesses[index]

        def with_value(value: float, rival: float | None = None) -> LayerFit:
            return self.check(fit.replacing(index, replace(guess, value=value, rival=rival)))

        usual = map(with_value, guess.variant.usual)
        if fitting := [other for other in usual if as_good(other.leftover, fit.leftover, _USUAL_ROUNDINGS)]:
            # Beside large variances, epsilons of 1e-5 and 0 do the same. The data must not pass for having chosen.
            least = min(other.leftover for other in fitting)
            value, *rivals = (other.guesses[index].value for other in fitting if other.leftover <= _TIED * least)
            return with_value(value, rival=rivals[0] if rivals else None)
        shorter = (float(f"{guess.value:.{digits}g}") for digits in (_DIGITS if guess.variant.starts else ()))
        return next((other for other in map(with_value, shorter) if as_good(other.leftover, fit.leftover)), fit)


def simplest(fits: Sequence[LayerFit]) -> LayerFit:
    """Returns the least complex of the hypotheses that fit about as well as the best."""
    least = min(fit.leftover for fit in fits)
    return min((fit for fit in fits if fit.leftover <= _AS_GOOD * least + _LEFTOVER_FLOOR), key=_complexity)


def _complexity(fit: LayerFit) -> tuple[int, bool, int]:
    variant, in_many_layers = fit.guesses[0].variant, any(len(guess.layers) > 1 for guess in fit.guesses)
    return len(fit.guesses), in_many_layers, VARIANTS.index(variant) if variant in VARIANTS else len(VARIANTS)


def as_good(leftover: float, least: float, roundings: int = 1) -> bool:
    """Whether a leftover exceeds the least one by no more than rounding explains."""
    return leftover <= _AS_GOOD * least + roundings * FP32.unit_roundoff


def beyond_chance(guesses: int, freedom: int, leftover: float, residual: float) -> bool:
    """Tests significance, corrected for the number of guesses. `freedom` is the values less the fitted numbers."""
    closeness = max(leftover, FP32.unit_roundoff) / residual
    return freedom > 0 and guesses * closeness ** min(freedom, _MOST_FREEDOM) < _FALSE_POSITIVE_RATE


def gauss_newton(error: Callable[[np.ndarray], Tensor], start: np.ndarray) -> tuple[np.ndarray, float]:
    """Minimises the norm of the error from `start`, and returns the point and that norm."""
    point, current = start, error(start)
    for _ in range(ITERATIONS if start.size else 0):
        slopes = torch.stack(
            [(error(point + _DIFFERENCE_STEP * unit) - current) / _DIFFERENCE_STEP for unit in np.eye(point.size)]
        )
        normal, pull = (slopes @ slopes.T).cpu().numpy(), (slopes @ current).cpu().numpy()
        if not (np.isfinite(normal).all() and np.isfinite(pull).all()):
            break
        step = -np.linalg.lstsq(normal, pull, rcond=SINGULAR)[0]
        step *= min(1, _TRUST_RADIUS / (np.abs(step).max() or 1))
        before = current.norm()
        for length in _LINE_SEARCH:
            if (trial := error(point + length * step)).norm() < before:
                point, current = point + length * step, trial
                break
        if not current.norm() < PROGRESS * before:
            break
    return point, current.norm().item()
