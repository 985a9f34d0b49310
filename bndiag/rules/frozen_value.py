"""The model holds fixed what the original computes from its input: a size, a number, a branch or a loop.

Why: Tracing records one run. The file then declares open axes, and is right only on inputs like the example. With no
other side to run, a file that takes no other size is a warning.

Example: `x.sum((2, 3)) / int(x.shape[2] * x.shape[3])` is exported as a division by 64.

Remedy: Keep sizes and numbers as tensors, write a branch with `torch.cond` and a loop with `torch.while_loop`, and
export with `dynamic_shapes`. Or declare the sizes fixed.
"""

from collections.abc import Iterator
from dataclasses import replace

from bndiag.records import Finding
from bndiag.rules import other_steps
from bndiag.rules.evidence import Difference, Evidence
from bndiag.rules.wording import mismatch, or_by_fix, other_side
from bndiag.support.wording import count

NAME = "frozen-value"
_WHENCE = {
    "size": "which follows from the input's size",
    "number": "which follows from the input's values",
    "branch": "since it takes another branch for this input",
    "loop": "since it loops another number of times for this input",
}
_REMEDIES = {
    "size": "keep the size symbolic, with no int() or len() around it, and export with dynamic_shapes",
    "number": "keep the number a tensor, with no item(), int() or float(), and export again",
    "branch": "write the branch with torch.cond or torch.where, or always take the general one, and export again",
    "loop": "write the loop with torch.while_loop or as one operation on the whole tensor, and export again",
}


def check(evidence: Evidence) -> Iterator[Finding]:
    for difference in (difference for difference in evidence.measured.beyond if difference.rule == NAME):
        yield replace(report(difference, evidence), severity="warning")


def report(difference: Difference, evidence: Evidence) -> Finding:
    own, theirs, remedy = difference.model_steps, difference.other_steps, _REMEDIES[difference.cause]
    if not (own or theirs):
        return mismatch(difference, evidence, difference.how, f"{remedy}; or declare the size fixed")
    has = f"always computes {other_steps.computes(own)}" if own else "has no step"
    message = f"the model {has} where {other_side(difference)} computes {other_steps.computes(theirs) or 'nothing'}"
    message = (
        f"in {difference.module_path}, " * bool(difference.module_path) + f"{message}, {_WHENCE[difference.cause]}"
    )
    message += f"; likewise in {count(len(difference.parts) - 1, 'more place')}" * (len(difference.parts) > 1)
    message += f"; it is right on the given {difference.right_on}" * bool(difference.right_on)
    line = next((step.source for step in (*theirs, *own) if step.source), None)
    remedy = f"at {line}, " * bool(line) + remedy + or_by_fix(difference, evidence)
    return other_steps.showing_both_sides(difference, evidence, message, remedy)
