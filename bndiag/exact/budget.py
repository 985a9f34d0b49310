"""The work that a search may do, in elements computed. Unlike time, that is the same on every machine."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

STEP_OVERHEAD = 20_000
"""Calling a step takes about as long as computing so many elements."""


class _Spent(BaseException):
    """It passes the searches, which take any `Exception` for a guess that does not run."""


class Budget:
    """`left` is unlimited until it is set. `has_run_out` says that some search was stopped."""

    def __init__(self) -> None:
        self.left, self.has_run_out = math.inf, False
        self._floor: float | None = None

    def spend(self, work: float) -> None:
        if self._floor is not None:
            self.left -= work
            if self.left < self._floor:
                self.has_run_out = True
                raise _Spent

    @contextmanager
    def limited(self, share: float, least: float) -> Iterator[None]:
        """The block ends early once it has spent this `share` of what is left, and the `least` that it always gets."""
        self._floor = self.left - max(share * self.left, least) if self.left < math.inf else None
        try:
            with suppress(_Spent):
                yield
        finally:
            self._floor = None
