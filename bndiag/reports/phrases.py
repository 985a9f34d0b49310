"""The sentences that the formats share."""

import math
from collections import Counter
from collections.abc import Iterator

from bndiag.records import Finding, ModelReport, Report, Trend
from bndiag.wording import count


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
        line = model.status.upper() + made_up + (f" with {found}" if found else "")
    if model.drift is None:
        return f"{line}; drift not measured"
    side = "within" if model.drift.relative_error <= model.run.tolerance else "over"
    limit = f"{model.run.tolerance:.1e}".replace(".0e", "e")
    return f"{line}; {'partial ' * model.drift.partial}drift {model.drift.relative_error:.1e}, {side} {limit}"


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
    if model.drift and model.drift.summary:
        yield "drift", model.drift.summary
    yield from (("skipped", f"{each.what}: {each.reason}") for each in model.skipped)
    yield from (("fails", each) for each in model.failures)
