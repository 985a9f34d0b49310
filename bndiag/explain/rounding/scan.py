"""The traces of a float model's batches, added up."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby

import torch

from bndiag.cases.batches import Batch
from bndiag.cases.starting import Started
from bndiag.errors import CannotRun, Unsupported, not_deployable, summarize
from bndiag.exact.exact_run import borrowed
from bndiag.exact.rounding import Expectation, expectation
from bndiag.explain.rounding.attribution import NOT_FINITE, Shares, Weights
from bndiag.explain.rounding.substitution import JudgedBatch
from bndiag.explain.rounding.trace import Trace
from bndiag.explain.scanning import Scan
from bndiag.judge.ties import Decision
from bndiag.judge.verdict import tolerance_of
from bndiag.measures.criteria import Criteria
from bndiag.measures.drift import unreadable_outputs, wanted_outputs
from bndiag.measures.error_sums import ErrorSum, peak
from bndiag.measures.output_sums import OutputSums, Rows
from bndiag.numerics.formats import FORMATS
from bndiag.options.settings import DEFAULT_TOLERANCES, Settings, rounding_level
from bndiag.records import SkipKind, Skipped, StepResult
from bndiag.rules.evidence import DEPLOYED_MARGIN, NonFinite
from bndiag.runtimes.program import Program, Value, is_inexact
from bndiag.support.wording import some

FLIPPED = "flipped choice"
"""The kind of a step that read an index, mask or quantised level which rounding had changed."""
FAKE_QUANTIZED = "fake quantizer"
_DECIDING = (
    "argmax", "argmin", "max", "min", "greater", "greaterorequal", "less", "lessorequal", "gt", "ge", "lt", "le",
)  # fmt: skip
"""Operators that turn scores into labels, each label by itself."""
_CLEAR_LEAD = 16
"""A label is clear if it survives noise of this multiple of its scores' largest error."""
_FEW_LABELS = 0.01
"""Among very many near ties a few pass for clear, so this fraction of wrong labels is ignored."""


