"""The report as JUnit XML: a suite for each model, and in it a case for the verdict, each finding and each skip."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from bndiag.records import ModelReport, Report
from bndiag.reports.identity import run_names
from bndiag.reports.phrases import title, verdict
from bndiag.reports.text import finding_lines, model_text
from bndiag.support.wording import UniqueNames, printable

_COUNTED_TAGS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def to_junit(report: Report) -> str:
    root = Element("testsuites", name=f"bndiag {report.command}")
    root.extend(map(_suite, report.models, run_names(report)))
    for element in (root, *root):
        for attribute, tag in _COUNTED_TAGS.items():
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + tostring(root, "us-ascii").decode() + "\n"


def _suite(model: ModelReport, run_name: str) -> Element:
    """GitLab keeps one case of each name."""
    path, names = printable(run_name), UniqueNames()
    suite = Element("testsuite", name=path)

    def case(name: str, tag: str, message: str, details: str) -> None:
        outcome = SubElement(SubElement(suite, "testcase", classname=path, name=names.claim(printable(name))), tag)
        outcome.text = details
        if tag != "system-out":
            outcome.set("message", printable(message))

    tag = {"failed": "failure", "error": "error"}.get(model.status, "system-out")
    case("verdict", tag, verdict(model), model_text(model))
    for alarm in (finding for finding in model.findings if finding.severity != "note"):
        tag = "failure" if alarm.fails else "skipped" if alarm.suppressed else "system-out"
        message = f"ignored: {alarm.suppressed}" if alarm.suppressed else alarm.message
        case(title(alarm), tag, message, "\n".join(map(printable, finding_lines(alarm))))
    for skipped in model.skipped:
        case(skipped.what, "skipped", skipped.reason, "")
    return suite
