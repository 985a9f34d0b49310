"""The two sides prepare the input differently: another scale, channel order or layout.

Why: Every later layer is then wrong, and looks guilty. If `--input` is not the input that the dump holds, that is
said first, and the search goes on with the dump's.

Example: A Keras model has a Rescaling layer that maps 0..255 to -1..1, and its port takes the pixels as they are.

Remedy: Apply the preprocessing that the finding gives, in the model or before it.
"""

from bndiag.records import Finding
from bndiag.rules import wrong_steps
from bndiag.rules.evidence import Difference, Evidence
from bndiag.rules.wording import mismatch, or_by_fix

NAME = "input-mismatch"


def report(difference: Difference, evidence: Evidence) -> Finding:
    if difference.cause in ("other-input", "resize"):
        return mismatch(difference, evidence, f"--input is not the dump's own input: {difference.how}", difference.line)
    if difference.cause == "swapped":
        return mismatch(
            difference, evidence, difference.how, difference.line + or_by_fix(difference, evidence), layer=None
        )
    return wrong_steps.report(difference, evidence, "the model")
