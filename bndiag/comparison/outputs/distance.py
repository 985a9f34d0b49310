"""How far an output is from the other side's, added up over the batches."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from bndiag.analysis.agreement import Agreement
from bndiag.analysis.drift import LOGIT_FLOOR, PROBABILITY_FLOOR, Part
from bndiag.numerics.formats import FP16, Array, is_float, stored_as
from bndiag.numerics.masks import masked_entries
from bndiag.records import OutputDrift
from bndiag.rules.evidence import relative

LEAST_PROBABILITY = 1e-20
_SUM_SLACK = 1e-3


def distance(computed: Array, expected: Array, floor: float = 0.0) -> float:
    """The relative L2 error, or for integers the fraction that differ. Inf stands for NaN too."""
    if not is_float(computed):
        return float(np.mean(computed != expected)) if computed.size else 0.0
    found = relative(*_squares(*_comparable(computed, expected), floor))
    return math.inf if math.isnan(found) else found


def class_axis(probabilities: Array) -> int | None:
    """The last axis along which they sum to 1."""
    if not probabilities.size or not (probabilities >= 0).all():
        return None
    axes = (axis for axis in reversed(range(probabilities.ndim)) if probabilities.shape[axis] > 1)
    return next((axis for axis in axes if (np.abs(probabilities.sum(axis, float) - 1) < _SUM_SLACK).all()), None)


def _comparable(computed: Array, expected: Array) -> tuple[Array, Array]:
    """In float64, with zeros for a mask's entries."""
    with np.errstate(invalid="ignore"):
        a, b = computed.astype(np.float64), expected.astype(np.float64)
    masked = np.isneginf(a) & np.isneginf(b)
    if (filled := masked_entries(a, b)) is not None:
        masked |= filled
    return (np.where(masked, 0, a), np.where(masked, 0, b)) if masked.any() else (a, b)


def _as_tensor(array: Array) -> torch.Tensor:
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(np.array(array, np.float64))


def _squares(a: Array, b: Array, floor: float) -> Array:
    with np.errstate(all="ignore"):
        return np.array([np.square(a - b).sum(), max(np.square(b).sum(), floor**2 * b.size)])


def _logit_squares(computed: Array, expected: Array) -> Array | None:
    """A saturated softmax hides any error, so its logits are had back from its logarithm."""
    if (axis := class_axis(expected)) is None:
        return None
    narrow = FP16 in (stored_as(computed), stored_as(expected))
    least = FP16.smallest_normal if narrow else LEAST_PROBABILITY
    with np.errstate(all="ignore"):
        logs = [np.log(np.maximum(each.astype(np.float64), least)) for each in (computed, expected)]
        a, b = (each - each.mean(axis, keepdims=True) for each in logs)
    return _squares(a, b, LOGIT_FLOOR)


@dataclass(eq=False)
class OutputSums:
    """One output's error in each run. `activation` is "sigmoid" or "softmax" if it comes from one."""

    name: str
    activation: str | None = None
    parts: Sequence[Part] = ()
    mismatch: str | None = None
    elements: int = 0
    _max_abs: float = 0.0
    _squares: dict[tuple[str, str], Array] = field(default_factory=lambda: defaultdict(lambda: np.zeros(2)))
    _unequal: dict[str, Array] = field(default_factory=lambda: defaultdict(lambda: np.zeros(2, int)))

    def __post_init__(self) -> None:
        self._agreement = Agreement(self.name)

    def add(self, run: str, computed: Array, expected: Array, lossy: bool = False) -> None:
        """The arrays have one shape. `lossy` says that `expected` has lost digits in text."""
        self.elements += computed.size
        a, b = _comparable(computed, expected)
        with np.errstate(invalid="ignore"):
            self._max_abs = float(np.maximum(np.abs(a - b).max(initial=0), self._max_abs))
        if not is_float(computed):
            self._unequal[run] += np.count_nonzero(computed != expected), computed.size
            return
        self._agreement.add(run, _as_tensor(computed), _as_tensor(expected))
        self._squares[run, "values"] += _squares(a, b, PROBABILITY_FLOOR if self.activation else 0)
        for number, part in enumerate(self.parts):
            self._squares[run, f"part {number}"] += _squares(a[part.index], b[part.index], part.floor)
        if self.activation == "softmax" and not lossy and (logits := _logit_squares(computed, expected)) is not None:
            self._squares[run, "logits"] += logits

    def _error(self, run: str) -> float | None:
        errors = [relative(*squares) for (each, _), squares in self._squares.items() if each == run]
        if run in self._unequal:
            errors.append(self._unequal[run][0] / max(self._unequal[run][1], 1))
        return float(np.max(errors)) if errors else None

    @property
    def unequal(self) -> str | None:
        """How many of its integers differ in the worse run, if any do."""
        wrong, total = max((tuple(each) for each in self._unequal.values()), default=(0, 0))
        return f"{wrong:,} of its {total:,} values are wrong" if wrong else None

    def drift(self) -> OutputDrift:
        """Inf where the two sides could not be subtracted."""
        traced, deployed = self._error("traced"), self._error("deployed")
        errors = [math.inf] if self.mismatch else [each for each in (traced, deployed) if each is not None]
        of_values = [relative(*squares) for (_, kind), squares in self._squares.items() if kind == "values"]
        judged_apart = self.parts or self.activation == "softmax"
        return OutputDrift(
            name=self.name,
            relative_error=float(np.max(errors)),
            max_abs_error=math.inf if self.mismatch else self._max_abs,
            traced_error=errors[0],
            deployed_error=None if self.mismatch else deployed,
            activation=self.activation,
            mismatch=self.mismatch or self.unequal,
            value_error=float(np.max(of_values)) if of_values and judged_apart else None,
            cosine_similarity=None if self.mismatch else self._agreement.cosine_similarity,
            top1_agreement=None if self.mismatch else self._agreement.top1_agreement,
        )
