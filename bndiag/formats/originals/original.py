"""What every kind of original offers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from bndiag.errors import BndiagError
from bndiag.formats.originals.dump_script import Activations
from bndiag.graph.model import InputSpec
from bndiag.numerics.formats import Array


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
