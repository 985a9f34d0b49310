"""The finding for steps that differ from the other side's in a known way. Several rules share it."""

from bndiag.records import Finding
from bndiag.rules import other_steps
from bndiag.rules.evidence import Difference, Evidence
from bndiag.rules.wording import mismatch, other_side
from bndiag.support.wording import count, some

_MOST_NAMED = 4


def report(difference: Difference, evidence: Evidence, subject: str | None = None) -> Finding:
    """It gives both settings, and the line to write."""
    if difference.model_steps:
        return other_steps.report(difference, evidence)
    paths = evidence.measured.origin.module_paths
    first, *others = (paths.get(part) or part for part in difference.parts)
    subject = subject or (f"step {first}" if first[0].isdigit() else first)
    message = f"{subject} {difference.own}; {other_side(difference)} {difference.how}"
    if others:
        message += f"; likewise in {some(others) if len(others) <= _MOST_NAMED else count(len(others), 'more step')}"
    if 0 < difference.unseen < len(difference.parts):
        message += f", of which {difference.unseen} show no effect on these inputs"
    if difference.doubt:
        message += f", though {difference.doubt}"
    return mismatch(difference, evidence, message, remedy(difference, evidence), layer=difference.parts[0])


def remedy(difference: Difference, evidence: Evidence) -> str:
    if difference.doubt:
        return "look up the other side's bounds, or compare with its model in place of a dump"
    if difference.side == "actual":
        return "make the port do as the model does there"
    if evidence.framework == "pytorch":
        return difference.line
    by_hand = (
        "change the source"
        if evidence.measured.origin.exported_from == "tensorflow"
        else f"in PyTorch, {difference.line}"
    )
    return f"{by_hand}; or let bndiag fix change this file" if difference.rewrites else by_hand
