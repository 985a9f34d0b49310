"""The report as SARIF 2.1.0, for code-scanning dashboards."""

import hashlib
import json
import textwrap
from typing import Any
from urllib.parse import quote

from bndiag.records import Finding, ModelReport, Report
from bndiag.reports.identity import in_repository
from bndiag.reports.phrases import title, verdict
from bndiag.support.wording import UniqueNames
from bndiag.version import __version__

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_LONGEST_DESCRIPTION = 1000
"""GitHub shows no more."""


def to_sarif(report: Report) -> str:
    from bndiag.rules import manual_entry  # imports NumPy

    unique = UniqueNames()
    results = [_result(model, finding, unique) for model in report.models for finding in model.findings]
    rules = [
        {
            "id": entry.name,
            "shortDescription": {"text": entry.summary},
            "fullDescription": {"text": textwrap.shorten(entry.why, _LONGEST_DESCRIPTION)},
            "help": {"text": entry.remedy},
        }
        for entry in map(manual_entry, sorted({result["ruleId"] for result in results}))
    ]
    notifications = [
        {"level": level, "message": _message(text), "locations": [_location(model)]}
        for model in report.models
        for level, text in (
            ("error" if model.status in ("error", "failed") else "note", verdict(model)),
            *(("warning", f"skipped {skipped.what}: {skipped.reason}") for skipped in model.skipped),
        )
    ]
    invocation = {
        "executionSuccessful": all(model.status != "error" for model in report.models),
        "toolExecutionNotifications": notifications,
    }
    driver = {"name": "bndiag", "version": __version__, "rules": rules}
    run = {"tool": {"driver": driver}, "invocations": [invocation], "results": results}
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _message(text: str) -> dict[str, str]:
    """Square brackets would make a link."""
    return {"text": text.replace("\\", "\\\\").replace("[", "\\[").replace("]", "\\]")}


def _location(model: ModelReport) -> dict[str, Any]:
    path = in_repository(model.path)
    uri = path.as_uri() if path.is_absolute() else quote(path.as_posix(), errors="backslashreplace")
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": 1}}}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _result(model: ModelReport, finding: Finding, unique: UniqueNames) -> dict[str, Any]:
    """GitHub reads no suppressions, and tells alerts apart by primaryLocationLineHash alone."""
    identity = repr((in_repository(model.path).as_posix(), finding.rule, finding.layer, finding.cause))
    alert = unique.claim(f"{identity} {model.run.precision if model.run else ''}")
    layer = {"logicalLocations": [{"fullyQualifiedName": finding.layer}]} if finding.layer else {}
    return {
        "ruleId": finding.rule,
        "level": "note" if finding.suppressed else finding.severity,
        "message": _message(f"{title(finding)}: {finding.message}. Fix: {finding.remedy}."),
        "locations": [_location(model) | layer],
        "partialFingerprints": {"bndiag/v1": _digest(identity), "primaryLocationLineHash": f"{_digest(alert)}:1"},
        "suppressions": [{"kind": "external", "justification": finding.suppressed}] if finding.suppressed else [],
    }
