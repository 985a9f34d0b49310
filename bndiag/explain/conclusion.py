"""Joining a comparison's outcomes with the model's own scan, as one report."""

import math
from collections.abc import Sequence
from dataclasses import replace

from bndiag.explain.outcome import Outcome
from bndiag.explain.weights.pairing import pair_layers
from bndiag.graph.model import SAME_EPSILON, Layer
from bndiag.measures.output_sums import with_outputs
from bndiag.options.settings import DEFAULT_TOLERANCES, INT8, rounding_level
from bndiag.records import SEVERITIES, Drift, Finding, ModelReport, StepResult
from bndiag.rules import apply_rules, report_differences, unexplained_drift
from bndiag.rules.evidence import Difference, Evidence, Measurements
from bndiag.rules.ranking import model_report
from bndiag.support.wording import count

_ABOUT_THE_DRIFT = ("rounding-noise", "unexplained-drift")
_NARROW = ("tf32", "fp16", "bf16")
_LIKE_ROUNDING = ("unexplained-drift", "parameter-mismatch", "fold-mismatch", "weight-mismatch", "graph-mismatch")
_CHANGE_WHAT_NORMS_SEE = {"weight-mismatch", "weight-layout", "graph-mismatch", "activation-mismatch", "input-mismatch"}
_OF_THE_SCAN = ("explained", "shares", "substitutions", "first_non_finite", "reruns")
_MOST_OF_IT = 1 / 2
"""A runtime is blamed where its own drift is at least this fraction of the drift against the other side."""


def conclude(path: str, scanned: Evidence, outcomes: Sequence[Outcome], detailed: str | None) -> ModelReport:
    """The first outcome gives the drift. `scanned` is the model against its own exact run."""
    main, own = outcomes[0], scanned.measured
    runtime_at_fault = _runtime_is_at_fault(main, scanned)
    measured = _measurements(own, outcomes, runtime_at_fault)
    evidence = replace(scanned, measured=measured)
    causes = [
        _beside_rounding(finding, difference, evidence)
        for side in outcomes
        for finding, difference in zip(
            report_differences(side.differences, replace(evidence, corrected_drift=side.corrected_drift)),
            side.differences,
            strict=True,
        )
    ]
    causes.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    findings = [
        beside(finding, causes, outcomes, measured.layers)
        for finding in apply_rules(replace(evidence if runtime_at_fault else scanned, earlier=causes))
        if not _is_stated(finding, outcomes) and (runtime_at_fault or finding.rule not in _ABOUT_THE_DRIFT)
    ]
    if runtime_at_fault and evidence.over_tolerance:
        leading = [finding for finding in findings if finding.severity == "error" or finding.rule in _ABOUT_THE_DRIFT]
        leading.sort(key=lambda finding: (SEVERITIES.index(finding.severity), finding.layer not in own.suspects))
        causes, findings = leading + causes, [finding for finding in findings if finding not in leading]
    elif evidence.over_tolerance and not any(finding.severity == "error" for finding in (*causes, *findings)):
        causes = [*_last_resort(main, replace(evidence, earlier=causes)), *causes]
    report = model_report(path, measured, findings, detailed, causes)
    return replace(report, comparisons=tuple(outcome.comparison for outcome in outcomes))


def _beside_rounding(finding: Finding, difference: Difference, evidence: Evidence) -> Finding:
    """A narrow format's tolerance is wide. Far below it, rounding can mimic a difference; near it, it cannot."""
    precision, effect = evidence.measured.run.precision, difference.effect
    if evidence.over_tolerance or precision not in _NARROW or effect is None or finding.rule not in _LIKE_ROUNDING:
        return finding
    if effect < rounding_level(precision):
        return replace(finding, severity="note")
    return replace(finding, severity="error") if (difference.residual or 0) > DEFAULT_TOLERANCES[precision] else finding


def _runtime_is_at_fault(main: Outcome, scanned: Evidence) -> bool:
    """Whether the exact run agrees with the reference, so that the scan says why the actual one does not."""
    own = scanned.measured.drift
    if main.verdict.compared == "weights":
        return scanned.over_tolerance
    if main.comparison.role != "reference" or not (main.verdict.drift and own) or main.exact_drift is None:
        return False
    drift = main.verdict.drift.relative_error
    if any(output.mismatch for output in main.verdict.drift.outputs) or any(
        difference.rule == "output-mismatch" for difference in main.differences
    ):
        return False
    return (
        math.isfinite(main.exact_drift)
        and not drift < 2 * main.exact_drift
        and not own.relative_error < _MOST_OF_IT * drift
    )


def _is_stated(finding: Finding, outcomes: Sequence[Outcome]) -> bool:
    differences = (difference for outcome in outcomes for difference in outcome.differences)
    stated = {part for difference in differences if difference.rule == finding.rule for part in difference.parts}
    return stated.issuperset(finding.steps or [finding.layer])


def beside(
    finding: Finding, causes: Sequence[Finding], outcomes: Sequence[Outcome], layers: Sequence[Layer]
) -> Finding:
    """Lowers a finding of the scan to a note if the comparison has confirmed a cause in the same layer."""
    if finding.rule == "no-batch-norm":  # With another side to check it against, a folded model is no surprise.
        return replace(finding, severity="note")
    confirmed = {cause.rule for cause in causes if cause.severity == "error"}
    if finding.rule == "stale-statistics" and confirmed & _CHANGE_WHAT_NORMS_SEE:
        return replace(finding, severity="note")
    is_odd = (finding.rule, finding.severity) == ("epsilon-mismatch", "warning")
    if is_odd and any(_has_its_epsilon(outcomes[0], layer) for layer in layers if layer.id == finding.layer):
        return replace(finding, severity="note")  # It is unlike the other layers', but the reference's is so too.
    for outcome in outcomes:
        corrected = outcome.corrected_drift is None or math.isfinite(outcome.corrected_drift)
        for difference in (
            found for found in outcome.differences if found.side == "reference" and found.rule in confirmed
        ):
            if finding.severity == "error" and finding.layer in difference.edits and corrected:
                return replace(finding, severity="note")
    return finding


