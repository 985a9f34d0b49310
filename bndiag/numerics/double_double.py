"""Batch norm to about 106 bits in float64 arithmetic, for judging float64 kernels in bulk.

`normalize` works on NumPy arrays and torch tensors alike.
"""

from typing import Any

import numpy as np

from bndiag.numerics.formats import Array

_SPLITTER = 2.0**27 + 1
_RANGE = 1e100  # within it, no product and no rounding error of one overflows or underflows


def _two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """a + b and its rounding error (Knuth)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _halves(a: Any) -> tuple[Any, Any]:
    scaled = a * _SPLITTER
    high = scaled - (scaled - a)
    return high, a - high


def _two_product(a: Any, b: Any) -> tuple[Any, Any]:
    """a * b and its rounding error (Dekker)."""
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def gain(scale: Array, variance: Array, epsilon: float) -> tuple[Array, Array, Array]:
    """scale / sqrt(variance + epsilon) as a high and a low part, and the channels in which that is sound."""
    with np.errstate(all="ignore"):
        total, total_error = _two_sum(variance, epsilon)
        root = np.sqrt(total)
        square, square_error = _two_product(root, root)
        root_error = ((total - square) - square_error + total_error) / (2 * root)
        quotient = scale / root
        back, back_error = _two_product(quotient, root)
        high, low = _two_sum(quotient, ((scale - back) - back_error - quotient * root_error) / root)
    sizes = np.stack([total, np.where(scale == 0, 1, np.abs(scale))])
    return high, low, np.logical_and.reduce((sizes > 1 / _RANGE) & (sizes < _RANGE))


def normalize(x: Any, mean: Any, gain_high: Any, gain_low: Any, bias: Any) -> tuple[Any, Any]:
    """(x - mean) * (gain_high + gain_low) + bias, as a high and a low part."""
    centred, centred_error = _two_sum(x, -mean)
    product, product_error = _two_product(centred, gain_high)
    high, sum_error = _two_sum(product, bias)
    return high, sum_error + product_error + centred * gain_low + centred_error * gain_high
