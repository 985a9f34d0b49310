"""Blame through a step that only the real runtime can compute, and that so has no derivative."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from bndiag.runtimes.program import Value, is_float


@dataclass(frozen=True)
class Secant:
    """The straight line from the step's exact operands and result to its actual ones.

    It takes the error of the operands, taken together, to the error that this causes in the result. So the
    steps before it share that error by their part in the operands', and the shares still sum to 1.
    """

    starts: Mapping[str, Tensor]
    directions: Mapping[str, Tensor]
    result: Tensor
    change: Tensor

    @classmethod
    def of(
        cls, exact: Mapping[str, Value], actual: Mapping[str, Value], result: Tensor, from_actual: Tensor
    ) -> "Secant | None":
        """`exact` holds the operands, and `from_actual` is the result on their actual values.

        None if the operands have no error to pass on.
        """
        starts = {name: each.detach() for name, each in exact.items() if is_float(each) and name in actual}
        errors = {name: (actual[name] - each).nan_to_num(0, 0, 0) for name, each in starts.items()}
        if not (squared := sum(float(each.square().sum()) for each in errors.values())):
            return None
        directions = {name: each / squared for name, each in errors.items()}
        return cls(starts, directions, result, (from_actual - result).nan_to_num(0, 0, 0))

    def at(self, values: Mapping[str, Value]) -> Tensor:
        moves = (
            (values[name] - start).nan_to_num(0, 0, 0) * self.directions[name] for name, start in self.starts.items()
        )
        return self.result + torch.stack([each.sum() for each in moves]).sum() * self.change