def _has_its_epsilon(outcome: Outcome, layer: Layer) -> bool:
    """Whether a reference shows that: by outputs that agree to float32's rounding, or by a layer that is the same."""
    left, other = outcome.corrected_drift, outcome.correspondence and outcome.correspondence.reference.model
    pairs = pair_layers([layer], [own for own in other.layers if own.has_epsilon], {}) if other else []
    is_stated = any(math.isclose(pair.other.epsilon, layer.epsilon, rel_tol=SAME_EPSILON) for pair in pairs)
    return outcome.verdict.role == "reference" and (is_stated or (left is not None and left <= rounding_level("fp32")))


def _last_resort(main: Outcome, evidence: Evidence) -> list[Finding]:
    """Returns the findings for a drift over tolerance that no error accounts for."""
    drift = evidence.measured.drift
    if drift is None or main.reference_drift < _MOST_OF_IT * drift.relative_error:
        return list(unexplained_drift.check(evidence))
    how = f"the reference's own run is {main.reference_drift:.1e} from its float64 run"
    if main.exact_drift is not None:
        how += f", and the two models' float64 runs are {main.exact_drift:.1e} apart"
    difference = Difference(rule="unexplained-drift", cause="reference-runtime", side="reference", how=how)
    return report_differences([difference], evidence)


def _measurements(own: Measurements, outcomes: Sequence[Outcome], runtime_at_fault: bool) -> Measurements:
    """Returns the scan's measurements, with the drift against the other side and the shares of that drift."""
    main, drift = outcomes[0], outcomes[0].verdict.drift
    not_compared = {name: reason for outcome in outcomes for name, reason in outcome.verdict.not_compared.items()}
    for other in (outcome.verdict.drift for outcome in outcomes[1:] if outcome.verdict.drift):
        differing = [replace(output, name=f"{output.name} against {other.against}") for output in other.outputs]
        drift = with_outputs(drift, [out for out in differing if out.differs(own.run.tolerance)]) if drift else other
    if main.verdict.compared == "weights":
        # The model's own drift says nothing of the reference, so it is shown only if it fails anyway.
        drift, not_compared = own.drift if runtime_at_fault else None, {**own.not_compared, **not_compared}
    elif drift and own.drift and runtime_at_fault:
        same = {name: getattr(own.drift, name) for name in _OF_THE_SCAN}
        summary = f"The model's exact run is within {main.exact_drift:.1e} of the reference."
        summary += f" Against that run: {own.drift.summary}" if own.drift.summary else ""
        drift = replace(drift, summary=summary, **same)
    if not runtime_at_fault:
        differences = [difference for difference in main.differences if difference.share is not None]
        shares = {difference.parts[0]: difference.share for difference in differences if len(difference.parts) == 1}
        parts = own.parts or {  # The model's own run is not followed when another runtime is the suspect.
            layer.id: StepResult(name=layer.id, op=layer.kind, local_error=None, accumulated_error=None, share=None)
            for layer in (own.layers if drift else ())
        }
        own = replace(
            own, parts={name: replace(result, share=shares.get(name)) for name, result in parts.items()}, suspects=()
        )
        drift = drift and replace(drift, reruns=own.drift.reruns if own.drift else ())
        explained = sum(difference.share or 0 for difference in differences) if differences else None
        drift = drift and replace(drift, explained=explained, summary=_summary(main, drift))
    notes = (note for outcome in outcomes for note in outcome.assumptions)
    judged = max(filter(None, (side.verdict.run for side in outcomes)), key=lambda run: run.tolerance, default=own.run)
    run = replace(own.run, assumptions=tuple(dict.fromkeys((*own.run.assumptions, *judged.assumptions, *notes))))
    if run.precision != INT8:  # The tolerance is the verdict's, whatever became of the scan.
        run = replace(run, precision=judged.precision, tolerance=judged.tolerance)
    run = replace(run, cases=judged.cases or run.cases)
    # That the exact run does not reach an output no longer matters once the other side has it.
    kept = [skipped for skipped in own.skipped if skipped.kind != "outputs" or main.verdict.compared == "weights"]
    skipped = list(dict.fromkeys([*kept, *(item for outcome in outcomes for item in outcome.skipped)]))
    return replace(
        own,
        run=run,
        drift=drift,
        residuals=main.residuals,
        skipped=skipped,
        compared=main.verdict.compared,
        not_compared=not_compared,
    )


def _summary(outcome: Outcome, drift: Drift) -> str:
    corrected = sum(
        bool(difference.edits or difference.rewrites or difference.grafts) or difference.leftover is not None
        for difference in outcome.differences
    )
    left = outcome.corrected_drift
    if corrected < 2 or left is None or not math.isfinite(left):
        return ""
    start = f"With all {count(corrected, 'difference')} corrected, the drift from {drift.against}"
    if left >= _MOST_OF_IT * drift.relative_error:
        return f"{start} is still {left:.1e}, so they are not its main cause."
    return f"{start} falls from {drift.relative_error:.1e} to {left:.1e}."
