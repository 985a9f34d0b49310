"""Since the baseline was recorded, an epsilon has changed, a layer is gone, or the drift has clearly grown.

Why: Each changes what the model computes, or hides a layer from the checks, without breaking any other
rule. It is an error. Drift has grown when it is over three times the recorded one and over a tenth of
the default tolerance, which the rounding of another machine does not reach.

Example: A new exporter version folds half of the batch norms away.

Remedy: If the change was meant, record it with `--update-baseline` and commit the file.
"""

from bndiag.records import Finding

NAME = "baseline-change"


def finding(cause: str, message: str, layer: str | None = None) -> Finding:
    remedy = "if this was meant, run the gate with --update-baseline and commit the file"
    return Finding(rule=NAME, severity="error", layer=layer, message=message, remedy=remedy, cause=cause)
