"""How far rounding can take a fold from its exact value."""

from dataclasses import dataclass

from bndiag.numerics.formats import FP16, FP32, Array, FloatFormat, stored_as

_ROUNDINGS = 8
"""A fold rounds the statistics, a sum, a root, a quotient and a product, perhaps all in the narrow format."""
_FP16_FLOOR = 2 * FP16.smallest_subnormal
"""Converters to fp16 move smaller numbers up to 1e-7."""


@dataclass(frozen=True)
class Rounding:
    stored: FloatFormat

    @classmethod
    def of(cls, *arrays: Array) -> "Rounding":
        """That of the narrowest format that any of these has been through. A float64 file may have been float32."""
        return cls(min((FP32, *map(stored_as, arrays)), key=lambda each: each.fraction_bits))

    def __or__(self, other: "Rounding") -> "Rounding":
        return min(self, other, key=lambda each: each.stored.fraction_bits)

    @property
    def unit(self) -> float:
        return self.stored.unit_roundoff

    @property
    def relative(self) -> float:
        return _ROUNDINGS * self.unit

    @property
    def floor(self) -> float:
        """The error of any number, however small. An exporter may flush subnormals."""
        return _FP16_FLOOR if self.stored is FP16 else FP32.smallest_normal
