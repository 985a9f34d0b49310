"""Further inputs, derived from one batch: other values, another batch size, and other sizes along open axes.

They stay valid. Arrays are cropped or tiled, so tokens stay in their table. Axes of one size stay of one size, and
masks, lengths and positions are made to fit.
"""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from bndiag.cases.feed import InputArrays
from bndiag.formats.pytorch.module import to_tensor
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import InputSpec
from bndiag.job import Inputs
from bndiag.numerics.formats import Array, is_float
from bndiag.runtimes.program import Program
from bndiag.support.wording import some, spell_shape

_LEAST_OPEN_SIZE = 5
"""A shorter axis holds channels or coordinates, whatever the file declares."""
_STRIDE = 32
"""Encoders with skip connections take only multiples of it."""
_OTHER_PARITY: Sequence[Callable[[int], int]] = (lambda size: size + 1, lambda size: size - 1)
_OTHER_SCALE: Sequence[Callable[[int], int]] = (
    lambda size: size // 2 + (size // 2 + size) % 2,
    lambda size: size - _STRIDE,
    lambda size: 2 * size,
)
"""Each has substitutes for a model that refuses it."""
_LONG, _MOST_POSITIONS = (256, 128, 64), 2048
"""A short prompt reaches neither the end of an attention window nor the later rows of a table of positions."""
_LOUDER, _SOFTER = 2.0, 0.5
"""Other values tell apart what agrees on the given ones: ReLU and ReLU6, or a maximum and a constant."""
_MULTIPLE = re.compile(r"(\d+) ?\* ?\w+")


@dataclass(frozen=True)
class Variation:
    """An array for each input, in the order of the given ones. `change` says what is new in them."""

    arrays: list[Array]
    is_resized: bool = False
    is_rebatched: bool = False
    change: str = ""
    is_long: bool = False
    """A model may be made for shorter sequences than its original, so it may refuse these."""

    @property
    def label(self) -> str:
        shapes = some(dict.fromkeys(spell_shape(array.shape) for array in self.arrays if array.ndim), 2)
        return f"{shapes} ({self.change})" if self.change else shapes

    def by_name(self, given: Program) -> dict[str, Array]:
        return dict(zip(given.named_inputs, self.arrays, strict=True))

    def for_runner(self, given: Program) -> object:
        """As the runner of the `given` program binds them."""
        tensors = map(to_tensor, self.arrays)
        return given.call.map(lambda _: next(tensors)) if given.call else self.by_name(given)

    def in_place_of(self, given: Program) -> Program:
        """A copy of the program that has these inputs. It cannot run; it only tells another side what to take."""
        other = copy.copy(given)
        other.inputs = dict(zip(given.inputs, map(to_tensor, self.arrays), strict=True))
        other.call = self.for_runner(given) if given.call else None
        return other

    def as_inputs(self, given: Program) -> Inputs:
        return self.in_place_of(given).call or InputArrays("derived inputs", [self.by_name(given)])


