"""An output's error against the part of it that carries information: as a whole, by sample and by column.

No prediction depends on an offset that all logits share, or on the 273 of a temperature in kelvin. A probability of
one in a million is told by its logarithm.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from bndiag.measures.criteria import Criteria
from bndiag.measures.metric import LOGIT_FLOOR
from bndiag.numerics.formats import Array
from bndiag.records import Measure, WorstSample

FEW = 16
"""The error of fewer numbers than this scatters widely, and fewer columns are each a quantity of their own."""
_STANDS_OUT, _STANDS_OUT_AMONG_FEW = 8, 32
"""Multiples of the usual error. In sound published models, the largest are 4 and 14."""
_USUAL = 0.75
"""The quantile that counts as usual. Up to a quarter of the slices can then be at fault."""
Form = Literal["values", "logits", "probabilities", "parts"]
"""Probabilities are of a Softmax or a Sigmoid, and parts are tensors of unlike scale that were joined."""

_FEWEST_SAMPLES, _FEWEST_ELEMENTS = 8, 32
"""Fewer say too little of a column's variation, or of a whole output's."""
_CONSTANT = 1e-3
"""An output that varies by less than this fraction of its size is taken as a constant."""
_CANCELLED = 1e-6
"""A column this much smaller than the whole may be what rounding leaves of a difference."""
_UNLIKE = 16
"""Columns whose sizes differ by this factor are no scores of one kind."""
_FLOOR_PER_TOLERANCE = 5
"""In a narrow format, a small slice errs as much as a usual one, so it is held to that one's size."""
_OVERTURNED = 2.5
"""Sound int8 can overturn a sample's few scores. That is an error of up to 2, and counts as a changed prediction."""


@dataclass(frozen=True)
class Outlier:
    """`error` is relative to the slice's own size. `elements` is how many numbers it has."""

    index: int
    error: float
    elements: int


@dataclass(frozen=True)
class Slices:
    """Sums for each index along one axis. Rounding spreads evenly over them, and a fault does not.

    `nonzero` counts the expected values that are not 0.
    """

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


def log_ratio(actual: Tensor, expected: Tensor, noise: float) -> Tensor:
    """How many times larger one probability is than the other, beyond an absolute `noise`, as a logarithm."""
    excess = ((actual - expected).abs() - noise).clamp(min=0)
    return (excess / (torch.minimum(actual, expected).clamp(min=0) + noise)).log1p()