class RoundingScan(Scan):
    """Figures are kept by part: a layer's id, or the name of a step outside all layers.

    The first batch settles what is `expected` of the model's precision. `worst_deployed` is the batch that drifts
    most as deployed, of those that drift far less step by step. Without `blames_rounding`, a drift that is ordinary
    rounding is not split into shares.
    """

    shape_mismatch = "its shape is {} as deployed and {} step by step"

    def __init__(self, started: Started, settings: Settings, blames_rounding: bool) -> None:
        self.settings = settings
        self.begin(started)
        self._asked = FORMATS[self.target.precision]
        self.expected = Expectation(self._asked, DEFAULT_TOLERANCES[self.target.precision])
        self.part_of: dict[str, str] = {}
        self.kinds: dict[str, str] = {}
        self.peaks: dict[str, float] = {}
        self.non_finite: NonFinite | None = None
        self.overflowed: set[str] = set()
        self.partial = False
        self.skipped: dict[Skipped, None] = {}
        self.worst_batch: JudgedBatch | None = None
        self.worst_deployed: JudgedBatch | None = None
        self._deployed_drift, self._spares_blame = 0.0, not blames_rounding
        self._ops: dict[str, str] = {}
        self._last_steps: dict[str, str] = {}
        self._local: dict[str, ErrorSum] = defaultdict(ErrorSum)
        self._accumulated: dict[str, ErrorSum] = defaultdict(ErrorSum)
        self._weights: Weights = {}
        self._shares: Shares[str] | None = Shares()

    @property
    def precision(self) -> str:
        return self.expected.precision.name

    @property
    def rounding_level(self) -> float:
        return min(rounding_level(self.precision), self.expected.tolerance)

    def roundoff(self, part: str) -> float:
        """Returns the unit roundoff of the format in which this part computes."""
        return self.expected.formats.get(self._last_steps.get(part, part), self.expected.precision).unit_roundoff

    def skip(self, what: str, reason: str, kind: SkipKind) -> None:
        self.skipped[Skipped(what, reason, kind)] = None

    def add(self, run: Batch) -> Trace:
        program, actual = run.program, run.actual
        wanted = wanted_outputs(program, self.settings.outputs)
        if not self._ops:
            self.expected = expectation(program, actual, self._asked, self.settings.outputs)
            tolerance = tolerance_of(self.expected, self.target, self.settings)
            self.criteria = Criteria.of(self.expected.name, tolerance, self.settings, self.started.feed)
        trace, blames = self._traced(program, actual, wanted)
        self._add_steps(trace)
        self._add_stops(trace)
        self.not_compared |= {} if self.settings.outputs else unreadable_outputs(program.unreadable)
        if not trace.terms:
            reason = "the exact run reaches no float output; name a tensor with --outputs"
            self.skip("drift and shares", reason, "exact-run")
            return trace
        self._add_outputs("traced", trace, actual, run)
        if blames:
            self._add_blame(trace)  # This comes first, since it frees what the backward pass needed.
        try:
            deployed = program.deployed([term.value for term in trace.terms])
        except CannotRun as error:
            deployed = {}
            self.skip("the drift as deployed", str(error), "deployed")
            self.not_compared |= dict.fromkeys(wanted, not_deployable(error))
        self._add_outputs("deployed", trace, deployed, run)
        given = {name: value for step in trace.steps for name, value in borrowed(step, actual).items()}
        batch = JudgedBatch(program, trace.steps, trace.terms, trace.exact, given, trace.drift)
        self._add_labels(batch, wanted, [actual, deployed] if deployed else [actual])
        if self.worst_batch is None or batch.drift > self.worst_batch.drift:
            self.worst_batch = batch
        drift = batch.drift_of(deployed)
        if drift > max(DEPLOYED_MARGIN * batch.drift, self.rounding_level, self._deployed_drift):
            self.worst_deployed, self._deployed_drift = batch, drift
        return trace

    def _traced(self, program: Program, actual: Mapping[str, Value], wanted: Mapping[str, str]) -> tuple[Trace, bool]:
        """Also returns whether the trace can give shares. They are spared for a drift that is too small to matter."""
        is_fp32 = self.precision == "fp32"
        if self.settings.verdict_only:
            return Trace(program, actual, wanted, linear=False, blames=False), False
        if is_fp32 and self._spares_blame:
            trace, tolerance = Trace(program, actual, wanted, linear=False, blames=False), self.settings.tolerance
            if trace.drift <= min(self.rounding_level, math.inf if tolerance is None else tolerance / DEPLOYED_MARGIN):
                return trace, False
            self._spares_blame = False
        return Trace(program, actual, wanted, is_fp32), True

    def _add_labels(self, batch: JudgedBatch, wanted: Mapping[str, str], runs: Sequence[Mapping[str, Value]]) -> None:
        """The scores that stand in for an integer output can be sound where the deployed output is not."""
        for name, value in wanted.items():
            labels = runs[-1].get(value)
            if not isinstance(labels, torch.Tensor) or is_inexact(labels):
                continue
            with suppress(Unsupported):
                if wrong := wrong_labels(batch, value, runs, self.expected.tolerance):
                    mismatch = f"in one batch, {wrong:,} of its {labels.numel():,} values do not follow from its scores"
                    self.outputs.setdefault(name, OutputSums(name, None, mismatch=mismatch))

    def _add_outputs(self, run: str, trace: Trace, actual: Mapping[str, Value], batch: Batch) -> None:
        for (label, value), group in groupby(trace.terms, lambda term: (term.output, term.value)):
            if value in actual:
                terms = list(group)
                self.outputs.setdefault(label, OutputSums(label, self.criteria, terms[0].activation))
                metrics, rows = {term.kind: term.metric for term in terms}, Rows.of(batch, terms[0].padding)
                self._add_output(label, run, actual[value], trace.exact[value], metrics, rows)

    def _add_steps(self, trace: Trace) -> None:
        program = trace.program
        self.part_of |= {step: site.layer for site in program.sites for step in site.steps}
        self._last_steps |= {site.layer: site.steps[-1] for site in program.sites}
        inner = {step for site in program.sites for step in site.steps[:-1]}
        recomputed = {step for site in program.sites if not site.folded for step in site.steps}
        arithmetic = {site.layer: "folded batch norm" if site.folded else "frozen batch norm" for site in program.sites}
        others = {
            layer.id: layer.norm.kind.replace("_", " ") for layer in program.layers if not layer.norm.stores_statistics
        }
        for step in program.steps:
            if step.given:
                continue
            part, in_layer = self.part_of.get(step.name, step.name), step.name in recomputed
            is_arithmetic = part in arithmetic and step.role != "batch norm"
            self._ops[part] = others.get(part) or (arithmetic[part] if is_arithmetic else step.op)
            if step.name in program.fake_quantized:
                self.kinds[part] = FAKE_QUANTIZED
            elif step.name in trace.flipped and not in_layer:
                self.kinds[part] = FLIPPED
            self.kinds.setdefault(part, "norm" if part in others else "batch norm" if in_layer else step.role)
            is_within = part in others and step.name in inner
            # A cast of integer sums is no activation.
            if step.name in trace.local.peaks and step.role != "view" and not is_within:
                self.peaks[part] = max(trace.local.peaks[step.name], self.peaks.get(part, 0))
            if step.name in trace.local.sums and not in_layer:
                self._local[part] += trace.local.sums[step.name]
            if step.name in trace.accumulated and step.name not in inner:
                self._accumulated[part] += trace.accumulated[step.name]
        self.overflowed |= {
            self.part_of.get(step, step) for step, finite in trace.local.non_finite.items() if finite.overflow
        }
        if self.non_finite is None and (found := trace.first_non_finite()):
            part = self.part_of.get(found.part, found.part)
            self.non_finite = NonFinite(part, self._ops[part], found.count, found.overflow, found.exact_peak)

    def _add_stops(self, trace: Trace) -> None:
        by_reason = defaultdict(list)
        for step, reason in trace.local.stops.items():
            by_reason[reason].append(step)
        for reason, steps in by_reason.items():
            self.skip(f"the exact run from {some(steps, 2)} on", reason, "exact-run")
        if trace.unreached:
            self.partial = True
            instead = some(dict.fromkeys(term.output for term in trace.terms)) or "nothing"
            reason = f"the exact run stops earlier; judged instead: {instead}"
            self.skip(f"the drift of {some(trace.unreached)}", reason, "outputs")
            stops = [f"at {step}, since {why}" for step, why in trace.local.stops.items()] or ["earlier"]
            reason = f"the float64 run stops {stops[0]}; name the tensors to judge with --outputs"
            self.not_compared |= dict.fromkeys(trace.unreached, reason)

    def _add_blame(self, trace: Trace) -> None:
        if self._shares is None:
            return
        try:
            if self.precision == "fp64":
                raise Unsupported("the exact run is float64 too, so only mpmath's local errors are finer")
            if not math.isfinite(trace.drift):
                raise Unsupported(NOT_FINITE)
            contributions, total = trace.blame(self._weights)
        except torch.OutOfMemoryError:
            raise
        except (Unsupported, NotImplementedError, RuntimeError) as error:
            self.skip("shares", summarize(error), "shares")
            self._shares = None
            return
        self._shares.add(((self.part_of.get(step, step), amount) for step, amount in contributions.items()), total)

    def parts(self) -> dict[str, StepResult]:
        """The parts are in running order. A layer's local error is the recomputed one, which mpmath has checked."""
        local = {part: total.relative_error for part, total in self._local.items()}
        local |= {part: result.residuals.relative_error for part, result in self.checks.recomputed.items()}
        shares = (
            {part: self._shares.share(part) for part in self._accumulated}
            if self._shares and self._shares.total
            else {}
        )
        return {
            part: StepResult(
                name=part,
                op=op,
                local_error=local.get(part),
                accumulated_error=self._accumulated[part].relative_error if part in self._accumulated else None,
                share=shares.get(part),
            )
            for part, op in self._ops.items()
        }


@torch.no_grad()
def wrong_labels(batch: JudgedBatch, value: str, runs: Sequence[Mapping[str, Value]], tolerance: float) -> int:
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
