"""What has moved between two snapshots of a model on the same inputs."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from bndiag.judge.snapshot import Snapshot
from bndiag.numerics.fingerprint import RESOLUTION, Fingerprint
from bndiag.support.wording import some, spell_shape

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
    tolerance: float

    @classmethod
    def between(cls, before: Snapshot, now: Snapshot, tolerance: float) -> "Movement":
        names = list(now.layers)
        renamed = [each.shape for each in before.layers.values()] == [each.shape for each in now.layers.values()]
        recorded = dict(zip(names, before.layers.values(), strict=True)) if renamed else before.layers
        layers = {name: recorded[name].movement(now.layers[name]) for name in names if name in recorded}
        reordered = before.outputs.keys() == now.outputs.keys() and list(before.outputs) != list(now.outputs)
        if reordered or len(before.outputs) != len(now.outputs):
            reshaped = f"the outputs were {some(before.outputs)}, and are {some(now.outputs)}"
            return cls(math.inf, layers, reshaped, tolerance)
        pairs = list(zip(now.outputs, before.outputs.values(), now.outputs.values(), strict=True))
        moved = max((old.movement(new) for _, old, new in pairs), default=0.0)
        return cls(moved, layers, next(filter(None, (_reshaped(*pair) for pair in pairs)), None), tolerance)

    def is_too_large(self, batch_norms: Collection[str]) -> bool:
        """A convolution alone does not count, since a repair may move a term between it and its batch norm."""
        largest = max([self.outputs, *(each for name, each in self.layers.items() if name in batch_norms)])
        return largest > max(self.tolerance, RESOLUTION)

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
