"""Group norm and instance norm: statistics over the positions of some channels of each sample."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from bndiag.layers.norm import Norm

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class GroupNorm(Norm):
    """With `count` groups of neighbouring channels, or if that is None with one for each channel."""

    count: int | None = None
    channels_last: bool = False

    @property
    def kind(self) -> str:
        return "instance_norm" if self.count is None else "group_norm"

    def channel_axis(self, rank: int) -> int:
        return rank - 1 if self.channels_last else 1

    def groups(self, x: "Tensor", channel_count: int) -> tuple["Tensor", tuple[int, ...]]:
        channels = x.shape[self.channel_axis(x.ndim)]
        count = self.count or channels
        if self.channels_last:
            return x.reshape(len(x), -1, count, channels // count), (1, 3)
        return x.reshape(len(x), count, -1), (2,)

    def channels(self, x: "Tensor", channel_count: int) -> "Tensor":
        return x.reshape(-1, channel_count, 1) if self.channels_last else super().channels(x, channel_count)

    def grouping(self, rank: int) -> str:
        if self.count is None:
            return "each channel alone"
        return "all channels together" if self.count == 1 else f"in {self.count} groups"

    def regrouped(self, channel_count: int, rank: int) -> Iterator[tuple[str, Norm]]:
        counts = (count for count in range(1, channel_count + 1) if channel_count % count == 0)
        for count in (count for count in counts if count != (self.count or channel_count)):
            other = replace(self, count=None if count == channel_count else count)
            yield other.grouping(rank), other
