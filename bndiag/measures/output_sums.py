"""The outputs' errors, added up over the batches: against the exact run, or against the other side."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from bndiag.cases.batches import Batch
from bndiag.measures.accuracy import Answers, score
from bndiag.measures.criteria import Criteria
from bndiag.measures.drift import LOGITS, WHOLE
from bndiag.measures.error_sums import ErrorSum, dot, peak, worst
from bndiag.measures.information import Form, Information
from bndiag.measures.metric import Metric
from bndiag.measures.padding import Padding
from bndiag.measures.predictions import Tally, are_probabilities, kind_of_scores, scores_axis
from bndiag.numerics.filled_values import masked_entries
from bndiag.numerics.formats import Array, nan_as_inf
from bndiag.records import Drift, Measure, OutputDrift, Score

Key = TypeVar("Key")
_NEARLY_ZERO = 1e-3
"""Of a metric's floor. Below it, a direction means nothing."""
_OF_PREDICTIONS = ("clear-predictions", "predictions", "total-variation", "variation")
"""These measures stand in for the accuracy, so they give way where it is proved to hold."""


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


@dataclass(frozen=True)
class Rows:
    """A batch of `size` rows: the `samples` from `first` on, and then repeats of them. `padding` is one output's."""

    first: int = 0
    samples: int = 1
    size: int = 1
    padding: Padding | None = None

    @classmethod
    def of(cls, batch: Batch, padding: Padding | None = None) -> "Rows":
        return cls(batch.first, batch.samples, batch.program.batch_size, padding)

    def without_padding(self, x: Tensor) -> Tensor:
        return self.padding.dropped(x) if self.padding and self.padding.fits(x) else x

    def by_sample(self, x: Tensor) -> Tensor:
        """Without the repeats. An output that has no row for each sample is one row."""
        return x[: self.samples] if x.ndim and len(x) == self.size else x[None]

    def real(self, x: Tensor) -> tuple[Tensor, Array]:
        """Without the repeats and the padding, and with the sample that each row is of."""
        if self.padding and self.padding.fits(x):
            owners = self.padding.real.nonzero()[:, 0].cpu().numpy()
            return self.padding.dropped(x)[: np.count_nonzero(owners < self.samples)], self.first + owners[
                owners < self.samples
            ]
        x = x.reshape(-1, 1) if x.ndim < 2 else x
        if len(x) == self.size:
            return x[: self.samples], self.first + np.arange(self.samples)
        return x, np.full(len(x), self.first)


@dataclass
class _Run:
    """What one run of an output has given besides its drift."""

    product: float = 0.0
    actual_squared: float = 0.0
    expected_squared: float = 0.0
    least_squared: float = 0.0
    information: Information | None = None
    tally: Tally | None = None
    answers: list[Answers] = field(default_factory=list)

    @property
    def cosine_similarity(self) -> float | None:
        """None if a side is all zeros, or as good as that."""
        if self.actual_squared <= self.least_squared or self.expected_squared <= self.least_squared:
            return None
        return min(self.product / math.sqrt(self.actual_squared) / math.sqrt(self.expected_squared), 1.0)


