"""Errors of several runs, added up over the batches."""

from collections.abc import Iterable
from typing import Generic, TypeVar

from bndiag.measures.error_sums import ErrorSum, worst
from bndiag.measures.metric import Metric
from bndiag.numerics.formats import nan_as_inf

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
        return nan_as_inf(worst(0.0, *(drift for run in runs or self.runs for drift in self.drifts(run).values())))
