"""Differences between tensors, summed so that batches can be added up."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bndiag.evidence import relative


@dataclass(frozen=True)
class ErrorSum:
    squared_error: float = 0.0
    squared_size: float = 0.0
    count: int = 0

    def __add__(self, other: "ErrorSum") -> "ErrorSum":
        return ErrorSum(
            self.squared_error + other.squared_error, self.squared_size + other.squared_size, self.count + other.count
        )

    @property
    def relative_error(self) -> float:
        return relative(self.squared_error, self.squared_size)


def _real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def dot(a: Tensor, b: Tensor) -> Tensor:
    """A complex number counts as its two parts."""
    return torch.dot(_real(a).reshape(-1), _real(b).reshape(-1))


def difference(actual: Tensor, exact: Tensor) -> tuple[Tensor, ErrorSum]:
    """`actual - exact` in float64. A -Inf in both, as masks have, is no error; any other NaN or Inf is."""
    exact = exact.detach()
    error = actual - exact
    squared_error, squared_size = torch.stack([dot(error, error), dot(exact, exact)]).tolist()
    if not math.isfinite(squared_error) and not exact.is_complex():
        masked = actual.isneginf() & exact.isneginf()
        error, exact = error.masked_fill(masked, 0), exact.masked_fill(masked, 0)
        squared_error, squared_size = dot(error, error).item(), dot(exact, exact).item()
    return error, ErrorSum(squared_error, squared_size, error.numel())


def peak(x: Tensor) -> float:
    """The largest absolute value; NaN if there is a NaN."""
    return worst(*map(abs, torch.stack(torch.aminmax(_real(x))).tolist())) if x.numel() else 0.0


def worst(*errors: float) -> float:
    """The maximum, where NaN beats everything."""
    return float(np.max(errors))
