"""Batch norm in mpmath.

Results are pairs of float64 arrays, `high + low`, which hold about 106 bits: enough to measure
the error of a float64 kernel. The functions of `mpmath.libmp` take their precision as an
argument, so no global state changes.
"""

import math
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from mpmath import libmp

from bndiag.numerics import double_double
from bndiag.numerics.batch_norm import Formula, Parameters
from bndiag.numerics.formats import Array
from bndiag.support.imports import safe_child_paths

BITS = 200
"""Nearly twice the 106 bits of a result."""
_NEAREST = libmp.round_nearest
_FLOAT_BITS = 1000  # an integer of more does not convert to a float
_TASK_ELEMENTS = 50_000  # fewer are not worth sending to another process

Number = Any  # libmp's tuple of sign, mantissa, exponent and bit count


class Line(NamedTuple):
    """One channel: y = (x - mean) * gain + bias."""

    mean: Number
    gain: Number
    bias: Number

    def at(self, x: float) -> Number:
        centred = libmp.mpf_sub(libmp.from_float(x), self.mean, BITS)
        return libmp.mpf_add(libmp.mpf_mul(centred, self.gain), self.bias, BITS)


def _split(numbers: Sequence[Number]) -> tuple[Array, Array]:
    high = list(map(nearest_float, numbers))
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


def _exact_sums(values: Array) -> tuple[Number, Number] | None:
    """Of the values and of their squares, as integers on one binary point. None where floats cannot hold those."""
    exponents = np.frexp(values[values != 0] if values.any() else np.ones(1))[1]
    point = 53 - int(exponents.min())
    if not np.isfinite(values).all() or int(exponents.max()) + point > _FLOAT_BITS:
        return None
    integers = list(map(int, np.ldexp(values, point).tolist()))
    squares = sum(integer * integer for integer in integers)
    return libmp.from_man_exp(sum(integers), -point), libmp.from_man_exp(squares, -2 * point)


def _moments(values: Array, centred: bool = True) -> tuple[Number, Number]:
    """The mean and the biased variance; or 0 and the mean square."""
    if sums := _exact_sums(values):
        count, total = libmp.from_int(values.size), sums[0] if centred else libmp.fzero
        spread = libmp.mpf_sub(libmp.mpf_mul(sums[1], count), libmp.mpf_mul(total, total))
        return libmp.mpf_div(total, count, BITS), libmp.mpf_div(spread, libmp.mpf_mul(count, count), BITS)
    numbers = [libmp.from_float(value) for value in values.tolist()]
    size = libmp.from_int(len(numbers))
    mean = libmp.mpf_div(libmp.mpf_sum(numbers), size, BITS) if centred else libmp.fzero
    gaps = (libmp.mpf_sub(number, mean, BITS) for number in numbers)
    return mean, libmp.mpf_div(libmp.mpf_sum([libmp.mpf_mul(gap, gap) for gap in gaps]), size, BITS)


def _in_fixed_point(line: Line, values: Array) -> tuple[Array, Array] | None:
    """`line.at` for many values at once; None where a number is not finite, or their sizes are too far apart.

    On one binary point, mpmath's mantissas need no normalising, so an element is one multiplication
    and one addition of unbounded integers, and neither rounds.
    """
    if not np.isfinite(values).all() or any(number in (libmp.fnan, libmp.finf, libmp.fninf) for number in line):
        return None
    shift = libmp.mpf_sub(line.bias, libmp.mpf_mul(line.mean, line.gain))
    exponents = np.frexp(values[values != 0] if values.any() else np.ones(1))[1]
    x_point = 53 - int(exponents.min())
    point = max(x_point - line.gain[2], -shift[2])
    gain, offset = int(libmp.to_fixed(line.gain, point - x_point)), int(libmp.to_fixed(shift, point))
    if max(int(exponents.max()) + x_point + gain.bit_length(), offset.bit_length(), abs(point)) > _FLOAT_BITS:
        return None
    sums = [int(x) * gain + offset for x in np.ldexp(values, x_point).tolist()]
    high = list(map(float, sums))
    low = [float(total - int(head)) for total, head in zip(sums, high, strict=True)]
    with np.errstate(over="ignore"):
        return np.ldexp(high, -point), np.ldexp(low, -point)


