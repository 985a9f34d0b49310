"""What the user asks of fix, and the copy that it makes."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from bndiag.records import ModelReport, Repair


def names(pattern: str, layer: str) -> bool:
    return pattern in ("", layer) or fnmatchcase(layer, pattern)


@dataclass(frozen=True)
class Request:
    """`protected` are the other files that this run reads, and `skip` the repairs to leave out, as KIND[:LAYER]."""

    output: Path
    reference: object = None
    recalibrate: bool = False
    force: bool = False
    dry_run: bool = False
    protected: Sequence[Path] = ()
    skip: Sequence[str] = ()
    keep_float: int | None = None
    convert: bool = False

    def wants(self, kind: str, layer: str) -> bool:
        patterns = (pattern for own, _, pattern in (each.partition(":") for each in self.skip) if own == kind)
        return not any(names(pattern, layer) for pattern in patterns)


@dataclass(frozen=True)
class Copy:
    """A proved copy in a temporary folder. The model is the last of its `files`, and the `report` is on it."""

    files: Sequence[Path]
    report: ModelReport
    record: Repair
