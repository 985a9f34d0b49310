"""An index of the weights of a model. Its filters pair with those of another by direction, whatever their names."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bndiag.formats.onnx.products import Arithmetic, Product, line_of
from bndiag.graph.folds import channels_first, weight_key
from bndiag.graph.model import Model, outside_batch_norms
from bndiag.numerics.formats import Array

_SAMPLED_FILTERS, _SAMPLED_WEIGHTS = 24, 32
_PARALLEL = 0.05
"""The cosine of a typical pair of filters may fall this far short of 1, as it does with coarse int8 levels."""
_TIED = 4
"""A filter of one weight is parallel to any, so several banks can fit about as well."""
_MOST_TRIED = 16
_ORDER_SLACK = 1e-4
"""Sorted random weights are all rather alike, so filters in another order must agree this well."""
_FEWEST_TO_SORT, _MOST_SORTED = 8, 4
_EXACT = 1e-12
"""Misalignments below this count as equal."""


@dataclass(frozen=True, eq=False)
class Bank:
    """The filters of one layer of the source. `bias` is None if it has none."""

    name: str
    weight: Array
    bias: Array | None
    tensors: frozenset[tuple[int, float]]

    def in_shape(self, shape: tuple[int, ...]) -> Iterator[Array]:
        """The weight in this shape, for each layout in which it fits: channel-first, and then channel-last."""
        if self.weight.size == math.prod(shape):
            readings = (self.weight, *channels_first(self.weight))
            yield from (reading.reshape(shape) for reading in readings if fits_shape(reading, shape))


def fits_shape(array: Array, shape: tuple[int, ...]) -> bool:
    """Whether the two shapes differ only in axes of size 1."""
    return array.squeeze().shape == tuple(size for size in shape if size != 1)


class WeightIndex:
    """A model's weights, to be looked up by shape. `vectors` are those that are no part of a batch norm."""

    def __init__(self, model: Model) -> None:
        weights = list(model.weights())
        others = outside_batch_norms(weights, model.layers)
        self.vectors = [array.ravel().astype(np.float64) for _, array in others if array.size in array.shape]
        self.banks = list(_of_graph(model) if model.framework == "onnx" else _of_checkpoint(weights))
        self._by_size: dict[int, list[Bank]] = defaultdict(list)
        for bank in self.banks:
            self._by_size[bank.weight.size].append(bank)

    def in_shape(self, shape: tuple[int, ...]) -> Iterator[tuple[Bank, Array]]:
        """Each way to read a bank as a weight of this shape."""
        return ((bank, weight) for bank in self._by_size[math.prod(shape)] for weight in bank.in_shape(shape))


def _of_graph(source: Model) -> Iterator[Bank]:
    for product in Arithmetic(source).products:
        if (weight := product.weight()) is None or (bias := product.bias(len(product.filters(weight)))) is None:
            continue
        if not product.has_bias and [step.node.op_type for step in product.steps_after(weight)[:1]] == ["Add"]:
            bias = line_of(product.following[:1], len(bias))[1]
        yield Bank(product.node.name, weight, bias if bias.any() else None, frozenset(map(weight_key, (weight, bias))))


def _of_checkpoint(stored: Sequence[tuple[str, Array]]) -> Iterator[Bank]:
    modules: dict[str, dict[str, Array]] = defaultdict(dict)
    for key, array in stored:
        module, _, name = re.sub(r"parametrizations\.weight\.", "", key).replace("/", ".").rpartition(".")
        modules[module][name.removesuffix(":0")] = array
    for module, tensors in modules.items():
        keys = frozenset(map(weight_key, tensors.values()))
        weights = _effective_weights(tensors)
        biases = [array for name, array in tensors.items() if array.ndim == 1 and (name == "bias" or name.isdecimal())]
        for name, weight in weights.items():  # In a separable convolution, the pointwise weight has the bias.
            bias = biases[0].astype(np.float64) if biases and name == max(weights) else None
            yield Bank(module, weight, bias, keys)


def _effective_weights(tensors: dict[str, Array]) -> dict[str, Array]:
    """Pruning and weight normalisation store a weight in two parts, which are combined here as the module does."""
    if {"weight_orig", "weight_mask"} <= tensors.keys():
        tensors = {"weight": tensors["weight_orig"] * tensors["weight_mask"]}
    for length, direction in (("weight_g", "weight_v"), ("original0", "original1")):
        if {length, direction} <= tensors.keys() and tensors[length].ndim == tensors[direction].ndim:
            wide = tensors[direction].astype(np.float64)
            axes = tuple(axis for axis, size in enumerate(tensors[length].shape) if size == 1)
            tensors = {"weight": wide * tensors[length] / np.sqrt(np.square(wide).sum(axes, keepdims=True))}
    return {name: array for name, array in tensors.items() if array.ndim > 1}


