"""Binary floating-point formats: their limits, rounding to them, and their subnormals."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_SAMPLED = 4096
_FEWEST_FRACTIONS = 4
"""Whole numbers, and a few others such as 0.5, fit a narrow format without ever having been in it."""


@dataclass(frozen=True)
class FloatFormat:
    """`name` is as in `--precision`; `dtype` is what NumPy and torch call the type that stores it."""

    name: str
    dtype: str
    exponent_bits: int
    fraction_bits: int

    @property
    def unit_roundoff(self) -> float:
        """The largest relative error of one rounding in the normal range."""
        return 2.0 ** -(self.fraction_bits + 1)

    @property
    def min_exponent(self) -> int:
        return 2 - 2 ** (self.exponent_bits - 1)

    @property
    def smallest_normal(self) -> float:
        return 2.0**self.min_exponent

    @property
    def smallest_subnormal(self) -> float:
        return 2.0 ** (self.min_exponent - self.fraction_bits)

    @property
    def largest(self) -> float:
        return (2 - 2.0**-self.fraction_bits) * 2.0 ** (1 - self.min_exponent)

    def ulp(self, values: Array) -> Array:
        """The gap between neighbouring numbers of this format at each float64 value."""
        _, exponents = np.frexp(np.maximum(np.abs(values), self.smallest_normal))
        return np.ldexp(1.0, exponents - 1 - self.fraction_bits)

    def round(self, values: Array) -> Array:
        """Float64 values rounded to nearest, ties to even; infinite beyond the range."""
        gap = self.ulp(values)
        rounded = np.rint(values / gap) * gap
        return np.where(np.abs(rounded) > self.largest, np.copysign(np.inf, rounded), rounded)


FP64 = FloatFormat("fp64", "float64", 11, 52)
FP32 = FloatFormat("fp32", "float32", 8, 23)
TF32 = FloatFormat("tf32", "float32", 8, 10)
FP16 = FloatFormat("fp16", "float16", 5, 10)
BF16 = FloatFormat("bf16", "bfloat16", 8, 7)

CLAMPS = {1e4: "onnxconverter-common", FP16.largest: "onnxruntime's converter"}
"""The values at which converters to fp16 clamp."""

FORMATS = {fmt.name: fmt for fmt in (FP64, FP32, TF32, FP16, BF16)}
STORAGE_FORMATS = {fmt.dtype: fmt for fmt in (FP64, FP32, FP16, BF16)}


def format_of(dtype: object) -> FloatFormat:
    """The format of a NumPy or torch float dtype."""
    return STORAGE_FORMATS[str(dtype).removeprefix("torch.")]


def is_float(array: Array) -> bool:
    return array.dtype.name in STORAGE_FORMATS


def nan_as_inf(error: float) -> float:
    """So that it compares as larger than any other."""
    return math.inf if math.isnan(error) else error


def has_fractions(array: Array) -> bool:
    """False for labels and indices, even if they were saved as floats."""
    with np.errstate(invalid="ignore"):
        return is_float(array) and bool((array % 1).any())


def stored_as(array: Array) -> FloatFormat:
    """bf16 or fp16 if the values have been through that format, whatever their dtype is now; else fp32."""
    if array.dtype.name in (BF16.dtype, FP16.dtype):
        return format_of(array.dtype)
    sample = np.nan_to_num(array.flat[:: max(1, array.size // _SAMPLED)].astype(np.float64), nan=0, posinf=0, neginf=0)
    if np.unique(sample[sample % 1 != 0]).size < _FEWEST_FRACTIONS:
        return FP32
    return next((fmt for fmt in (BF16, FP16) if np.array_equal(fmt.round(sample), sample)), FP32)


def numpy_dtype(name: str) -> np.dtype[Any]:
    """`np.dtype(name)`, also for bfloat16 and the float8 types."""
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # slow to import, and seldom needed

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)


def subnormal_mask(array: Array) -> Array:
    """Which values are subnormal in their own dtype.

    Read from the bits, because a runtime may have set this thread to treat subnormals as zero.
    """
    stored = format_of(array.dtype)
    bits = np.ascontiguousarray(array).view(f"u{array.dtype.itemsize}")
    magnitude = bits & ((1 << (stored.exponent_bits + stored.fraction_bits)) - 1)
    return (magnitude > 0) & (magnitude < (1 << stored.fraction_bits))


def resolution(array: Array, text_error: float) -> float:
    """The relative error that saving has left in a float tensor. `text_error` is the RMS error of its digits."""
    values = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
    size = float(np.sqrt(np.square(values).mean())) if values.any() else 1.0
    return max(stored_as(array).unit_roundoff, text_error / size)
