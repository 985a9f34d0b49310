"""What a model computes on a few inputs, small enough to keep under version control, and how far that has moved."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from bndiag.numerics.filled_values import masked_entries
from bndiag.numerics.formats import Array, is_float
from bndiag.support.wording import some, spell_shape

DIGITS = 7
RESOLUTION = 2e-6
"""The least movement that so many digits show for certain."""
_COLUMNS = 4093
"""A prime, so that no tensor's own rows line up with those of the projection."""
_SPREAD, _USUAL_SQUARED_GAP = (5**0.5 - 1) / 2, 0.25
"""Integers are spread over 0 to 1 by their multiples of the golden ratio, so that any two lie about as far apart."""
_LEAST_IN_COLUMNS = 3e-3
"""At one size, a small column magnifies the rounding of a new export's weights."""
NOTICEABLE = 1e-5
"""Beyond the digits that are stored, and the rounding of the steps that only a runtime can compute."""


@dataclass(frozen=True)
class Fingerprint:
    """`size` is what a movement is measured against; None for integers. NaN and Inf count as 0, and in `non_finite`.

    `values` are all of a small tensor's. Of a large one they are sums with random signs, which keep distances, so that
    a change in any element shows.
    """

    shape: tuple[int, ...]
    size: float | None
    values: tuple[float, ...]
    non_finite: int = 0

    @classmethod
    def of(cls, array: Array, length: int, floor: float = 0.0) -> "Fingerprint":
        """With at most `length` values. `floor` is the least size of an element."""
        flat, non_finite = _flattened(array)
        if not is_float(array):
            values = array.astype(np.float64).ravel() if flat.size <= length else _projected(flat, length).round(DIGITS)
            return cls(array.shape, None, tuple(values.tolist()))
        size = max(float(np.linalg.norm(flat)), floor * math.sqrt(flat.size))
        values = flat if flat.size <= length else _projected(flat, length)
        return cls(array.shape, _short(size), tuple(map(_short, values.tolist())), non_finite)

    @property
    def _kind(self) -> tuple[object, ...]:
        return self.shape, self.non_finite, self.size is None, len(self.values)

    def movement(self, now: "Fingerprint") -> float:
        """About the relative L2 distance; for integers, the fraction that differ. Inf for another kind of tensor."""
        if self._kind != now._kind:
            return math.inf
        if self.values == now.values:
            return 0.0
        if self.size is None and len(self.values) == math.prod(self.shape):
            return float(np.mean(np.array(self.values) != now.values))
        if self.size is None:
            return min(math.dist(self.values, now.values) ** 2 / _USUAL_SQUARED_GAP / math.prod(self.shape), 1.0)
        return math.dist(self.values, now.values) / self.size if self.size else math.inf


class Projection:
    """The fingerprint of many arrays as one, made without keeping them."""

    def __init__(self, length: int) -> None:
        self._sums, self._arrays = np.zeros(length), 0
        self._elements, self._squared_size, self._non_finite, self._are_floats = 0, 0.0, 0, True

    def add(self, array: Array, floor: float = 0.0) -> None:
        (flat, non_finite), self._are_floats = _flattened(array), is_float(array)
        self._sums += _projected(flat, len(self._sums), self._arrays)
        self._squared_size += max(float(flat @ flat), floor**2 * flat.size)
        self._arrays, self._elements = self._arrays + 1, self._elements + flat.size
        self._non_finite += non_finite

    def fingerprint(self) -> Fingerprint:
        """That of integers has a size too, by which a movement is about the root of the fraction that differ."""
        size = math.sqrt(self._squared_size if self._are_floats else _USUAL_SQUARED_GAP * self._elements)
        return Fingerprint((self._elements,), _short(size), tuple(map(_short, self._sums.tolist())), self._non_finite)


def _flattened(array: Array) -> tuple[Array, int]:
    """Floats with 0 for NaN, Inf and a mask's fill, or integers spread over 0 to 1. Also counts the NaN and Inf."""
    flat = array.astype(np.float64).ravel()
    if not is_float(array):
        return flat * _SPREAD % 1, 0
    finite, masked = np.isfinite(flat), masked_entries(flat, flat)
    return np.where(finite if masked is None else finite & ~masked, flat, 0), int(np.count_nonzero(~finite))


def _short(value: float) -> float:
    return float(f"{value:.{DIGITS}g}")


