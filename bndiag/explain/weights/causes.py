"""What it means that a weight is not the other side's, and the words for it."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bndiag.explain.weights.directions import likeness
from bndiag.measures.metric import distance
from bndiag.numerics.formats import Array
from bndiag.support.wording import count, some

RULE, OTHER_CHECKPOINT = "weight-mismatch", "other-checkpoint"
_RELATED, _BY_CHANCE = 0.5, 3
"""Two weights are related from this cosine on, unless it is within so many deviations of what chance gives."""
_FEWEST_FOR_A_CHECKPOINT = 3
_PARALLEL = 1 - 1e-9


@dataclass(frozen=True)
class WrongWeight:
    """`name` is the weight that it should be, and `holder` the one that it is instead, if the other side has it."""

    name: str
    cause: str
    error: float
    holder: str | None = None
    is_zero: bool = False
    has_other_gains: bool = False

    @classmethod
    def of(cls, name: str, own: Array | None, theirs: Array | None, holder: str | None) -> "WrongWeight":
        """The two arrays are in one layout, or None if that is not known."""
        if own is None or theirs is None:
            return cls(name, "exchanged" if holder else "not-loaded", np.nan, holder)
        error, is_related = distance(own, theirs), are_related(own, theirs)
        cause = "values" if is_related else "exchanged" if holder else "not-loaded"
        return cls(
            name,
            cause,
            error,
            None if is_related else holder,
            not own.any(),
            own.ndim > 2 and _are_parallel(own, theirs),
        )


def _are_parallel(own: Array, theirs: Array) -> bool:
    """Whether every filter is a multiple of the other side's."""
    a, b = (weight.reshape(len(weight), -1).astype(np.float64) for weight in (own, theirs))
    return bool((np.abs((a * b).sum(1)) >= _PARALLEL * np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)).all())


def are_related(own: Array, theirs: Array) -> bool:
    least = max(_RELATED, min(_BY_CHANCE / own.size**0.5, 0.99))
    return distance(own, theirs) < _RELATED / 2 or likeness(own, theirs) > least


def in_words(cause: str, weights: Sequence[WrongWeight], layers: tuple[int, int], other: str) -> str:
    """`layers` counts those that differ, and all. `other` is what the other side is called."""
    first, names = weights[0], list(dict.fromkeys(weight.name for weight in weights))
    others = f"; likewise {some(names[1:], 3)}" if len(names) > 1 else ""
    if cause == OTHER_CHECKPOINT:
        errors = [weight.error for weight in weights if np.isfinite(weight.error)]
        related = sum(weight.cause == "values" for weight in weights) > len(weights) / 2
        how = f"by a median of {statistics.median(errors):.1e}" if related and errors else "and are unrelated to them"
        return f"the weights of {layers[0]} of its {count(layers[1], 'layer')} differ from {other}'s, {how}"
    if cause == "exchanged":
        return f"in the place of {first.name} it holds {other}'s {first.holder}{others}"
    if cause == "values" and first.has_other_gains:
        return (
            f"{first.name} has {other}'s filters with other gains, as if its folded norm had other parameters{others}"
        )
    if cause == "values":
        return f"{first.name} differs from {other}'s by {first.error:.1e}, but is related to it{others}"
    state = f"is all zeros, unlike {other}'s" if first.is_zero else f"is unrelated to {other}'s"
    return f"{first.name} {state}, as if it had never been loaded{others}"


def by_cause(wrong: Sequence[Sequence[WrongWeight]], layers: tuple[int, int]) -> dict[str, list[int]]:
    """Which of these places make up each finding. The first weight of a place gives its cause."""
    differing, total = layers
    is_most = differing >= _FEWEST_FOR_A_CHECKPOINT and differing > total / 2
    if is_most and sum(weights[0].cause != "exchanged" for weights in wrong) >= _FEWEST_FOR_A_CHECKPOINT:
        return {OTHER_CHECKPOINT: list(range(len(wrong)))}
    groups: dict[str, list[int]] = {}
    for place, weights in enumerate(wrong):
        groups.setdefault(weights[0].cause, []).append(place)
    return groups
