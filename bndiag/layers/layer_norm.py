"""Layer norm and RMS norm: statistics over some axes of each sample, most often the last."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from bndiag.layers.norm import Norm

if TYPE_CHECKING:
    from torch import Tensor

BERT_EPSILON = float(np.float32(1e-12))
"""The default of onnxruntime's fused layer norms too."""
RMS_EPSILON = float(np.finfo(np.float32).eps)
"""What torch's RMSNorm adds if it is given no epsilon."""


@dataclass(frozen=True)
class LayerNorm(Norm):
    """Over `axes`, and with `onward` over all after them too. `later_axes` counts those after its scale's.

    Written out, the other kinds take this form too, and are then `called` by their own names.
    """

    axes: tuple[int, ...] = (-1,)
    onward: bool = False
    later_axes: int = 0
    called: str = ""

    @property
    def kind(self) -> str:
        return self.called or ("layer_norm" if self.formula.centred else "rms_norm")

    def _axes(self, rank: int) -> tuple[int, ...]:
        axes = sorted({axis % rank for axis in self.axes})
        return tuple(range(axes[0], rank) if self.onward else axes)

    def groups(self, x: "Tensor", channel_count: int) -> tuple["Tensor", tuple[int, ...]]:
        return x, self._axes(x.ndim)

    def channel_axis(self, rank: int) -> int:
        return rank - 1 - self.later_axes

    def channels(self, x: "Tensor", channel_count: int) -> "Tensor":
        return x.reshape(-1, channel_count, math.prod(x.shape[x.ndim - self.later_axes :]))

    def grouping(self, rank: int) -> str:
        axes = self._axes(rank)
        return f"over {'axis' if len(axes) == 1 else 'the axes'} {', '.join(map(str, axes))}"

    def regrouped(self, channel_count: int, rank: int) -> Iterator[tuple[str, Norm]]:
        """Each axis of a sample alone, and each run of them from the first or to the last."""
        every = range(1, rank)
        choices = [*((axis,) for axis in every), *(tuple(every[at:]) for at in every), tuple(every), tuple(every[:-1])]
        for axes in (axes for axes in dict.fromkeys(choices) if axes and axes != self._axes(rank)):
            other = replace(self, axes=axes, onward=False)
            yield other.grouping(rank), other