class OutputSums:
    """`activation` is "sigmoid" or "softmax" if it comes from one. A run is "traced" or "deployed".

    Without `criteria`, the drift alone is measured.
    """

    def __init__(
        self, name: str, criteria: Criteria | None, activation: str | None = None, mismatch: str | None = None
    ) -> None:
        self.name, self.activation, self.mismatch, self._criteria = name, activation, mismatch, criteria
        self.elements = 0
        self._max_abs = 0.0
        self._sums = RunSums[str]()
        self._runs: dict[str, _Run] = {}

    def add(self, run: str, actual: Tensor, expected: Tensor, metrics: Mapping[str, Metric], rows: Rows) -> float:
        """Returns the drift of this batch alone."""
        drifts, real = [], (rows.without_padding(actual), rows.without_padding(expected))
        for kind, metric in metrics.items():
            error, total = metric.difference(*real)
            self._sums.add(run, kind, metric, total)
            drifts.append(metric.drift(total))
            if kind == WHOLE and error.numel():
                self._add_size(error)
                self._add_cosine(self._runs.setdefault(run, _Run()), *real, metric.floor)
        if self._criteria and WHOLE in metrics and expected.numel() and not expected.is_complex():
            is_joined = bool(metrics.keys() - {WHOLE, LOGITS})
            self._add_floats(self._runs[run], actual.detach().double(), expected.detach().double(), rows, is_joined)
        return worst(*drifts)

    def add_labels(self, run: str, actual: Tensor, expected: Tensor, clear: Tensor | None, rows: Rows) -> float:
        """`clear` says which labels no rounding can change, if that is known.

        Returns the fraction of those that differ.
        """
        self._add_size(actual.double() - expected.double())
        sums, changed = self._runs.setdefault(run, _Run()), actual != expected
        clear = torch.ones_like(changed) if clear is None else clear.to(changed.device)
        sums.tally = sums.tally or Tally("labels")
        sums.tally.add(rows.by_sample(changed), rows.by_sample(clear))
        if self._criteria and (truth := self._criteria.truth):
            own, theirs = (rows.by_sample(labels).long() for labels in self._suspect_first(actual, expected))
            sums.answers.append(Answers.of(own, theirs, truth, None, 0))
        return int((changed & clear).sum()) / max(changed.numel(), 1)

    def add_detections(self, run: str, changed: Array, clear: Array, overlapping: int) -> None:
        sums, self.elements = self._runs.setdefault(run, _Run()), self.elements + len(changed)
        sums.tally = sums.tally or Tally("detections")
        sums.tally.add(torch.from_numpy(changed), torch.from_numpy(clear))
        sums.tally.overlapping += overlapping

    def _suspect_first(self, actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
        return (expected, actual) if self._criteria and self._criteria.trusts_model else (actual, expected)

    def _add_size(self, error: Tensor) -> None:
        self.elements += error.numel()
        self._max_abs = worst(peak(error), self._max_abs)

    def _add_cosine(self, sums: _Run, actual: Tensor, expected: Tensor, floor: float) -> None:
        if not expected.is_complex():
            actual, expected = _unmasked(actual.detach().double(), expected.detach().double())
        actual = actual.to(expected.dtype)
        sums.product += dot(actual, expected).item()
        sums.actual_squared += dot(actual, actual).item()
        sums.expected_squared += dot(expected, expected).item()
        sums.least_squared += (_NEARLY_ZERO * floor) ** 2 * expected.numel()

    def _add_floats(self, sums: _Run, actual: Tensor, expected: Tensor, rows: Rows, is_joined: bool) -> None:
        assert self._criteria is not None
        actual, expected = self._suspect_first(actual, expected)
        (own, owners), (theirs, _) = rows.real(actual), rows.real(expected)
        is_a_set = sums.tally is not None and sums.tally.kind == "detections"
        axis = None if is_joined or is_a_set else scores_axis(self.name, theirs, self.activation)
        are_shares = axis is not None and (self.activation == "softmax" or are_probabilities(theirs, axis))
        if axis is not None:
            sums.tally = sums.tally or Tally(kind_of_scores(theirs, axis))
            sums.tally.add_scores(own, theirs, axis, owners, are_shares)
        if truth := self._criteria.truth:
            given = rows.by_sample(actual), rows.by_sample(expected)
            has_axis = axis is not None and given[1].ndim == theirs.ndim
            threshold = 0.5 if self.activation else 0.0
            sums.answers.append(Answers.of(*given, truth, axis if has_axis else None, threshold))
        own, theirs = _unmasked(own, theirs)
        if is_a_set:
            return
        form: Form = "probabilities" if are_shares or self.activation else "values" if axis is None else "logits"
        floor = self._sums.metrics[WHOLE].floor
        sums.information = sums.information or Information(self._criteria, "parts" if is_joined else form, floor)
        if (broken := ~(own - theirs).flatten(1).sum(1).isfinite()).any():  # The drift shows a NaN.
            sums.information.add_broken(int(owners[int(broken.byte().argmax())]))
        else:
            sums.information.add(own, theirs, owners, axis)

    def _error(self, run: str) -> float | None:
        tally = self._runs[run].tally if run in self._runs else None
        if tally and tally.kind == "labels":
            return tally.clear_changed / max(tally.total, 1)
        return worst(*self._sums.drifts(run).values()) if run in self._sums.runs else None

    @property
    def unequal(self) -> str | None:
        """How many of its integers are wrong in the worse run, where rounding cannot be the reason."""
        tallies = [sums.tally for sums in self._runs.values() if sums.tally and sums.tally.kind == "labels"]
        tally = max(tallies, key=lambda tally: tally.clear_changed, default=None)
        may_round = self._criteria and not self._criteria.is_exact
        if tally is None or not tally.clear_changed or (may_round and tally.clear < tally.total):
            return None
        return f"{tally.changed:,} of its {tally.total:,} values are wrong"

    @property
    def answers(self) -> list[Answers]:
        """Those of the last run, which is the deployed one if there is one."""
        return [*self._runs.values()][-1].answers if self._runs else []

    def _measures(self, sums: _Run) -> list[Measure]:
        if self._criteria is None:
            return []
        of_predictions = sums.tally.measures(self._criteria) if sums.tally else ()
        return [*of_predictions, *(sums.information.measures() if sums.information else ())]

    def drift(self) -> OutputDrift:
        """The errors are Inf where the two sides could not be subtracted. The other figures are of the worse run."""
        traced, deployed = self._error("traced"), self._error("deployed")
        errors = [error for error in (traced, deployed) if error is not None] or [math.inf]
        of_values = [drifts[WHOLE] for drifts in map(self._sums.drifts, self._sums.runs) if WHOLE in drifts]
        found = OutputDrift(
            name=self.name,
            relative_error=math.inf,
            max_abs_error=math.inf,
            traced_error=errors[0],
            deployed_error=None,
            activation=self.activation,
            mismatch=self.mismatch or self.unequal,
            value_error=worst(*of_values) if len(self._sums.metrics) > 1 else None,
        )
        if self.mismatch:
            return found
        measured = [(sums, self._measures(sums)) for sums in self._runs.values()] or [(_Run(), [])]
        sums, measures = max(measured, key=_badness)
        cosines = [sums.cosine_similarity for sums in self._runs.values()]
        known = [cosine for cosine in cosines if cosine is not None]
        predictions = sums.tally.record() if sums.tally else None
        has_classes = predictions and predictions.total and predictions.kind in ("classes", "tokens")
        return replace(
            found,
            relative_error=worst(*errors),
            max_abs_error=self._max_abs,
            deployed_error=deployed,
            cosine_similarity=float(np.min(known)) if known and len(known) == len(cosines) else None,
            top1_agreement=(predictions.total - predictions.changed) / predictions.total
            if predictions and has_classes
            else None,
            predictions=predictions,
            worst_sample=sums.information.worst_sample() if sums.information else None,
            measures=tuple(measures),
        )


def _badness(measured: tuple[_Run, list[Measure]]) -> tuple[float, int, float]:
    sums, measures = measured
    excess = max((measure.excess for measure in measures), default=0.0)
    return excess * (excess > 1), sums.tally.changed if sums.tally else 0, excess


def _unmasked(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """With 0 where a mask has filled both."""
    masked = actual.isneginf() & expected.isneginf()
    if (filled := masked_entries(actual, expected)) is not None:
        masked |= filled
    return (actual.masked_fill(masked, 0), expected.masked_fill(masked, 0)) if masked.any() else (actual, expected)


NO_OUTPUTS = Drift(relative_error=0, max_abs_error=0, explained=None, outputs=())


def drift_of(outputs: Iterable[OutputSums], criteria: Criteria | None) -> Drift:
    """The drift of these outputs together, with the score if there are labels or a metric."""
    outputs = list(outputs)
    found, answers = [sums.drift() for sums in outputs], {sums.name: sums.answers for sums in outputs if sums.answers}
    are_sound = answers and not any(sums.mismatch for sums in outputs)
    if not (criteria and criteria.truth and are_sound and (scored := score(answers, criteria.truth))):
        return with_outputs(NO_OUTPUTS, found)
    label, result = scored
    found = [_with_score(output, result) if output.name == label else output for output in found]
    return with_outputs(replace(NO_OUTPUTS, score=result), found)


def _with_score(output: OutputDrift, result: Score) -> OutputDrift:
    holds = result.most_drop <= result.max_drop
    kept = (measure for measure in output.measures if not (holds and measure.name in _OF_PREDICTIONS))
    message = f"the samples prove a drop of {result.least_drop:.3g} or more"
    drop = Measure(name="score", value=max(result.least_drop, 0), limit=result.max_drop, message=message)
    return replace(output, measures=(drop, *kept))


def with_outputs(drift: Drift, more: Iterable[OutputDrift]) -> Drift:
    """The drift is that of the worst output."""
    outputs = (*drift.outputs, *more)
    return replace(
        drift,
        outputs=outputs,
        relative_error=worst(0.0, *(output.relative_error for output in outputs)),
        max_abs_error=worst(0.0, *(output.max_abs_error for output in outputs)),
    )
