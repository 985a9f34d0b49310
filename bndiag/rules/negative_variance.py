"""A stored variance is below zero.

Why: Below minus epsilon, the root is NaN: an error. Above it the layer works, and published
weights have such channels, but a smaller epsilon or a conversion to fp16 breaks it: a warning.

Example: The one-pass formula E[x^2] - E[x]^2 rounds below zero for a nearly constant channel.

Remedy: Clamp the variances at zero, or estimate the running statistics again.
"""

from collections.abc import Iterator

from bndiag.records import Finding
from bndiag.rules.evidence import Evidence
from bndiag.rules.wording import epsilon_of, if_used, indices, of_channels, smallest

NAME = "negative-variance"


def check(evidence: Evidence) -> Iterator[Finding]:
    for layer, parameters in evidence.stored():
        mask = parameters.variance < 0
        if mask.any():
            covered = parameters.variance[mask].min() + layer.epsilon > 0
            outcome = f"{epsilon_of(layer)} still covers it" if covered else f"{epsilon_of(layer)} does not cover it"
            yield Finding(
                rule=NAME,
                severity="warning" if covered else if_used(layer),
                layer=layer.id,
                channels=indices(mask),
                message=f"{of_channels(mask)} have a negative variance, worst "
                f"{smallest(parameters.variance, mask)}; {outcome}",
                remedy="clamp the variances at 0, or re-estimate the running statistics "
                "with bndiag fix --recalibrate --input DATA",
            )
