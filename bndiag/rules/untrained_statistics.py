"""Every mean is 0 and every variance 1, as in a new layer.

Why: The statistics were never updated or never loaded, so the layer does not normalise as it did
in training. It is a warning, since a converter may write these values on purpose.

Example: A port copies the parameters and forgets the buffers, or a layer stayed in eval mode
throughout training.

Remedy: Load the running statistics with the weights, or estimate them on training data.
"""

from collections.abc import Iterator

import numpy as np

from bndiag.graph.model import Layer
from bndiag.numerics.formats import FP32
from bndiag.records import Finding
from bndiag.rules.evidence import Evidence

NAME = "untrained-statistics"


def is_untrained(layer: Layer) -> bool:
    variance = layer.parameters.variance
    # Some frozen layers start at 1 - epsilon.
    initial = (variance == 1).all() or (np.abs(variance + layer.epsilon - 1) < 2 * FP32.unit_roundoff).all()
    return bool(initial and not layer.parameters.mean.any())


def check(evidence: Evidence) -> Iterator[Finding]:
    for layer, _ in evidence.stored():
        if is_untrained(layer):
            yield Finding(
                rule=NAME,
                severity="warning",
                layer=layer.id,
                message=f"all {layer.channel_count} channels still have mean 0 and variance 1",
                remedy="load the running statistics with the weights, or estimate them on training data",
            )
