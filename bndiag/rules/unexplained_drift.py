"""The drift is over tolerance, and no other rule says why.

Why: It is an error, or a warning for a difference that leaves the drift within tolerance. The finding names the
step that substitution confirmed, or the first that differs, but claims no cause.

Example: A runtime's kernel does not follow the standard, or an optimisation changes the result.

Remedy: Look at the step with `--layer`, and try another backend, device or precision to see
whether the error follows the runtime or the model.
"""

import math
from collections.abc import Iterator

from bndiag.outcomes import why_different
from bndiag.records import OWN_EXACT_RUN, Finding
from bndiag.rules.evidence import SPENT_BUDGET, Difference, Evidence
from bndiag.rules.wording import is_harmless

NAME = "unexplained-drift"
_FEW_SUSPECTS = 3
_SIDE_ISSUE = 1 / 10
"""Beside an error, a difference that moves the outputs by less than this part of what is left is a warning."""


def check(evidence: Evidence) -> Iterator[Finding]:
    measured = evidence.measured
    explained = evidence.has_error() or any(finding.rule == "rounding-noise" for finding in evidence.earlier)
    if measured.drift is None or not evidence.over_tolerance or explained:
        return
    drift = measured.drift
    message = why_different(drift, measured.run.tolerance)
    remedy = "try another --backend, --device or --precision, to see whether the runtime or the model causes it"
    if drift.against != OWN_EXACT_RUN and not drift.shares:
        remedy = "check that both sides had the same inputs; a dump of more layers narrows it down"
    culprit = next((measured.parts[suspect] for suspect in measured.suspects if evidence.confirmation(suspect)), None)
    if culprit:
        message += f"; {culprit.share:.0%} of it starts at this {culprit.op}, "
        message += f"whose own relative error is {culprit.local_error:.1e}"
    yield Finding(
        rule=NAME,
        severity="error",
        layer=culprit.name if culprit else None,
        message=message,
        remedy=remedy,
    )


def report(difference: Difference, evidence: Evidence) -> Finding:
    left = evidence.corrected_drift
    unaccounted = difference.cause != "unexplained" or (
        evidence.over_tolerance and not (left or 0) <= evidence.allowed_drift
    )
    minor = difference.effect is not None and left is not None and difference.effect < _SIDE_ISSUE * left
    remedy = "compare that step's weights, attributes and inputs on both sides; a dump of more layers narrows it down"
    if len(difference.suspects) > _FEW_SUSPECTS:
        remedy = "dump more layers, or pass the original model as --ref, to narrow it down"
    is_cut_short = SPENT_BUDGET in evidence.measured.skipped
    if is_cut_short:
        remedy = f"search on with --thorough; or {remedy}"
    if difference.cause == "reference-runtime":
        remedy = "scan the reference, to see which of its steps loses the digits"
    if difference.cause == "departure":
        remedy = "compare that layer on both sides; with an ONNX or PyTorch model as MODEL, bndiag looks for the cause"
    lead = "the search's budget was spent before it found a cause" if is_cut_short else "no known cause fits"
    if difference.effect and math.isfinite(difference.effect) and not is_harmless(difference):
        lead += f" (this difference causes a drift of {difference.effect:.1e})"
    return Finding(
        rule=NAME,
        severity="error" if unaccounted and not (minor and evidence.has_error()) else "warning",
        layer=difference.parts[0] if difference.parts else None,
        message=difference.how if difference.cause == "departure" else f"{lead}: {difference.how}",
        remedy=remedy,
        cause=difference.cause,
        steps=difference.suspects,
    )
