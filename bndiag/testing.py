"""A check for test suites."""

from typing import Any

from bndiag.cases.loaders import read_once
from bndiag.commands.gate import run_gate
from bndiag.errors import BndiagError
from bndiag.options.configuration import Configuration
from bndiag.records import Report
from bndiag.reports.text import to_text

__all__ = ["assert_no_drift"]


def assert_no_drift(
    model: Any,
    inputs: Any = None,
    *,
    ref: Any = None,
    actual: Any = None,
    fail_on: str = "error",
    ignore: list[str] | tuple[str, ...] = (),
    strict: bool = False,
    allow_no_batch_norm: bool = False,
    **options: Any,
) -> Report:
    """Raise `AssertionError`, with the diagnosis as its message, unless the model passes `bndiag.gate`.

    No configuration file is read. A drift that could not be measured raises `BndiagError`, as
    does whatever else keeps the check from being made.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line, not this one
    flags = {
        "input": read_once(inputs, options.get("labels")),
        "ref": ref,
        "actual": actual,
        "fail-on": fail_on,
        "ignore": ignore,
        "strict": strict,
    }
    flags = {key: value for key, value in flags.items() if value is not None} | {
        "allow-no-batch-norm": allow_no_batch_norm
    }
    report = run_gate([model], Configuration(), flags, options, update=False)
    if any(model.status == "failed" for model in report.models):
        raise AssertionError(to_text(report))
    for checked in report.models:
        if checked.error or checked.drift is None:
            reasons = "; ".join(skipped.reason for skipped in checked.skipped)
            raise BndiagError(checked.error or f"{checked.path}: the drift could not be measured: {reasons}")
    return report
