"""What a kind of norm says of itself. Its exact form and its mpmath form follow from that."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

if TYPE_CHECKING:
    from torch import Tensor


class Norm(ABC):
    """y = (x - mean) * scale / sqrt(variance + epsilon) + bias.

    Kinds differ in which elements share a mean and a variance, and which share a scale and a bias.
    """

    name: ClassVar[str]
    """The part that the names of aten's operators for it have in common."""
    onnx_operator: ClassVar[str]
    operands: ClassVar[tuple[str, ...]] = ("scale", "bias")
    """The node's inputs after its data. The last ones may be left out, unless it `stores_statistics`."""
    stores_statistics: ClassVar[bool] = False
    centred: ClassVar[bool] = True
    """Whether it subtracts the mean. If not, its variance is the mean square."""

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """From the attributes of an ONNX node, or the arguments of an aten operator by the names in its schema."""
        return cls()

    @abstractmethod
    def groups(self, x: "Tensor", channel_count: int) -> "Tensor":
        """`x` reshaped to three axes, with a mean and a variance for each index of the middle one."""

    def channel_axis(self, rank: int) -> int:
        """The axis along which its scale runs."""
        return 1

    def channel_count(self, shape: Sequence[int]) -> int:
        """The length of its scale, for an input of this shape."""
        return shape[1]

    def channels(self, x: "Tensor", channel_count: int) -> "Tensor":
        """`x` reshaped to three axes, with a scale and a bias for each index of the middle one."""
        return x.reshape(x.shape[0] if x.ndim > 1 else x.numel(), channel_count, -1)

    def moments(self, groups: "Tensor") -> tuple["Tensor", "Tensor"]:
        """The mean and the biased variance of each group, shaped to broadcast."""
        mean = groups.mean((0, 2), keepdim=True) * self.centred
        return mean, (groups - mean).square().mean((0, 2), keepdim=True)

    def exact(self, x: "Tensor", scale: "Tensor", bias: "Tensor", epsilon: float) -> "Tensor":
        """With the statistics of `x` itself."""
        groups = self.groups(x, len(scale))
        mean, variance = self.moments(groups)
        standard = ((groups - mean) / (variance + epsilon).sqrt()).reshape(x.shape)
        return (self.channels(standard, len(scale)) * scale[:, None] + bias[:, None]).reshape(x.shape)
