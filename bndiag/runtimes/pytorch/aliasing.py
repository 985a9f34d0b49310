"""What a write through one view does to another view of the same memory, as pure functions."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Region:
    """Where a tensor's elements lie. Two tensors with equal regions hold the same values."""

    storage: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Region":
        if tensor.layout != torch.strided:  # a sparse tensor has no single storage, and no views
            return cls(id(tensor), tensor.dtype, 0, (), ())
        storage = tensor.untyped_storage().data_ptr()
        return cls(storage, tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    @property
    def end(self) -> int:
        return self.offset + 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    def positions(self, device: torch.device) -> Tensor:
        return torch.arange(self.end, device=device).as_strided(self.shape, self.strides, self.offset)


def overlay(old: Tensor, written: Tensor, old_region: Region, written_region: Region) -> Tensor:
    """`old` after `written` was stored in the memory that they share."""
    if not (old.numel() and written.numel()):
        return old
    sources = torch.full((max(old_region.end, written_region.end),), -1, device=old.device)
    sources[written_region.positions(old.device).flatten()] = torch.arange(written.numel(), device=old.device)
    picks = sources[old_region.positions(old.device)]
    return torch.where(picks >= 0, written.flatten()[picks.clamp(min=0)], old)


def restride(source: Tensor, region: Region, source_region: Region) -> Tensor:
    """`as_strided` for a source that may no longer be laid out as it was."""
    return overlay(source.new_zeros(region.shape), source, region, source_region)
