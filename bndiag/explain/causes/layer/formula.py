"""Epsilon in another place of the formula."""

import numpy as np

from bndiag.explain.causes.layer.epsilon import EPSILONS
from bndiag.explain.causes.variant import Variant, dividing_by

VARIANTS = (
    Variant(
        "outside-root",
        "divides by sqrt(variance) + {}",
        lambda p, epsilon: dividing_by(np.sqrt(p.variance) + epsilon, p),
        starts=EPSILONS,
        rule="epsilon-formula",
    ),
    Variant(
        "clamped",
        "divides by sqrt(max(variance, {}))",
        lambda p, epsilon: dividing_by(np.sqrt(np.maximum(p.variance, epsilon)), p),
        starts=EPSILONS,
        rule="epsilon-formula",
    ),
)
