"""Batch norm in mpmath.

Results are pairs of float64 arrays, `high + low`, which hold about 106 bits: enough to measure
the error of a float64 kernel. The functions of `mpmath.libmp` take their precision as an
argument, so no global state changes.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from mpmath import libmp

from bndiag.numerics.batch_norm import Parameters
from bndiag.numerics.formats import Array

BITS = 200
_NEAREST = libmp.round_nearest
Number = Any  # libmp's tuple of sign, mantissa, exponent and bit count


def _split(numbers: Sequence[Number]) -> tuple[Array, Array]:
    high = [libmp.to_float(number, rnd=_NEAREST) for number in numbers]
    low = [
        libmp.to_float(libmp.mpf_sub(number, libmp.from_float(head), 53)) if math.isfinite(head) else 0.0
        for number, head in zip(numbers, high, strict=True)
    ]
    return np.array(high), np.array(low)


def _gain(scale: float, variance: Number, epsilon: float) -> Number:
    """scale / sqrt(variance + epsilon), with the answers of IEEE 754 where mpmath would raise."""
    total = libmp.mpf_add(variance, libmp.from_float(epsilon), BITS)
    if total == libmp.fnan or libmp.mpf_sign(total) < 0:
        return libmp.fnan
    if total == libmp.fzero:
        return libmp.from_float(scale * math.inf)
    return libmp.mpf_div(libmp.from_float(scale), libmp.mpf_sqrt(total, BITS), BITS)


def _moments(values: Array) -> tuple[Number, Number]:
    """The mean and the biased variance."""
    numbers = [libmp.from_float(value) for value in values.tolist()]
    size = libmp.from_int(len(numbers))
    mean = libmp.mpf_div(libmp.mpf_sum(numbers), size, BITS)
    centred = (libmp.mpf_sub(number, mean, BITS) for number in numbers)
    return mean, libmp.mpf_div(libmp.mpf_sum([libmp.mpf_mul(each, each) for each in centred]), size, BITS)


def _normalize(values: Array, mean: Number, gain: Number, bias: float) -> tuple[Array, Array]:
    distinct, positions = np.unique(values, return_inverse=True)
    shift = libmp.from_float(bias)
    add, subtract, multiply, convert = libmp.mpf_add, libmp.mpf_sub, libmp.mpf_mul, libmp.from_float
    results = [add(multiply(subtract(convert(x), mean, BITS), gain), shift, BITS) for x in distinct.tolist()]
    high, low = _split(results)
    return high[positions], low[positions]


class Oracle:
    """The exact outputs of one layer."""

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        self._gains = [
            _gain(scale, libmp.from_float(variance), parameters.epsilon)
            for scale, variance in zip(parameters.scale.tolist(), parameters.variance.tolist(), strict=True)
        ]
        self.gain_high, self.gain_low = _split(self._gains)

    def outputs(self, channel: int, values: Array) -> tuple[Array, Array]:
        """The outputs for a vector of one channel's inputs, from the stored statistics."""
        mean = libmp.from_float(float(self.parameters.mean[channel]))
        return _normalize(values, mean, self._gains[channel], float(self.parameters.bias[channel]))

    def batch_outputs(self, channel: int, values: Array, batch: Array) -> tuple[Array, Array]:
        """The same from the statistics of `batch`, which holds all the inputs of that channel."""
        mean, variance = _moments(batch)
        gain = _gain(float(self.parameters.scale[channel]), variance, self.parameters.epsilon)
        return _normalize(values, mean, gain, float(self.parameters.bias[channel]))
