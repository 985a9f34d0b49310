"""Pairing two models' weights by the directions of their filters.

A direction survives folding, renaming, transposing and quantising. Filters are looked up one by one, so it also
survives tying, and fusing several weights into one.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from bndiag.graph.folds import channels_first
from bndiag.numerics.formats import Array

_SKETCHED = 16
"""So many of a filter's first weights give its direction."""
_SHORTEST_FILTER = 3
_SAMPLED_FILTERS = 24
_PARALLEL = 0.01
"""The cosine of two parallel filters may fall this far short of 1, as it does with coarse int8 levels."""
_TIED, _EXACT = 4, 1e-6
"""Several weights hold a filter if their misalignments are within this factor, or all below the second number."""
_LEAST_SHARE = 1 / 5
"""A weight must hold this share of another's filters. Of fused q, k and v, each holds a third."""
SAME_DIRECTION, SAME_SHAPE, SAME_NAME = 1.0, 0.55, 0.05
"""The scores of an alignment. Two neighbours with each other's weights score more than one of them that has moved."""


def _readings(weight: Array) -> Iterator[Array]:
    """The weight with its filters on the first axis, for each axis that a framework has them on."""
    weight = weight[0] if weight.ndim == 3 and len(weight) == 1 else weight  # ONNX's recurrent layers have this axis.
    weight = np.atleast_2d(weight)
    yield from (weight, weight.swapaxes(0, 1))
    yield from channels_first(weight) if weight.ndim > 2 and weight.shape[0] < weight.shape[-1] else ()


def _sketch(filters: Array) -> Array:
    """The direction of each filter, or zeros where it has none."""
    inner = int(np.prod(filters.shape[2:]))
    first = filters[:, : -(-_SKETCHED // inner)].reshape(len(filters), -1)[:, :_SKETCHED].astype(np.float64)
    with np.errstate(all="ignore"):
        directions = first / np.linalg.norm(first, axis=1, keepdims=True)
    directions[np.count_nonzero(first, axis=1) < _SHORTEST_FILTER] = 0
    return np.nan_to_num(directions, posinf=0, neginf=0).astype(np.float32)


class Directions:
    """An index of weights. They are known by the order in which they were added."""

    def __init__(self) -> None:
        self._sketches: dict[int, list[tuple[int, Array]]] = defaultdict(list)
        self._tables: dict[int, tuple[Array, Array, list[int]]] = {}
        self._count = 0

    def add(self, weight: Array) -> None:
        for filters in _readings(weight) if weight.size else ():
            self._sketches[filters[0].size].append((self._count, _sketch(filters)))
        self._count += 1

    def _table(self, length: int) -> tuple[Array, Array, list[int]]:
        """All filters of this length, the first row of each weight's, and those weights."""
        if length not in self._tables:
            owners, sketches = zip(*self._sketches[length], strict=True)
            starts = np.cumsum([0, *map(len, sketches[:-1])])
            self._tables[length] = np.concatenate(sketches), starts, list(owners)
        return self._tables[length]

    def parallel_to(self, weight: Array) -> list[int]:
        """The weights that hold a good share of this one's filters, those with the most first."""
        shares: dict[int, float] = {}
        for filters in _readings(weight) if weight.size else ():
            own = _sketch(filters[:: max(1, len(filters) // _SAMPLED_FILTERS)])
            if filters[0].size not in self._sketches or not len(own := own[own.any(1)]):
                continue
            table, starts, owners = self._table(filters[0].size)
            misses = 1 - np.maximum.reduceat(np.abs(own @ table.T), starts, axis=1)
            # Among short filters, some are parallel by chance.
            most = _PARALLEL * (own.shape[1] / _SKETCHED) ** 6 + _EXACT
            limits = np.minimum(_TIED * misses.min(1, keepdims=True).clip(min=0) + _EXACT, most)
            votes = Counter(owner for row in misses <= limits for owner in {owners[at] for at in np.flatnonzero(row)})
            shares |= {owner: max(number / len(own), shares.get(owner, 0)) for owner, number in votes.items()}
        return sorted((owner for owner in shares if shares[owner] >= _LEAST_SHARE), key=lambda owner: -shares[owner])


def likeness(own: Array, theirs: Array) -> float:
    """The cosine of two weights of one shape, or their filters' median cosine where those have gains of their own."""
    found = [0.0]
    for rows in {1, *(own.shape[:1] if own.ndim > 1 and own[0].size >= _SKETCHED else ())}:
        a, b = (weight.reshape(rows, -1).astype(np.float64) for weight in (own, theirs))
        if own.ndim == 1:  # All scales lie around 1, which makes them no relatives.
            a, b = a - a.mean(), b - b.mean()
        with np.errstate(all="ignore"):
            cosines = np.abs((a * b).sum(1)) / np.sqrt((a * a).sum(1) * (b * b).sum(1))
        found += [float(np.median(cosines[np.isfinite(cosines)]))] if np.isfinite(cosines).any() else []
    return max(found)


def aligned(rows: int, columns: int, scores: Callable[[int], Sequence[float]]) -> dict[int, int]:
    """The pairs, in the order of both sides, whose `scores` have the highest sum. A gap costs nothing."""
    totals, gains = np.zeros((rows + 1, columns + 1)), np.array([scores(row) for row in range(rows)])
    for row in range(rows):
        totals[row + 1, 1:] = np.maximum.accumulate(np.maximum(totals[row, 1:], totals[row, :-1] + gains[row]))
    pairs, row, column = {}, rows, columns
    while row and column:
        if totals[row, column] == totals[row - 1, column]:
            row -= 1
        elif totals[row, column] == totals[row, column - 1]:
            column -= 1
        else:
            row, column = row - 1, column - 1
            pairs[row] = column
    return pairs