class Oracle:
    """The exact outputs of one layer.

    `gain_high + gain_low` is for the bulk computation that mpmath then checks. It comes from
    double-double arithmetic, and from mpmath itself in channels beyond that arithmetic's range.
    """

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        self._lines: dict[int, Line] = {}
        high, low, sound = double_double.gain(parameters.scale, parameters.variance, parameters.epsilon)
        high[~sound], low[~sound] = _split([self.line(channel).gain for channel in np.flatnonzero(~sound).tolist()])
        self.gain_high, self.gain_low = high, low

    def line(self, channel: int, batch: Array | None = None) -> Line:
        """From the stored statistics, or from those of `batch`, which holds all the inputs of that channel."""
        if batch is not None:
            return self._line(channel, *_moments(batch))
        if channel not in self._lines:
            stored = (self.parameters.mean[channel], self.parameters.variance[channel])
            self._lines[channel] = self._line(channel, *(libmp.from_float(float(number)) for number in stored))
        return self._lines[channel]

    def _line(self, channel: int, mean: Number, variance: Number, epsilon: float | None = None) -> Line:
        p = self.parameters
        gain = _gain(float(p.scale[channel]), variance, p.epsilon if epsilon is None else epsilon)
        return Line(mean, gain, libmp.from_float(float(p.bias[channel])))

    def _guarded(self, variance: Number, formula: Formula) -> Number:
        """The square of the divisor."""
        epsilon = libmp.from_float(self.parameters.epsilon)
        if formula.epsilon_place == "inside" or variance == libmp.fnan:
            return libmp.mpf_add(variance, epsilon, BITS)
        if formula.epsilon_place == "clamped":
            return epsilon if libmp.mpf_lt(variance, epsilon) else variance
        divisor = libmp.mpf_add(libmp.mpf_sqrt(variance, BITS), epsilon, BITS)
        return libmp.mpf_mul(divisor, divisor)

    def group_outputs(self, group: Array, channels: Array, values: Array, formula: Formula) -> tuple[Array, Array]:
        """For some `values` of a `group` that shares its statistics, each in its own channel."""
        mean, variance = _moments(group, formula.centred)
        if formula.unbiased:
            count, fewer = libmp.from_int(group.size), libmp.from_int(group.size - 1)
            variance = libmp.mpf_div(libmp.mpf_mul(variance, count), fewer, BITS) if group.size > 1 else libmp.fnan
        numbers = mean if formula.subtracts_mean else libmp.fzero, self._guarded(variance, formula)
        lines = {channel: self._line(channel, *numbers, epsilon=0.0) for channel in set(channels.tolist())}
        return _split([lines[channel].at(x) for channel, x in zip(channels.tolist(), values.tolist(), strict=True)])

    def outputs(self, channel: int, values: Array, training: bool = False) -> tuple[Array, Array]:
        """For a float64 vector of one channel's inputs; with `training`, by their own statistics."""
        line = self.line(channel, values if training else None)
        distinct, positions = np.unique(values, return_inverse=True)
        high, low = _in_fixed_point(line, distinct) or _split([line.at(x) for x in distinct.tolist()])
        return high[positions], low[positions]


def nearest_float(number: Number) -> float:
    return libmp.to_float(number, rnd=_NEAREST)


def _rows(oracle: Oracle, first: int, rows: Array, training: bool) -> Array:
    return np.stack([oracle.outputs(first + index, row, training) for index, row in enumerate(rows)], axis=1)


def _on_all_cores(tasks: list[tuple[Oracle, int, Array, bool]]) -> Iterator[Array]:
    import joblib

    with safe_child_paths():
        yield from joblib.Parallel(-1, return_as="generator", max_nbytes=None)(joblib.delayed(_rows)(*t) for t in tasks)


def all_outputs(oracle: Oracle, rows: Array, training: bool, advance: Callable[[int], None]) -> Array:
    """`high` and `low`, stacked, for a row of inputs per channel. A large layer is shared among all cores."""
    step = max(1, _TASK_ELEMENTS // rows.shape[1])
    tasks = [(oracle, first, rows[first : first + step], training) for first in range(0, len(rows), step)]
    parts: Iterator[Array] = (_rows(*task) for task in tasks)
    if len(tasks) > 1 and not multiprocessing.parent_process():  # a child would wait for the idle workers at its end
        parts = _on_all_cores(tasks)
    found = []
    for part in parts:
        found.append(part)
        advance(part[0].size)
    return np.concatenate(found, axis=1)
