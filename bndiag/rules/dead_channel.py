"""A channel's variance is below epsilon, so its gain is about scale / sqrt(epsilon).

Why: The channel was constant in training. That is a note, since healthy models have many. But epsilon alone sets its
gain, so this is where a port with another epsilon differs most.

Example: With variance 1.2e-37, epsilon 1e-5 gives a gain of 316 times the scale, and epsilon 1e-3 a tenth of that.

Remedy: Make sure that every port uses the same epsilon. The channel can also be pruned.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bndiag.records import Finding
from bndiag.rules.evidence import Evidence
from bndiag.rules.folded_weight_range import typical_size
from bndiag.rules.wording import GIVE_THE_SOURCE, epsilon_of, indices, of_channels, smallest
from bndiag.support.wording import count

NAME = "dead-channel"
_MOST_LISTED = 100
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


def summarized(findings: Sequence[Finding], detailed: str | None) -> list[Finding]:
    """With one note in place of a long list of dead channels. The `detailed` layer keeps its own."""
    dead = [
        finding for finding in findings if (finding.rule, finding.cause) == (NAME, None) and finding.layer != detailed
    ]
    if (total := sum(len(finding.channels) for finding in dead)) <= _MOST_LISTED:
        return list(findings)
    message = (
        f"{total:,} channels in {count(len(dead), 'layer')} have a variance below epsilon, as is usual after training"
    )
    note = replace(dead[0], layer=None, channels=(), message=message)
    return [*(finding for finding in findings if finding not in dead), note]
