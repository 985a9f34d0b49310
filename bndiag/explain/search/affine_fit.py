"""Fitting a gain and a shift to each channel of a step's output."""

import math

import torch
from torch import Tensor

from bndiag.exact.edits import AffineEdit
from bndiag.explain.search.fitting import ITERATIONS, PROGRESS, SINGULAR
from bndiag.explain.search.segment import Segment

_FEWEST_FOR_A_GAIN = 4
"""With fewer values in a channel, two numbers would fit anything, so only the shift is fitted."""
_CONSTANT = 1e-7
"""A channel whose spread is this small beside its mean varies by rounding alone."""
_NUDGE = 1e-6
"""The relative step of the finite differences."""


def fit_affine(segment: Segment, part: str, y: Tensor, axis: int, target_axis: int) -> tuple[AffineEdit, float]:
    """The edit of `part`, whose output is `y`, and what it leaves. A channel's error must depend on it alone."""
    target = segment.anchor.target

    def rows(x: Tensor) -> Tensor:
        return x.movedim(axis if x is y else target_axis, 0).flatten(1) if x.ndim > 1 else x[:, None]

    def error(gain: Tensor, shift: Tensor) -> Tensor:
        return rows(segment.error({part: AffineEdit(gain, shift, axis)}))

    one, zero = torch.ones_like(rows(y)[:, 0]), torch.zeros_like(rows(y)[:, 0])
    with_gain = rows(target).shape[1] >= _FEWEST_FOR_A_GAIN
    centre, spread = rows(y).mean(1), rows(y).std(1, correction=0)
    varies, unit = spread > _CONSTANT * centre.abs(), _NUDGE * (rows(y).abs().amax(1) + _NUDGE)
    gain, shift, current = one, zero, error(one, zero)

    def consider(new_gain: Tensor, new_shift: Tensor) -> None:
        nonlocal gain, shift, current
        trial = error(new_gain, new_shift)
        better = trial.norm(dim=1) < current.norm(dim=1)
        gain, shift = torch.where(better, new_gain, gain), torch.where(better, new_shift, shift)
        current = torch.where(better[:, None], trial, current)

    if y.shape == target.shape and axis == target_axis:  # a start from which a ReLU lets errors through
        weights = (rows(target) != 0).double()
        slope, offset = _solve(
            weights * (rows(y) - centre[:, None]), weights, rows(target).double(), varies & with_gain
        )
        if with_gain:
            consider(torch.where(varies, slope, 1), offset - torch.where(varies, slope, 1) * centre)
    for _ in range(ITERATIONS):
        before = current.norm()
        by_gain = (error(gain + _NUDGE, shift - _NUDGE * centre) - current) / _NUDGE
        by_shift = (error(gain, shift + unit) - current) / unit[:, None]
        more_gain, more_shift = _solve(by_gain, by_shift, -current, varies & with_gain)
        consider(gain + more_gain, shift + more_shift - more_gain * centre)
        if not current.norm() < PROGRESS * before:
            break
    return AffineEdit(gain, shift, axis), current.norm().item() if rows(target).shape[1] > 1 else math.inf


def _solve(a: Tensor, b: Tensor, target: Tensor, use_a: Tensor) -> tuple[Tensor, Tensor]:
    """Per row, the multiples of `a` and `b` whose sum is nearest to `target`."""
    aa, ab, bb = (a * a).sum(1), (a * b).sum(1), (b * b).sum(1)
    at, bt = (a * target).sum(1), (b * target).sum(1)
    determinant = aa * bb - ab * ab
    first = torch.where(use_a & (determinant > SINGULAR * aa * bb), (at * bb - bt * ab) / determinant, 0)
    return first.nan_to_num(0, 0, 0), ((bt - first * ab) / bb).nan_to_num(0, 0, 0)
