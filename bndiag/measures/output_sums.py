"""An output's error, added up over the batches: against the exact run, or against the other side."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from torch import Tensor

from bndiag.measures.agreement import Agreement
from bndiag.measures.drift import WHOLE
from bndiag.measures.error_sums import ErrorSum, peak, worst
from bndiag.measures.metric import Metric
from bndiag.records import Drift, OutputDrift


class OutputSums:
    """`activation` is "sigmoid" or "softmax" if it comes from one. A run is "traced" or "deployed"."""

    def __init__(self, name: str, activation: str | None = None, mismatch: str | None = None) -> None:
        self.name, self.activation, self.mismatch = name, activation, mismatch
        self.elements = 0
        self._max_abs = 0.0
        self._metrics: dict[str, Metric] = {}
        self._sums: dict[str, dict[str, ErrorSum]] = defaultdict(lambda: defaultdict(ErrorSum))
        self._wrong: dict[str, tuple[int, int]] = {}
        self._agreement = Agreement(name)

    def add(self, run: str, actual: Tensor, expected: Tensor, metrics: Mapping[str, Metric]) -> float:
        """Returns the drift of these alone."""
        drifts = []
        for kind, metric in metrics.items():
            error, total = metric.difference(actual, expected)
            self._metrics[kind] = metric
            self._sums[run][kind] += total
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
        errors = [self._metrics[kind].drift(total) for kind, total in self._sums.get(run, {}).items()]
        return worst(*errors) if errors else None

    @property
    def unequal(self) -> str | None:
        """How many of its integers differ in the worse run, if any do."""
        wrong, total = max(self._wrong.values(), default=(0, 0))
        return f"{wrong:,} of its {total:,} values are wrong" if wrong else None

    def drift(self) -> OutputDrift:
        """Inf where the two sides could not be subtracted."""
        traced, deployed = self._error("traced"), self._error("deployed")
        errors = [each for each in (traced, deployed) if each is not None] or [math.inf]
        of_values = [self._metrics[WHOLE].drift(each[WHOLE]) for each in self._sums.values() if WHOLE in each]
        sound = self.mismatch is None
        return OutputDrift(
            name=self.name,
            relative_error=worst(*errors) if sound else math.inf,
            max_abs_error=self._max_abs if sound else math.inf,
            traced_error=errors[0],
            deployed_error=deployed if sound else None,
            activation=self.activation,
            mismatch=self.mismatch or self.unequal,
            value_error=worst(*of_values) if len(self._metrics) > 1 else None,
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
        relative_error=worst(*(each.relative_error for each in outputs)),
        max_abs_error=worst(*(each.max_abs_error for each in outputs)),
    )
