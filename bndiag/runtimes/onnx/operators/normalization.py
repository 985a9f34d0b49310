"""Normalisation layers."""

import torch
from torch import Tensor
from torch.nn import functional

from bndiag.runtimes import batch_norm
from bndiag.runtimes.onnx.operators.registry import Context, Ints, along, operator

_EPSILON = 9.999999747378752e-06  # 1e-5 as a float32 attribute


@operator("BatchNormalization", since=7)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = _EPSILON,
    momentum: float = 0.8999999761581421,
    spatial: int = 1,
    training_mode: int = 0,
    context: Context,
) -> tuple[Tensor, ...]:
    training = bool(training_mode) or context.output_count > 1
    scale, bias, mean, variance = (each.flatten() for each in (scale, bias, mean, variance))
    data = x if spatial and x.ndim > 1 else batch_norm.by_channel(x, scale.numel())
    used = batch_norm.batch_moments(data) if training else (mean, variance)
    if context.exact:
        y = batch_norm.centred(data, scale, bias, *used, epsilon)
    else:
        y = batch_norm.kernel(data, scale, bias, mean, variance, epsilon, training)
    if not training:
        return (y.reshape(x.shape),)
    running = (old * momentum + new * (1 - momentum) for old, new in zip((mean, variance), used, strict=True))
    return y.reshape(x.shape), *running


def _standardize(x: Tensor, axes: Ints, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The standardised tensor, its mean and its inverse deviation. Half precisions work in float32."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, list(axes), correction=0, keepdim=True)
    inverse = 1 / torch.sqrt(variance + epsilon)
    return ((wide - mean) * inverse).to(x.dtype), mean, inverse


@operator("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = _EPSILON) -> Tensor:
    return _standardize(x, range(2, x.ndim), epsilon)[0] * along(scale, 1, x.ndim) + along(bias, 1, x.ndim)


@operator("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    y, mean, inverse = _standardize(x, range(axis % x.ndim, x.ndim), epsilon)
    return y * scale if bias is None else y * scale + bias, mean, inverse


@operator("GroupNormalization")
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = _EPSILON, stash_type: int = 1
) -> Tensor:
    y = _standardize(x.reshape(x.shape[0], num_groups, -1), [2], epsilon)[0].reshape(x.shape)
    repeats = x.shape[1] // scale.numel()  # before opset 21 there is a scale per group, not per channel
    scale, bias = (along(each.repeat_interleave(repeats), 1, x.ndim) for each in (scale, bias))
    return y * scale + bias


@operator("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1
) -> Tensor:
    return functional.rms_norm(x, list(x.shape[axis:]), eps=epsilon) * scale


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return x / torch.where(norm == 0, 1, norm)


@operator("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 9.999999747378752e-05, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    squares = functional.pad((x * x).movedim(1, -1), ((size - 1) // 2, size // 2))
    return x / (bias + alpha / size * squares.unfold(-1, size, 1).sum(-1).movedim(-1, 1)) ** beta
