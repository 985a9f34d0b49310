"""Differences between tensors, summed so that batches can be added up."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bndiag.measures import fused
from bndiag.rules.evidence import relative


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
    """The product is computed in the type of `a`. A complex number counts as its two parts."""
    if (in_one_pass := fused.dot(a, b)) is not None:
        return in_one_pass
    return torch.dot(_real(a).reshape(-1), _real(b.to(a.dtype)).reshape(-1))


def compact(error: Tensor, actual: Tensor) -> Tensor:
    """An error needs few digits, so it is kept in float32 unless the run itself is wider."""
    return error.to(torch.promote_types(actual.dtype, torch.float32))


def _subtract(actual: Tensor, exact: Tensor) -> Tensor:
    """On a CPU, torch would convert into one new tensor and subtract into another."""
    return actual.to(exact.dtype, copy=True).sub_(exact)


def start_difference(actual: Tensor, exact: Tensor, keep: bool) -> tuple[Tensor | None, Tensor]:
    """The squared error and the squared size, without waiting for a GPU. They hold only if they are finite.

    With `keep`, also the compact error, and as a third figure the peak of `actual`.
    """
    exact = exact.detach()
    if in_one_pass := fused.difference(actual, exact, keep):
        return in_one_pass
    error = _subtract(actual, exact)
    figures = [dot(error, error), dot(exact, exact)]
    if not keep:
        return None, torch.stack([*figures, torch.zeros_like(figures[0])])
    return compact(error, actual), torch.stack([*figures, start_peak(actual).to(figures[0])])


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


def start_peak(x: Tensor) -> Tensor:
    return torch.stack(torch.aminmax(_real(x))).abs().max() if x.numel() else torch.zeros((), device=x.device)


def peak(x: Tensor) -> float:
    """The largest absolute value; NaN if there is a NaN."""
    return float(start_peak(x))


def worst(*errors: float) -> float:
    """The maximum, where NaN beats everything."""
    return float(np.max(errors))
