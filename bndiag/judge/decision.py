"""The one place that says passed, failed or not checked."""

import glob
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from bndiag.errors import OptionError
from bndiag.outcomes import deciding_measure
from bndiag.records import Coverage, Finding, ModelReport
from bndiag.rules import RULES
from bndiag.support.wording import some, suggestion


@dataclass(frozen=True)
class Ignore:
    rule: str
    layer: str | None
    reason: str

    def covers(self, finding: Finding) -> bool:
        return finding.rule == self.rule and self.names(finding.layer or "")

    def names(self, place: str) -> bool:
        return self.layer in (None, place) or fnmatchcase(place, self.layer or "")


@dataclass(frozen=True)
class Policy:
    """With `new_warnings_fail`, those that a baseline knows have been suppressed already.

    Without `needs_outputs`, the caller says by itself which outputs were not compared.
    """

    fail_on: str = "error"
    ignore: tuple[Ignore, ...] = ()
    strict: bool = False
    new_warnings_fail: bool = False
    drift_accepted: bool = False
    needs_outputs: bool = True

    def with_whole_norms(self, inner_steps: Mapping[str, str]) -> "Policy":
        """A norm is judged whole, so to ignore one of its steps is to ignore the norm."""
        of_norms = (
            replace(ignore, layer=glob.escape(norm))
            for ignore in self.ignore
            for step, norm in inner_steps.items()
            if ignore.names(step)
        )
        return replace(self, ignore=tuple(dict.fromkeys((*self.ignore, *of_norms))))


def policy_from(configured: Mapping[str, Any], flags: Mapping[str, Any]) -> Policy:
    values = {**configured, **flags}
    if (fail_on := values.get("fail-on", "error")) not in ("error", "warning"):
        raise OptionError("fail-on", f"--fail-on is error or warning, not {fail_on!r}")
    ignore = [_configured_ignore(table) for table in configured.get("ignore", ())]
    for rule, _, layer in (text.partition(":") for text in flags.get("ignore", ())):
        ignore.append(Ignore(rule, layer or None, "by --ignore"))
    for entry in ignore:
        if entry.rule not in RULES:
            raise OptionError(
                "ignore", f"cannot ignore {entry.rule!r}, which is no rule; {suggestion(entry.rule, RULES)}"
            )
    return Policy(fail_on, tuple(ignore), values.get("strict", False))


def _configured_ignore(entry: object) -> Ignore:
    keys, table = ("rule", "layer", "reason"), entry if isinstance(entry, dict) else {}
    for key in table.keys() - keys:
        raise OptionError("ignore", f"unknown key {key!r} in the configuration's ignore; {suggestion(key, keys)}")
    if not (table.get("rule") and table.get("reason") and all(isinstance(value, str) for value in table.values())):
        example = '{ rule = "cancellation", layer = "bn1", reason = "..." }'
        raise OptionError("ignore", f"each ignore in the configuration needs a rule and a reason, as in {example}")
    return Ignore(table["rule"], table.get("layer"), table["reason"])


def decide(report: ModelReport, policy: Policy) -> ModelReport:
    """The report with its status, and with each finding marked as failing or suppressed.

    What was found to differ fails. Else an output that was not compared makes it an "error": no finding is no pass.
    """
    assert report.coverage is not None
    findings = _marked(report.findings, policy)
    failures = [*_failing_findings(findings, policy), *([] if policy.drift_accepted else _different_outputs(report))]
    if not failures and report.coverage.not_compared and policy.needs_outputs:
        return replace(report, status="error", findings=findings, error=_not_compared(report.path, report.coverage))
    if policy.strict and (skipped := [skipped.what for skipped in report.skipped if skipped.kind != "static"]):
        failures.append(f"--strict, and skipped: {some(skipped, 2)}")
    return replace(report, status="failed" if failures else "passed", failures=tuple(failures), findings=findings)


def _marked(findings: Sequence[Finding], policy: Policy) -> tuple[Finding, ...]:
    failing = ("error", "warning") if policy.fail_on == "warning" or policy.new_warnings_fail else ("error",)
    marked = []
    for finding in findings:
        reason = next((ignore.reason for ignore in policy.ignore if ignore.covers(finding)), finding.suppressed)
        marked.append(replace(finding, suppressed=reason, fails=finding.severity in failing and reason is None))
    return tuple(marked)


def _failing_findings(findings: Sequence[Finding], policy: Policy) -> Iterator[str]:
    for (rule, severity), times in Counter(
        (finding.rule, finding.severity) for finding in findings if finding.fails
    ).items():
        new = "new " * (policy.new_warnings_fail and rule != "baseline-change")
        yield f"{new}{severity} {rule}" + (f" ({times} times)" if times > 1 else "")


def _different_outputs(report: ModelReport) -> Iterator[str]:
    assert report.run is not None
    assert report.coverage is not None
    if not (report.drift and report.coverage.different):
        return
    different = [output for output in report.drift.outputs if output.name in report.coverage.different]
    yield from (f"the output {output.name} differs: {output.mismatch}" for output in different if output.mismatch)
    if deciding := deciding_measure(report.drift, report.run.tolerance):
        yield deciding
    if not all(output.mismatch or output.relative_error <= report.run.tolerance for output in different):
        drift = f"drift {report.drift.relative_error:.1e} from {report.drift.against}"
        yield f"{drift} is over the tolerance of {report.run.tolerance:.2g}"


def _not_compared(path: str, coverage: Coverage) -> str:
    reason = next(iter(coverage.not_compared.values()))
    names = [name for name, why in coverage.not_compared.items() if why == reason]
    return f"{path}: {some(names, 3)} could not be compared: {reason}"
