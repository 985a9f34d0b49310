"""A channel's variance is below epsilon, so its gain is about scale / sqrt(epsilon).

Why: The channel was constant in training. That is a note, since healthy models have many. But
epsilon alone sets its gain, so this is where a port with another epsilon differs most. In a folded
model with no source, a gain 16 times the typical one is all that shows of it.

Example: With variance 1.2e-37, which is not subnormal, epsilon 1e-5 gives a gain of 316 times the
scale, and epsilon 1e-3 a tenth of that.

Remedy: Make sure that every port uses the same epsilon. The channel can also be pruned.
"""

from collections.abc import Iterator

import numpy as np

from bndiag.records import Finding
from bndiag.rules.evidence import Evidence
from bndiag.rules.folded_weight_range import typical_size
from bndiag.rules.wording import GIVE_THE_SOURCE, epsilon_of, indices, of_channels, smallest

NAME = "dead-channel"
_FAR_ABOVE = 16
"""Beside variances of 1, a dead channel's gain is 32 times as large with epsilon 1e-3, and 316 times with 1e-5."""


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
    for weights in evidence.measured.folded_weights:
        typical = typical_size(weights.lengths)
        if (mask := np.isfinite(weights.lengths) & (weights.lengths >= _FAR_ABOVE * typical)).any():
            worst = np.where(mask, weights.lengths, 0).argmax()
            yield Finding(
                rule=NAME,
                severity="note",
                layer=weights.step,
                channels=indices(mask),
                message=f"{of_channels(mask)} have a gain far above their neighbours', up to "
                f"{weights.lengths[worst] / typical:,.0f} times at channel {worst}, as a folded dead channel has",
                remedy=GIVE_THE_SOURCE,
                cause="folded",
            )
