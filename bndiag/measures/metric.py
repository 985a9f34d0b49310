"""The one formula for a tensor's error: |actual - expected| / max(|expected|, floor * sqrt(elements)).

Plain relative error would be huge for a healthy Sigmoid that is nearly all zeros, and tiny for a saturated Softmax
that is wrong. So probabilities have a floor, and their logits are judged too.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bndiag.measures.error_sums import ErrorSum, difference
from bndiag.numerics.filled_values import masked_entries
from bndiag.numerics.formats import Array, is_float, nan_as_inf
from bndiag.rules.evidence import relative

PROBABILITY_FLOOR, LOGIT_FLOOR = 0.1, 1.0
"""The least size of an element, against which an error after or before a Sigmoid or Softmax is measured."""
LEAST_PROBABILITY = 1e-20
"""A smaller one has too few digits left in float32's sums to give back its logit."""
_MASKED_LOGIT = -5e3
"""Masks add -1e4 or less to a score."""
_SUM_SLACK = 1e-3
"""How far from 1 probabilities may sum, even in fp16."""


@dataclass(frozen=True)
class Metric:
    """`index` picks a part of the tensor. With a `class_axis`, it is a Softmax that is judged by its logarithm."""

    floor: float = 0.0
    index: tuple[slice, ...] = ()
    is_logits: bool = False
    class_axis: int | None = None
    least_probability: float = LEAST_PROBABILITY

    def view(self, x: Tensor) -> Tensor:
        """The numbers that are compared."""
        if self.class_axis is None:
            return x[self.index]
        logs = x.double().clamp(min=self.least_probability).log()
        return logs - logs.mean(self.class_axis, keepdim=True)

    def difference(self, actual: Tensor, expected: Tensor) -> tuple[Tensor, ErrorSum]:
        """`expected` is in float64. Entries that a mask has pushed far below all others are neither error nor size."""
        expected = expected.detach()
        masked = _masked_logits(actual, expected) if self.is_logits else masked_entries(actual, expected)
        if masked is not None and masked.any():
            actual, expected = actual.masked_fill(masked, 0), expected.masked_fill(masked, 0)
        return difference(self.view(actual), self.view(expected))

    def squared_size(self, total: ErrorSum) -> float:
        return max(total.squared_size, self.floor**2 * total.count)

    def drift(self, total: ErrorSum) -> float:
        return relative(total.squared_error, self.squared_size(total))

    def between(self, actual: Tensor, expected: Tensor) -> float:
        return self.drift(self.difference(actual, expected)[1])


def _masked_logits(actual: Tensor, expected: Tensor) -> Tensor:
    return (actual <= _MASKED_LOGIT) & (expected <= _MASKED_LOGIT)


def in_float64(array: Array) -> Tensor:
    with np.errstate(invalid="ignore"):  # raw bytes in the wrong type can be a signalling NaN
        return torch.from_numpy(np.array(array, np.float64))


def distance(actual: Array, expected: Array, floor: float = 0.0) -> float:
    """The drift between two arrays, or for integers the fraction that differ. Inf stands for NaN too."""
    if not is_float(actual):
        return float((actual != expected).mean()) if actual.size else 0.0
    return nan_as_inf(Metric(floor).between(in_float64(actual), in_float64(expected)))


def class_axis(probabilities: Tensor, slack: float = _SUM_SLACK) -> int | None:
    """The last axis along which they sum to 1."""
    if not probabilities.numel() or not (probabilities >= 0).all():
        return None
    for axis in reversed(range(probabilities.ndim)):
        if probabilities.shape[axis] > 1 and (probabilities.sum(axis, dtype=torch.float64) - 1).abs().max() < slack:
            return axis
    return None