def _projected(flat: Array, length: int, seed: int = 0) -> Array:
    """An element's sign is its row's times its column's. NumPy guarantees the stream of `RandomState` for good."""
    table = np.pad(flat, (0, -flat.size % _COLUMNS)).reshape(-1, _COLUMNS)
    random = np.random.RandomState(seed)
    columns, rows = (np.sign(random.random_sample((length, size)) - 0.5) for size in (_COLUMNS, len(table)))
    return ((rows @ table) * columns).sum(1) / math.sqrt(length)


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
class Survey:
    """Of all `samples`. `columns` has each output with every column at one size, and `predictions` the best classes."""

    samples: int
    inputs: Fingerprint
    outputs: Mapping[str, Fingerprint]
    columns: Mapping[str, Fingerprint]
    predictions: tuple[int, ...]


@dataclass(frozen=True)
class Snapshot:
    """Of the float64 run, which is the same on every machine. `layers` are in running order, convolutions included.

    All but the `survey` are of the first batch. A baseline of format 2 has no survey.
    """

    recipe: Recipe
    inputs: tuple[Fingerprint, ...]
    outputs: Mapping[str, Fingerprint]
    layers: Mapping[str, Fingerprint]
    survey: Survey | None = None

    def has_inputs_of(self, other: "Snapshot") -> bool:
        if self.survey and other.survey and self.survey.inputs.movement(other.survey.inputs) > RESOLUTION:
            return False
        if len(self.inputs) != len(other.inputs) or self.recipe.outputs != other.recipe.outputs:
            return False
        return all(a.movement(b) <= RESOLUTION for a, b in zip(self.inputs, other.inputs, strict=True))


@dataclass(frozen=True)
class Movement:
    """`outputs` is that of the output that moved most, and `layers` each common layer's, in running order.

    `reshaped` says how the outputs differ in kind, if they do. `columns` is the movement with every column at one size,
    and `flipped` counts the predictions that have changed, of so many `predictions`.
    """

    outputs: float
    layers: Mapping[str, float]
    reshaped: str | None
    tolerance: float
    columns: float = 0.0
    flipped: int = 0
    predictions: int = 0

    @classmethod
    def between(cls, before: Snapshot, now: Snapshot, tolerance: float) -> "Movement":
        names = list(now.layers)
        renamed = [layer.shape for layer in before.layers.values()] == [new.shape for new in now.layers.values()]
        recorded = dict(zip(names, before.layers.values(), strict=True)) if renamed else before.layers
        layers = {name: recorded[name].movement(now.layers[name]) for name in names if name in recorded}
        reordered = before.outputs.keys() == now.outputs.keys() and list(before.outputs) != list(now.outputs)
        if reordered or len(before.outputs) != len(now.outputs):
            reshaped = f"the outputs were {some(before.outputs)}, and are {some(now.outputs)}"
            return cls(math.inf, layers, reshaped, tolerance)
        pairs = list(zip(now.outputs, before.outputs.values(), now.outputs.values(), strict=True))
        moved = max((old.movement(new) for _, old, new in pairs), default=0.0)
        found = cls(moved, layers, next(filter(None, (_reshaped(*pair) for pair in pairs)), None), tolerance)
        if not (before.survey and now.survey) or found.reshaped:
            return found
        old, new = before.survey, now.survey
        are_alike = len(old.predictions) == len(new.predictions)
        return replace(
            found,
            outputs=max(moved, _largest_movement(old.outputs, new.outputs)),
            columns=_largest_movement(old.columns, new.columns),
            flipped=int(np.count_nonzero(np.array(old.predictions) != new.predictions)) if are_alike else 0,
            predictions=len(new.predictions) * are_alike,
        )

    @property
    def is_in_small_columns(self) -> bool:
        return self.outputs <= self.tolerance and self.columns > max(self.tolerance, _LEAST_IN_COLUMNS)

    def is_too_large(self, batch_norms: Collection[str]) -> bool:
        """A convolution alone does not count, since a repair may move a term between it and its batch norm."""
        largest = max([self.outputs, *(moved for name, moved in self.layers.items() if name in batch_norms)])
        many_flipped = self.flipped - math.sqrt(self.flipped) > self.tolerance * self.predictions
        return largest > max(self.tolerance, RESOLUTION) or self.is_in_small_columns or many_flipped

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


def _largest_movement(before: Mapping[str, Fingerprint], now: Mapping[str, Fingerprint]) -> float:
    """Outputs go by their place, since an export may name them anew."""
    return max((old.movement(new) for old, new in zip(before.values(), now.values(), strict=False)), default=0.0)


def _reshaped(name: str, before: Fingerprint, now: Fingerprint) -> str | None:
    if before.shape != now.shape:
        return f"the output {name} was {spell_shape(before.shape)}, and is {spell_shape(now.shape)}"
    if before.non_finite != now.non_finite:
        return f"the output {name} had {before.non_finite:,} NaN or Inf, and has {now.non_finite:,}"
    return None