@dataclass(frozen=True, eq=False)
class Pairing:
    """`filters` are the bank's, in the product's layout. If `reordered`, their weights are compared sorted."""

    bank: Bank
    filters: Array
    reordered: bool = False

    def rows(self, own: Array, channels: Array | slice = slice(None)) -> tuple[Array, Array]:
        """These channels of the product's `own` filters and of the source's, as float64 rows in one order."""
        ours, theirs = (array[channels].astype(np.float64, order="C") for array in (own, self.filters))
        ours, theirs = ours.reshape(len(ours), -1), theirs.reshape(len(theirs), -1)
        if not self.reordered:
            return ours, theirs
        ours, theirs = np.sort(ours), np.sort(theirs)
        is_negative = dots(ours, theirs) < -dots(ours, theirs[:, ::-1])
        return ours, np.where(is_negative[:, None], theirs[:, ::-1], theirs)


def dots(a: Array, b: Array) -> Array:
    return np.einsum("ij,ij->i", a, b)


class _Options(NamedTuple):
    """The ways to read the banks as one shape of weight, with the `_sketch` of each."""

    pairings: list[Pairing]
    directions: Array
    peaks: Array


def _sketch(filters: Array) -> tuple[Array, Array]:
    """For a sample of the filters: the direction of their first weights, and their peak over their length."""
    rows = filters[:: max(1, len(filters) // _SAMPLED_FILTERS)].astype(np.float64)
    rows = rows.reshape(len(rows), -1)
    start = rows[:, :_SAMPLED_WEIGHTS]
    directions = start / np.linalg.norm(start, axis=1, keepdims=True)
    return np.nan_to_num(directions), np.nan_to_num(np.abs(rows).max(1) / np.linalg.norm(rows, axis=1))


class FilterIndex:
    """A deep net has hundreds of banks of one shape, so only those with the nearest sketches are tried in full."""

    def __init__(self, weights: WeightIndex) -> None:
        self._weights, self._options = weights, dict[Hashable, _Options]()

    def _options_for(self, product: Product, shape: tuple[int, ...]) -> _Options:
        key = product.op, shape, product.options.get("group"), product.options.get("transB")
        if key not in self._options:
            found = [Pairing(bank, product.filters(weight)) for bank, weight in self._weights.in_shape(shape)]
            sketches = [_sketch(pairing.filters) for pairing in found]
            self._options[key] = _Options(found, *(np.array([sketch[part] for sketch in sketches]) for part in (0, 1)))
        return self._options[key]

    def pairings(self, product: Product, weight: Array) -> list[Pairing]:
        """The banks whose filters point as the product's do."""
        options, own = self._options_for(product, weight.shape), product.filters(weight)
        if not options.pairings:
            return []
        directions, peaks = _sketch(own)
        likeness = np.abs(np.einsum("bij,ij->bi", options.directions, directions)).sum(1)
        most = None if own[0].size == 1 else _MOST_TRIED
        nearest = [options.pairings[at] for at in np.argsort(-likeness, kind="stable")[:most]]
        if (found := _parallel(own, nearest, _PARALLEL)) or own[0].size < _FEWEST_TO_SORT:
            return found
        order = np.argsort(np.abs(options.peaks - peaks).sum(1), kind="stable")[:_MOST_SORTED]
        reordered = [replace(options.pairings[at], reordered=True) for at in order]
        return _parallel(own, reordered, _ORDER_SLACK / own[0].size ** 0.5)


def _parallel(own: Array, options: Sequence[Pairing], limit: float) -> list[Pairing]:
    first_weights = own.reshape(len(own), -1)[:, :_SAMPLED_WEIGHTS].astype(np.float64)
    sizes = np.nan_to_num(np.abs(first_weights).sum(1), posinf=0)
    larger = np.flatnonzero(sizes >= np.median(sizes))  # Rounding leaves little of the smallest filters.
    channels = larger[:: max(1, len(larger) // _SAMPLED_FILTERS)]
    misses = [_misalignment(*pairing.rows(own, channels)) for pairing in options]
    limit = min(limit, _TIED * min(misses) + _EXACT)
    tied = {pairing.bank: pairing for pairing, miss in zip(options, misses, strict=True) if miss <= limit}
    return list(tied.values())


def _misalignment(ours: Array, theirs: Array) -> float:
    with np.errstate(all="ignore"):
        misses = 1 - np.abs(dots(ours, theirs)) / np.sqrt(dots(ours, ours) * dots(theirs, theirs))
    misses = misses[np.isfinite(misses)]
    return max(float(np.median(misses)), 0.0) if misses.size else 1.0
