"""The finding for steps that differ from another model's in no known way. It shows those of both sides."""

from collections.abc import Sequence

from bndiag.records import Finding, ShownStep
from bndiag.rules.evidence import Difference, Evidence
from bndiag.rules.wording import mismatch, or_by_fix, other_side, to_change
from bndiag.support.wording import count, some

_MOST_NAMED = 5


def computes(steps: Sequence[ShownStep]) -> str:
    return some((step.computes for step in steps), _MOST_NAMED)


def report(difference: Difference, evidence: Evidence) -> Finding:
    own, theirs, other = difference.model_steps, difference.other_steps, other_side(difference)
    if not (own or theirs):
        message = f"this step reads {difference.own}; in {other} it reads {difference.how}"
    elif difference.own:
        message = f"the model applies {computes(own)} to {difference.own}; {other} applies it to {difference.how}"
    elif not own:
        message = f"the model lacks {computes(theirs)}, which {other} computes before this step"
    elif not theirs:
        message = f"the model computes {computes(own)}, which {other} does not"
    elif computes(own) == computes(theirs):
        message = f"both sides compute {computes(own)}, but with other operands or to another result"
    else:
        message = f"the model computes {computes(own)}; {other} computes {computes(theirs)}"
    if difference.module_path:
        message = f"in {difference.module_path}, {message}"
    if len(difference.parts) > 1:
        message += f"; likewise in {count(len(difference.parts) - 1, 'more place')}"
    trusted = "the reference" if difference.side == "reference" else "the model"
    line = next((step.source for step in (theirs if difference.side == "reference" else own) if step.source), None)
    remedy = f"make {to_change(difference)} take the steps of {trusted}{f' ({line})' if line else ''}"
    if line and {step.source for step in own} == {step.source for step in theirs}:
        remedy = (
            f"both come from {line}; if its settings are the same too, report the exporter's fault with --reproducer"
        )
    return showing_both_sides(difference, evidence, message, remedy + or_by_fix(difference, evidence))


def showing_both_sides(difference: Difference, evidence: Evidence, message: str, remedy: str) -> Finding:
    return mismatch(
        difference,
        evidence,
        message,
        remedy,
        layer=difference.parts[0],
        module_path=difference.module_path,
        steps=tuple(dict.fromkeys((*difference.parts, *difference.suspects))),
        model_steps=difference.model_steps,
        other_steps=difference.other_steps,
    )
