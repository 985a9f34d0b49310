"""The size of each filter of a convolution or matrix product."""

import numpy as np

from bndiag.numerics.formats import Array


def filter_peaks(weight: Array, *, transposed: bool = False, groups: int = 1) -> Array:
    """The largest absolute weight per output channel, in float64.

    Output channels are axis 0, or if `transposed` axis 1 within each group of axis 0.
    """
    if transposed:
        weight = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], -1)
    axes = (1, 3) if transposed else tuple(range(1, weight.ndim))
    with np.errstate(invalid="ignore"):
        peaks = np.maximum(weight.max(axes, initial=0), -weight.min(axes, initial=0))
    return peaks.ravel().astype(np.float64)
