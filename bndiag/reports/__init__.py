"""A report as text, one function per format. Nothing is decided here."""

from collections.abc import Callable
from pathlib import Path

from bndiag.errors import BndiagError
from bndiag.records import Report
from bndiag.reports.json_report import to_json

FORMATS: dict[str, Callable[[Report], str]] = {"json": to_json}
_EXTENSIONS = {".json": "json"}


def format_for(path: Path) -> str:
    """The format that a report file's extension asks for."""
    if path.suffix.lower() not in _EXTENSIONS:
        raise BndiagError(f"--report {path}: the extension must be one of {', '.join(_EXTENSIONS)}")
    return _EXTENSIONS[path.suffix.lower()]
