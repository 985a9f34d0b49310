"""The weights that two files do not share, where nothing is run."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bndiag.explain.weights.causes import WrongWeight
from bndiag.explain.weights.directions import Directions, likeness
from bndiag.formats.pytorch.weights import sole_attribute
from bndiag.graph.folds import channels_first, weight_key
from bndiag.graph.model import Model, outside_batch_norms
from bndiag.numerics.formats import FP32, Array

_LEAST_SLACK = 1e-6
"""Summing in another order moves a norm this much."""
_ELEMENT_SLACK = 4
"""Rounding errors cancel in a norm, so the values themselves may be this many times further apart."""
_SAMPLED, _HELD = 256, 0.5
"""One tensor is made from another if that holds this share of a sample of its numbers."""


@dataclass(frozen=True, eq=False)
class _Weight:
    name: str
    array: Array
    is_aside: bool = False
    """It lies beside the net, where a training wrapper may hold vectors of its own, such as the loss's class weights.
    """

    @cached_property
    def norm(self) -> float:
        return float(np.linalg.norm(self.array.astype(np.float64).ravel()))

    @property
    def has_filters(self) -> bool:
        return self.array.squeeze().ndim > 1

    @property
    def is_of_a_layer(self) -> bool:
        """A file also holds tensors that the other need not have, such as anchors, or a parameter for training."""
        is_named_so = re.search(r"(weight|bias|kernel|vars/\d+)(_\w+)?(:0)?$", self.name) and "table" not in self.name
        return bool(is_named_so and not self.is_aside)

    def is_made_from(self, other: "_Weight") -> bool:
        """An exporter splits, joins and gathers weights, which changes no number."""
        sample = self.array.flat[:: max(1, self.array.size // _SAMPLED)]
        return bool(np.isin(sample[sample != 0], other.array).sum() >= max(1, _HELD * np.count_nonzero(sample)))


class StoredWeights:
    """`wrong` has the weights that differ, `lacking` the reference's that the model has nothing like, and `surplus`
    the model's own such. `layers` counts the weights with filters that differ, and all.

    Those whose `weight_key` is in `compared` are left out. With `any_gains`, a batch norm is folded in somewhere, so
    only the directions of the filters can be compared.
    """

    def __init__(
        self, model: Model, reference: Model, compared: Collection[tuple[int, float]], any_gains: bool
    ) -> None:
        self._model, self._reference = model, reference
        self._slack = max(_LEAST_SLACK, *(2 * side.stored_format.unit_roundoff for side in (model, reference)))
        own, theirs = ([*_weights(side, compared, any_gains)] for side in (model, reference))
        # Zeros stand for an absent bias, and a lone number is mostly a setting. They count only beside a namesake.
        shared = {(weight.name, weight.array.size) for weight in own} & {
            (weight.name, weight.array.size) for weight in theirs
        }
        own, self._theirs = (
            [
                weight
                for weight in side
                if (weight.array.size > 1 and weight.array.any()) or (weight.name, weight.array.size) in shared
            ]
            for side in (own, theirs)
        )
        self._index = Directions()
        for weight in self._theirs:
            self._index.add(weight.array)
        namesakes = self._namesakes(own)
        pairs = {mine: other for mine, other in namesakes.items() if not self._is_same(mine, other, any_gains)}
        left, others = self._unmatched(
            [weight for weight in own if weight not in namesakes], namesakes.values(), any_gains
        )
        for mine in list(left):  # What is left of one size pairs by likeness, and then by order.
            alike = [other for other in others if other.array.size == mine.array.size]
            if other := max(alike, key=lambda other, mine=mine: _related(mine, other), default=None):  # type: ignore[misc]
                pairs[mine] = other
                left.remove(mine)
                others.remove(other)
        by_size = sorted(pairs.items(), key=lambda pair: not pair[0].has_filters)
        self.wrong = [self._wrong(mine, other, any_gains) for mine, other in by_size]
        self.lacking = [weight.name for weight in others if weight.is_of_a_layer]
        self.unchecked = [weight.name for weight in others if not (weight.is_of_a_layer or weight.is_aside)]
        widths = {layer.channel_count for layer in model.layers}
        biases = [
            weight
            for weight in left
            if weight.array.ndim == 1 and weight.array.size in widths and (weight.array != 1).any()
        ]
        self.surplus = [
            weight.name for weight in left if weight.is_of_a_layer or (weight in biases and not weight.is_aside)
        ]
        every = sum(array.squeeze().ndim > 1 for _, array in reference.weights())
        self.layers = sum(weight.has_filters for weight in pairs), every

    def _namesakes(self, own: Sequence[_Weight]) -> dict[_Weight, _Weight]:
        """Names pair unless they mislead, which they do where hardly any agree and the values pair otherwise."""
        by_name = {weight.name: weight for weight in self._theirs if weight.name}
        pairs = {weight: by_name[weight.name] for weight in own if weight.name in by_name}
        pairs = {mine: other for mine, other in pairs.items() if mine.array.size == other.array.size}
        crossed = sum(
            not self._is_same(mine, other, False) and any(self._is_same(mine, weight, False) for weight in self._theirs)
            for mine, other in pairs.items()
        )
        return pairs if len(pairs) == len(own) == len(self._theirs) or crossed <= len(pairs) / 2 else {}

    def _unmatched(
        self, own: Sequence[_Weight], taken: Collection[_Weight], any_gains: bool
    ) -> tuple[list[_Weight], list[_Weight]]:
        """Equal weights may be stored once, so each can stand for several."""
        used, left = set(taken), []
        for mine in own:
            same = [other for other in self._theirs if self._is_same(mine, other, any_gains)]
            used.update(same)
            left += [] if same else [mine]
        for other in (other for other in self._theirs if other not in used):
            used.update([other] if any(self._is_same(twin, other, False, True) for twin in taken) else ())
        others = [other for other in self._theirs if other not in used]
        is_exact = self._model.stored_format is self._reference.stored_format is FP32
        parts = {
            weight
            for mine in left
            for other in others
            if mine.array.size != other.array.size
            and (mine.is_made_from(other) or other.is_made_from(mine) if is_exact else self._is_parallel(mine, other))
            for weight in (mine, other)
        }
        return [weight for weight in left if weight not in parts], [weight for weight in others if weight not in parts]

    def _is_parallel(self, own: _Weight, other: _Weight) -> bool:
        return any(self._theirs[at] is other for at in self._index.parallel_to(own.array))

    def _is_same(self, own: _Weight, other: _Weight, any_gains: bool, are_theirs: bool = False) -> bool:
        if own.array.size != other.array.size:
            return False
        if own.array.shape == other.array.shape and np.array_equal(own.array, other.array, equal_nan=True):
            return True
        if any_gains:
            return self._is_parallel(own, other)
        side = self._reference if are_theirs else self._model
        is_as_long = bool(np.isclose(own.norm, other.norm, self._slack, 0))
        return is_as_long and _same(own.array, other.array, side, self._reference, self._slack)

    def _wrong(self, own: _Weight, other: _Weight, any_gains: bool) -> WrongWeight:
        holders = (
            weight.name for weight in self._theirs if weight is not other and self._is_same(own, weight, any_gains)
        )
        holder = next(holders, None) or next((self._theirs[at].name for at in self._index.parallel_to(own.array)), None)
        name = other.name if other.is_of_a_layer or not own.is_of_a_layer else own.name
        theirs = max(_layouts(own, other), key=lambda layout: likeness(own.array.squeeze(), layout))
        return WrongWeight.of(name, own.array.squeeze(), theirs, None if holder == other.name else holder)


def _layouts(own: _Weight, other: _Weight) -> list[Array]:
    shape, theirs = own.array.squeeze().shape, other.array
    readings = [reading.squeeze() for reading in (theirs, *(channels_first(theirs) if theirs.ndim > 1 else ()))]
    return [reading for reading in readings if reading.shape == shape] or [theirs.reshape(shape)]


def _related(own: _Weight, other: _Weight) -> int:
    """A likeness in so few steps that chance makes no difference."""
    return int(2 * max(likeness(own.array.squeeze(), layout) for layout in _layouts(own, other)))


def _weights(model: Model, compared: Collection[tuple[int, float]], filters_only: bool) -> Iterator[_Weight]:
    """Batch norms are compared as layers, so they are left out."""
    weights = [(name, array) for name, array in model.weights() if not compared or weight_key(array) not in compared]
    net = sole_attribute((layer.id for layer in model.layers), {name: array.shape for name, array in weights})
    for name, array in outside_batch_norms(weights, model.layers):
        if array.size:
            is_aside = model.framework == "pytorch" and not name.startswith(net)
            weight = _Weight(model.origin.weight_names.get(name, name), array, is_aside)
            yield from [weight] if weight.has_filters or not filters_only else ()


def _same(own: Array, other: Array, model: Model, reference: Model, slack: float) -> bool:
    def close(a: Array, b: Array) -> bool:
        return a.size == b.size and bool(
            np.linalg.norm(a.ravel() - b.ravel()) <= _ELEMENT_SLACK * slack * np.linalg.norm(b)
        )

    own, other = own.astype(np.float64), other.astype(np.float64)
    crosses = (model.framework == "keras") != (reference.framework == "keras")
    if own.ndim == other.ndim == 2:
        # Flattening channel-last data reorders a matrix's inputs, so only each output's norm must agree.
        theirs = np.linalg.norm(other, axis=int(reference.framework != "keras"))
        axes = (0, 1) if model.framework == "onnx" else (int(model.framework != "keras"),)
        if crosses:
            return any(close(np.linalg.norm(own, axis=axis), theirs) for axis in axes)
        return close(own, other) or ("onnx" in (model.framework, reference.framework) and close(own.T, other))
    if not crosses or min(own.ndim, other.ndim) < 3:
        return close(own, other)
    keras, channel_first = (own, other) if model.framework == "keras" else (other, own)
    return any(close(reading, channel_first) for reading in channels_first(keras))
