"""The form of a cause that changes what a norm computes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bndiag.exact.edits import LayerEdit
from bndiag.graph.model import Layer
from bndiag.layers.norm import Norm
from bndiag.numerics.batch_norm import PARAMETER_NAMES, Parameters
from bndiag.numerics.formats import Array

_LEAST_EPSILON_CHANGE = 0.02
"""An epsilon this near to the model's is no change: fitting one only absorbs some channel's rounding."""
_NEAR_ONE = 0.01
"""A ratio this near to 1 needs more digits to say anything."""


@dataclass(frozen=True, eq=False)
class Variant:
    """One way in which the other side may compute a layer. `cause` and `rule` are those of the finding.

    `how` completes "the other side ...", with {} for the number. `change` takes the model's parameters and the
    number, and returns the parameters with which the usual formula behaves as the other side does.
    """

    cause: str
    how: str
    change: Callable[[Parameters, float], Parameters]
    starts: tuple[float, ...] = ()
    """The number is fitted from these starting values. A variant without a number has none."""
    usual: tuple[float, ...] = ()
    """These values of the number are preferred where one fits as well as the fitted value."""
    rule: str = "parameter-mismatch"
    in_training: bool = False
    """Whether its number is also fitted in a layer that uses its batch's statistics."""
    usually_everywhere: bool = False
    """Whether to try it first where a large difference may lie in all layers at once."""
    own_statistics: bool = False
    """Whether it is for the norms that store no statistics, and not for batch norm."""

    @property
    def has_number(self) -> bool:
        return bool(self.starts or self.usual)

    def suits(self, norm: Norm) -> bool:
        return norm.stores_statistics != self.own_statistics

    def edit(self, original: LayerEdit, value: float) -> LayerEdit:
        if not self.suits(original.norm):
            return original
        with np.errstate(all="ignore"):
            return replace(original, parameters=self.change(original.parameters, value))

    def applies_to(self, layer: Layer, original: LayerEdit) -> bool:
        """Whether it can change this layer."""
        if not self.suits(original.norm):
            return False
        if self.starts:
            return self.in_training or not original.training
        return changes(original, self.edit(original, 0.0))

    def words(self, value: float, edit: LayerEdit) -> tuple[str, str]:
        """The finding's cause, and `how` with the fitted number."""
        digits = 6 if abs(value - 1) < _NEAR_ONE else 4
        return self.cause, self.how.format(f"{value:.{digits}g}")


def dividing_by(root: Array, parameters: Parameters) -> Parameters:
    """Parameters that divide by `root` in place of sqrt(variance + epsilon)."""
    return replace(parameters, variance=root**2, epsilon=0.0)


def changes(original: LayerEdit, edit: LayerEdit) -> bool:
    before, after = original.parameters, edit.parameters
    return (
        original.training != edit.training
        or original.norm != edit.norm
        or not np.isclose(after.epsilon, before.epsilon, rtol=_LEAST_EPSILON_CHANGE, atol=0)
        or not all(np.array_equal(getattr(after, key), getattr(before, key)) for key in PARAMETER_NAMES)
    )
