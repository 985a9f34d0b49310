"""Fitting a guess at the cause, so that the model reproduces the other side."""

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
"""The relative error that is left with these edits made."""

ITERATIONS = 10
PROGRESS = 0.9
"""A step that leaves more than this of the error has gained too little to go on."""
SINGULAR = 1e-12
"""Below this relative size, a direction of a least-squares problem is rounding."""
_STEP, _LONGEST_STEP = 1e-3, 2.5
"""In a number's logarithm: the step of the finite differences, and a factor of about 12."""
_LENGTHS = (1, 0.3)
"""A step that overshoots is tried once more, shorter."""
_AS_GOOD, _INDISTINGUISHABLE = 1.3, 1.05
"""Rounding alone makes the leftovers of two right answers differ by the first ratio. The second is a tie."""
_NOTHING_LEFT = 1e-9
"""Leftovers below this are all alike."""
_DIGITS = (1, 2, 4)
_USUAL_ROUNDINGS = 2
"""A fitted number takes up some of a few values' rounding, so a usual one may leave so many roundoffs more."""
_CHANCE = 1e-3
"""The accepted risk that one of all the guesses fits by luck."""
_MOST_SPARE = 100
"""More values add no certainty that matters."""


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
    """`originals` holds each layer's edit that changes nothing. `runs` counts the calls of `error`."""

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
        """Each number as a usual one, or with as few digits, where that reproduces the other side as well."""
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
            least = min(each.leftover for each in fitting)
            value, *rivals = (
                each.guesses[index].value for each in fitting if each.leftover <= _INDISTINGUISHABLE * least
            )
            return with_value(value, rival=rivals[0] if rivals else None)
        shorter = (float(f"{guess.value:.{digits}g}") for digits in (_DIGITS if guess.variant.starts else ()))
        return next((other for other in map(with_value, shorter) if as_good(other.leftover, fit.leftover)), fit)


def simplest(fits: Sequence[LayerFit]) -> LayerFit:
    """Of those that fit about as well as the best."""
    least = min(fit.leftover for fit in fits)
    return min((fit for fit in fits if fit.leftover <= _AS_GOOD * least + _NOTHING_LEFT), key=_complexity)


def _complexity(fit: LayerFit) -> tuple[int, bool, int]:
    variant, in_many_layers = fit.guesses[0].variant, any(len(guess.layers) > 1 for guess in fit.guesses)
    return len(fit.guesses), in_many_layers, VARIANTS.index(variant) if variant in VARIANTS else len(VARIANTS)


def as_good(leftover: float, least: float, roundings: int = 1) -> bool:
    """Whether a leftover exceeds the least one by no more than rounding explains."""
    return leftover <= _AS_GOOD * least + roundings * FP32.unit_roundoff


def beyond_chance(guesses: int, spare: int, leftover: float, residual: float) -> bool:
    """Of many guesses, some fit a few values by luck. `spare` counts the values less the numbers fitted to them."""
    closeness = max(leftover, FP32.unit_roundoff) / residual
    return spare > 0 and guesses * closeness ** min(spare, _MOST_SPARE) < _CHANCE


def gauss_newton(error: Callable[[np.ndarray], Tensor], start: np.ndarray) -> tuple[np.ndarray, float]:
    """The point near `start` with the least error, and that error's norm. Stops when steps gain little."""
    point, current = start, error(start)
    for _ in range(ITERATIONS if start.size else 0):
        slopes = torch.stack([(error(point + _STEP * unit) - current) / _STEP for unit in np.eye(point.size)])
        normal, pull = (slopes @ slopes.T).cpu().numpy(), (slopes @ current).cpu().numpy()
        if not (np.isfinite(normal).all() and np.isfinite(pull).all()):
            break
        step = -np.linalg.lstsq(normal, pull, rcond=SINGULAR)[0]
        step *= min(1, _LONGEST_STEP / (np.abs(step).max() or 1))
        before = current.norm()
        for length in _LENGTHS:
            if (trial := error(point + length * step)).norm() < before:
                point, current = point + length * step, trial
                break
        if not current.norm() < PROGRESS * before:
            break
    return point, current.norm().item()