class Information:
    """Adds up one run of one output. `floor` is the least size of an element."""

    def __init__(self, criteria: Criteria, form: Form, floor: float) -> None:
        self._criteria, self._form = criteria, form
        self._in_logarithms = form == "probabilities" and not criteria.is_coarse
        self._floor = LOGIT_FLOOR if self._in_logarithms else floor
        self._samples: list[tuple[Array, Slices]] = []
        self._columns: dict[tuple[int, int], Slices] = {}
        self._quantities: Slices | None = None
        self._leaders, self._broken = set[int](), list[int]()

    def add_broken(self, sample: int) -> None:
        """In place of a batch with NaN or Inf, the first of its samples that has one."""
        self._broken.append(sample)

    def add(self, actual: Tensor, expected: Tensor, owners: Array, class_axis: int | None) -> None:
        """`owners` has the sample of each index along the first axis. Both tensors are finite, and in float64."""
        error = actual - expected
        is_narrow_matrix = expected.ndim == 2 and expected.shape[1] <= FEW
        if is_narrow_matrix and self._form != "probabilities":
            columns, known = Slices.along(1, error, expected), self._quantities
            self._quantities = known + columns if known and len(known.count) == len(columns.count) else columns
            self._leaders.update(expected.argmax(1).unique().tolist())
        if self._in_logarithms:
            near_zero, near_one = self._criteria.probability_errors
            error = torch.maximum(log_ratio(actual, expected, near_zero), log_ratio(1 - actual, 1 - expected, near_one))
            expected = (expected > near_zero).to(expected)
        elif self._form == "logits" and class_axis is not None and not is_narrow_matrix:
            error, expected = (x - x.mean(class_axis, keepdim=True) for x in (error, expected))
        self._samples.append((owners, Slices.along(0, error, expected)))
        if self._form in ("values", "logits") or self._in_logarithms:
            axes = {class_axis} if class_axis else {1, 2} if expected.ndim == 3 else {1}
            for axis in (axis for axis in axes if expected.shape[axis] > 1):
                key, columns = (axis, expected.shape[axis]), Slices.along(axis, error, expected)
                self._columns[key] = self._columns[key] + columns if key in self._columns else columns

    def _sizes(self, slices: Slices, is_centred: bool = True) -> Array:
        varies = is_centred and self._form in ("values", "logits") and self._varies(slices)
        return np.maximum(slices.sizes(slices.mean if varies else 0.0), self._floor)

    def _varies(self, slices: Slices) -> bool:
        is_enough = slices.count.sum() >= _FEWEST_ELEMENTS
        return is_enough and slices.pooled(slices.sizes(slices.mean)) > _CONSTANT * slices.pooled(slices.sizes())

    def _named(self, sample: int) -> str:
        files = self._criteria.files
        return files[sample] if sample < len(files) else f"sample {sample}"

    def worst_sample(self) -> WorstSample | None:
        """None if there is only one, or none errs."""
        if self._broken and (self._broken[0] or self._samples):
            return WorstSample(index=self._broken[0], name=self._named(self._broken[0]), error=np.inf)
        samples = Slices.by_owner(self._samples) if self._samples else None
        if samples is None or np.count_nonzero(samples.count) < 2 or not samples.errors.any():
            return None
        errors = samples.relative_errors(self._sizes(samples), 1)
        index = int(errors.argmax())
        return WorstSample(index=index, name=self._named(index), error=float(errors[index]))

    def measures(self) -> Iterator[Measure]:
        if not self._samples:
            return
        samples = Slices.by_owner(self._samples)
        yield from self._as_a_whole(samples)
        yield from self._by_quantity()
        limit, floor = self._criteria.slice_limit, min(1.0, _FLOOR_PER_TOLERANCE * self._criteria.level)
        if found := samples.outlier(self._sizes(samples), floor):
            may_overturn = self._criteria.is_coarse and found.elements < FEW
            own_limit = _OVERTURNED * self._criteria.slack if may_overturn else limit
            message = f"{self._named(found.index)} is off by {found.error:.2g}, far more than the other samples"
            yield Measure(name="sample", value=found.error, limit=own_limit, message=message)
        for (axis, _), columns in self._columns.items():
            if found := columns.outlier(self._sizes(columns, len(columns.count) > FEW), floor):
                is_a_class = self._form != "values"
                what = f"class {found.index}" if is_a_class else f"index {found.index} of axis {axis}"
                message = f"{what} is off by {found.error:.2g}, far more than the others"
                yield Measure(name="column", value=found.error, limit=limit, message=message)

    def _as_a_whole(self, samples: Slices) -> Iterator[Measure]:
        error, limit = samples.pooled(samples.errors), self._criteria.variation_limit
        if self._in_logarithms:
            message = f"the probabilities are off by a factor of {np.exp(error):.3g}, on average"
            yield Measure(name="log-probability", value=error, limit=limit, message=message)
        elif self._form in ("values", "logits") and self._varies(samples):
            value = error / samples.pooled(self._sizes(samples))
            message = f"the error is {value:.2g} of the spread of the {self._form}, which their offset hides"
            yield Measure(name="variation", value=value, limit=limit, message=message)

    def _by_quantity(self) -> Iterator[Measure]:
        """A regressor's columns are each held to their variation between the samples."""
        if (columns := self._quantities) is None or columns.count.min() < _FEWEST_SAMPLES:
            return
        sizes, spreads = columns.sizes(), columns.sizes(columns.total / columns.count)
        are_scores = self._form == "logits" and len(self._leaders) > 1 and sizes.max() < _UNLIKE * sizes.min()
        varies = (spreads > _CONSTANT * sizes) & (spreads > _CANCELLED * sizes.max())
        varies &= 2 * columns.nonzero > columns.count
        if are_scores or not varies.any():
            return
        errors = np.where(varies, columns.errors, 0) / np.where(varies, spreads, 1)
        index = int(errors.argmax())
        where = f" in column {index}" * (len(errors) > 1)
        message = f"the error{where} is {errors[index]:.2g} of the variation between the samples"
        yield Measure(
            name="regression", value=float(errors[index]), limit=self._criteria.variation_limit, message=message
        )
