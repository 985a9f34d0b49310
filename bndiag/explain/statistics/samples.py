"""Some of the user's samples, run as batches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bndiag.cases.batches import Batch
from bndiag.cases.feed import Feed
from bndiag.numerics.formats import Array
from bndiag.runtimes.devices import batch_elements
from bndiag.runtimes.program import Runner
from bndiag.runtimes.pytorch.module_calls import Call


@dataclass(frozen=True, eq=False)
class Samples:
    """Those of the `feed` with these `indices`.

    A batch has at most `batch_size`, or just that many if it `is_fixed`.
    """

    runner: Runner
    feed: Feed
    indices: Array
    batch_size: int
    is_fixed: bool

    def __len__(self) -> int:
        return len(self.indices)

    def at_most(self, count: int) -> "Samples":
        """They are drawn at random, since samples are often sorted by class or take the classes in turn.

        Arrays are then kept in memory, so that the others are not read again, and the batches are full.
        """
        if count >= len(self):
            return self
        chosen = replace(self, indices=np.sort(self._shuffled[:count]))
        return chosen if self.is_fixed else chosen._gathered()

    def _gathered(self) -> "Samples":
        pieces, largest = list[tuple[dict[str, Array], int]](), 1
        for inputs, rows, size in self._rows():
            arrays, largest = _rows_of(inputs, rows, size), max(largest, size)
            if isinstance(arrays, Call) or any(x.shape[:1] != (size,) for x in inputs.values()):
                return self
            last, held = pieces[-1] if pieces else ({}, 0)
            if (
                last
                and held + len(rows) <= largest
                and all(x.shape[1:] == last[name].shape[1:] for name, x in arrays.items())
            ):
                pieces[-1] = {name: np.concatenate([last[name], x]) for name, x in arrays.items()}, held + len(rows)
            else:
                pieces.append((arrays, len(rows)))
        return replace(self, feed=replace(self.feed, batches=lambda _: iter(pieces)), indices=np.arange(len(self)))

    def halves(self) -> tuple["Samples", "Samples"]:
        first, second = (replace(self, indices=np.sort(half)) for half in np.array_split(self._shuffled, 2))
        return first, second

    @property
    def _shuffled(self) -> Array:
        return np.random.default_rng(0).permutation(self.indices)

    def _rows(self) -> Iterator[tuple[Any, Array, int]]:
        """Each batch of the feed that holds some of them, with their rows and its own size."""
        start = 0
        for inputs, count in self.feed.batches(batch_elements(self.runner.target.exact_device)):
            rows = self.indices[(start <= self.indices) & (self.indices < start + count)] - start
            if len(rows):
                yield inputs, rows, self.batch_size if self.is_fixed else count
            if (start := start + count) > self.indices[-1]:
                return

    def batches(self) -> Iterator[Batch]:
        """Each one's `first` counts among these samples."""
        done = 0
        for inputs, rows, size in self._rows():
            for at in range(0, len(rows), self.batch_size):
                chosen = rows[at : at + self.batch_size]
                program = self.runner.bind(_rows_of(inputs, np.resize(chosen, size) if self.is_fixed else chosen, size))
                yield Batch(program, program.run(), done, len(chosen), len(self))
                done += len(chosen)


def _rows_of(inputs: Call | dict[str, Array], rows: Array, size: int) -> Call | dict[str, Array]:
    """An input that is not as long as the batch is shared by all its samples."""
    if isinstance(inputs, Call):
        return inputs.map(lambda x: x[rows.tolist()] if x.shape[:1] == (size,) else x)
    return {name: x[rows] if x.shape[:1] == (size,) else x for name, x in inputs.items()}
