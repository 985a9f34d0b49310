"""The outputs are of another kind than the other side's: another last step, shape, order, number or labels.

Why: No tolerance makes up for it. A last step is named only if the outputs agree once it is applied or left out.

Example: A Keras classifier ends in a softmax, and its PyTorch port returns the logits.

Remedy: Give both sides the same outputs. If the difference is meant, name the tensors to judge with
`--outputs`, or leave one of the other side's out with `--map NAME=`.
"""

from bndiag.records import Finding
from bndiag.rules import wrong_steps
from bndiag.rules.evidence import Difference, Evidence
from bndiag.rules.wording import mismatch, to_change

NAME = "output-mismatch"
_REMEDIES = {
    "last-step-missing": "add that step to {}; if the other side holds it as an extra, leave that out with --map NAME=",
    "last-step-added": "remove that step from {}; if it is meant, judge the tensor before it with --outputs",
    "last-step-other": "end {} in the same step",
    "shape": "look for a Reshape, Squeeze or Transpose that only one side has, and for other padding or strides",
    "order": "return the outputs of {} in the same order; if the order is meant, name them with --outputs",
    "count": "return the same outputs from {}, or name those to judge with --outputs",
    "labels": "compare the scores that they come from, with --outputs; near-equal scores can change places by rounding",
}


def report(difference: Difference, evidence: Evidence) -> Finding:
    if difference.own:
        return wrong_steps.report(difference, evidence)
    message, remedy = difference.how, _REMEDIES[difference.cause].format(to_change(difference))
    if difference.line:
        remedy = wrong_steps.remedy(difference, evidence)
    if (left := difference.leftover) is not None:
        message += "; with that change the two " + (f"have a drift of {left:.1e}" if left else "are equal")
    return mismatch(difference, evidence, message, remedy)
