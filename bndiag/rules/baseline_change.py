"""Since the baseline was recorded, the outputs have moved, a layer has changed or is gone, or the drift has grown.

Why: Each changes what the model computes, or hides a layer from the checks, without breaking any other rule. It is an
error.

Example: A conversion script damages two convolutions. The model still agrees with its own float64 run.

Remedy: If the change was meant, record it with `--update-baseline` and commit the file.
"""

from bndiag.records import Finding

NAME = "baseline-change"


def finding(cause: str, message: str, layer: str | None = None) -> Finding:
    remedy = "if this was meant, run the gate with --update-baseline and commit the file"
    return Finding(rule=NAME, severity="error", layer=layer, message=message, remedy=remedy, cause=cause)
