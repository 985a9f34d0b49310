"""Normalisation layers."""

import torch
from torch import Tensor
from torch.nn import functional

from bndiag.layers.layer_norm import BERT_EPSILON
from bndiag.runtimes import batch_norm
from bndiag.runtimes.onnx.operators.registry import MICROSOFT, Context, Ints, along, at_least_float32, operator

_EPSILON = 9.999999747378752e-06  # 1e-5 as a float32 attribute
_DEVIATION_EPSILON = 9.999999717180685e-10  # 1e-9, which the standard adds to the deviation and not to the variance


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
    scale, bias, mean, variance = (tensor.flatten() for tensor in (scale, bias, mean, variance))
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
    scale, bias = (along(tensor.repeat_interleave(repeats), 1, x.ndim) for tensor in (scale, bias))
    return y * scale + bias


@operator("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1
) -> Tensor:
    return functional.rms_norm(x, list(x.shape[axis:]), eps=epsilon) * scale


@operator("SimplifiedLayerNormalization")  # onnxruntime's own, though it writes it in the standard domain
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    wide = at_least_float32(x)
    mean_square = wide.square().mean(list(range(axis % x.ndim, x.ndim)), keepdim=True)
    inverse = 1 / torch.sqrt(mean_square + epsilon)
    return (wide * inverse * scale).to(scale.dtype), inverse


def _with_skip(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    total = at_least_float32(x) + skip
    return total if bias is None else total + bias


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = BERT_EPSILON,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`bias` is added before the norm and `shift` after it. The last result is the sum that was normalised."""
    total = _with_skip(x, skip, bias)
    y, mean, inverse = layer_normalization(total, scale, shift, epsilon=epsilon)
    return y.to(x.dtype), mean, inverse, total.to(x.dtype)


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = BERT_EPSILON
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    total = _with_skip(x, skip, bias)
    y, inverse = simplified_layer_normalization(total, scale, epsilon=epsilon)
    return y.to(x.dtype), torch.zeros_like(inverse), inverse, total.to(x.dtype)


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = BERT_EPSILON,
    mask_index_type: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Then the length of each sequence, and the sum that was normalised."""
    total = at_least_float32(token_table[tokens.long()])
    total = total + (position_table[: tokens.shape[1]] if positions is None else position_table[positions.long()])
    if segments is not None and segment_table is not None:
        total = total + segment_table[segments.long()]
    y = layer_normalization(total, scale, shift, epsilon=epsilon)[0].to(scale.dtype)
    lengths = tokens.new_zeros(len(tokens)) if mask is None else (mask == 1).sum(1)
    return y, lengths.int(), total.to(scale.dtype)


@operator("GroupNorm", domain=MICROSOFT)
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = _EPSILON,
) -> Tensor:
    """The activation 1 is SiLU."""
    data = at_least_float32(x.movedim(-1, 1) if channels_last else x)
    y = group_normalization(data, scale, bias, num_groups=groups, epsilon=epsilon)
    y = functional.silu(y) if activation else y
    return (y.movedim(1, -1) if channels_last else y).to(x.dtype)


@operator("MeanVarianceNormalization", since=9)
def mean_variance_normalization(x: Tensor, *, axes: Ints = (0, 2, 3), epsilon: float = _DEVIATION_EPSILON) -> Tensor:
    wide = at_least_float32(x)
    deviation, mean = torch.std_mean(wide, list(axes), correction=0, keepdim=True)
    return ((wide - mean) / (deviation + epsilon)).to(x.dtype)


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
