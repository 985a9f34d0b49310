"""What is asked about one model, as plain data."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from bndiag.options.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from bndiag.cases.feed import ConfiguredInputs, InputArrays, InputFiles
    from bndiag.cases.loaders import LoadedBatches
    from bndiag.cases.processed import Processed
    from bndiag.graph.model import Model
    from bndiag.numerics.formats import Array
    from bndiag.runtimes.pytorch.module_calls import Call
    from bndiag.sides.side import Side

FilePath: TypeAlias = str | os.PathLike[str]
ModelSource: TypeAlias = "FilePath | Module | Model"
SideSource: TypeAlias = "FilePath | Module | Mapping[str, Array | Tensor] | Callable[..., object] | Side | None"
"""A model, a dump or its arrays, a live Keras model, or a side that is open already."""
UserInputs: TypeAlias = "FilePath | Array | Tensor | Sequence[object] | Mapping[str, object]"
Inputs: TypeAlias = "UserInputs | InputFiles | InputArrays | ConfiguredInputs | LoadedBatches | Processed | Call | None"
"""None stands for random ones, or a dump's."""


@dataclass(frozen=True)
class Job:
    """`reference` is a trusted side, and `actual` a suspect one. With neither, the other side is the model's exact run.

    `crash` says how an earlier attempt at this job has ended, after which only the verdict is asked for. Without
    `measures_all`, a comparison whose drift is mere rounding scans the model only if a layer is suspect.
    """

    model: ModelSource
    inputs: Inputs = None
    settings: Settings = field(default_factory=Settings)
    reference: SideSource = None
    actual: SideSource = None
    crash: str | None = None
    measures_all: bool = True

    @property
    def has_other_side(self) -> bool:
        return self.reference is not None or self.actual is not None

    @property
    def label(self) -> str:
        return str(self.model) if isinstance(self.model, str | os.PathLike) else type(self.model).__name__
