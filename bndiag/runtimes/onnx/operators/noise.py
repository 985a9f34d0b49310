"""The random operators, which give the fixed draws."""

from typing import Any

import torch
from torch import Tensor

from bndiag.formats.onnx.random_nodes import distribution_of
from bndiag.numerics.draws import draws
from bndiag.runtimes.onnx.operators.registry import Context, Ints, operator


def _drawn(op: str, shape: Ints, dtype: torch.dtype, context: Context, **options: Any) -> Tensor:
    distribution, scale, shift = distribution_of(op, options)
    return torch.from_numpy(draws(distribution, shape, scale, shift)).to(context.device, dtype)


@operator("RandomNormal", since=1)
def random_normal(
    *, shape: Ints, dtype: int = 1, mean: float = 0, scale: float = 1, seed: float = 0, context: Context
) -> Tensor:
    return _drawn("RandomNormal", shape, context.dtype(dtype), context, mean=mean, scale=scale)


@operator("RandomNormalLike", since=1)
def random_normal_like(
    x: Tensor, *, dtype: int = 0, mean: float = 0, scale: float = 1, seed: float = 0, context: Context
) -> Tensor:
    return _drawn("RandomNormal", x.shape, context.dtype(dtype) if dtype else x.dtype, context, mean=mean, scale=scale)


@operator("RandomUniform", since=1)
def random_uniform(
    *, shape: Ints, dtype: int = 1, low: float = 0, high: float = 1, seed: float = 0, context: Context
) -> Tensor:
    return _drawn("RandomUniform", shape, context.dtype(dtype), context, low=low, high=high)


@operator("RandomUniformLike", since=1)
def random_uniform_like(
    x: Tensor, *, dtype: int = 0, low: float = 0, high: float = 1, seed: float = 0, context: Context
) -> Tensor:
    return _drawn("RandomUniform", x.shape, context.dtype(dtype) if dtype else x.dtype, context, low=low, high=high)
