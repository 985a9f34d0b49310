"""A few numbers from which to tell, later and elsewhere, how far a tensor has moved."""

import math
from dataclasses import dataclass

import numpy as np

from bndiag.numerics.formats import Array, is_float
from bndiag.numerics.masks import masked_entries

DIGITS = 7
RESOLUTION = 2e-6
"""The least movement that so many digits show for certain."""
_COLUMNS = 4093
"""A prime, so that no tensor's own rows line up with those of the projection."""
_SPREAD, _USUAL_SQUARED_GAP = (5**0.5 - 1) / 2, 0.25
"""Integers are spread over 0 to 1 by their multiples of the golden ratio, so that any two lie about as far apart."""


@dataclass(frozen=True)
class Fingerprint:
    """`size` is what a movement is measured against; None for integers. NaN and Inf count as 0, and in `non_finite`.

    `values` are all of a small tensor's. Of a large one they are sums with random signs, which keep distances, so that
    a change in any element shows.
    """

    shape: tuple[int, ...]
    size: float | None
    values: tuple[float, ...]
    non_finite: int = 0

    @classmethod
    def of(cls, array: Array, length: int, floor: float = 0.0) -> "Fingerprint":
        """With at most `length` values. `floor` is the least size of an element."""
        flat = array.astype(np.float64).ravel()
        if not is_float(array):
            values = flat if flat.size <= length else np.round(_projected(flat * _SPREAD % 1, length), DIGITS)
            return cls(array.shape, None, tuple(values.tolist()))
        finite, masked = np.isfinite(flat), masked_entries(flat, flat)
        flat = np.where(finite if masked is None else finite & ~masked, flat, 0)
        size = max(float(np.linalg.norm(flat)), floor * math.sqrt(flat.size))
        values = flat if flat.size <= length else _projected(flat, length)
        return cls(array.shape, _short(size), tuple(map(_short, values.tolist())), int(np.count_nonzero(~finite)))

    @property
    def _kind(self) -> tuple[object, ...]:
        return self.shape, self.non_finite, self.size is None, len(self.values)

    def movement(self, now: "Fingerprint") -> float:
        """About the relative L2 distance; for integers, the fraction that differ. Inf for another kind of tensor."""
        if self._kind != now._kind:
            return math.inf
        if self.values == now.values:
            return 0.0
        if self.size is None and len(self.values) == math.prod(self.shape):
            return float(np.mean(np.array(self.values) != now.values))
        if self.size is None:
            return min(math.dist(self.values, now.values) ** 2 / _USUAL_SQUARED_GAP / math.prod(self.shape), 1.0)
        return math.dist(self.values, now.values) / self.size if self.size else math.inf


def _short(value: float) -> float:
    return float(f"{value:.{DIGITS}g}")


def _projected(flat: Array, length: int) -> Array:
    """An element's sign is its row's times its column's. NumPy guarantees the stream of `RandomState` for good."""
    table = np.pad(flat, (0, -flat.size % _COLUMNS)).reshape(-1, _COLUMNS)
    random = np.random.RandomState(0)
    columns, rows = (np.sign(random.random_sample((length, size)) - 0.5) for size in (_COLUMNS, len(table)))
    return ((rows @ table) * columns).sum(1) / math.sqrt(length)
