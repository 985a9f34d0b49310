"""The repairs, one to a file."""

from collections.abc import Iterator
from typing import Protocol

from bndiag.repair.diagnosed import Diagnosed
from bndiag.repair.draft import Draft, Patch
from bndiag.repair.repairs import centring, flushing, recalibration, reference, rescaling


class RepairFile(Protocol):
    @property
    def KINDS(self) -> tuple[str, ...]:
        """The names that --skip and the report have for its patches."""

    def patches(self, diagnosed: Diagnosed, draft: Draft) -> Iterator[Patch]:
        """`draft` already holds the patches of the repairs before it."""


REPAIRS: list[RepairFile] = [reference, recalibration, centring, rescaling, flushing]
"""Those that alter the function come first."""
