"""The report as plain text, for an assertion's message or a log."""

from bndiag.records import Finding, ModelReport, Report
from bndiag.reports.phrases import context, step_rows, title, verdict
from bndiag.support.wording import printable

_MOST_STEPS = 8


def finding_lines(finding: Finding) -> list[str]:
    last = f"  ignored: {finding.suppressed}" if finding.suppressed else f"  fix: {finding.remedy}"
    rows = step_rows(finding, _MOST_STEPS)
    width = max((len(own) for own, _ in rows), default=0)
    steps = [f"    {own:{width}} | {other}".rstrip() for own, other in rows]
    return [f"{finding.severity} {title(finding)}", f"  {finding.message}", *steps, last]


def model_text(model: ModelReport) -> str:
    lines = [f"{model.path}: {verdict(model)}"]
    lines += [line for finding in model.findings if finding.severity != "note" for line in finding_lines(finding)]
    lines += [f"{label}: {content}" for label, content in context(model)]
    return "".join(printable(line) + "\n" for line in lines)


def to_text(report: Report) -> str:
    return "\n".join(model_text(model) for model in report.models)
