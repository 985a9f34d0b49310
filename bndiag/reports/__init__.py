"""A report as text, one function per format. Nothing is decided here."""

import re
from collections.abc import Callable
from pathlib import Path

from bndiag.errors import BndiagError
from bndiag.records import Report
from bndiag.reports.csv_report import to_csv
from bndiag.reports.html_report import to_html
from bndiag.reports.json_report import to_json
from bndiag.reports.junit import to_junit
from bndiag.reports.markdown import to_markdown
from bndiag.reports.netron import to_netron
from bndiag.reports.sarif import to_sarif
from bndiag.reports.text import to_text
from bndiag.support.wording import decode

FORMATS: dict[str, Callable[[Report], str]] = {
    "json": to_json,
    "junit": to_junit,
    "sarif": to_sarif,
    "markdown": to_markdown,
    "html": to_html,
    "csv": to_csv,
    "text": to_text,
    "netron": to_netron,
}
_EXTENSIONS = {
    ".html": "html",
    ".json": "json",
    ".xml": "junit",
    ".sarif": "sarif",
    ".md": "markdown",
    ".csv": "csv",
    ".txt": "text",
}


_OPENINGS = {
    "json": r'\{\s*"schema_version": \d+,\s*"command":',
    "netron": r'\{\s*"signature": "netron:attachment",\s*"producer": "bndiag"',
    "junit": r'<\?xml[^>]*>\s*<testsuites name="bndiag ',
    "sarif": r'\{[^[]*"runs": \[\s*\{\s*"tool": \{\s*"driver": \{\s*"name": "bndiag"',
    "markdown": r"## bndiag \w+: ",
    "html": r"(?s)<!DOCTYPE html>.*<title>bndiag \w+: ",
    "csv": r"model,status,record,drift,layer,rule,|name,backend,device,dtype,layout,rank,mode,direction,"
    r"|checkpoint,step,layer,min_variance,dead_channels,",
    "text": r".*: (COULD NOT BE CHECKED[:;] |(PASSED|FAILED|no errors in|no BN layers|[\d,]+ (error|warning)).*[:;] "
    r".*\n(error |warning |[a-z]+: ))",
}
"""How each format begins, in earlier releases too."""
_OPENING_BYTES = 4096


def is_report(path: Path) -> bool:
    """Whether bndiag wrote this file as a report."""
    with path.open("rb") as file:
        head = decode(file.read(_OPENING_BYTES)).lstrip()
    return any(re.match(opening, head) for opening in _OPENINGS.values())


def format_for(path: Path) -> str:
    """The format that a report file's extension asks for."""
    for name in (name for name in ("sarif", "netron") if path.name.lower().endswith(f".{name}.json")):
        return name
    if path.suffix.lower() not in _EXTENSIONS:
        raise BndiagError(f"--report {path}: the extension must be one of {', '.join(_EXTENSIONS)}")
    return _EXTENSIONS[path.suffix.lower()]
