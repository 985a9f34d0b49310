"""The other side's variances were too large for fp16."""

from dataclasses import replace

import numpy as np

from bndiag.explain.causes.variant import Variant
from bndiag.numerics.formats import CLAMPS, FP16


def _clamped_at(limit: float) -> Variant:
    how = f"clamps the variance at {limit:.0f}, as an fp16 converter does"
    return Variant("clamped", how, lambda p, _: replace(p, variance=np.minimum(p.variance, limit)))


VARIANTS = (
    *map(_clamped_at, CLAMPS),
    Variant(
        "overflowed",
        "has infinite variances where they exceed fp16's 65504",
        lambda p, _: replace(p, variance=np.where(p.variance > FP16.largest, np.inf, p.variance)),
    ),
)
