"""Some of the user's samples, run as batches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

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
        """They are drawn at random, since samples are often sorted by class or take the classes in turn."""
        return replace(self, indices=np.sort(self._shuffled[:count]))

    def halves(self) -> tuple["Samples", "Samples"]:
        first, second = (replace(self, indices=np.sort(half)) for half in np.array_split(self._shuffled, 2))
        return first, second

    @property
    def _shuffled(self) -> Array:
        return np.random.default_rng(0).permutation(self.indices)

    def batches(self) -> Iterator[Batch]:
        """Each one's `first` counts among these samples."""
        start = done = 0
        for inputs, count in self.feed.batches(batch_elements(self.runner.target.exact_device)):
            rows = self.indices[(start <= self.indices) & (self.indices < start + count)] - start
            for at in range(0, len(rows), self.batch_size):
                chosen = rows[at : at + self.batch_size]
                size = self.batch_size if self.is_fixed else count
                program = self.runner.bind(_rows_of(inputs, np.resize(chosen, size) if self.is_fixed else chosen, size))
                yield Batch(program, program.run(), done, len(chosen), len(self))
                done += len(chosen)
            start += count
            if done == len(self):
                return


def _rows_of(inputs: Call | dict[str, Array], rows: Array, size: int) -> Call | dict[str, Array]:
    """An input that is not as long as the batch is shared by all its samples."""
    if isinstance(inputs, Call):
        return inputs.map(lambda x: x[rows.tolist()] if x.shape[:1] == (size,) else x)
    return {name: x[rows] if x.shape[:1] == (size,) else x for name, x in inputs.items()}
