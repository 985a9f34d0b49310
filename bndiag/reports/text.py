"""The report as plain text, for an assertion's message or a log."""

from bndiag.records import Finding, ModelReport, Report
from bndiag.reports.phrases import context, title, verdict
from bndiag.support.wording import printable


def finding_lines(finding: Finding) -> list[str]:
    last = f"  ignored: {finding.suppressed}" if finding.suppressed else f"  fix: {finding.remedy}"
    return [f"{finding.severity} {title(finding)}", f"  {finding.message}", last]


def model_text(model: ModelReport) -> str:
    lines = [f"{model.path}: {verdict(model)}"]
    lines += [line for finding in model.findings if finding.severity != "note" for line in finding_lines(finding)]
    lines += [f"{label}: {content}" for label, content in context(model)]
    return "".join(printable(line) + "\n" for line in lines)


def to_text(report: Report) -> str:
    return "\n".join(model_text(model) for model in report.models)
