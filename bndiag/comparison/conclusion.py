"""Joining a comparison's outcomes with the model's own scan, as one report."""

import math
from collections.abc import Sequence
from dataclasses import replace

from bndiag.comparison.outcome import Outcome
from bndiag.evidence import Evidence, Measurements
from bndiag.ranking import model_report
from bndiag.records import SEVERITIES, Drift, ModelReport, StepResult
from bndiag.rules import apply_rules, report_differences, unexplained_drift
from bndiag.wording import count

_ABOUT_THE_DRIFT = ("rounding-noise", "unexplained-drift")


def conclude(path: str, scanned: Evidence, outcomes: Sequence[Outcome], detailed: str | None) -> ModelReport:
    """The first outcome gives the drift. `scanned` is the model against its own exact run."""
    main, own = outcomes[0], scanned.measured
    # Where the exact run agrees with the reference, the model's runtime is at fault, and the scan says why.
    runtime_at_fault = bool(
        main.comparison.role == "reference"
        and main.drift
        and own.drift
        and main.exact_drift is not None
        and math.isfinite(main.exact_drift)
        and not main.drift.relative_error < 2 * main.exact_drift
    )
    measured = _measurements(own, outcomes, runtime_at_fault)
    evidence = replace(scanned, measured=measured)
    causes = [
        finding
        for each in outcomes
        for finding in report_differences(each.differences, replace(evidence, corrected_drift=each.corrected_drift))
    ]
    causes.sort(key=lambda each: SEVERITIES.index(each.severity))
    stated = {(each.rule, part) for outcome in outcomes for each in outcome.differences for part in each.parts}
    findings = [
        each
        for each in apply_rules(evidence if runtime_at_fault else scanned)
        if (each.rule, each.layer) not in stated and (runtime_at_fault or each.rule not in _ABOUT_THE_DRIFT)
    ]
    if runtime_at_fault and evidence.over_tolerance:
        leading = [each for each in findings if each.severity == "error" or each.rule in _ABOUT_THE_DRIFT]
        leading.sort(key=lambda each: (SEVERITIES.index(each.severity), each.layer not in own.suspects))
        causes, findings = leading + causes, [each for each in findings if each not in leading]
    elif evidence.over_tolerance and not causes:
        causes = list(unexplained_drift.check(evidence))
    report = model_report(path, measured, findings, detailed, causes)
    return replace(report, comparisons=tuple(each.comparison for each in outcomes))


def _measurements(own: Measurements, outcomes: Sequence[Outcome], runtime_at_fault: bool) -> Measurements:
    """The scan's, with the drift against the other side, and the shares of that drift."""
    main, drift = outcomes[0], outcomes[0].drift
    if drift and own.drift and runtime_at_fault:
        same = {name: getattr(own.drift, name) for name in ("explained", "shares", "substitutions", "first_non_finite")}
        agrees = f"The model's exact run is within {main.exact_drift:.1e} of the reference."
        drift = replace(
            drift, summary=f"{agrees * (main.comparison.unit == 'tensor')} {own.drift.summary}".strip(), **same
        )
    elif drift:
        differences = [each for each in main.differences if each.share is not None]
        shares = {each.parts[0]: each.share for each in differences if len(each.parts) == 1}
        parts = own.parts or {  # the model's own run is not followed when another runtime is the suspect
            each.id: StepResult(name=each.id, op=each.kind, local_error=None, accumulated_error=None, share=None)
            for each in own.layers
        }
        parts = {name: replace(each, share=shares.get(name)) for name, each in parts.items()}
        own = replace(own, parts=parts, suspects=())
        explained = sum(each.share or 0 for each in differences) if differences else None
        drift = replace(drift, explained=explained, summary=_summary(main, drift))
    run = replace(
        own.run, assumptions=(*own.run.assumptions, *(note for each in outcomes for note in each.assumptions))
    )
    skipped = list(dict.fromkeys([*own.skipped, *(item for each in outcomes for item in each.skipped)]))
    return replace(own, run=run, drift=drift, residuals=main.residuals, skipped=skipped)


def _summary(outcome: Outcome, drift: Drift) -> str:
    mended = sum(bool(each.edits) for each in outcome.differences)
    if mended < 2 or outcome.corrected_drift is None:
        return ""
    return (
        f"With all {count(mended, 'difference')} corrected, the drift falls from {drift.relative_error:.1e} "
        f"to {outcome.corrected_drift:.1e}."
    )
