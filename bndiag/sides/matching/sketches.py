"""Small samples of tensors, by which a dump's are told apart without comparing all their data."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bndiag.exact.replay import Replay
from bndiag.graph.steps import downstream
from bndiag.numerics.filled_values import with_small_fills
from bndiag.numerics.formats import Array
from bndiag.runtimes.program import widen

Shape = tuple[int, ...]
Orientation = Literal["same", "channels_last", "channels_first"]
"""How a dump's array is laid out: as the model's value, or with the channels at the other end."""

_PLAIN = 1e3
"""Smaller numbers are neither a mask's fill nor infinite."""
_CANCELLING = 1e-3
"""A smaller distance has lost its digits in a matrix product, so it is computed from the differences."""
_CHANNELS, _POSITIONS, _FEWEST_POSITIONS = 32, 48, 4
"""Thousands of sketches of this size take a few megabytes. Fewer positions than the last show no pattern."""
_RECTIFIED = 0.05
"""Only a ReLU leaves this fraction of a tensor exactly 0."""


def _stored_shape(shape: Shape, orientation: Orientation) -> Shape:
    if orientation == "channels_last":
        return (shape[0], *shape[2:], shape[1])
    return (shape[0], shape[-1], *shape[1:-1]) if orientation == "channels_first" else shape


def orientations(array: Array, shape: Shape) -> Iterator[Orientation]:
    """The ways in which the array can be a value of this shape. Axes of size 1 may be missing."""
    if array.size != math.prod(shape):
        return
    sizes = [size for size in array.shape if size != 1]
    every: tuple[Orientation, ...] = ("same", "channels_last", "channels_first")
    for orientation in every if sum(size != 1 for size in shape[1:]) > 1 else every[:1]:
        if array.ndim == 1 or sizes == [size for size in _stored_shape(shape, orientation) if size != 1]:
            yield orientation


def inner_orientations(array: Array, shape: Shape) -> Iterator[Orientation]:
    """Within a model, a dense layer also takes all positions of a sequence as the rows of one matrix."""
    found = list(orientations(array, shape))
    is_rows = min(array.ndim, len(shape)) == 2 and array.size == math.prod(shape) and array.shape[-1] == shape[-1]
    yield from found or ["same"] * is_rows


def orient(array: Array, shape: Shape, orientation: Orientation) -> Array:
    """The array in the layout of the model's value."""
    stored = array.reshape(_stored_shape(shape, orientation))
    if orientation == "same":
        return stored
    return np.moveaxis(stored, -1, 1) if orientation == "channels_last" else np.moveaxis(stored, 1, -1)


def channel_axis(shape: Shape) -> int:
    """Guesses the channel axis: the last for a square image whose last size differs, and otherwise 1."""
    return 3 if len(shape) == 4 and shape[1] == shape[2] != shape[3] else min(1, len(shape) - 1)


@cache
def sample_index(shape: Shape) -> tuple[Array, ...]:
    """An index that picks the same few positions from each of a few channels, as (channels, positions).

    Where a channel has too few positions to regress on, the sample is one row across all channels.
    """
    random, axis, shape = np.random.default_rng(0), channel_axis(shape), shape or (1,)

    def pick(size: int, most: int) -> Array:
        return np.sort(random.choice(size, min(size, most), replace=False))

    others = shape[:axis] + shape[axis + 1 :]
    if len(shape) < 2 or math.prod(others) < _FEWEST_POSITIONS:
        return np.unravel_index(pick(math.prod(shape), _CHANNELS * _POSITIONS)[None], shape)
    index = list(np.unravel_index(pick(math.prod(others), _POSITIONS)[None], others))
    index.insert(axis, pick(shape[axis], _CHANNELS)[:, None])
    return tuple(np.array(array) for array in np.broadcast_arrays(*index))


def shortlists(dumped: Array, computed: Array, size: int) -> Array:
    """For each dumped sketch, the nearest computed ones, and as many that are most alike up to a gain and a
    shift per channel. Both measures are rough, and cost one matrix product for all pairs.
    """

    def standardized(sketches: Array) -> Array:
        centred = sketches - sketches.mean(-1, keepdims=True)
        return np.abs(centred) / (centred.std(-1, keepdims=True) + np.finfo(float).tiny)

    found = []
    with np.errstate(all="ignore"):
        plain = [np.nan_to_num(array, nan=0, posinf=0, neginf=0) for array in (dumped, computed)]
        for sides in (plain, map(standardized, plain)):
            a, b = (side.reshape(len(side), -1) for side in sides)
            found.append(np.argpartition((b * b).sum(1) - 2 * a @ b.T, size, axis=1)[:, :size])
    return np.hstack(found)


