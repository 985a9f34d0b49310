"""torch's kernels for the norms that take their statistics from their input."""

import torch
from torch import Tensor

from bndiag.layers.group_norm import GroupNorm
from bndiag.layers.layer_norm import LayerNorm
from bndiag.layers.norm import Norm
from bndiag.numerics.batch_norm import MEAN_SQUARE, USUAL

_POSITIONS = 16


def usual_form(norm: Norm, channel_count: int) -> tuple[Norm, tuple[int, ...]]:
    """The nearest norm that torch has a kernel for, and a shape of input for it."""
    if isinstance(norm, GroupNorm):
        count = norm.count or channel_count
        return GroupNorm(count if channel_count % count == 0 else 1), (2, channel_count, _POSITIONS)
    shape = (_POSITIONS, channel_count if channel_count > 1 else _POSITIONS)
    return LayerNorm(formula=USUAL if norm.formula.centred else MEAN_SQUARE), shape


def kernel(norm: Norm, x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """The norm must be in its `usual_form`."""
    if isinstance(norm, GroupNorm):
        return torch.group_norm(x, norm.count or len(scale), scale, bias, epsilon)
    scale, bias = (tensor.expand(x.shape[-1]).contiguous() for tensor in (scale, bias))
    if norm.formula.centred:
        return torch.layer_norm(x, x.shape[-1:], scale, bias, epsilon)
    return torch.rms_norm(x, x.shape[-1:], scale, epsilon) + bias
