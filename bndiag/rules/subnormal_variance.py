"""A stored variance is subnormal in its own dtype, as read from its bits.

Why: It is usually harmless, a note: added to epsilon it changes nothing, and stock ResNet-50 has
146. It is an error when epsilon is so small that a runtime which flushes subnormals to zero
computes another gain than one which does not.

Example: The running variance of a constant channel decays with each training step, and sticks at
5.6e-45.

Remedy: None, while epsilon covers it. Otherwise use the epsilon that the model was trained with.
"""

from collections.abc import Iterator

import numpy as np

from bndiag.numerics.formats import FP32, FP64, subnormal_mask
from bndiag.records import Finding
from bndiag.rules.evidence import Evidence
from bndiag.rules.wording import epsilon_of, if_used, indices, of_channels, smallest

NAME = "subnormal-variance"


def check(evidence: Evidence) -> Iterator[Finding]:
    for layer, parameters in evidence.stored():
        mask = subnormal_mask(layer.variance)
        if not mask.any():
            continue
        arithmetic = FP64 if evidence.format_of(layer) is FP64 else FP32  # half-precision kernels widen
        flushable = mask & (np.abs(parameters.variance) < arithmetic.smallest_normal)
        exposed = flushable & (np.abs(parameters.variance) >= layer.epsilon * arithmetic.unit_roundoff)
        shown, verb = (exposed, "does not cover") if exposed.any() else (mask, "covers")
        outcome = f"; {epsilon_of(layer)} {verb} it" if flushable.any() else ""
        yield Finding(
            rule=NAME,
            severity=if_used(layer) if exposed.any() else "note",
            layer=layer.id,
            channels=indices(shown),
            message=f"{of_channels(shown)} have a subnormal variance, down to "
            f"{smallest(parameters.variance, shown)}{outcome}",
            remedy="use the epsilon that the model was trained with" if exposed.any() else "none needed",
        )
