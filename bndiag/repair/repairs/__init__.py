"""The repairs, one to a file."""

from collections.abc import Iterator
from typing import Protocol

from bndiag.repair.diagnosed import Diagnosed
from bndiag.repair.draft import AnyPatch, Draft
from bndiag.repair.repairs import (
    centring,
    dead_channels,
    equalization,
    flushing,
    recalibration,
    reference,
    refolding,
    rescaling,
    steps,
    transplant,
)


class RepairFile(Protocol):
    @property
    def KINDS(self) -> tuple[str, ...]:
        """The names that --skip and the report have for its patches."""

    def patches(self, diagnosed: Diagnosed, draft: Draft) -> Iterator[AnyPatch]:
        """`draft` already holds the patches of the repairs before it."""


REPAIRS: list[RepairFile] = [
    steps,
    transplant,
    reference,
    refolding,
    recalibration,
    centring,
    rescaling,
    flushing,
    dead_channels,
    equalization,
]
"""Those that alter the function come first."""
