"""Activation functions."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from bndiag.errors import Unsupported
from bndiag.runtimes.onnx.operators.registry import operator

operator("Relu")(torch.relu)
operator("Sigmoid")(torch.sigmoid)
operator("Tanh")(torch.tanh)
operator("Softsign")(functional.softsign)
operator("HardSwish")(functional.hardswish)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.009999999776482582) -> Tensor:
    return functional.leaky_relu(x, alpha)


@operator("PRelu", since=7)
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x < 0, x * slope, x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return torch.where(x > alpha, x, 0)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.elu(x, alpha)


@operator("Selu", since=6)
def selu(x: Tensor, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Tensor:
    return gamma * functional.elu(x, alpha)


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.celu(x, alpha)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return functional.gelu(x, approximate=approximate)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * torch.sigmoid(alpha * x)


@operator("Softplus")
def softplus(x: Tensor) -> Tensor:
    return functional.softplus(x, threshold=40)  # past 40, log(1 + e^x) is x in float64 too


@operator("Mish")
def mish(x: Tensor) -> Tensor:
    return functional.mish(x)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.20000000298023224, beta: float = 0.5) -> Tensor:
    return (alpha * x + beta).clamp(0, 1)


@operator("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return torch.where(x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0))


@operator("Clip", since=6)
def clip_by_attributes(x: Tensor, *, min: float = -math.inf, max: float = math.inf) -> Tensor:
    largest = torch.finfo(x.dtype).max  # torch refuses a finite limit outside the dtype's range
    return x.clamp(min if min >= -largest else -math.inf, max if max <= largest else math.inf)


@operator("Clip", since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return x if low is None and high is None else x.clamp(low, high)


def _as_matrix(x: Tensor, axis: int) -> Tensor:
    """Before opset 13, these operators work on all the axes from `axis` on, as one."""
    return x.reshape(math.prod(x.shape[:axis]), -1)


@operator("Softmax")
def flat_softmax(x: Tensor, *, axis: int = 1) -> Tensor:
    return _as_matrix(x, axis).softmax(1).reshape(x.shape)


@operator("Softmax", since=13)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return x.softmax(axis)


@operator("LogSoftmax")
def flat_log_softmax(x: Tensor, *, axis: int = 1) -> Tensor:
    return _as_matrix(x, axis).log_softmax(1).reshape(x.shape)


@operator("LogSoftmax", since=13)
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return x.log_softmax(axis)


@operator("Dropout", since=7)
def dropout_by_attribute(x: Tensor, *, ratio: float = 0.5) -> tuple[Tensor, Tensor]:
    return dropout(x)


@operator("Dropout", since=12)
def dropout(
    x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if training is not None and training and (ratio is None or ratio):
        raise Unsupported("in training mode it is random")
    return x, torch.ones_like(x, dtype=torch.bool)
