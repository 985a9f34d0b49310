"""Further inputs, derived from one batch: other values, another batch size, and other sizes along open axes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bndiag.graph.model import InputSpec
from bndiag.numerics.formats import Array, is_float

_LEAST_OPEN_SIZE = 5
"""A shorter axis holds channels or coordinates, whatever the file declares."""
_STRIDE = 32
"""Encoders with skip connections take only multiples of it."""
_OTHER_SIZES: Sequence[Sequence[Callable[[int], int]]] = (
    (lambda size: size + 1, lambda size: size - 1),
    (lambda size: size // 2, lambda size: size - _STRIDE, lambda size: 2 * size),
)
"""One of the other parity and one of another scale, each with substitutes for a model that refuses it."""
_LOUDER = 2
"""Larger values tell activations apart that agree on the given ones, as ReLU and ReLU6 can."""


@dataclass(frozen=True)
class Variation:
    """An array for each input, in the order of the given ones."""

    arrays: list[Array]
    is_resized: bool


def variations(arrays: Sequence[Array], specs: Sequence[InputSpec], seed: int) -> Iterator[Iterator[Variation]]:
    """Groups of substitutes, of which the first that runs is meant. Open axes of one size stay of one size."""
    random, axes = np.random.default_rng([seed, 1]), _open_axes(arrays, specs)
    samples = len(arrays[0]) if 0 in axes[0] and arrays[0].ndim > 1 else None
    sizes = {array.shape[axis] for array, own in zip(arrays, axes, strict=True) for axis in own if axis or not samples}
    sizes = {size for size in sizes if size >= _LEAST_OPEN_SIZE}

    def varied(resized: Mapping[int, int], gain: int) -> Iterator[Variation]:
        for count in [3 if samples == 2 else 2, samples] if samples else [None]:
            found = []
            for array, own in zip(arrays, axes, strict=True):
                shape = list(array.shape)
                for axis in own:
                    is_batch = shape[axis] == samples and (axis == 0 or samples not in sizes)
                    shape[axis] = count if is_batch and count else resized.get(shape[axis], shape[axis])
                found.append(_resampled(array, shape, gain, random))
            yield Variation(found, bool(resized))

    yield varied({}, _LOUDER)
    for substitutes in _OTHER_SIZES if sizes else ():
        choices = ({size: other(size) for size in sizes} for other in substitutes)
        yield (
            variation
            for choice in choices
            if min(choice.values()) >= _LEAST_OPEN_SIZE - 1
            for variation in varied(choice, 1)
        )


def _open_axes(arrays: Sequence[Array], specs: Sequence[InputSpec]) -> list[list[int]]:
    """A module declares none. Its first input has positions where images or sequences do, and the others follow it."""
    if specs and not specs[0].guessed and len(specs) == len(arrays):
        shapes = (spec.shape or [None] * array.ndim for spec, array in zip(specs, arrays, strict=True))
        return [[axis for axis, size in enumerate(shape) if size is None] for shape in shapes]
    first, guess = arrays[0], specs[0].shape if specs else None
    own = [0, 1][: first.ndim] if first.ndim < 4 else [0, *range(2, first.ndim)]
    if guess is not None and len(guess) == first.ndim:
        own = [axis for axis, size in enumerate(guess) if size is None]
    sizes = {first.shape[axis] for axis in own}
    return [own, *([axis for axis, size in enumerate(array.shape) if size in sizes] for array in arrays[1:])]


def _resampled(array: Array, shape: Sequence[int], gain: int, random: np.random.Generator) -> Array:
    """Drawn from the array's own elements, so tokens stay in their table. Masks and lengths are cropped or tiled."""
    if array.ndim == 0 or not array.size:
        return array
    if len(np.unique(array)) <= 2 or (array.ndim == 1 and not is_float(array)):
        return array[np.ix_(*(np.arange(new) % old for new, old in zip(shape, array.shape, strict=True)))]
    drawn = random.choice(array.ravel(), shape)
    return (drawn * gain).astype(array.dtype) if is_float(array) else drawn
