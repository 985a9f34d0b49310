"""The ways in which another implementation's batch norm is known to differ, simplest first.

To add a cause, add a `Variant`. Its function gets the model's parameters, and the number being
fitted if it has one, and returns the parameters with which our formula behaves as the other side.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from bndiag.comparison.search.edits import LayerEdit
from bndiag.graph.model import Layer
from bndiag.numerics.batch_norm import PARAMETER_NAMES, Parameters
from bndiag.numerics.formats import CLAMPS, FP16, Array

_EPSILONS = (1e-12, 1e-10, 1e-8, 1e-7, 1e-6, 1e-5, 2e-5, 5e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 1.0)
_FACTORS = (1e-4, 1e-3, 1e-2, 0.1, 0.5, 0.99, 1.01, 2.0, 10.0, 100.0, 1e3, 1e4)
_RATIOS = (0.5, 0.9, 0.97, 0.99, 0.999, 1.001, 1.01, 1.03, 1.1, 2.0)


@dataclass(frozen=True)
class Variant:
    """`how` completes "the other side ...", with {} for the number. `starts` are values to fit it from."""

    rule: str
    cause: str
    how: str
    change: Callable[[Parameters, float], Parameters]
    starts: tuple[float, ...] = ()
    flips_mode: bool = False

    def edit(self, original: LayerEdit, value: float) -> LayerEdit:
        with np.errstate(all="ignore"):
            return LayerEdit(self.change(original.parameters, value), original.training != self.flips_mode)


def _with_root(p: Parameters, root: Array) -> Parameters:
    """Parameters that divide by `root` in place of sqrt(variance + epsilon)."""
    return replace(p, variance=root**2, epsilon=0.0)


def _permutation(order: tuple[str, ...]) -> Variant:
    moved = {name: source for name, source in zip(PARAMETER_NAMES, order, strict=True) if name != source}
    how = f"has {' and '.join(moved)} swapped" if len(moved) == 2 else f"reads the parameters as {', '.join(order)}"
    return _parameter("swapped", how, lambda p, _: replace(p, **{key: getattr(p, each) for key, each in moved.items()}))


def _parameter(
    cause: str, how: str, change: Callable[[Parameters, float], Parameters], starts: tuple[float, ...] = ()
) -> Variant:
    return Variant("parameter-mismatch", cause, how, change, starts)


EPSILON = Variant("epsilon-mismatch", "epsilon", "uses epsilon {}", lambda p, e: replace(p, epsilon=e), _EPSILONS)
OTHER_MODE = Variant("batch-statistics", "mode", "", lambda p, _: p, flips_mode=True)
VARIANCE_SCALED = _parameter(
    "variance-scaled", "has variances {} times the model's", lambda p, k: replace(p, variance=p.variance * k), _RATIOS
)
_ORDERS = sorted(
    itertools.permutations(PARAMETER_NAMES), key=lambda order: sum(map(str.__ne__, order, PARAMETER_NAMES))
)[1:]

VARIANTS = (
    Variant("epsilon-mismatch", "epsilon", "uses epsilon 0", lambda p, _: replace(p, epsilon=0.0)),
    EPSILON,
    OTHER_MODE,
    *map(_permutation, _ORDERS),
    _parameter("scale-ignored", "ignores the scale and uses 1", lambda p, _: replace(p, scale=np.ones_like(p.scale))),
    _parameter("bias-ignored", "ignores the bias", lambda p, _: replace(p, bias=np.zeros_like(p.bias))),
    _parameter("mean-ignored", "ignores the mean", lambda p, _: replace(p, mean=np.zeros_like(p.mean))),
    _parameter(
        "statistics-ignored",
        "uses mean 0 and variance 1, as if the statistics were never loaded",
        lambda p, _: replace(p, mean=np.zeros_like(p.mean), variance=np.ones_like(p.variance)),
    ),
    *(
        _parameter(
            "std-as-variance",
            "uses the square of the model's variance, so the model holds a standard deviation there",
            change,
        )
        for change in (lambda p, _: replace(p, variance=p.variance**2), lambda p, _: _with_root(p, p.variance))
    ),
    *(
        _parameter("std-as-variance", "takes the standard deviation for the variance", change)
        for change in (
            lambda p, _: replace(p, variance=np.sqrt(p.variance)),
            lambda p, _: replace(p, variance=np.sqrt(p.variance + p.epsilon)),
        )
    ),
    *(
        _parameter(
            "inverse-std-as-variance",
            "multiplies by the model's variance, so the model holds an inverse standard deviation there",
            change,
        )
        for change in (lambda p, _: _with_root(p, 1 / p.variance), lambda p, _: replace(p, variance=p.variance**-2))
    ),
    *(
        _parameter("inverse-std-as-variance", "takes the inverse standard deviation for the variance", change)
        for change in (
            lambda p, _: replace(p, variance=(p.variance + p.epsilon) ** -0.5),
            lambda p, _: replace(p, variance=p.variance**-0.5),
        )
    ),
    *(
        _parameter(
            "clamped",
            f"clamps the variance at {limit:.0f}, as an fp16 converter does",
            lambda p, _, limit=limit: replace(p, variance=np.minimum(p.variance, limit)),  # type: ignore[misc]
        )
        for limit in CLAMPS
    ),
    _parameter(
        "overflowed",
        "has infinite variances where they exceed fp16's 65504",
        lambda p, _: replace(p, variance=np.where(p.variance > FP16.largest, np.inf, p.variance)),
    ),
    Variant(
        "epsilon-formula",
        "outside-root",
        "divides by sqrt(variance) + {}",
        lambda p, e: _with_root(p, np.sqrt(p.variance) + e),
        _EPSILONS,
    ),
    Variant(
        "epsilon-formula",
        "clamped",
        "divides by sqrt(max(variance, {}))",
        lambda p, e: _with_root(p, np.sqrt(np.maximum(p.variance, e))),
        _EPSILONS,
    ),
    VARIANCE_SCALED,
    _parameter(
        "sums-not-divided",
        "has the model's mean and variance divided by {}, so one side holds sums without their factor",
        lambda p, k: replace(p, mean=p.mean / k, variance=p.variance / k),
        _FACTORS,
    ),
)


def variants_for(layer: Layer, original: LayerEdit) -> Iterator[Variant]:
    """Those that change this layer, and could be computed at all."""
    for variant in VARIANTS:
        if variant.flips_mode:
            possible = "mean" not in layer.missing
        elif variant.starts:
            possible = not original.training or variant is EPSILON
        else:
            possible = changes(original, variant.edit(original, 0.0))
        if possible:
            yield variant


def changes(original: LayerEdit, edit: LayerEdit) -> bool:
    """An epsilon within 2% of the model's is no change: fitting one only absorbs some channel's rounding."""
    before, after = original.parameters, edit.parameters
    return (
        original.training != edit.training
        or not np.isclose(after.epsilon, before.epsilon, rtol=0.02, atol=0)
        or not all(np.array_equal(getattr(after, key), getattr(before, key)) for key in PARAMETER_NAMES)
    )


def clamped_channels(parameters: Parameters) -> Array:
    """The channels whose variance sits at an fp16 converter's limit."""
    top = parameters.variance.max()
    return np.flatnonzero((parameters.variance == top) & (top in CLAMPS))
