"""The rules: evidence in, findings out.

A rule is a module with a permanent `NAME` and its manual entry as its docstring. Its function
`check` judges one model, and its function `report` words a difference that a comparison has found;
the gate itself raises `baseline-change`. To add one, write the module and list it in `RULES`.
"""

import importlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from types import ModuleType

from bndiag.errors import BndiagError
from bndiag.records import Finding
from bndiag.rules import departures
from bndiag.rules.evidence import Difference, Evidence
from bndiag.support.wording import suggestion

# A rule sees the findings of those before it.
RULES = (
    "non-finite-statistics",
    "negative-variance",
    "zero-denominator",
    "subnormal-variance",
    "precision-overflow",
    "cancellation",
    "layout-error",
    "batch-statistics",
    "untrained-statistics",
    "stale-statistics",
    "output-mismatch",
    "input-mismatch",
    "padding-mismatch",
    "activation-mismatch",
    "pooling-mismatch",
    "resize-mismatch",
    "weight-layout",
    "weight-mismatch",
    "graph-mismatch",
    "frozen-value",
    "epsilon-mismatch",
    "epsilon-formula",
    "variance-formula",
    "parameter-mismatch",
    "fold-mismatch",
    "uninitialized-memory",
    "folded-weight-range",
    "dead-channel",
    "subnormal-parameters",
    "no-batch-norm",
    "non-finite-output",
    "quantization-error",
    "runtime-precision",
    "optimization-error",
    "rounding-noise",
    "unexplained-drift",
    "baseline-change",
)


@dataclass(frozen=True)
class ManualEntry:
    name: str
    summary: str
    why: str
    example: str
    remedy: str


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}")


def apply_rules(evidence: Evidence) -> list[Finding]:
    findings: list[Finding] = []
    for name in RULES:
        if check := getattr(_module(name), "check", None):
            findings += check(replace(evidence, earlier=(*evidence.earlier, *findings)))
        findings += departures.check(name, evidence)
    return findings


def report_differences(differences: Iterable[Difference], evidence: Evidence) -> list[Finding]:
    findings: list[Finding] = []
    for difference in differences:
        report = departures.report if difference.is_departure else _module(difference.rule).report
        findings.append(report(difference, replace(evidence, earlier=tuple(findings))))
    return findings


def manual_entry(name: str) -> ManualEntry:
    if name not in RULES:
        hint = suggestion(name, RULES, "`bndiag explain` lists them")
        raise BndiagError(f"no rule is named {name!r}; {hint}")
    summary, *sections = (" ".join(paragraph.split()) for paragraph in (_module(name).__doc__ or "").split("\n\n"))
    parts = dict(section.split(": ", 1) for section in sections)
    return ManualEntry(name, summary, parts["Why"], parts["Example"], parts["Remedy"])
