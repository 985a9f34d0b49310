"""Fitting a guess at the cause, so that the model reproduces the other side."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from bndiag.comparison.search.edits import AffineEdit, Edits, LayerEdit
from bndiag.comparison.variants import EPSILON, VARIANTS, Variant
from bndiag.numerics.formats import FP32

Error = Callable[[Edits], Tensor]
"""The relative error that is left with these edits made."""

_USUAL_EPSILONS = (1e-5, 1e-3, 0.0)
_STEP, _LONGEST_STEP, _ITERATIONS = 1e-3, 2.5, 10


@dataclass(frozen=True, eq=False)
class Cause:
    """A variant in some layers, with its number if it has one, and a `rival` number that fits as well."""

    variant: Variant
    layers: tuple[str, ...]
    value: float = 0.0
    rival: float | None = None


@dataclass(frozen=True, eq=False)
class Explanation:
    """Edits that account for a residual, and how to report them."""

    rule: str
    cause: str
    how: str
    edits: Edits
    value: float | None = None
    channels: tuple[int, ...] = ()
    source: Cause | None = None
    residual: float | None = None
    leftover: float | None = None
    place: str | None = None
    offsets: Mapping[str, Tensor] = field(default_factory=dict)
    """Where no edit accounts for it: the residual itself, by value, so that its effect can be measured."""

    @property
    def parts(self) -> tuple[str, ...]:
        """Those edited or, for a finding that no edit mends, its `place`."""
        return (self.place,) if self.place else tuple(self.edits)


@dataclass(frozen=True)
class Fit:
    causes: tuple[Cause, ...]
    leftover: float

    @property
    def complexity(self) -> tuple[int, bool, int]:
        return (
            len(self.causes),
            any(len(each.layers) > 1 for each in self.causes),
            VARIANTS.index(self.causes[0].variant),
        )


class Fitter:
    """`originals` holds each layer's edit that changes nothing. `runs` counts the calls of `error`."""

    def __init__(self, error: Error, originals: Mapping[str, LayerEdit]) -> None:
        self._error, self.originals, self.runs = error, originals, 0

    def error(self, edits: Edits) -> Tensor:
        self.runs += 1
        return self._error(edits).flatten()

    def check(self, causes: Sequence[Cause]) -> Fit:
        return Fit(tuple(causes), self.error(cause_edits(causes, self.originals)).norm().item())

    def from_scratch(self, variant: Variant, layers: tuple[str, ...]) -> Fit:
        starts = (self.check([Cause(variant, layers, value)]) for value in variant.starts or (0.0,))
        best = min(starts, key=lambda fit: fit.leftover)
        return self.refine(best.causes) if variant.starts else best

    def refine(self, causes: Sequence[Cause]) -> Fit:
        """Fits the causes' numbers together, by their logarithms."""
        free = [each for each in causes if each.variant.starts]

        def at(logs: np.ndarray) -> list[Cause]:
            values = dict(zip(free, np.exp(logs).tolist(), strict=True))
            return [replace(each, value=values.get(each, 0.0)) for each in causes]

        logs, leftover = gauss_newton(
            lambda logs: self.error(cause_edits(at(logs), self.originals)), np.log([c.value for c in free])
        )
        return Fit(tuple(at(logs)), leftover)

    def tidy(self, fit: Fit) -> Fit:
        """Each number as a usual one, or with as few digits, where that reproduces the other side as well."""
        for index in range(len(fit.causes)):
            fit = self._tidy(fit, index)
        return fit

    def _tidy(self, fit: Fit, index: int) -> Fit:
        cause = fit.causes[index]

        def with_cause(changed: Cause) -> Fit:
            return self.check([*fit.causes[:index], changed, *fit.causes[index + 1 :]])

        def as_good(other: Fit) -> bool:
            return other.leftover <= 1.3 * fit.leftover + FP32.unit_roundoff

        if cause.variant.cause == "epsilon":
            # Beside large variances, 1e-5 and 0 do the same. The data must then not pass for having chosen.
            usual = (with_cause(replace(cause, variant=EPSILON, value=each)) for each in _USUAL_EPSILONS)
            if fitting := list(filter(as_good, usual)):
                least = min(each.leftover for each in fitting)
                first, *rivals = (each.causes[index] for each in fitting if each.leftover <= 1.05 * least)
                return with_cause(replace(first, rival=rivals[0].value if rivals else None))
        digits = (1, 2, 4) if cause.variant.starts else ()
        return next(
            filter(as_good, (with_cause(replace(cause, value=float(f"{cause.value:.{n}g}"))) for n in digits)), fit
        )


def cause_edits(causes: Sequence[Cause], originals: Mapping[str, LayerEdit]) -> dict[str, LayerEdit]:
    return {layer: each.variant.edit(originals[layer], each.value) for each in causes for layer in each.layers}


