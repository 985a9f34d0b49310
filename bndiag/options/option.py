"""What a row of the options' table says."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

Group = Literal["reference", "running", "judging", "policy", "reporting"]
_TOML_TYPES: dict[Any, tuple[type, ...]] = {float: (int, float), Path: (str,), list[str]: (list,)}


class Valid(NamedTuple):
    """`words` completes "--NAME must be ..."."""

    words: str
    accepts: Callable[[Any], object]


@dataclass(frozen=True)
class Option:
    """A flag, a keyword and a configuration key of one name.

    `kind` is the type of the flag's value: a list if it can be repeated, and bool for a switch. A command takes
    whole groups, and names the options that are in none.
    """

    group: Group | None
    kind: Any
    metavar: str | None
    help: str
    valid: Valid | None = None
    configured: bool | tuple[type, ...] = True
    """Whether the configuration takes it; or its TOML types, where they do not follow from `kind`."""
    holds_paths: bool = False
    """In the configuration, they are relative to that file."""
    negatable: bool = False
    """There is a --no-NAME too, to overrule the configuration."""
    name: str | None = None
    """Where it is not that of its field in `Settings`."""

    @property
    def toml_types(self) -> tuple[type, ...]:
        return self.configured if isinstance(self.configured, tuple) else _TOML_TYPES.get(self.kind, (self.kind,))
