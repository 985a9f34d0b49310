"""Attention as onnxruntime's transformer tools write it for an encoder, without a cache of earlier tokens."""

import torch
from torch import Tensor

from bndiag.errors import Unsupported
from bndiag.runtimes.onnx.operators.registry import MICROSOFT, Ints, at_least_float32, operator


def _visible(mask: Tensor, samples: int, tokens: int) -> Tensor:
    """Which keys count, shaped to broadcast to (samples, heads, queries, keys).

    A vector holds the end of each sample's keys, and may go on with their starts.
    """
    if mask.ndim in (2, 3):
        return mask.reshape(len(mask), 1, -1, mask.shape[-1]) > 0
    if mask.ndim != 1 or len(mask) not in (samples, 2 * samples):
        raise Unsupported(f"an attention mask of shape {tuple(mask.shape)} is not covered")
    keys = torch.arange(tokens, device=mask.device)
    end, *start = mask.reshape(-1, samples, 1, 1, 1)
    return (keys < end) & (keys >= start[0]) if start else keys < end


@operator("Attention", domain=MICROSOFT)
def self_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor | None]:
    """`weight` projects to queries, keys and values at once. A `scale` of 0 stands for the usual one."""
    if past is not None or do_rotary:
        raise Unsupported("attention with a cache or with rotary embeddings is not covered")
    samples, tokens, _ = x.shape
    projected = x @ weight if bias is None else x @ weight + bias
    parts = projected.split(list(qkv_hidden_sizes) or projected.shape[-1] // 3, -1)
    queries, keys, values = (part.unflatten(-1, (num_heads, -1)).transpose(1, 2) for part in parts)

    scores = at_least_float32(queries) @ at_least_float32(keys).mT * (scale or queries.shape[-1] ** -0.5)
    if score_bias is not None:
        scores = scores + score_bias
    if mask is not None:
        scores = torch.where(_visible(mask, samples, tokens), scores, scores + mask_filter_value)
    if unidirectional:
        later = torch.ones(tokens, tokens, dtype=torch.bool, device=x.device).triu(1)
        scores = scores.masked_fill(later, -torch.inf)
    y = (scores.softmax(-1).to(x.dtype) @ values).transpose(1, 2).flatten(2)
    return y, torch.stack([keys, values]) if keys.shape == values.shape else None
