"""The drift is over tolerance, and no other rule says why.

Why: The model's outputs are wrong by more than was allowed, so it is an error. The finding names
the step that substitution confirmed, if there is one, or in a comparison the first step
that departs, but claims no cause. A departure that leaves the drift within tolerance is a warning.

Example: A runtime's kernel departs from the standard, or an optimisation changes the result.

Remedy: Look at the step with `--layer`, and try another backend, device or precision to see
whether the error follows the runtime or the model.
"""

from collections.abc import Iterator

from bndiag.evidence import Difference, Evidence
from bndiag.records import Finding

NAME = "unexplained-drift"


def check(evidence: Evidence) -> Iterator[Finding]:
    measured = evidence.measured
    explained = evidence.has_error() or any(each.rule == "rounding-noise" for each in evidence.earlier)
    if measured.drift is None or not evidence.over_tolerance or explained:
        return
    message = f"the drift of {measured.drift.relative_error:.1e} is over the tolerance of {measured.run.tolerance:.2g}"
    culprit = next((measured.parts[each] for each in measured.suspects if evidence.confirmation(each)), None)
    if culprit:
        message += (
            f"; {culprit.share:.0%} of it starts at this {culprit.op}, whose own error is {culprit.local_error:.1e}"
        )
    yield Finding(
        rule=NAME,
        severity="error",
        layer=culprit.name if culprit else None,
        message=message,
        remedy="try another --backend, --device or --precision, to see whether the runtime or the model causes it",
    )


def report(difference: Difference, evidence: Evidence) -> Finding:
    left, tolerance = evidence.corrected_drift, evidence.measured.run.tolerance
    unaccounted = difference.cause != "unexplained" or left is None or not left <= tolerance
    return Finding(
        rule=NAME,
        severity="error" if unaccounted else "warning",
        layer=difference.parts[0] if difference.parts else None,
        message=f"unexplained: {difference.how}",
        remedy="compare that step's weights, attributes and inputs on both sides; a dump of more layers narrows it",
        cause=difference.cause,
    )
