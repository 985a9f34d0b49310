"""Cosine similarity and top-1 agreement of an output. They are shown beside the drift, and decide nothing."""

import math
import re
from dataclasses import dataclass

from torch import Tensor

from bndiag.measures.error_sums import dot
from bndiag.measures.metric import class_axis
from bndiag.numerics.masks import masked_entries

_SUM_SLACK = 1e-2
"""How far from 1 probabilities may sum. bf16 keeps little more than two digits."""
_NOT_SCORES = re.compile("embed|feat|hidden|pool|box|coord", re.IGNORECASE)


def _class_axis(name: str, expected: Tensor) -> int | None:
    """Class scores are probabilities along an axis, or the rows of a matrix that is not named as something else."""
    if (axis := class_axis(expected, _SUM_SLACK)) is not None:
        return axis
    is_matrix = expected.ndim == 2 and len(expected) > 0 and expected.shape[1] > 1
    return 1 if is_matrix and not _NOT_SCORES.search(name) else None


@dataclass
class _Sums:
    product: float = 0.0
    actual_squared: float = 0.0
    expected_squared: float = 0.0
    predictions: int = 0
    same_predictions: int = 0


class Agreement:
    """Of the output `name`, over all batches. Each figure is that of the worse run."""

    def __init__(self, name: str) -> None:
        self._name, self._runs = name, dict[str, _Sums]()

    def add(self, run: str, actual: Tensor, expected: Tensor) -> None:
        actual, expected = actual.detach().double(), expected.detach().double()
        sums = self._runs.setdefault(run, _Sums())
        if (axis := _class_axis(self._name, expected)) is not None:
            has_nan = (actual.isnan() | expected.isnan()).any(axis)
            same = (actual.argmax(axis) == expected.argmax(axis)) & ~has_nan
            sums.predictions += same.numel()
            sums.same_predictions += int(same.sum())
        masked = actual.isneginf() & expected.isneginf()
        if (filled := masked_entries(actual, expected)) is not None:
            masked |= filled
        if masked.any():
            actual, expected = actual.masked_fill(masked, 0), expected.masked_fill(masked, 0)
        sums.product += dot(actual, expected).item()
        sums.actual_squared += dot(actual, actual).item()
        sums.expected_squared += dot(expected, expected).item()

    @property
    def cosine_similarity(self) -> float | None:
        """None if a side is all zeros, and NaN if one holds NaN or Inf."""
        cosines = [
            each.product / math.sqrt(each.actual_squared) / math.sqrt(each.expected_squared)
            for each in self._runs.values()
            if each.actual_squared and each.expected_squared
        ]
        if any(map(math.isnan, cosines)):
            return math.nan
        return min(*cosines, 1.0) if cosines else None

    @property
    def top1_agreement(self) -> float | None:
        """The fraction of predictions with the same best class. None if the output is not class scores."""
        runs = [each for each in self._runs.values() if each.predictions]
        return min((each.same_predictions / each.predictions for each in runs), default=None)
