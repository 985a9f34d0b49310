"""A channel's variance is below epsilon, so its gain is about scale / sqrt(epsilon).

Why: The channel was constant in training. That is a note, since healthy models have many. But
epsilon alone sets its gain, so this is where a port with another epsilon differs most.

Example: With variance 1.2e-37, which is not subnormal, epsilon 1e-5 gives a gain of 316 times the
scale, and epsilon 1e-3 a tenth of that.

Remedy: Make sure that every port uses the same epsilon. The channel can also be pruned.
"""

from collections.abc import Iterator

from bndiag.records import Finding
from bndiag.rules.evidence import Evidence
from bndiag.rules.wording import epsilon_of, indices, of_channels, smallest

NAME = "dead-channel"


def check(evidence: Evidence) -> Iterator[Finding]:
    for layer, parameters in evidence.stored():
        mask = parameters.dead
        if mask.any():
            yield Finding(
                rule=NAME,
                severity="note",
                layer=layer.id,
                channels=indices(mask),
                message=f"{of_channels(mask)} have a variance below {epsilon_of(layer)}, down to "
                f"{smallest(parameters.variance, mask)}",
                remedy="keep epsilon the same in every port, since it alone sets these channels' gain",
            )
