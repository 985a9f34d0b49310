"""The traces of a float model's batches, added up."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal

import torch

from bndiag.cases.batches import Batch
from bndiag.errors import Unsupported, summarize
from bndiag.explain.rounding.blame import NOT_FINITE, Shares, Weights
from bndiag.explain.rounding.layer_checks import LayerChecks
from bndiag.explain.rounding.local_error import peaks_of
from bndiag.explain.rounding.trace import Trace
from bndiag.judge.exact_batch import ExactBatch, run_exactly
from bndiag.judge.exact_check import ExactCheck
from bndiag.measures.drift import wanted_outputs
from bndiag.measures.error_sums import ErrorSum
from bndiag.options.settings import Settings, rounding_level
from bndiag.records import StepResult
from bndiag.rules.evidence import DEPLOYED_MARGIN, NonFinite
from bndiag.runtimes.program import Program, Target, is_inexact

FLIPPED = "flipped choice"
"""The kind of a step that read an index, mask or quantised level which rounding had changed."""
FAKE_QUANTIZED = "fake quantizer"
_ALWAYS_TRACED = 2**28
"""So many activations are traced, in whole batches. Of ResNet-50, that is eight photos."""
_AS_USUAL = 2
"""A later batch is traced only if it drifts this many times more than any traced one, or once a limit is broken."""

Depth = Literal["shares", "errors", "suspects"]
"""What a scan measures of a drift that is ordinary rounding: each step's share, only its errors, or nothing at all
unless a layer's stored statistics make it suspect."""


