"""The activation functions that are known by name, and telling one by its values."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bndiag.graph.nodes import Chain, Link, link
from bndiag.runtimes.rewritten import run_chain

_FAR = 1e6
GRID = (-_FAR, -40, -7, -3.3, -2.7, -1.9, -1, -0.6, -0.2, 0, 0.1, 0.5, 1, 1.4, 2.2, 2.8, 3.5, 5.5, 6.5, 40, _FAR)
"""A function is sampled at these points, which lie on both sides of every usual bend."""
_SAME = 2e-6
"""Constants are stored in float32, and GELU's two forms are a hundred times further apart."""
_DIGITS = 7
Sampled = Callable[[float], float]


@dataclass(frozen=True, eq=False)
class ActivationKind:
    """`spell` gives the name and the PyTorch code. `read` gives the numbers from samples of the function."""

    chain: Callable[..., Chain]
    spell: Callable[..., tuple[str, str]]
    usual: tuple[tuple[float, ...], ...] = ((),)
    read: Callable[[Sampled], tuple[float, ...]] = lambda _: ()
    credible: Callable[..., bool] = lambda *_: True
    """Whether anyone would use these numbers."""


@dataclass(frozen=True)
class Activation:
    kind: ActivationKind
    numbers: tuple[float, ...] = ()

    @property
    def chain(self) -> Chain:
        return self.kind.chain(*self.numbers)

    @property
    def credible(self) -> bool:
        return self.kind.credible(*self.numbers)

    @property
    def name(self) -> str:
        return self.kind.spell(*self.numbers)[0]

    @property
    def code(self) -> str:
        return self.kind.spell(*self.numbers)[1]


def _plain(op: str, name: str, code: str, **attributes: object) -> ActivationKind:
    return ActivationKind(lambda: (link(op, **attributes),), lambda: (name, code))


def _spell_clip(low: float, high: float) -> tuple[str, str]:
    if (low, high) == (0, 6):
        return "ReLU6", "nn.ReLU6()"
    return f"a clip to {low:.4g}..{high:.4g}", f"nn.Hardtanh({low:.6g}, {high:.6g})"


def _spell_hard(name: str, gate: str) -> Callable[[float], tuple[str, str]]:
    def spell(slope: float) -> tuple[str, str]:
        if math.isclose(slope, 1 / 6, rel_tol=1e-5):
            return f"{name} with slope 1/6", f"nn.{name.capitalize()}()"
        return f"{name} with slope {slope:.4g}", f"{gate}({slope:.6g} * x + 0.5).clamp(0, 1)"

    return spell


def _spell_swish(factor: float) -> tuple[str, str]:
    code = f"x * torch.sigmoid({factor:.6g} * x)"
    return ("SiLU", "nn.SiLU()") if factor == 1 else (f"x * sigmoid({factor:.4g} x)", code)


def _swish(factor: float) -> Chain:
    scaling = () if factor == 1 else (link("Mul", np.array(float(factor))),)
    return *scaling, link("Sigmoid"), link("Mul", Link.START)


def _hard_sigmoid(slope: float) -> Chain:
    return (link("HardSigmoid", alpha=float(slope), beta=0.5),)


RELU = _plain("Relu", "ReLU", "nn.ReLU()")
CLIP = ActivationKind(
    lambda low, high: (link("Clip", np.array(float(low)), np.array(float(high))),),
    _spell_clip,
    ((0, 6), (0, 1), (-1, 1)),
    lambda at: (at(-_FAR), at(_FAR)),
)
LEAKY = ActivationKind(
    lambda slope: (link("LeakyRelu", alpha=float(slope)),),
    lambda slope: (f"LeakyReLU with slope {slope:.4g}", f"nn.LeakyReLU({slope:.6g})"),
    ((0.1,), (0.2,), (0.3,), (0.01,)),  # Darknet's, TensorFlow's, Keras's and PyTorch's
    lambda at: (-at(-1),),
    lambda slope: 0 <= slope < 1,
)
HARD_SIGMOID = ActivationKind(
    _hard_sigmoid,
    _spell_hard("HardSigmoid", ""),
    ((1 / 6,), (0.2,)),
    lambda at: (2 * at(0.5) - 1,),
    lambda slope: 0 < slope <= 1,
)
HARD_SWISH = ActivationKind(
    lambda slope: (*_hard_sigmoid(slope), link("Mul", Link.START)),
    _spell_hard("HardSwish", "x * "),
    ((1 / 6,), (0.2,)),
    lambda at: (4 * at(0.5) - 1,),
    lambda slope: 0 < slope <= 1,
)
SWISH = ActivationKind(
    _swish,
    _spell_swish,
    ((1,), (1.702,)),  # The second is CLIP's "quick GELU".
    lambda at: (math.log(at(1) / (1 - at(1))) if 0 < at(1) < 1 else 1,),
    lambda factor: 0.5 <= factor <= 10,
)
GELU = _plain("Gelu", "the exact GELU", "nn.GELU()", approximate="none")
GELU_BY_TANH = _plain("Gelu", "GELU's tanh approximation", 'nn.GELU(approximate="tanh")', approximate="tanh")
SIGMOID = _plain("Sigmoid", "Sigmoid", "nn.Sigmoid()")
ELU = ActivationKind(
    lambda alpha: (link("Elu", alpha=float(alpha)),),
    lambda alpha: (f"ELU with alpha {alpha:.4g}", f"nn.ELU({alpha:.6g})"),
    ((1,),),
    lambda at: (-at(-_FAR),),
    lambda alpha: 0 < alpha <= 2,
)
KINDS = (
    RELU,
    CLIP,
    LEAKY,
    HARD_SIGMOID,
    HARD_SWISH,
    SWISH,
    GELU,
    GELU_BY_TANH,
    SIGMOID,
    ELU,
    _plain("Tanh", "Tanh", "nn.Tanh()"),
    _plain("Mish", "Mish", "nn.Mish()"),
    _plain("Selu", "SELU", "nn.SELU()"),
    _plain("Softplus", "Softplus", "nn.Softplus()"),
)
CONFUSED: tuple[tuple[ActivationKind, ...], ...] = (
    (RELU, CLIP, LEAKY),
    (GELU, GELU_BY_TANH, SWISH),
    (HARD_SWISH, SWISH),
    (HARD_SIGMOID, SIGMOID),
)
"""Ports often mistake the functions within one of these groups for each other."""


def usual_activations() -> Iterator[Activation]:
    return (Activation(kind, numbers) for kind in KINDS for numbers in kind.usual)


def recognise(results: Tensor) -> Activation | None:
    """Returns the known function that gives these results on `GRID`. A straight line is no activation."""
    samples = dict(zip(GRID, results.tolist(), strict=True))
    if not results.isfinite().all() or samples[_FAR] == samples[-_FAR] or samples[-_FAR] == -samples[_FAR] == -_FAR:
        return None
    grid = results.new_tensor(GRID)
    for kind in KINDS:
        activation = Activation(kind, _tidied(kind, kind.read(samples.__getitem__)))
        if torch.allclose(run_chain(activation.chain, grid), results, rtol=_SAME, atol=_SAME):
            return activation
    return None


def _tidied(kind: ActivationKind, numbers: Sequence[float]) -> tuple[float, ...]:
    usual = (setting for setting in kind.usual if np.allclose(setting, numbers, rtol=_SAME, atol=0))
    return next(usual, tuple(float(f"{number:.{_DIGITS}g}") for number in numbers))
