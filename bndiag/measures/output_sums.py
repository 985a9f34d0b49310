"""An output's error, added up over the batches: against the exact run, or against the other side."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from torch import Tensor

from bndiag.measures.drift import WHOLE
from bndiag.measures.error_sums import ErrorSum, dot, peak, worst
from bndiag.measures.metric import Metric, class_axis
from bndiag.numerics.filled_values import masked_entries
from bndiag.records import Drift, OutputDrift

_SUM_SLACK = 1e-2
"""How far from 1 probabilities may sum. bf16 keeps little more than two digits."""
_NOT_SCORES = re.compile("embed|feat|hidden|pool|box|coord", re.IGNORECASE)
Key = TypeVar("Key")


class RunSums(Generic[Key]):
    """Errors added up over batches. `runs` holds them by run and then by key, and each key has one of the `metrics`."""

    def __init__(self, batches: Iterable["RunSums[Key]"] = ()) -> None:
        self.runs: dict[str, dict[Key, ErrorSum]] = {}
        self.metrics: dict[Key, Metric] = {}
        for batch in batches:
            self.merge(batch)

    def add(self, run: str, key: Key, metric: Metric, total: ErrorSum) -> None:
        self.metrics[key] = metric
        self.runs.setdefault(run, {})[key] = self.get(run, key) + total

    def merge(self, other: "RunSums[Key]") -> None:
        for run, totals in other.runs.items():
            for key, total in totals.items():
                self.add(run, key, other.metrics[key], total)

    def get(self, run: str, key: Key) -> ErrorSum:
        return self.runs.get(run, {}).get(key, ErrorSum())

    def drifts(self, run: str) -> dict[Key, float]:
        return {key: self.metrics[key].drift(total) for key, total in self.runs.get(run, {}).items()}

    def worst_drift(self, *runs: str) -> float:
        """The largest drift in these runs, or in all. NaN counts as infinite."""
        found = worst(0.0, *(drift for run in runs or self.runs for drift in self.drifts(run).values()))
        return math.inf if math.isnan(found) else found


class OutputSums:
    """`activation` is "sigmoid" or "softmax" if it comes from one. A run is "traced" or "deployed"."""

    def __init__(self, name: str, activation: str | None = None, mismatch: str | None = None) -> None:
        self.name, self.activation, self.mismatch = name, activation, mismatch
        self.elements = 0
        self._max_abs = 0.0
        self._sums = RunSums[str]()
        self._wrong: dict[str, tuple[int, int]] = {}
        self._agreement = Agreement(name)

    def add(self, run: str, actual: Tensor, expected: Tensor, metrics: Mapping[str, Metric]) -> float:
        """Returns the drift of this batch alone."""
        drifts = []
        for kind, metric in metrics.items():
            error, total = metric.difference(actual, expected)
            self._sums.add(run, kind, metric, total)
            drifts.append(metric.drift(total))
            if kind == WHOLE:
                self._add_size(error)
                self._agreement.add(run, actual, expected)
        return worst(*drifts)

    def add_integers(self, run: str, error: Tensor, wrong: int) -> None:
        self._add_size(error)
        wrong_before, total_before = self._wrong.get(run, (0, 0))
        self._wrong[run] = wrong_before + wrong, total_before + error.numel()

    def _add_size(self, error: Tensor) -> None:
        self.elements += error.numel()
        self._max_abs = worst(peak(error), self._max_abs)

    def _error(self, run: str) -> float | None:
        if run in self._wrong:
            wrong, total = self._wrong[run]
            return wrong / max(total, 1)
        return worst(*self._sums.drifts(run).values()) if run in self._sums.runs else None

    @property
    def unequal(self) -> str | None:
        """How many of its integers differ in the worse run, if any do."""
        wrong, total = max(self._wrong.values(), default=(0, 0))
        return f"{wrong:,} of its {total:,} values are wrong" if wrong else None

    def drift(self) -> OutputDrift:
        """The errors are Inf where the two sides could not be subtracted."""
        traced, deployed = self._error("traced"), self._error("deployed")
        errors = [error for error in (traced, deployed) if error is not None] or [math.inf]
        of_values = [drifts[WHOLE] for drifts in map(self._sums.drifts, self._sums.runs) if WHOLE in drifts]
        sound = self.mismatch is None
        return OutputDrift(
            name=self.name,
            relative_error=worst(*errors) if sound else math.inf,
            max_abs_error=self._max_abs if sound else math.inf,
            traced_error=errors[0],
            deployed_error=deployed if sound else None,
            activation=self.activation,
            mismatch=self.mismatch or self.unequal,
            value_error=worst(*of_values) if len(self._sums.metrics) > 1 else None,
            cosine_similarity=self._agreement.cosine_similarity if sound else None,
            top1_agreement=self._agreement.top1_agreement if sound else None,
        )


NO_OUTPUTS = Drift(relative_error=0, max_abs_error=0, explained=None, outputs=())


def with_outputs(drift: Drift, more: Iterable[OutputDrift]) -> Drift:
    """The drift is that of the worst output."""
    outputs = (*drift.outputs, *more)
    return replace(
        drift,
        outputs=outputs,
        relative_error=worst(*(output.relative_error for output in outputs)),
        max_abs_error=worst(*(output.max_abs_error for output in outputs)),
    )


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
    """The cosine similarity and top-1 agreement of one output over all batches, each from the worse run."""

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
            sums.product / math.sqrt(sums.actual_squared) / math.sqrt(sums.expected_squared)
            for sums in self._runs.values()
            if sums.actual_squared and sums.expected_squared
        ]
        if any(map(math.isnan, cosines)):
            return math.nan
        return min(*cosines, 1.0) if cosines else None

    @property
    def top1_agreement(self) -> float | None:
        """The fraction of predictions with the same best class. None if the output is not class scores."""
        runs = [sums for sums in self._runs.values() if sums.predictions]
        return min((sums.same_predictions / sums.predictions for sums in runs), default=None)
