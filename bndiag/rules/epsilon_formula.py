"""The other side adds epsilon outside the root, or clamps the variance with it.

Why: The formulas differ for small variances, and no value of epsilon makes up for that.

Example: Darknet's older code divides by sqrt(variance) + 1e-6. At variance 0, that is 3,162 times less than
sqrt(variance + 1e-5).

Remedy: Store the variance that gives the same divisor, (sqrt(variance) + e)^2 - epsilon or max(variance, e) - epsilon.
Or change the formula in the port.
"""

from bndiag.records import Finding
from bndiag.rules.evidence import Difference, Evidence
from bndiag.rules.wording import mismatch, other_side, to_change, where

NAME = "epsilon-formula"
_DIVISORS = {"inside": "sqrt(variance + {})", "outside": "sqrt(variance) + {}", "clamped": "sqrt(max(variance, {}))"}


def report(difference: Difference, evidence: Evidence) -> Finding:
    layer = next((layer for layer in evidence.layers if layer.id in difference.parts), None)
    if layer and not layer.norm.stores_statistics:
        own = _DIVISORS[layer.norm.formula.epsilon_place].format(f"{layer.epsilon:.4g}")
        message = f"in {where(difference)}, {other_side(difference)} {difference.how}, and the model by {own}"
        remedy = f"use the same formula in {to_change(difference)}"
        return mismatch(difference, evidence, message, remedy, fitted_epsilon=difference.value)
    stored = "(sqrt(variance) + {0})^2" if difference.cause == "outside-root" else "max(variance, {0})"
    remedy = f"store {stored.format(f'{difference.value:.4g}')} - epsilon as the variance"
    return mismatch(
        difference,
        evidence,
        f"in {where(difference)}, {other_side(difference)} {difference.how}, not by sqrt(variance + epsilon)",
        remedy if difference.side == "reference" else "divide by sqrt(variance + epsilon) in the port",
        fitted_epsilon=difference.value,
    )
