"""The one place that says passed, failed or not checked."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from bndiag.judge.policy import Policy
from bndiag.records import Coverage, Finding, ModelReport
from bndiag.support.wording import some


def decide(report: ModelReport, policy: Policy) -> ModelReport:
    """The report with its status, and with each finding marked as failing or suppressed.

    What was found to differ fails. Else an output that was not compared makes it an "error": no finding is no pass.
    """
    assert report.coverage is not None
    findings = _marked(report.findings, policy)
    failures = [*_failing_findings(findings, policy), *([] if policy.drift_accepted else _different_outputs(report))]
    if not failures and report.coverage.not_compared and policy.needs_outputs:
        return replace(report, status="error", findings=findings, error=_not_compared(report.path, report.coverage))
    if policy.strict and (skipped := [each.what for each in report.skipped if each.kind != "static"]):
        failures.append(f"--strict, and skipped: {some(skipped, 2)}")
    return replace(report, status="failed" if failures else "passed", failures=tuple(failures), findings=findings)


def _marked(findings: Sequence[Finding], policy: Policy) -> tuple[Finding, ...]:
    failing = ("error", "warning") if policy.fail_on == "warning" or policy.new_warnings_fail else ("error",)
    marked = []
    for each in findings:
        reason = next((ignore.reason for ignore in policy.ignore if ignore.covers(each)), each.suppressed)
        marked.append(replace(each, suppressed=reason, fails=each.severity in failing and reason is None))
    return tuple(marked)


def _failing_findings(findings: Sequence[Finding], policy: Policy) -> Iterator[str]:
    for (rule, severity), times in Counter((each.rule, each.severity) for each in findings if each.fails).items():
        new = "new " * (policy.new_warnings_fail and rule != "baseline-change")
        yield f"{new}{severity} {rule}" + (f" ({times} times)" if times > 1 else "")


def _different_outputs(report: ModelReport) -> Iterator[str]:
    assert report.run is not None
    assert report.coverage is not None
    if not (report.drift and report.coverage.different):
        return
    different = [each for each in report.drift.outputs if each.name in report.coverage.different]
    yield from (f"the output {each.name} differs: {each.mismatch}" for each in different if each.mismatch)
    if not all(each.mismatch for each in different):
        drift = f"drift {report.drift.relative_error:.1e} from {report.drift.against}"
        yield f"{drift} is over the tolerance of {report.run.tolerance:.2g}"


def _not_compared(path: str, coverage: Coverage) -> str:
    reason = next(iter(coverage.not_compared.values()))
    names = [name for name, each in coverage.not_compared.items() if each == reason]
    return f"{path}: {some(names, 3)} could not be compared: {reason}"
