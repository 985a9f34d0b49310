"""The sentences that the formats share."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath

from bndiag.records import Finding, ModelReport, Repair, Report, Trend
from bndiag.support.wording import count, some


def figure(value: float | None) -> str:
    return "-" if value is None else "0" if value == 0 else f"{value:.1e}"


def ulps(value: float | None) -> str:
    return (
        "-" if value is None else f"{value:.1f}" if value < 100 else f"{value:.0f}" if value < 1e5 else f"{value:.0e}"
    )


def percent(share: float | None) -> str:
    return "-" if share is None else f"{round(share * 100):d}%" if math.isfinite(share) else str(share)


def verdict(model: ModelReport) -> str:
    """One line, without the model's name."""
    if model.run is None:
        return f"COULD NOT BE CHECKED: {model.error}"
    severities = Counter(each.severity for each in model.findings if not each.suppressed)
    found = ", ".join(count(severities[each], each) for each in ("error", "warning") if severities[each])  # type: ignore[index]
    layers = len(model.layers) + len(model.layers_without_statistics)
    if model.status == "reported":
        line = f"{found or 'no errors'} in {count(layers, 'BN layer')}" if layers else "no BN layers to check"
    else:
        made_up = " on made-up inputs" * (model.run.input_source in ("random", "statistics"))
        status = "COULD NOT BE CHECKED" if model.status == "error" else model.status.upper()
        line = status + made_up * (model.status != "error") + (f" with {found}" if found else "")
    parts = [line, _evidence(model, model.run.tolerance)]
    changed = any((each.rule, each.cause) == ("baseline-change", "outputs") for each in model.findings)
    if changed and model.coverage and (moved := model.coverage.baseline_drift):
        parts.insert(
            1,
            f"outputs {figure(moved)} from the baseline's"
            if math.isfinite(moved)
            else "other outputs than the baseline's",
        )
    if model.status != "reported" and model.coverage and model.coverage.not_compared:
        parts.append(f"{some(model.coverage.not_compared, 2)} not compared")
    if any(each.kind == "baseline" for each in model.skipped):
        parts.append("not fully compared with the baseline")
    return "; ".join(parts + (unproved(model.repair) if model.repair else []))


def unproved(repair: Repair) -> list[str]:
    return [f"not proved: {', '.join(repair.not_proved)}"] if repair.not_proved else []


def _evidence(model: ModelReport, tolerance: float) -> str:
    """What was compared with what, and how that came out."""
    drift, coverage = model.drift, model.coverage
    if drift is None and coverage and coverage.compared == "weights":
        agree = model.status != "error" and not any(each.cause and each.severity == "error" for each in model.findings)
        return "weights match; outputs not compared" if agree else "only weights compared"
    if drift is None:
        judged = model.status in ("passed", "failed") and not (coverage and coverage.not_compared)
        return "statistics checked; outputs not compared" if judged else "drift not measured"
    against = short_name(drift.against)
    if unequal := next((each for each in drift.outputs if each.mismatch), None):
        return f"the output {unequal.name} differs from {against}: {unequal.mismatch}"
    side = "over" if drift.differs(tolerance) else "within"
    limit = f"{tolerance:.1e}".replace(".0e", "e") if tolerance else "0"
    found = f"drift {drift.relative_error:.1e} from {against}, {side} {limit}"
    if coverage and coverage.compared == "inner-tensors":
        return f"compared only as far as {some((each.name for each in drift.outputs), 2)}: {found}"
    return "partial " * drift.partial + found


def short_name(against: str) -> str:
    """A file's name alone; the report has its whole path elsewhere."""
    return PurePath(against).name or against


def gravity(model: ModelReport) -> str:
    """For the verdict's colour: "error", "warning" or "fine"."""
    severities = {each.severity for each in model.findings if not each.suppressed}
    if "error" in severities or model.status in ("failed", "error"):
        return "error"
    return "warning" if "warning" in severities else "fine"


def trend_verdict(trend: Trend) -> str:
    collapsed = sum(each.first_collapse is not None for each in trend.layers)
    broken = sum(each.first_non_finite is not None for each in trend.layers)
    found = f"{collapsed} of {count(len(trend.layers), 'BN layer')} collapsed, {broken} went NaN or Inf"
    return f"{count(len(trend.paths), 'checkpoint')}: {found}"


def tally(report: Report) -> str:
    statuses = Counter(each.status for each in report.models)
    words = {"reported": "reported", "passed": "passed", "failed": "failed", "error": "could not be checked"}
    parts = (f"{statuses[status]} {word}" for status, word in words.items() if statuses[status])  # type: ignore[index]
    return f"{count(len(report.models), 'model')}: {', '.join(parts)}"


def title(finding: Finding) -> str:
    return finding.rule + (f" at {finding.layer}" if finding.layer else "")


def since_baseline(drift: float) -> str:
    return (
        f"the float64 outputs are {figure(drift)} from the baseline's"
        if drift
        else "the outputs are as in the baseline"
    )


def context(model: ModelReport) -> Iterator[tuple[str, str]]:
    """Labelled lines on what ran, what was assumed and what was skipped."""
    if run := model.run:
        if run.backend:
            yield "ran", f"{run.backend} on {run.device} in {'simulated ' * run.simulated}{run.precision}"
        if run.inputs:
            yield "inputs", run.inputs
        for each in model.comparisons:
            total = count(len(each.pairs) + len(each.unmatched), each.unit)
            yield each.role, f"{each.path}: {len(each.pairs):,} of {total} matched"
        yield from (("assumed", each) for each in run.assumptions)
    if model.repair:
        yield from (("changed", f"{each.layer}: {each.description}") for each in model.repair.changes)
        yield from (("source", each) for each in model.repair.source_changes)
    if model.coverage and model.coverage.baseline_drift is not None:
        yield "baseline", since_baseline(model.coverage.baseline_drift)
    if model.drift and model.drift.summary:
        yield "drift", model.drift.summary
    yield from (("skipped", f"{each.what}: {each.reason}") for each in model.skipped)
    yield from (("fails", each) for each in model.failures)
