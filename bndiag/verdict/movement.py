"""What has moved between two snapshots of a model on the same inputs."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from bndiag.numerics.fingerprint import RESOLUTION, Fingerprint
from bndiag.snapshot import Snapshot
from bndiag.wording import some, spell_shape

NOTICEABLE = 1e-5
"""Beyond the digits that are stored, and the rounding of the steps that only a runtime can compute."""


@dataclass(frozen=True)
class Movement:
    """`outputs` is that of the output that moved most, and `layers` each common layer's, in running order.

    `reshaped` says how the outputs differ in kind, if they do.
    """

    outputs: float
    layers: Mapping[str, float]
    reshaped: str | None

    @classmethod
    def between(cls, before: Snapshot, now: Snapshot) -> "Movement":
        layers = {
            name: before.layers[name].movement(each) for name, each in now.layers.items() if name in before.layers
        }
        if len(before.outputs) != len(now.outputs):
            return cls(math.inf, layers, f"the outputs were {some(before.outputs)}, and are {some(now.outputs)}")
        renamed = before.outputs.keys() != now.outputs.keys()
        pairs = list(zip(before.outputs.values(), now.outputs if renamed else before.outputs, strict=True))
        moved = max((old.movement(now.outputs[name]) for old, name in pairs), default=0.0)
        changes = filter(None, (_reshaped(name, old, now.outputs[name]) for old, name in pairs))
        return cls(moved, layers, next(changes, None))

    def exceeds(self, tolerance: float, batch_norms: Collection[str]) -> bool:
        """A convolution alone does not count, since a repair may move a term between it and its batch norm."""
        largest = max([self.outputs, *(each for name, each in self.layers.items() if name in batch_norms)])
        return largest > max(tolerance, RESOLUTION)

    def first_layer(self, batch_norms: Collection[str]) -> str | None:
        """The first that moved, unless the batch norm after it did not."""
        first = None
        for name, moved in self.layers.items():
            if moved > NOTICEABLE:
                first = first or name
                if name in batch_norms:
                    break
            elif name in batch_norms:
                first = None
        return first


def _reshaped(name: str, before: Fingerprint, now: Fingerprint) -> str | None:
    if before.shape != now.shape:
        return f"the output {name} was {spell_shape(before.shape)}, and is {spell_shape(now.shape)}"
    if before.non_finite != now.non_finite:
        return f"the output {name} had {before.non_finite:,} NaN or Inf, and has {now.non_finite:,}"
    return None
