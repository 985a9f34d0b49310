"""A convolution, matrix multiplication or Mul + Add is off by a gain or a shift in each channel.

Why: That is all that is left of a batch norm once it is folded in, so a wrong fold or a fault in
the folded layer shows in this way. Mean, variance and epsilon cannot be told apart any more. It is
an error, or a warning if the outputs do not show it.

Example: A fold scales the filters by the gain and forgets to scale the convolution's own bias.

Remedy: Fold as weight * gain and (conv_bias - mean) * gain + bias. To find a fault in the layer
itself, export with the batch norms kept and compare again.
"""

from bndiag.records import Finding
from bndiag.rules.evidence import Difference, Evidence
from bndiag.rules.wording import matters, mismatch, other_side
from bndiag.support.wording import count

NAME = "fold-mismatch"


def report(difference: Difference, evidence: Evidence) -> Finding:
    channels = count(len(difference.channels), "channel")
    message = f"in {channels} of this step, {other_side(difference)} differs by {difference.how}"
    remedy = "compare this step's weights and bias on both sides"
    if evidence.measured.origin.had_batch_norms is False:
        remedy += "; if the other side has a batch norm here, check how it was folded"
    else:
        message += ", as a wrong fold, another epsilon or a wrong bias would"
        remedy = (
            "fold as weight * gain and (conv_bias - mean) * gain + bias, "
            "or export with the batch norms kept and compare"
        )
    return mismatch(difference, evidence, message, remedy, severity=matters(difference, evidence))