def explain(cause: Cause, originals: Mapping[str, LayerEdit]) -> Explanation:
    variant = cause.variant
    value = cause.value if variant.starts or variant.cause == "epsilon" else None
    how = variant.how.format(f"{cause.value:.6g}" if abs(cause.value - 1) < 0.01 else f"{cause.value:.4g}")
    return Explanation(variant.rule, variant.cause, how, cause_edits([cause], originals), value, source=cause)


def simplest(fits: Sequence[Fit]) -> Fit:
    """Of those that fit about as well as the best."""
    least = min(fit.leftover for fit in fits)
    return min((fit for fit in fits if fit.leftover <= 1.3 * least + 1e-9), key=lambda fit: fit.complexity)


def gauss_newton(error: Callable[[np.ndarray], Tensor], start: np.ndarray) -> tuple[np.ndarray, float]:
    """The point near `start` with the least error, and that error's norm. Stops when steps gain little."""
    point, current = start, error(start)
    for _ in range(_ITERATIONS if start.size else 0):
        slopes = torch.stack([(error(point + _STEP * unit) - current) / _STEP for unit in np.eye(point.size)])
        normal, pull = (slopes @ slopes.T).cpu().numpy(), (slopes @ current).cpu().numpy()
        if not (np.isfinite(normal).all() and np.isfinite(pull).all()):
            break
        step = -np.linalg.lstsq(normal, pull, rcond=1e-12)[0]
        step *= min(1, _LONGEST_STEP / (np.abs(step).max() or 1))
        before = current.norm()
        for length in (1, 0.3):
            if (trial := error(point + length * step)).norm() < before:
                point, current = point + length * step, trial
                break
        if not current.norm() < 0.9 * before:
            break
    return point, current.norm().item()


def fit_affine(error: Callable[[AffineEdit], Tensor], y: Tensor, target: Tensor, axis: int) -> tuple[AffineEdit, float]:
    """A gain and a shift for each channel of `y`, where the error of a channel depends on it alone.

    `target` is the other side's tensor, after any activation. With few values in a channel, two
    numbers would fit anything, so only the shift is fitted.
    """

    def rows(x: Tensor) -> Tensor:
        return x.movedim(axis, 0).flatten(1) if x.ndim > 1 else x[:, None]

    one, zero = torch.ones_like(rows(y)[:, 0]), torch.zeros_like(rows(y)[:, 0])
    with_gain = rows(target).shape[1] >= 4
    centre, spread = rows(y).mean(1), rows(y).std(1, correction=0)
    varies, unit = spread > 1e-7 * centre.abs(), 1e-6 * (rows(y).abs().amax(1) + 1e-6)
    gain, shift, current = one, zero, rows(error(AffineEdit(one, zero, axis)))

    def consider(new_gain: Tensor, new_shift: Tensor) -> None:
        nonlocal gain, shift, current
        trial = rows(error(AffineEdit(new_gain, new_shift, axis)))
        better = trial.norm(dim=1) < current.norm(dim=1)
        gain, shift = torch.where(better, new_gain, gain), torch.where(better, new_shift, shift)
        current = torch.where(better[:, None], trial, current)

    if y.shape == target.shape:  # a start from which a ReLU lets errors through
        weights = (rows(target) != 0).double()
        slope, offset = _solve(
            weights * (rows(y) - centre[:, None]), weights, rows(target).double(), varies & with_gain
        )
        if with_gain:
            consider(torch.where(varies, slope, 1), offset - torch.where(varies, slope, 1) * centre)
    for _ in range(_ITERATIONS):
        before = current.norm()
        by_gain = (rows(error(AffineEdit(gain + 1e-6, shift - 1e-6 * centre, axis))) - current) / 1e-6
        by_shift = (rows(error(AffineEdit(gain, shift + unit, axis))) - current) / unit[:, None]
        more_gain, more_shift = _solve(by_gain, by_shift, -current, varies & with_gain)
        consider(gain + more_gain, shift + more_shift - more_gain * centre)
        if not current.norm() < 0.9 * before:
            break
    return AffineEdit(gain, shift, axis), current.norm().item() if rows(target).shape[1] > 1 else math.inf


def _solve(a: Tensor, b: Tensor, target: Tensor, use_a: Tensor) -> tuple[Tensor, Tensor]:
    """Per row, the multiples of `a` and `b` whose sum is nearest to `target`."""
    aa, ab, bb = (a * a).sum(1), (a * b).sum(1), (b * b).sum(1)
    at, bt = (a * target).sum(1), (b * target).sum(1)
    determinant = aa * bb - ab * ab
    first = torch.where(use_a & (determinant > 1e-12 * aa * bb), (at * bb - bt * ab) / determinant, 0)
    return first.nan_to_num(0, 0, 0), ((bt - first * ab) / bb).nan_to_num(0, 0, 0)