class RoundingScan:
    """Explains what the `check` judges. Figures are kept by part: a layer's id, or a step outside all layers.

    `worst_deployed` is the batch that drifts most as deployed, of those that drift far less step by step.
    """

    def __init__(self, check: ExactCheck, target: Target, settings: Settings, depth: Depth) -> None:
        self.check, self.target, self.settings = check, target, settings
        self.checks = LayerChecks(target, settings)
        self.part_of: dict[str, str] = {}
        self.kinds: dict[str, str] = {}
        self.peaks: dict[str, float] = {}
        self.non_finite: NonFinite | None = None
        self.overflowed: set[str] = set()
        self.worst_batch: ExactBatch | None = None
        self.worst_deployed: ExactBatch | None = None
        self.traced_samples = 0
        self._traced_elements, self._traced_drift, self._known_steps = 0, 0.0, set[str]()
        self._deployed_drift, self._spares_blame = 0.0, depth != "shares"
        self._ops: dict[str, str] = {}
        self._last_steps: dict[str, str] = {}
        self._activations, self._inner, self._recomputed = set[str](), set[str](), set[str]()
        self._local: dict[str, ErrorSum] = defaultdict(ErrorSum)
        self._accumulated: dict[str, ErrorSum] = defaultdict(ErrorSum)
        self._weights: Weights = {}
        self._shares: Shares[str] | None = Shares()

    @property
    def precision(self) -> str:
        return self.check.expected.precision.name

    @property
    def rounding_level(self) -> float:
        return min(rounding_level(self.precision), self.check.expected.tolerance)

    def roundoff(self, part: str) -> float:
        """Returns the unit roundoff of the format in which this part computes."""
        expected = self.check.expected
        return expected.formats.get(self._last_steps.get(part, part), expected.precision).unit_roundoff

    def add(self, batch: Batch) -> None:
        """A batch like the traced ones takes one forward pass, where a trace takes two and a backward pass."""
        wanted, explains = wanted_outputs(batch.program, self.settings.outputs), not self.settings.verdict_only
        is_new = self._add_parts(batch.program)
        is_traced = explains and (is_new or self._traced_elements < _ALWAYS_TRACED or self._shows_a_fault(batch))
        exact = self._traced(batch, wanted) if is_traced else run_exactly(batch.program, batch.actual, wanted)
        drift = exact.drift_of(self.check.add(batch, exact))
        if explains and not is_traced and (not exact.drift <= _AS_USUAL * self._traced_drift or self.check.differs):
            self._traced(batch, wanted)
        if exact.terms and (self.worst_batch is None or exact.drift > self.worst_batch.drift):
            self.worst_batch = exact
        if drift > max(DEPLOYED_MARGIN * exact.drift, self.rounding_level, self._deployed_drift):
            self.worst_deployed, self._deployed_drift = exact, drift

    def _shows_a_fault(self, batch: Batch) -> bool:
        """Whether the verdict has failed already, or this batch has a NaN or Inf. If not, its peaks are added."""
        if self.check.differs or not all(map(math.isfinite, (peaks := peaks_of(batch.program, batch.actual)).values())):
            return True
        self._add_peaks(peaks)
        return False

    def _traced(self, batch: Batch, wanted: Mapping[str, str]) -> ExactBatch:
        program, actual, is_fp32 = batch.program, batch.actual, self.precision == "fp32"
        self._spares_blame &= is_fp32
        if self._spares_blame:
            trace, tolerance = Trace(program, actual, wanted, linear=False, blames=False), self.settings.tolerance
            limit = min(self.rounding_level, math.inf if tolerance is None else tolerance / DEPLOYED_MARGIN)
            self._spares_blame = trace.batch.drift <= limit
        if not self._spares_blame:
            trace = Trace(program, actual, wanted, linear=is_fp32)
        self._add_errors(trace)
        if trace.batch.terms and not self._spares_blame:
            self._add_blame(trace)
        self.traced_samples += batch.samples
        self._traced_elements += sum(value.numel() for value in actual.values() if is_inexact(value))
        self._traced_drift = max(self._traced_drift, trace.batch.drift)
        return trace.batch

    def _add_peaks(self, peaks: Mapping[str, float]) -> None:
        for step in (step for step in peaks if step in self._activations):
            part = self.part_of.get(step, step)
            self.peaks[part] = max(peaks[step], self.peaks.get(part, 0))

    def _add_parts(self, program: Program) -> bool:
        """Returns whether the program has steps that no earlier batch has run, as another branch of a module does."""
        if self._known_steps.issuperset(names := {step.name for step in program.steps}):
            return False
        self._known_steps |= names
        self.part_of |= program.part_of
        self._last_steps |= {site.layer: site.steps[-1] for site in program.sites}
        self._inner.update(program.inner_steps)
        self._recomputed |= {step for site in program.sites if not site.folded for step in site.steps}
        arithmetic = {site.layer: "folded batch norm" if site.folded else "frozen batch norm" for site in program.sites}
        others = {
            layer.id: layer.norm.kind.replace("_", " ") for layer in program.layers if not layer.norm.stores_statistics
        }
        for step in (step for step in program.steps if not step.given):
            part, in_layer = self.part_of.get(step.name, step.name), step.name in self._recomputed
            is_arithmetic = part in arithmetic and step.role != "batch norm"
            self._ops[part] = others.get(part) or (arithmetic[part] if is_arithmetic else step.op)
            if step.name in program.fake_quantized:
                self.kinds[part] = FAKE_QUANTIZED
            self.kinds.setdefault(part, "norm" if part in others else "batch norm" if in_layer else step.role)
            # A cast of integer sums is no activation, and neither is a value within a norm.
            if step.role != "view" and not (part in others and step.name in self._inner):
                self._activations.add(step.name)
        return True

    def _add_errors(self, trace: Trace) -> None:
        for step in trace.flipped - self._recomputed - set(trace.program.fake_quantized):
            self.kinds[self.part_of.get(step, step)] = FLIPPED
        for step, total in trace.local.sums.items():
            if step not in self._recomputed:
                self._local[self.part_of.get(step, step)] += total
        for step, total in trace.accumulated.items():
            if step not in self._inner:
                self._accumulated[self.part_of.get(step, step)] += total
        self._add_peaks(trace.local.peaks)
        self.overflowed |= {
            self.part_of.get(step, step) for step, finite in trace.local.non_finite.items() if finite.overflow
        }
        if self.non_finite is None and (found := trace.first_non_finite()):
            part = self.part_of.get(found.part, found.part)
            self.non_finite = NonFinite(part, self._ops[part], found.count, found.overflow, found.exact_peak)

    def _add_blame(self, trace: Trace) -> None:
        if self._shares is None:
            return
        try:
            if self.precision == "fp64":
                raise Unsupported("the exact run is float64 too, so only mpmath's local errors are finer")
            if not math.isfinite(trace.batch.drift):
                raise Unsupported(NOT_FINITE)
            contributions, total = trace.blame(self._weights)
        except torch.OutOfMemoryError:
            raise
        except (Unsupported, NotImplementedError, RuntimeError) as error:
            self.check.skip("shares", summarize(error), "shares")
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
