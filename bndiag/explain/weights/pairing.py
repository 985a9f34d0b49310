"""Pairing the norms of two models. Names differ between frameworks, so values come first."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from bndiag.errors import OptionError
from bndiag.graph.model import Layer, Model, parameter_table
from bndiag.numerics.formats import FP32, Array, FloatFormat, stored_as
from bndiag.records import Pair

_ALIKE = 0.02
"""Two layers whose vectors are this near are one, even after rounding to bf16."""
_SAMPLED_CHANNELS = 16
"""Every layer is compared with every other, and this many channels tell them apart."""
_OTHER_VECTORS, _NAME_AND_PLACE = 1e-3, 1e-9
"""Ties are broken by the two vectors that agree least, and then by name and position, with these weights."""
_WEIGHTS_SAMPLED = 16
"""A converter may leave a few weights wide, so the format is that of most of these."""


@dataclass(frozen=True)
class LayerPair:
    own: Layer
    other: Layer
    record: Pair


def _distances(own: Sequence[Layer], others: Sequence[Layer]) -> Array:
    """A matrix of relative distances. Only the two closest vectors count, in any role, so no fault hides a pair."""
    a, b = (parameter_table(side, slice(_SAMPLED_CHANNELS)) for side in (own, others))
    found = np.empty((len(a), len(b)))
    with np.errstate(all="ignore"):
        for row, vectors in enumerate(a):
            gaps = np.linalg.norm(vectors[:, None, None] - b, axis=-1) / np.linalg.norm(b, axis=-1)
            nearest = np.sort(np.where(np.isfinite(gaps), gaps, 1).min(-1).clip(max=1), axis=0)
            found[row] = nearest[:2].mean(0) + _OTHER_VECTORS * nearest[2:].sum(0)
    return found


def _shape(layer: Layer) -> tuple[bool, int]:
    return layer.norm.stores_statistics, layer.channel_count


def _can_pair(own: Layer, other: Layer) -> bool:
    """A norm without parameters has no width, until an exporter gives it a scale of ones."""
    has_no_width = not own.norm.stores_statistics and 1 in (own.channel_count, other.channel_count)
    return _shape(own) == _shape(other) or (has_no_width and own.norm.kind == other.norm.kind)


def pair_layers(
    own: Sequence[Layer], others: Sequence[Layer], imposed: Mapping[str, str], names_first: bool = False
) -> list[LayerPair]:
    """Pairs by the user's choice, then by values, then by name, then by order where as many are left on each side.

    With `names_first`, two layers whose values have changed places are not taken for each other.
    """
    own, others = ([layer for layer in side if layer.channel_count] for side in (own, others))
    free, unpaired = {layer.id: layer for layer in own}, {layer.id: layer for layer in others}
    pairs: dict[str, LayerPair] = {}

    def pair(mine: str, theirs: str, by: str) -> None:
        if mine in free and theirs in unpaired and _can_pair(free[mine], unpaired[theirs]):
            record = Pair(other=theirs, model=mine, matched_by=by)  # type: ignore[arg-type]
            pairs[mine] = LayerPair(free.pop(mine), unpaired.pop(theirs), record)

    for theirs, mine in imposed.items():
        pair(mine, theirs, "option")
        if mine and mine not in pairs:
            raise OptionError(
                "map", f"--map {theirs}={mine}: these are not two layers of one size; --all lists the layers"
            )
        unpaired.pop(theirs, None)
    for name in list(free) if names_first else ():
        pair(name, name, "name")
    for size in set(map(_shape, own)) & set(map(_shape, others)):
        a, b = ([layer for layer in side if _shape(layer) == size] for side in (own, others))
        ties = np.array([[(x.id != y.id) + abs(i - j) / len(a) for j, y in enumerate(b)] for i, x in enumerate(a)])
        costs = _distances(a, b) + _NAME_AND_PLACE * ties
        for row, column in sorted(np.argwhere(costs < _ALIKE).tolist(), key=lambda at: costs[at[0], at[1]]):
            pair(a[row].id, b[column].id, "value")
    for name in list(free):
        pair(name, name, "name")
    for stores in (True, False):
        a, b = (
            [layer for layer in side.values() if layer.norm.stores_statistics == stores] for side in (free, unpaired)
        )
        if len(a) == len(b) and all(map(_can_pair, a, b)):
            for first, second in zip(a, b, strict=True):
                pair(first.id, second.id, "order")
    return [pairs[layer.id] for layer in own if layer.id in pairs]


def weights_format(model: Model) -> FloatFormat:
    """fp16 or bf16 if the weights have been through that format, even if they are stored wider again."""
    if model.stored_format.fraction_bits < FP32.fraction_bits:
        return model.stored_format
    filters = islice((array for _, array in model.weights() if array.ndim > 1), _WEIGHTS_SAMPLED)
    formats = Counter(map(stored_as, filters))
    return formats.most_common(1)[0][0] if formats else FP32
