"""What a repair can ask of a model file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from bndiag.graph.model import Layer
from bndiag.graph.nodes import Rewrite
from bndiag.numerics.formats import Array


class Editor(Protocol):
    """Collects changes, then writes a copy with all else kept. A change that the file cannot hold gives False."""

    def can_hold(self, layer: Layer, name: str) -> bool: ...

    def set_parameter(self, layer: Layer, name: str, values: Array) -> None: ...

    def set_epsilon(self, layer: Layer, epsilon: float) -> bool: ...

    def set_inference(self, layer: Layer) -> bool: ...

    def producer_bias(self, layer: Layer) -> Array | None:
        """The bias of the step that feeds this layer alone, if it can be changed."""

    def set_producer_bias(self, layer: Layer, values: Array) -> None: ...

    def subtract_before(self, layer: Layer, values: Array, rank: int) -> bool: ...

    def refold(self, step: str, gain: Array, shift: Array, later_axes: int) -> bool:
        """Changes constants so that the step's own result gets this gain and shift in each channel."""

    def rewrite(self, rewrites: Sequence[Rewrite]) -> None:
        """All or none of them. Their constants are arrays in the right types. Raises `Unsupported`."""

    def step_name(self, part: str) -> str:
        """The name that this layer or step has in the written file."""

    def write(self, path: Path) -> list[Path]:
        """Returns the files that it wrote, the model itself last."""
