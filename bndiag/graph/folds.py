"""What is left of a batch norm once it is folded, and how that departs from its source."""

from dataclasses import dataclass

import numpy as np

from bndiag.numerics.batch_norm import Parameters
from bndiag.numerics.formats import Array


@dataclass(frozen=True, eq=False)
class Fold:
    """Where the source's layer gets x, the model computes x * gain + shift, in `steps`.

    `bias_before` is the bias of the step that the layer is folded into, and 0 for a lone Mul and Add. The weights fit
    every epsilon in `epsilon_range`. `tensors` has the `weight_key` of each weight that was compared, on both sides.
    """

    steps: tuple[str, ...]
    gain: Array
    shift: Array
    bias_before: Array
    epsilon_range: tuple[float, float]
    tensors: frozenset[tuple[int, float]] = frozenset()
    unchecked: str = ""
    """A description of anything else that is folded into these steps and that the source does not show."""


@dataclass(frozen=True, eq=False)
class Departure:
    """How a layer differs from its source's, which has the parameters `wanted`.

    `rule` and `cause` are those of the finding, and `how` completes "the model ...". Unless it `is_named`, all that
    is known is that the numbers differ.
    """

    rule: str
    cause: str
    how: str
    wanted: Parameters
    channels: tuple[int, ...] = ()
    is_named: bool = True
    corrects: bool = True
    """Whether the `wanted` parameters would put it right."""

    @property
    def is_certain(self) -> bool:
        """Whether the weights alone justify a repair. They do not show all that an exporter may have done."""
        return self.corrects and self.is_named and self.cause != "not-folded"


@dataclass(frozen=True, eq=False)
class FoldedWeights:
    """A step into which a batch norm may have been folded: each filter's largest weight and length, and its bias."""

    step: str
    peaks: Array
    lengths: Array
    bias: Array
    has_filters: bool = True
    """False for a Mul and an Add, whose gains stand in for filters."""
    scales: Array | None = None
    """The quantisation scales of the weight, if it has any."""


def weight_key(array: Array) -> tuple[int, float]:
    """A tensor's size and peak tell it from the others of its model, in whatever layout."""
    return array.size, float(max(array.max(), -array.min()))


def channels_first(weight: Array) -> list[Array]:
    """A channel-last weight in channel-first order: read as an ordinary kernel, and then as a depthwise one."""
    kernels = [weight, weight.reshape(*weight.shape[:-2], 1, -1)] if weight.ndim > 2 else [weight]
    return [np.moveaxis(kernel, (-1, -2), (0, 1)) for kernel in kernels]


def filter_peaks(weight: Array, *, transposed: bool = False, groups: int = 1) -> Array:
    """The largest absolute weight per output channel, in float64.

    Output channels are axis 0, or if `transposed` axis 1 within each group of axis 0.
    """
    if transposed:
        weight = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], -1)
    axes = (1, 3) if transposed else tuple(range(1, weight.ndim))
    with np.errstate(invalid="ignore"):
        peaks = np.maximum(weight.max(axes, initial=0), -weight.min(axes, initial=0))
    return peaks.ravel().astype(np.float64)
