"""Diagnose the numerical precision of batch-norm layers.

Importing this package is cheap: NumPy, torch and the runtimes load when a function needs them.
"""

from typing import TYPE_CHECKING, Any

from bndiag.errors import BndiagError
from bndiag.records import Finding, ModelReport, Report
from bndiag.reports.json_report import to_json
from bndiag.version import __version__ as __version__

if TYPE_CHECKING:
    from bndiag.api import Backend, compare, fix, gate, probe, recalibrate, scan

__all__ = [
    "Backend",
    "BndiagError",
    "Finding",
    "ModelReport",
    "Report",
    "compare",
    "fix",
    "gate",
    "probe",
    "recalibrate",
    "scan",
    "to_json",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from bndiag import api

    return getattr(api, name)
