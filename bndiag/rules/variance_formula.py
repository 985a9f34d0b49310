"""A layer, RMS, group or instance norm takes its variance in another way than the other side's.

Why: With 768 values in a group, the unbiased variance changes the result by 0.07%, which passes for rounding.

Example: A hand-written layer calls `x.std(-1)`, which divides by n - 1, where `nn.LayerNorm` divides by n.

Remedy: Change the layer as the finding says: `correction=0` for the biased variance, or the other side's `num_groups`
or `normalized_shape`.
"""

from bndiag.records import Finding
from bndiag.rules.evidence import Difference, Evidence
from bndiag.rules.wording import mismatch, other_side, to_change, where

NAME = "variance-formula"
_OWN = {
    "unbiased": "the biased one (over n)",
    "biased": "the unbiased one (over n - 1)",
    "mean-not-subtracted": "subtracts it",
    "mean-subtracted": "does not",
}
_IN_PYTORCH = {
    "unbiased": "var(correction=1)",
    "biased": "var(correction=0) or nn.LayerNorm",
    "mean-not-subtracted": "nn.RMSNorm",
    "mean-subtracted": "nn.LayerNorm",
    "groups": "num_groups",
    "axes": "normalized_shape",
}


def report(difference: Difference, evidence: Evidence) -> Finding:
    own = _OWN.get(difference.cause) if difference.value is None else None
    message = f"in {where(difference)}, {other_side(difference)} {difference.how}"
    message += f", and the model {own}" if own else ""
    remedy = f"take the statistics in the same way in {to_change(difference)}"
    remedy += f"; in PyTorch, with {_IN_PYTORCH[difference.cause]}" if difference.side == "reference" else ""
    return mismatch(difference, evidence, message, remedy, fitted_epsilon=difference.value)
