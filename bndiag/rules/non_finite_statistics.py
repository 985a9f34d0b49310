"""A scale, bias, mean, variance or epsilon is NaN or Inf.

Why: One such channel spreads NaN through every later layer. An infinite variance instead turns its channel into a
constant, silently. It is an error, or a warning in training mode.

Example: One overflowing batch in mixed-precision training puts Inf into a running mean. Training goes on unharmed, and
evaluation gives NaN.

Remedy: Go back to a checkpoint from before the overflow, or estimate the running statistics again.
"""

from collections.abc import Iterator

import numpy as np

from bndiag.records import Finding
from bndiag.rules.evidence import Evidence
from bndiag.rules.wording import if_used, indices, of_channels

NAME = "non-finite-statistics"
_REMEDY = "restore an earlier checkpoint, or reset and re-estimate the running statistics"


def check(evidence: Evidence) -> Iterator[Finding]:
    for layer in evidence.layers:
        values = {name: getattr(layer.parameters, name) for name in layer.stored}
        broken = {name: ~np.isfinite(vector) for name, vector in values.items() if not np.isfinite(vector).all()}
        if broken:
            mask = np.logical_or.reduce(list(broken.values()))
            examples = (f"{name} is {values[name][at][0]} at channel {at.argmax()}" for name, at in broken.items())
            yield Finding(
                rule=NAME,
                severity="error" if broken.keys() & {"scale", "bias"} else if_used(layer),
                layer=layer.id,
                channels=indices(mask),
                message=f"{of_channels(mask)} hold NaN or Inf: {', '.join(examples)}",
                remedy=_REMEDY,
            )
        if not np.isfinite(layer.epsilon):
            message = f"epsilon is {layer.epsilon}, which spoils all {layer.channel_count} channels"
            yield Finding(
                rule=NAME, severity="error", layer=layer.id, message=message, remedy="set the layer's epsilon"
            )
