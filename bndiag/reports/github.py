"""GitHub Actions' workflow commands."""

import re

from bndiag.records import Report
from bndiag.reports.identity import in_repository
from bndiag.reports.phrases import title, verdict
from bndiag.support.wording import printable


def without_commands(text: str) -> str:
    """The runner obeys a line that starts with "::" or holds "##[", and a layer can be named so."""
    return re.sub(r"(?m)^([ \t]*):(?=:)", r"\1\\:", text).replace("##[", "##\\[")


def _command(level: str, path: str, heading: str, message: str) -> str:
    def data(text: str) -> str:
        return printable(text).replace("%", "%25")

    file, heading = (
        data(text).replace(":", "%3A").replace(",", "%2C") for text in (in_repository(path).as_posix(), heading)
    )
    return f"::{level} file={file},title={heading}::{data(message)}\n"


def annotations(report: Report) -> str:
    lines = []
    for model in report.models:
        if model.status in ("failed", "error"):
            lines.append(_command("error", model.path, "bndiag", "; ".join((verdict(model), *model.failures))))
        for alarm in (finding for finding in model.findings if finding.severity != "note"):
            level = "error" if alarm.fails else "notice" if alarm.suppressed else "warning"
            ending = f"Ignored: {alarm.suppressed}" if alarm.suppressed else f"Fix: {alarm.remedy}"
            lines.append(_command(level, model.path, title(alarm), f"{alarm.message}. {ending}"))
    return "".join(lines)
