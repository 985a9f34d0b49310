"""The verdict of a scan: the model's outputs against a wider run of its own, over all batches."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from bndiag.cases.batches import Batch
from bndiag.cases.starting import Started
from bndiag.errors import CannotRun, Unsupported, not_deployable
from bndiag.exact.rounding import expectation
from bndiag.graph.model import batch_norms
from bndiag.judge.exact_batch import ExactBatch
from bndiag.judge.ties import Decision
from bndiag.judge.verdict import tolerance_of
from bndiag.measures.criteria import Criteria
from bndiag.measures.drift import unreadable_outputs, wanted_outputs
from bndiag.measures.error_sums import peak
from bndiag.measures.metric import Metric
from bndiag.measures.output_sums import OutputSums, Rows, drift_of
from bndiag.numerics.formats import FORMATS
from bndiag.options.settings import Settings
from bndiag.records import Drift, SkipKind, Skipped
from bndiag.rules.evidence import ALL_OUTPUTS
from bndiag.runtimes.program import Value, is_inexact
from bndiag.support.wording import some, spell_shape

_DECIDING = (
    "argmax", "argmin", "max", "min", "greater", "greaterorequal", "less", "lessorequal", "gt", "ge", "lt", "le",
)  # fmt: skip
"""Operators that turn scores into labels, each label by itself."""
_CLEAR_LEAD = 16
"""A label is clear if it survives noise of this multiple of its scores' largest error."""
_FEW_LABELS = 0.01
"""Among very many near ties a few pass for clear, so this fraction of wrong labels is ignored."""


class OwnRunCheck:
    """`not_compared` gives the reason for each output that could not be judged.

    `shape_mismatch` is the message for an output of the wrong shape, with places for that shape and the expected one.
    """

    def __init__(self, criteria: Criteria, shape_mismatch: str) -> None:
        self.criteria, self._shape_mismatch = criteria, shape_mismatch
        self.outputs: dict[str, OutputSums] = {}
        self.not_compared: dict[str, str] = {}
        self.assumptions: dict[str, None] = {}

    def add_output(
        self, label: str, run: str, actual: Tensor, expected: Tensor, metrics: Mapping[str, Metric], rows: Rows
    ) -> None:
        sums = self.outputs[label]
        if rows.padding:
            self.assumptions[rows.padding.note] = None
        if actual.shape == expected.shape:
            sums.add(run, actual, expected, metrics, rows)
        else:
            sums.mismatch = self._shape_mismatch.format(spell_shape(actual.shape), spell_shape(expected.shape))


