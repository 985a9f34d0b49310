"""Fixed numbers in place of a model's random ones, so that two models which draw noise get the same.

They depend on a tensor's size alone. The order of the draws would not do, since an optimiser may change it.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Literal

import numpy as np

from bndiag.numerics.formats import Array

Distribution = Literal["normal", "uniform"]
_PERIOD = 65_537
"""A prime, so that the numbers do not repeat along any axis."""


@cache
def table(distribution: Distribution) -> Array:
    """N(0,1) or U(0,1), in float32. NumPy guarantees the stream of `RandomState` for good."""
    random = np.random.RandomState(0)
    draw = random.standard_normal if distribution == "normal" else random.random_sample
    return draw(_PERIOD).astype(np.float32)


def draws(distribution: Distribution, shape: Sequence[int], scale: float, shift: float) -> Array:
    numbers = np.resize(table(distribution), math.prod(shape)).reshape(shape)
    return np.asarray(numbers * np.float32(scale) + np.float32(shift))
