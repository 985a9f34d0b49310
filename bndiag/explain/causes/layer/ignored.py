"""A parameter that was never loaded."""

from dataclasses import replace

import numpy as np

from bndiag.explain.causes.variant import Variant

VARIANTS = (
    Variant("scale-ignored", "ignores the scale and uses 1", lambda p, _: replace(p, scale=np.ones_like(p.scale))),
    Variant("bias-ignored", "ignores the bias", lambda p, _: replace(p, bias=np.zeros_like(p.bias))),
    Variant("mean-ignored", "ignores the mean", lambda p, _: replace(p, mean=np.zeros_like(p.mean))),
    Variant(
        "statistics-ignored",
        "uses mean 0 and variance 1, as if the statistics were never loaded",
        lambda p, _: replace(p, mean=np.zeros_like(p.mean), variance=np.ones_like(p.variance)),
    ),
)