class ExactCheck(OwnRunCheck):
    """The `first` batch settles what is `expected` of the model's precision, and with that the tolerance."""

    def __init__(self, started: Started, first: Batch, settings: Settings) -> None:
        target, self._names = started.runner.target, settings.outputs
        asked, actual = FORMATS[target.precision], {} if first.program.opaque else first.actual
        self.expected = expectation(first.program, actual, asked, settings.outputs)
        tolerance = tolerance_of(self.expected, target, settings)
        criteria = Criteria.of(self.expected.name, tolerance, settings, started.feed)
        super().__init__(criteria, "its shape is {} as deployed and {} step by step")
        self.assumptions |= dict.fromkeys(self.expected.assumptions)
        self.skipped: dict[Skipped, None] = {}
        self._is_partial = self._has_batch_norms = self._reaches_one = False

    def skip(self, what: str, reason: str, kind: SkipKind) -> None:
        self.skipped[Skipped(what, reason, kind)] = None

    def add(self, batch: Batch, exact: ExactBatch) -> Mapping[str, Value]:
        """Returns the deployed run, which is empty if there is none."""
        program, wanted = batch.program, wanted_outputs(batch.program, self._names)
        self._add_stops(exact)
        self.not_compared |= {} if self._names else unreadable_outputs(program.unreadable)
        if not exact.terms:
            reason = "the exact run reaches no float output; name a tensor with --outputs"
            self.skip("drift and shares", reason, "exact-run")
            return {}
        self._add_run("traced", batch, batch.actual, exact)
        try:
            deployed = program.deployed(exact.judged)
        except CannotRun as error:
            deployed = {}
            self.skip("the drift as deployed", str(error), "deployed")
            self.not_compared |= dict.fromkeys(wanted, not_deployable(error))
        self._add_run("deployed", batch, deployed, exact)
        self._add_labels(exact, wanted, [batch.actual, deployed] if deployed else [batch.actual])
        return deployed

    def _add_run(self, run: str, batch: Batch, actual: Mapping[str, Value], exact: ExactBatch) -> None:
        for (label, value), group in groupby(exact.terms, lambda term: (term.output, term.value)):
            if value in actual:
                terms = list(group)
                self.outputs.setdefault(label, OutputSums(label, self.criteria, terms[0].activation))
                metrics, rows = {term.kind: term.metric for term in terms}, Rows.of(batch, terms[0].padding)
                self.add_output(label, run, actual[value], exact.exact[value], metrics, rows)

    def _add_labels(self, exact: ExactBatch, wanted: Mapping[str, str], runs: Sequence[Mapping[str, Value]]) -> None:
        """The scores that stand in for an integer output can be sound where the deployed output is not."""
        for name, value in wanted.items():
            labels = runs[-1].get(value)
            if not isinstance(labels, Tensor) or is_inexact(labels):
                continue
            with suppress(Unsupported):
                if wrong := _wrong_labels(exact, value, runs, self.expected.tolerance):
                    mismatch = f"in one batch, {wrong:,} of its {labels.numel():,} values do not follow from its scores"
                    self.outputs.setdefault(name, OutputSums(name, None, mismatch=mismatch))

    def _add_stops(self, exact: ExactBatch) -> None:
        layers, reached = {layer.id for layer in batch_norms(exact.program.layers)}, {step.name for step in exact.steps}
        ends = [site.steps[-1] for site in exact.program.sites if site.layer in layers]
        self._has_batch_norms |= bool(ends)
        self._reaches_one |= not reached.isdisjoint(ends)
        by_reason = defaultdict(list)
        for step, reason in exact.stops.items():
            by_reason[reason].append(step)
        for reason, steps in by_reason.items():
            self.skip(f"the exact run from {some(steps, 2)} on", reason, "exact-run")
        if exact.unreached:
            self._is_partial = True
            instead = some(dict.fromkeys(term.output for term in exact.terms)) or "nothing"
            reason = f"the exact run stops earlier; judged instead: {instead}"
            self.skip(f"the drift of {some(exact.unreached)}", reason, "outputs")
            stops = [f"at {step}, since {why}" for step, why in exact.stops.items()] or ["earlier"]
            reason = f"the float64 run stops {stops[0]}; name the tensors to judge with --outputs"
            self.not_compared |= dict.fromkeys(exact.unreached, reason)

    @property
    def differs(self) -> bool:
        """Whether the batches so far break any limit but that on the score."""
        return drift_of(self.outputs.values(), None).differs(self.criteria.tolerance)

    def drift(self) -> Drift | None:
        """None if nothing worth judging was reached. `not_compared` then says why."""
        if self.outputs and self._is_partial and self._has_batch_norms and not self._reaches_one:
            self.skip("drift and shares", "the exact run stops before the first batch norm", "exact-run")
        elif self.outputs:
            return replace(drift_of(self.outputs.values(), self.criteria), partial=self._is_partial)
        reasons = (skipped.reason for skipped in self.skipped if skipped.kind == "exact-run")
        self.not_compared = self.not_compared or {ALL_OUTPUTS: next(reasons)}
        return None


@torch.no_grad()
def _wrong_labels(batch: ExactBatch, value: str, runs: Sequence[Mapping[str, Value]], tolerance: float) -> int:
    """Counts the labels of an integer output, in the last of the runs, that no rounding of their scores explains."""
    decision, labels = Decision.behind(batch.program, value, batch.exact), runs[-1][value]
    is_plain = all(step.role == "view" or step.plain_op in _DECIDING for step in decision.steps)
    if (
        len(decision.scores) != 1 or not is_plain or decision.steps[0].role == "view"
    ):  # A cast is undefined out of range.
        return 0
    (scores,) = decision.scores
    if any(term.padding for term in batch.terms if term.value == scores):
        return 0
    exact, values = batch.exact[scores], {**runs[0], scores: batch.exact[scores]}
    expected = decision.labels(values)
    if expected.shape != labels.shape:
        return labels.numel() or expected.numel()
    wrong = labels.to(expected.device) != expected
    seen = [run[scores] for run in runs if scores in run and run[scores].shape == exact.shape]
    if not wrong.any() or any(tensor.isnan().any() for tensor in (exact, *seen)):
        return 0
    error = max((peak((actual - exact).nan_to_num(0)) for actual in seen), default=0.0)
    size = _CLEAR_LEAD * error + tolerance * (peak(exact.nan_to_num(0, 0, 0)) or 1)
    if not math.isfinite(size) or (clear := decision.clear(values, {scores: size})) is None:
        return 0
    count = int((wrong & clear).sum())
    return count if count > _FEW_LABELS * wrong.numel() else 0
