"""An output's error by sample and by column. Rounding spreads evenly over them, and a fault does not."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bndiag.numerics.formats import Array

FEW = 16
"""The error of fewer numbers than this scatters widely, and fewer columns are each a quantity of their own."""
_STANDS_OUT, _STANDS_OUT_AMONG_FEW = 8, 32
"""Multiples of the usual error. In sound published models, the largest are 4 and 14."""
_USUAL = 0.75
"""The quantile that counts as usual. Up to a quarter of the slices can then be at fault."""


@dataclass(frozen=True)
class Outlier:
    """`error` is relative to the slice's own size. `elements` is how many numbers it has."""

    index: int
    error: float
    elements: int


@dataclass(frozen=True)
class Slices:
    """Sums for each index along one axis. `nonzero` counts the expected values that are."""

    squared_error: Array
    total: Array
    squared_size: Array
    nonzero: Array
    count: Array

    @classmethod
    def along(cls, axis: int, error: Tensor, expected: Tensor) -> "Slices":
        error, expected = (x.movedim(axis, 0).reshape(x.shape[axis], -1) for x in (error, expected))
        norms = [torch.linalg.vector_norm(x, dim=1).square() for x in (error, expected)]
        sums = torch.stack([norms[0], expected.sum(1), norms[1], expected.count_nonzero(1).to(expected)]).cpu().numpy()
        return cls(sums[0], sums[1], sums[2], sums[3], np.full(len(error), float(error.shape[1])))

    @classmethod
    def by_owner(cls, parts: list[tuple[Array, "Slices"]]) -> "Slices":
        """Adds up slices, each of which comes with the index that it belongs to."""
        owners = np.concatenate([indices for indices, _ in parts])
        columns = zip(*(vars(slices).values() for _, slices in parts), strict=True)
        return cls(*(np.bincount(owners, np.concatenate(sums)) for sums in columns))

    def __add__(self, other: "Slices") -> "Slices":
        return Slices(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def mean(self) -> float:
        return float(self.total.sum() / self.count.sum())

    @property
    def errors(self) -> Array:
        """Root mean squares, as are the `sizes`."""
        return np.sqrt(self.squared_error / np.maximum(self.count, 1))

    def sizes(self, centre: Array | float = 0.0) -> Array:
        squares = self.squared_size - 2 * centre * self.total + self.count * np.square(centre)
        return np.sqrt(np.maximum(squares, 0) / np.maximum(self.count, 1))

    def pooled(self, values: Array) -> float:
        return math.sqrt(float(np.square(values) @ self.count / self.count.sum()))

    def relative_errors(self, sizes: Array, floor: float) -> Array:
        """A slice counts as no smaller than the fraction `floor` of the median one."""
        median = np.quantile(sizes[sizes > 0], 0.5, method="lower") if sizes.any() else 0.0
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(self.errors > 0, self.errors / np.maximum(sizes, floor * median), 0)

    def outlier(self, sizes: Array, floor: float) -> Outlier | None:
        """Of the slices that err far more than the others, the one with the largest relative error."""
        errors = self.errors
        active = errors[(errors > 0) | (self.nonzero > 0)]
        if len(active) < 2:
            return None
        factors = np.where(self.count < FEW, _STANDS_OUT_AMONG_FEW, _STANDS_OUT)
        stands_out = errors > factors * np.quantile(active, _USUAL, method="lower")
        if not stands_out.any():
            return None
        relative = self.relative_errors(sizes, floor) * stands_out
        index = int(relative.argmax())
        return Outlier(index, float(relative[index]), int(self.count[index]))
