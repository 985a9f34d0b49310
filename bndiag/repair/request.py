"""What the user asks of fix, the copy that it makes, and what has been shown of that."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from bndiag.job import SideSource
from bndiag.records import Drift, ModelReport, Recalibration, Repair

RANGE_ON_REAL_INPUTS = "that real inputs stay within fp16's range (pass them with --input)"


def names(pattern: str, layer: str) -> bool:
    return pattern in ("", layer) or fnmatchcase(layer, pattern)


@dataclass(frozen=True)
class Request:
    """`protected` are the other files that this run reads, and `skip` the repairs to leave out, as KIND[:LAYER]."""

    output: Path
    reference: SideSource = None
    recalibrate: bool = False
    force: bool = False
    dry_run: bool = False
    protected: Sequence[Path] = ()
    skip: Sequence[str] = ()
    keep_float: int | None = None
    convert: bool = False
    only: str | None = None
    """The one kind of repair that is wanted."""

    def wants(self, kind: str, layer: str) -> bool:
        patterns = (pattern for own, _, pattern in (entry.partition(":") for entry in self.skip) if own == kind)
        return self.only in (None, kind) and not any(names(pattern, layer) for pattern in patterns)


@dataclass(frozen=True)
class Copy:
    """A proved copy in a temporary folder. The model is the last of its `files`, and the `report` is on it."""

    files: Sequence[Path]
    report: ModelReport
    record: Repair


class Disproved(Exception):
    """The message completes "with this repair, ...". `parts` are the layers or steps at fault, if they are known."""

    def __init__(self, reason: str, parts: Collection[str] = ()) -> None:
        super().__init__(reason)
        self.parts = parts


@dataclass
class Proof:
    """`report` is on the written file."""

    report: ModelReport = field(init=False)
    function_change: float | None = None
    recalibration: Recalibration | None = None
    proved: list[str] = field(default_factory=list)
    not_proved: list[str] = field(default_factory=list)


def check_no_worse(before: Drift, after: Drift | None, slack: float, where: str = "") -> None:
    """Raises `Disproved` if the error in any output has grown by more than `slack`."""
    now = _errors(after)
    for what, old in _errors(before).items():
        if math.isfinite(old) and not (new := now.get(what, math.nan)) <= old + slack:
            raise Disproved(f"{what} would go from {old:.1e} to {new:.1e}{where}")


def _errors(drift: Drift | None) -> dict[str, float]:
    outputs = drift.outputs if drift else ()
    drifts = {f"the drift of {output.name}": output.relative_error for output in outputs}
    return drifts | {
        f"the error in {output.name}": output.value_error for output in outputs if output.value_error is not None
    }
