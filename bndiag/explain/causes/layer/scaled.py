"""Statistics that differ by one factor: another estimate of the variance, or sums that were never divided."""

import math
from dataclasses import replace

from bndiag.exact.edits import LayerEdit
from bndiag.explain.causes.variant import Variant

_MANY_VALUES = 50
"""Beyond this sample size, the fit is too coarse to show whether the size is a whole number."""
_FEWEST_VALUES, _NEARLY_WHOLE = 1.9, 0.02


class _ScaledVariance(Variant):
    def words(self, value: float, edit: LayerEdit) -> tuple[str, str]:
        """The unbiased estimate from n values is n / (n - 1) times the biased one."""
        cause, how = super().words(value, edit)
        n = max(value, 1) / abs(value - 1) if value != 1 else math.inf
        if n > _MANY_VALUES or (n > _FEWEST_VALUES and abs(n - round(n)) < _NEARLY_WHOLE):
            kind = "unbiased" if value > 1 else "biased"
            return "biased-variance", f"{how}, as the {kind} estimate from about {n:,.0f} values would"
        return cause, how


VARIANTS = (
    _ScaledVariance(
        "variance-scaled",
        "has variances {} times the model's",
        lambda p, ratio: replace(p, variance=p.variance * ratio),
        starts=(0.5, 0.9, 0.97, 0.99, 0.999, 1.001, 1.01, 1.03, 1.1, 2.0),
    ),
    Variant(
        "sums-not-divided",
        "has the model's mean and variance divided by {}, so one side holds sums without their factor",
        lambda p, factor: replace(p, mean=p.mean / factor, variance=p.variance / factor),
        starts=(1e-4, 1e-3, 1e-2, 0.1, 0.5, 0.99, 1.01, 2.0, 10.0, 100.0, 1e3, 1e4),
    ),
)
