"""The real numbers that a quantised tensor can hold."""

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np
import onnx
import torch
from torch import Tensor

from bndiag.formats.onnx.constants import Scope
from bndiag.formats.onnx.graphs import attributes
from bndiag.numerics.formats import Array
from bndiag.runtimes.onnx.operators.quantization import quantize_dynamically, spread


@dataclass(frozen=True, eq=False)
class Grid:
    """A level stands for (level - zero) * scale. Both can vary along `axis`, for each index or each `block`."""

    scale: Tensor
    zero: Tensor
    dtype: np.dtype[Any]
    axis: int = 1
    block: int = 0

    @classmethod
    def of(cls, node: onnx.NodeProto, scope: Scope, dtype: np.dtype[Any] | None, device: torch.device) -> "Grid":
        """Reads a quantiser or dequantiser with constant parameters. `dtype` is the type of its levels, if known."""
        options: dict[str, Any] = attributes(node)
        scale, zero = scope.value(node.input[1]), scope.value(node.input[2]) if any(node.input[2:]) else None
        assert scale is not None
        if dtype is None:
            declared = onnx.helper.tensor_dtype_to_np_dtype(options.get("output_dtype") or onnx.TensorProto.UINT8)
            dtype = declared if zero is None else zero.dtype
        numbers = (in_torch(array, device) for array in (scale, np.zeros(()) if zero is None else zero))
        return cls(next(numbers), next(numbers), dtype, options.get("axis", 1), options.get("block_size", 0))

    @classmethod
    def dynamic(cls, x: Tensor) -> "Grid":
        """Returns the grid that DynamicQuantizeLinear chooses for these values."""
        _, scale, zero = quantize_dynamically(torch.stack(torch.aminmax(x)) if x.numel() else x.new_zeros(1))
        return cls(scale, zero.to(scale), np.dtype(np.uint8))

    @property
    def limits(self) -> tuple[int, int]:
        limits = ml_dtypes.iinfo(self.dtype)
        return int(limits.min), int(limits.max)

    @property
    def granularity(self) -> Literal["tensor", "channel", "block"]:
        return "tensor" if self.scale.numel() == 1 else "block" if self.block else "channel"

    @property
    def covered(self) -> tuple[float, float]:
        """The least and the largest real number."""
        ends = torch.stack([(limit - self.zero) * self.scale for limit in self.limits])
        return ends.min().item(), ends.max().item()

    def step(self, like: Tensor) -> Tensor:
        return spread(self.scale, like, self.axis, self.block).to(like)

    def _offset(self, like: Tensor) -> Tensor:
        return spread(self.zero, like, self.axis, self.block).to(like)

    def unclipped(self, x: Tensor) -> Tensor:
        """Rounds to the nearest levels, without clipping them to the type's range."""
        return (x / self.step(x)).round_().add_(self._offset(x))

    def real(self, levels: Tensor) -> Tensor:
        return (levels - self._offset(levels)).mul_(self.step(levels))

    def equals(self, other: "Grid") -> bool:
        pairs = (self.scale, other.scale), (self.zero, other.zero)
        return all(a.numel() == b.numel() and a.flatten().equal(b.flatten()) for a, b in pairs)


def in_torch(array: Array, device: torch.device) -> Tensor:
    """Converts to float32, since the narrow types lack many kernels."""
    return torch.from_numpy(np.array(array, np.float32)).to(device)
