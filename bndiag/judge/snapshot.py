"""What a model computes on a few inputs, in a form small enough to keep under version control."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bndiag.numerics.fingerprint import RESOLUTION, Fingerprint


@dataclass(frozen=True)
class Recipe:
    """How to make the same run again. `files` are as `--input` gave them; with `shapes`, the inputs are random."""

    files: tuple[tuple[str, Path], ...] = ()
    image: Mapping[str, object] = field(default_factory=dict)
    seed: int = 0
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()
    weights: str | None = None


@dataclass(frozen=True)
class Snapshot:
    """Of the float64 run, which is the same on every machine. `layers` are in running order, convolutions included."""

    recipe: Recipe
    inputs: tuple[Fingerprint, ...]
    outputs: Mapping[str, Fingerprint]
    layers: Mapping[str, Fingerprint]

    def has_inputs_of(self, other: "Snapshot") -> bool:
        if len(self.inputs) != len(other.inputs) or self.recipe.outputs != other.recipe.outputs:
            return False
        return all(a.movement(b) <= RESOLUTION for a, b in zip(self.inputs, other.inputs, strict=True))
