"""A batch norm is folded wrongly into a convolution, a matrix multiplication or a Mul and an Add.

Why: With the original's weights, the finding names the wrong term. A dump alone shows only a gain and a shift, as a
fault in the layer itself would.

Example: A fold scales the filters by the gain and forgets to scale the convolution's own bias.

Remedy: Fold as weight * gain and (conv_bias - mean) * gain + bias. To learn which term is
wrong, pass the checkpoint as `--source`.
"""

from bndiag.records import Finding
from bndiag.rules.evidence import Difference, Evidence
from bndiag.rules.wording import matters, mismatch, other_side
from bndiag.support.wording import count

NAME = "fold-mismatch"


def report(difference: Difference, evidence: Evidence) -> Finding:
    channels = count(len(difference.channels), "channel")
    message = f"in {channels} of this step, {other_side(difference)} differs by {difference.how}"
    severity = matters(difference, evidence)
    if evidence.measured.origin.had_batch_norms is False:
        remedy = "compare this step's constants on both sides; if the other has a batch norm here, the model lacks it"
        return mismatch(difference, evidence, message, remedy, severity=severity, rule="unexplained-drift")
    message += ", as a wrong fold, another epsilon or a wrong bias would"
    remedy = (
        "fold as weight * gain and (conv_bias - mean) * gain + bias; "
        "with the checkpoint as --source, bndiag tells which term is wrong"
    )
    return mismatch(difference, evidence, message, remedy, severity=severity)
