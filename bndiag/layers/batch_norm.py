"""Batch norm: each channel has its own statistics, over all samples and positions."""

from typing import TYPE_CHECKING

from bndiag.layers.norm import Norm
from bndiag.numerics.batch_norm import PARAMETER_NAMES

if TYPE_CHECKING:
    from torch import Tensor


class BatchNorm(Norm):
    name = "batch_norm"
    onnx_operator = "BatchNormalization"
    operands = PARAMETER_NAMES
    stores_statistics = True

    def groups(self, x: "Tensor", channel_count: int) -> "Tensor":
        return self.channels(x, channel_count)


BATCH_NORM = BatchNorm()
