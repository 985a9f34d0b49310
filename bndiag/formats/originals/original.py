"""What every kind of original offers."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from bndiag.errors import BndiagError
from bndiag.formats.originals.dump_script import Activations
from bndiag.graph.model import InputSpec
from bndiag.numerics.formats import Array

_DEFAULT = "serving_default"


class NotRunnable(BndiagError):
    """It cannot be run here, though its weights may be read. The message is the reason and the next step."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(f"{path} cannot be run: {reason}")
        self.reason = reason


@dataclass(frozen=True)
class Description:
    """`inputs` is empty where the model does not declare them. `precision` is the narrowest in which it computes,
    and `weights` the narrow format to which they were rounded, if they were.
    """

    inputs: tuple[InputSpec, ...]
    runtime: str
    precision: str = "fp32"
    weights: str | None = None
    assumptions: tuple[str, ...] = ()


class Original(Protocol):
    description: Description

    def run(self, inputs: Sequence[Array]) -> Activations:
        """`inputs` are in the order and the shapes of the description."""


def chosen_signature(names: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """The one to run, and what the report must say of the choice."""
    if _DEFAULT in names:
        return _DEFAULT, ()
    return names[0], (f"of {len(names)} signatures, {names[0]} is run",) if len(names) > 1 else ()


def are_numbered(outputs: Iterable[str]) -> bool:
    """A signature sorts its outputs by name, so only these names tell the order that the model gave them."""
    return all(re.fullmatch(r"output_\d+", name) for name in outputs)
