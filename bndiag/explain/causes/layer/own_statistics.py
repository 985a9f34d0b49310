"""Other ways to compute a norm that takes its statistics from its input: layer, RMS, group and instance norm."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from bndiag.exact.edits import LayerEdit
from bndiag.explain.causes.layer.epsilon import EPSILON, EPSILONS
from bndiag.explain.causes.variant import Variant
from bndiag.layers.norm import Norm
from bndiag.numerics.batch_norm import Formula, Parameters

_USUAL_EPSILONS = (1e-5, 1e-6, 1e-12, 1e-3, 1e-8, 0.0)
"""These are the defaults of PyTorch; of T5, Llama, ViT and Flax; of BERT; of Keras; of the RMSNorm paper; and 0."""
_Change = Callable[[Parameters, float], Parameters]


def _unchanged(parameters: Parameters, _: float) -> Parameters:
    return parameters


@dataclass(frozen=True, eq=False)
class _OtherNorm(Variant):
    """`renorm` gives the other side's norm for the model's."""

    renorm: Callable[[Norm], Norm] = lambda norm: norm

    def edit(self, original: LayerEdit, value: float) -> LayerEdit:
        if not self.suits(original.norm):
            return original
        return replace(super().edit(original, value), norm=self.renorm(original.norm))

    def suits(self, norm: Norm) -> bool:
        return super().suits(norm) and self.renorm(norm) != norm


def _with_formula(cause: str, how: str, rule: str, fits_epsilon: bool = False, **terms: object) -> Variant:
    def renorm(norm: Norm) -> Norm:
        formula: Formula = replace(norm.formula, **terms)  # type: ignore[arg-type]
        return replace(norm, formula=formula)

    change: _Change = partial(EPSILON.change) if fits_epsilon else partial(_unchanged)
    variant = _OtherNorm(cause, how, change, rule=rule, own_statistics=True, in_training=True, renorm=renorm)
    return replace(variant, starts=EPSILONS, usual=_USUAL_EPSILONS) if fits_epsilon else variant


OWN_EPSILON = replace(EPSILON, usual=_USUAL_EPSILONS, own_statistics=True)
_of_variance = partial(_with_formula, rule="variance-formula")
_of_epsilon = partial(_with_formula, rule="epsilon-formula", fits_epsilon=True)
_of_parameters = partial(Variant, own_statistics=True)
_UNBIASED, _BIASED = "uses the unbiased variance (over n - 1)", "uses the biased variance (over n)"

VARIANTS = (
    OWN_EPSILON,
    _of_variance("unbiased", _UNBIASED, unbiased=True),
    _of_variance("biased", _BIASED, unbiased=False),
    _of_variance(
        "mean-not-subtracted", "does not subtract the mean, as RMS norm does", centred=False, subtracts_mean=False
    ),
    _of_variance("mean-subtracted", "subtracts the mean, as layer norm does", centred=True, subtracts_mean=True),
    _of_variance(
        "mean-not-subtracted",
        "divides by the standard deviation without subtracting the mean",
        centred=True,
        subtracts_mean=False,
    ),
    _of_parameters("scale-plus-one", "multiplies by 1 + scale", lambda p, _: replace(p, scale=p.scale + 1)),
    _of_parameters(
        "scale-minus-one", "multiplies by the model's scale less 1", lambda p, _: replace(p, scale=p.scale - 1)
    ),
    _of_parameters("swapped", "has scale and bias swapped", lambda p, _: replace(p, scale=p.bias, bias=p.scale)),
    _of_parameters(
        "scale-ignored", "ignores the scale and uses 1", lambda p, _: replace(p, scale=np.ones_like(p.scale))
    ),
    _of_parameters("bias-ignored", "ignores the bias", lambda p, _: replace(p, bias=np.zeros_like(p.bias))),
    _of_epsilon("outside-root", "divides by sqrt(variance) + {}", epsilon_place="outside"),
    _of_epsilon("inside-root", "divides by sqrt(variance + {})", epsilon_place="inside"),
    _of_epsilon("clamped", "divides by sqrt(max(variance, {}))", epsilon_place="clamped"),
    # As hand-written layers often have it, by torch's std().
    _of_variance(
        "unbiased",
        _UNBIASED + ", and divides by its root plus {}",
        fits_epsilon=True,
        unbiased=True,
        epsilon_place="outside",
    ),
    _of_variance(
        "biased",
        _BIASED + ", and epsilon {} inside the root",
        fits_epsilon=True,
        unbiased=False,
        epsilon_place="inside",
    ),
    _of_variance("unbiased", _UNBIASED + " and epsilon {}", fits_epsilon=True, unbiased=True),
)


@cache
def _regrouping(norm: Norm, other: Norm, own_words: str, words: str) -> Variant:
    how = f"normalises {words}, and the model {own_words}"
    cause = "groups" if other.kind in ("group_norm", "instance_norm") else "axes"
    return _OtherNorm(
        cause, how, partial(_unchanged), rule="variance-formula", own_statistics=True,
        renorm=lambda given: other if given == norm else given,
    )  # fmt: skip


def regroupings(norm: Norm, channel_count: int, rank: int) -> Iterator[Variant]:
    """Yields a variant for each other grouping. It applies to all norms that have the same groups as this one."""
    for words, other in norm.regrouped(channel_count, rank):
        yield _regrouping(norm, other, norm.grouping(rank), words)