def distances(dumped: Array, computed: Array) -> Array:
    """The relative distance between each of two stacks of sketches, where both are finite; else Inf."""
    a, b = (array.reshape(len(array), -1) for array in (dumped, computed))
    with np.errstate(all="ignore"):
        if all(side.min(initial=0) > -_PLAIN and side.max(initial=0) < _PLAIN for side in (a, b)):
            sizes = np.square(a).sum(1, keepdims=True)
            found = (sizes + np.einsum("ij,ij->i", b, b) - 2 * a @ b.T) / sizes
            for row in np.flatnonzero((near := found < _CANCELLING**2).any(1)).tolist():
                found[row, near[row]] = np.square(b[near[row]] - a[row]).sum(1) / sizes[row]
            return np.where(np.isfinite(found), np.sqrt(found), np.inf)
        found = np.empty((len(a), len(b)))
        for row, sketch in enumerate(a):
            row_values, others = with_small_fills(sketch, b)
            error = others - row_values
            valid = np.isfinite(error)
            size = np.linalg.norm(np.where(valid, row_values, 0), axis=1)
            found[row] = np.linalg.norm(np.where(valid, error, 0), axis=1) / size
    return np.where(np.isfinite(found), found, np.inf)


class Patterns(NamedTuple):
    """Sketches without the mean of each row. `valid` is 1 where a number is finite and not 0, and else both are 0.

    The last two say which sketches are known to come before a ReLU or after one.
    """

    centred: Array
    valid: Array
    unrectified: Array
    rectified: Array

    @classmethod
    def of(cls, sketches: Array, before_relu: Array | bool = False, after_relu: Array | bool = False) -> "Patterns":
        valid, negative = np.isfinite(sketches) & (sketches != 0), np.asarray((sketches < 0).any((1, 2)))
        values, rectified = np.where(valid, sketches, 0), ~negative & ((sketches == 0).mean((1, 2)) > _RECTIFIED)
        with np.errstate(all="ignore"):
            centred = np.where(valid, values - values.sum(-1, keepdims=True) / valid.sum(-1, keepdims=True), 0)
        return cls(
            np.ascontiguousarray(centred),
            valid.astype(float, order="C"),
            negative | before_relu,
            rectified | after_relu,
        )

    def take(self, places: list[int]) -> "Patterns":
        return Patterns(*(array[places] for array in self))


def dissimilarities(dumped: Patterns, computed: Patterns) -> Array:
    """What is left after the best gain and shift per channel, from 0 to 1: the median of sqrt(1 - r^2).

    So a batch norm with any wrong parameters still gives 0. Zeros are left out, so that it does
    after a ReLU too, but a rectified tensor never passes for one that is not.
    """
    a, in_a, b, in_b = (array.swapaxes(0, 1) for array in (*dumped[:2], *computed[:2]))
    with np.errstate(all="ignore"):
        count, sum_a, sum_b = in_a @ in_b.mT, a @ in_b.mT, in_a @ b.mT
        covariance = a @ b.mT - sum_a * sum_b / count
        spreads = ((a * a) @ in_b.mT - sum_a**2 / count) * (in_a @ (b * b).mT - sum_b**2 / count)
        left = np.sqrt(np.clip(1 - covariance**2 / spreads, 0, 1))
    judged = (count >= _FEWEST_POSITIONS) & (spreads > 0) & np.isfinite(left)
    ordered = np.sort(np.where(judged, left, 1.0), axis=0)
    median = np.take_along_axis(ordered, np.minimum(judged.sum(0) // 2, len(ordered) - 1)[None], 0)[0]
    clash = np.outer(dumped.unrectified, computed.rectified) | np.outer(dumped.rectified, computed.unrectified)
    return np.where(clash, 1.0, median)


def sketch(value: Tensor) -> Array:
    index = tuple(torch.from_numpy(array).to(value.device) for array in sample_index(tuple(value.shape)))
    return torch.atleast_1d(value)[index].double().contiguous().cpu().numpy()


def array_sketch(array: Array, shape: Shape, orientation: Orientation) -> Array:
    """The sketch of a dump's array, read as a value of this shape."""
    return np.atleast_1d(orient(array, shape, orientation))[sample_index(shape)].astype(float, order="C")


@dataclass(frozen=True)
class Observation:
    """`stale` names the steps that have not been run since something before them was forced."""

    replay: Replay
    sketches: Mapping[str, Array]
    stale: frozenset[str] = frozenset()

    def forcing(self, values: Collection[str], forced: Collection[str]) -> "Observation":
        """Marks the steps after these newly `forced` values as stale. Nothing runs yet."""
        readers = [step.name for value in values for step in self.replay.readers.get(value, ())]
        return replace(self, stale=self.stale | {step.name for step in downstream(self.replay.steps, readers, forced)})

    def refreshed(self, forced: Mapping[str, Tensor], start: int = 0, most: int | None = None) -> "Observation":
        """Runs the stale steps again, from the position `start` on, and at `most` this many of them."""
        replay, sketches = self.replay, dict(self.sketches)
        due = [step for step in replay.steps[start:] if step.name in self.stale][:most]
        wanted = {name for step in due for name in step.outputs if name in replay.shapes}
        steps = replay.upstream(wanted, forced)
        known = {name: widen(forced[name]) for step in steps for name in step.inputs if name in forced}

        def observe(name: str, value: Tensor) -> None:
            if name in wanted:
                sketches[name] = sketch(value)

        replay.run(forced=forced, steps=steps, known=known, observe=observe)
        return Observation(replay, sketches, self.stale - {step.name for step in due})