class Variations:
    """Of the inputs of the `given` program.

    A quantised model's ranges hold only for inputs `as_loud`, and about as long.
    """

    def __init__(self, given: Program, specs: Sequence[InputSpec], as_loud: bool = False) -> None:
        self._names = [name.lower() for name in given.named_inputs]
        self._arrays = arrays = [to_array(tensor) for tensor in given.inputs.values()]
        is_declared = bool(specs) and not specs[0].guessed and len(specs) == len(arrays)
        self._axes = _declared_axes(arrays, specs) if is_declared else _guessed_axes(arrays, specs)
        self._samples = len(arrays[0]) if arrays and 0 in self._axes[0] and arrays[0].ndim > 1 else None
        self._batch_name, self._as_loud = self._axes[0].get(0, "") if arrays else "", as_loud
        places = [
            (x.shape[axis], axis, name) for x, own in zip(arrays, self._axes, strict=True) for axis, name in own.items()
        ]
        self._lengths = {size for size, axis, name in places if not self._is_batch(size, axis, name)}
        self._multiples = {size: int(found[1]) for size, _, name in places if (found := _MULTIPLE.fullmatch(name))}
        # A mask over a cache and the new tokens is as long as both.
        pairs = combinations(sorted(self._lengths), 2) if len(arrays) > 2 else ()
        self._sums = {a + b: (a, b) for a, b in pairs if a + b in self._lengths}
        self._sizes = sorted(size for size in self._lengths - self._sums.keys() if size >= _LEAST_OPEN_SIZE)

    def _is_batch(self, size: int, axis: int, name: str) -> bool:
        if size != self._samples:
            return False
        is_a_length = axis in self._axes[0] and self._arrays[0].shape[axis] == size
        return axis == 0 or (name == self._batch_name if name and self._batch_name else not is_a_length)

    def groups(self) -> Iterator[Iterator[Variation]]:
        """Each is a list of substitutes, of which the first that runs is meant."""
        if self._arrays:
            counts = [3 if self._samples == 2 else 2, self._samples] if self._samples else [None]
            yield (self._made(count, {}, _LOUDER) for count in counts)
            yield from (
                self.resized(*change) for change in ((_OTHER_PARITY, -1.0), (_OTHER_SCALE, _SOFTER)) if self._sizes
            )
            yield from () if self._as_loud else [self._long()]

    def _long(self) -> Iterator[Variation]:
        """Only of a sequence, which has one open length. Tokens are one however few they are."""
        first = self._arrays[0]
        lengths = [first.shape[axis] for axis in self._axes[0] if axis or not self._samples]
        is_short_text = lengths and not is_float(first) and lengths[0] > 1
        sizes = (self._sizes or (lengths if is_short_text else [])) if len(lengths) == 1 else []
        rows = 1 if self._samples or first.ndim < 2 or 0 in self._axes[0] else len(first)
        for long in (long for long in _LONG if sizes and 2 * max(sizes) <= long <= _MOST_POSITIONS // rows):
            yield replace(self._made(self._samples and 1, dict.fromkeys(sizes, long), 1.0), is_long=True)

    def rebatched(self) -> list[Variation]:
        """A smaller and a larger batch, where there are such."""
        counts = (self._samples - 1, self._samples + 1) if self._samples else ()
        return [self._made(count, {}, 1.0) for count in counts if count]

    def resized(
        self, others: Sequence[Callable[[int], int]] = (*_OTHER_SCALE, *_OTHER_PARITY), gain: float = 1.0
    ) -> Iterator[Variation]:
        """All open sizes at once; then, since one may not really be open, each axis of the first input alone."""
        own = [
            axis for axis in self._axes[0] if self._arrays[0].shape[axis] in self._sizes and (axis or not self._samples)
        ]
        for only in [None, *(reversed(own) if len(own) > 1 and len(self._arrays) == 1 else ())]:
            for other in others:
                sizes = {size: other(size) for size in self._sizes}
                if sizes and all(
                    new >= _LEAST_OPEN_SIZE - 1 and not new % self._multiples.get(old, 1) for old, new in sizes.items()
                ):
                    yield from (
                        self._made(count, sizes, gain, only)
                        for count in dict.fromkeys([self._samples and 1, self._samples])
                    )

    def _made(self, count: int | None, sizes: Mapping[int, int], gain: float, only: int | None = None) -> Variation:
        sizes = {
            **sizes,
            **{total: sum(sizes.get(part, part) for part in parts) for total, parts in self._sums.items()},
        }
        found, is_padded = [], False
        has_mask = any("mask" in name for name in self._names)
        data = max(
            (x for x in self._arrays if is_float(x) and x.ndim > 1 and not _is_binary(x)), key=np.size, default=None
        )
        for x, own, name in zip(self._arrays, self._axes, self._names, strict=True):
            shape = list(x.shape)
            for axis, axis_name in own.items():
                is_batch = self._is_batch(shape[axis], axis, axis_name)
                if is_batch or only in (None, axis):
                    shape[axis] = (count or shape[axis]) if is_batch else sizes.get(shape[axis], shape[axis])
            y = (
                x[np.ix_(*(np.arange(new) % old for new, old in zip(shape, x.shape, strict=True)))]
                if x.ndim and x.size
                else x
            )
            if x is data or (not is_float(x) and x.ndim == 2 and x is self._arrays[0] and not _is_binary(x)):
                y = np.ascontiguousarray(np.flip(y, -1 if y.shape[-1] >= _LEAST_OPEN_SIZE else 1))
            if x is data and not self._as_loud:
                y = (y * (gain if x.min() < 0 else abs(gain))).astype(x.dtype)
            elif "mask" in name and x.ndim == 2 and x.size and _is_binary(x) and shape[1] > 2:
                y, is_padded = _padded(x, y.shape), True
            elif "position" in name and x.size and x.ndim and not is_float(x):
                y = (y[..., :1] + np.arange(shape[-1])).astype(x.dtype)
            elif not has_mask and x.dtype.kind == "i" and x.ndim == 2 and len(y) > 1 and 1 in own and shape[1] > 2:
                y, is_padded = (
                    y * _padded(np.ones_like(x), y.shape),
                    True,
                )  # Without a mask, token 0 is the usual filler.
            found.append(y)
        found = [self._with_lengths(name, y, found, sizes) for name, y in zip(self._names, found, strict=True)]
        is_padded |= any(_are_lengths(name, y) and np.ptp(y) > 0 for name, y in zip(self._names, found, strict=True))
        is_rebatched = count not in (None, self._samples)
        is_resized = any(old != new for old, new in sizes.items())
        change = "padded" if is_padded else "" if is_resized or is_rebatched else "other values"
        if gain == _LOUDER and data is not None and not self._as_loud:
            change = "doubled values" + ", padded" * is_padded
        return Variation(found, is_resized, is_rebatched, change)

    def _with_lengths(self, name: str, x: Array, arrays: Sequence[Array], sizes: Mapping[int, int]) -> Array:
        """Lengths are those of the mask.

        Else they keep their share of their axis, and the last of several is padded.
        """
        if not _are_lengths(name, x):
            return x
        masks = (y for other, y in zip(self._names, arrays, strict=True) if "mask" in other and y.shape[:1] == x.shape)
        if (mask := next((y for y in masks if y.ndim == 2), None)) is not None:
            return (mask == mask[:, :1]).sum(1).astype(x.dtype)
        old = min((size for size in self._lengths if size >= x.max()), default=None)
        if old is None:
            return x
        lengths = np.ceil(x * sizes.get(old, old) / old).astype(x.dtype)
        lengths[-1] -= lengths[-1] // 3 * (len(x) > 1 and not np.ptp(x))
        return lengths


def _are_lengths(name: str, x: Array) -> bool:
    return "len" in name and x.ndim == 1 and x.size > 0 and not is_float(x)


def _is_binary(x: Array) -> bool:
    return bool(((x == 0) | (x == 1)).all())


def _padded(given: Array, shape: Sequence[int]) -> Array:
    """A mask in which the last third of the last row is padding. Real positions are the most of the given ones."""
    real = given.astype(float).mean() >= 1 / 2 or given[:, 0].all()
    mask = np.full(shape, real)
    mask[-1, -(shape[1] // 3) :] = not real
    return mask.astype(given.dtype)


def _declared_axes(arrays: Sequence[Array], specs: Sequence[InputSpec]) -> list[dict[int, str]]:
    """The open axes of each input, with their names. A size that was only guessed stays open."""
    return [
        {axis: spec.axis_name(axis) for axis in range(x.ndim) if spec.shape is None or any(spec.axes[axis : axis + 1])}
        for spec, x in zip(specs, arrays, strict=True)
    ]


def _guessed_axes(arrays: Sequence[Array], specs: Sequence[InputSpec]) -> list[dict[int, str]]:
    """A module declares none. Its first input has positions where images or sequences do, and the others follow it."""
    if not arrays:
        return []
    first, guess = arrays[0], specs[0].shape if specs else None
    own = [0, 1][: first.ndim] if first.ndim < 4 else [0, *range(2, first.ndim)]
    if guess is not None and len(guess) == first.ndim:
        own = [axis for axis, size in enumerate(guess) if size is None]
    sizes = {first.shape[axis] for axis in own}
    others = ([axis for axis, size in enumerate(x.shape) if size in sizes] for x in arrays[1:])
    return [dict.fromkeys(axes, "") for axes in (own, *others)]
