"""Products and activations that onnxruntime's optimiser has merged into one node."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bndiag.errors import Unsupported
from bndiag.runtimes.onnx.operators import activations
from bndiag.runtimes.onnx.operators.arithmetic import gemm
from bndiag.runtimes.onnx.operators.convolution import convolve
from bndiag.runtimes.onnx.operators.registry import MICROSOFT, at_least_float32, operator


def _scaled_tanh(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return alpha * torch.tanh(beta * x)


def _parametric_softplus(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return alpha * activations.softplus(beta * x)


_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "Clip": (activations.clip_by_attributes, ("min", "max")),
    "Elu": (activations.elu, ("alpha",)),
    "HardSigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (functional.hardswish, ()),
    "LeakyRelu": (activations.leaky_relu, ("alpha",)),
    "ParametricSoftplus": (_parametric_softplus, ("alpha", "beta")),
    "Relu": (torch.relu, ()),
    "ScaledTanh": (_scaled_tanh, ("alpha", "beta")),
    "Selu": (activations.selu, ("alpha", "gamma")),
    "Sigmoid": (torch.sigmoid, ()),
    "Softplus": (activations.softplus, ()),
    "Softsign": (functional.softsign, ()),
    "Tanh": (torch.tanh, ()),
    "ThresholdedRelu": (activations.thresholded_relu, ("alpha",)),
}
"""Each with the names of its numbers, in the order in which FusedConv lists them."""


def _activation(name: str) -> tuple[Callable[..., Tensor], tuple[str, ...]]:
    if not name:
        return lambda x: x, ()
    if name not in _ACTIVATIONS:
        raise Unsupported(f"the fused activation {name!r} is not covered")
    return _ACTIVATIONS[name]


@operator("FusedConv", domain=MICROSOFT)
def fused_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Tensor:
    """The residual is added before the activation."""
    function, names = _activation(activation)
    y = convolve(x, weight, bias, **window)
    if residual is not None:
        y = y + residual
    return function(y, **dict(zip(names, activation_params, strict=False)))


@operator("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **product: Any,
) -> Tensor:
    function, names = _activation(activation)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    numbers = {name: given[name] for name in names if given.get(name) is not None}
    return function(gemm(a, b, c, **product), **numbers)


def _arranged(x: Tensor, transposed: int, batch_transposed: int) -> Tensor:
    """With the batch transposed, the rows are stored along the first axis. A vector stays as it is."""
    if x.ndim < 2:
        return x
    if batch_transposed:
        x = x.movedim(0, -2)
    return x.mT if transposed else x


@operator("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    """The product is scaled before it is rounded, so in fp16 only the result has to fit."""
    left = _arranged(at_least_float32(a), transA, transBatchA)
    right = _arranged(at_least_float32(b), transB, transBatchB)
    return (alpha * (left @ right)).to(a.dtype)


@operator("Gelu", "BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.gelu(x if bias is None else x + bias)


@operator("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.gelu(x if bias is None else x + bias, approximate="tanh")


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Tensor, *, alpha: float = 1.7020000219345093) -> Tensor:
    return activations.swish(x, alpha=alpha)
