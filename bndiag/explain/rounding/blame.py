"""Each step's share of the output error.

Add t * d after each step of the exact run, where d is the step's local error. At t = 0 that is the
exact run and at t = 1 the actual one. So the output error e is the integral over t of the
outputs' derivative, which one backward pass splits into a term per step. A step's share is its
term's component along e, and the shares sum to 1 as far as the integral is right. Each term of the outputs' error
is weighted so that it counts by its drift, and the contributions of all batches add up.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from bndiag.exact.spilling import evict
from bndiag.measures.drift import Term
from bndiag.measures.error_sums import dot
from bndiag.runtimes.program import Value

_PARTS = (1, 3, 9, 27)
"""The midpoints of so many equal parts. Each set holds the one before, so no pass is wasted."""
_CLOSE, _ACCEPTABLE = 0.015, 0.05
"""How near to 1 the shares must sum: with one point, which can be right by luck, and with more."""

Charged = TypeVar("Charged")
NOT_FINITE = "the outputs hold NaN or Inf"
Weights = dict[tuple[str, str], float]
"""The factor on each term's squared error, by `Term.key`."""


@dataclass(frozen=True)
class Nudge(Generic[Charged]):
    """The error to add to a value, and the step to charge for it."""

    step: Charged
    error: Tensor


class _AddError(torch.autograd.Function):
    """value + t * error. The gradient of `probe` is the derivative by this step's own t."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, probe: Tensor, error: Tensor, t: float, guarded: bool) -> Tensor:
        ctx.error, ctx.guarded = error, guarded
        return value.add(error, alpha=t) if t else value.view_as(value)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        evict()
        gradient = gradients[0].nan_to_num(0, 0, 0) if ctx.guarded else gradients[0]
        return gradient, dot(gradient, ctx.error), None, None, None


class Probes(Generic[Charged]):
    """The nudges of one pass, at one t.

    An infinite slope, as of a root at 0, gives NaN where it meets a zero. A `guarded` pass drops those.
    """

    def __init__(self, t: float, guarded: bool = False) -> None:
        self._t, self._guarded = t, guarded
        self._probes: list[tuple[Charged, Tensor]] = []

    def nudge(self, value: Tensor, nudge: Nudge[Charged] | None) -> Tensor:
        return value if nudge is None else self._probed(value, nudge, self._t)

    def watch(self, value: Tensor, part: Nudge[Charged]) -> Tensor:
        """For the contribution of a part of an error that has been added already."""
        return self._probed(value, part, 0.0)

    def _probed(self, value: Tensor, nudge: Nudge[Charged], t: float) -> Tensor:
        probe = torch.zeros((), dtype=torch.float64, device=value.device, requires_grad=True)
        self._probes.append((nudge.step, probe))
        return _AddError.apply(value, probe, nudge.error, t, self._guarded)

    def contributions(self, outputs: Mapping[str, Value], directions: Mapping[str, Tensor]) -> dict[Charged, float]:
        """Per step, the derivative of the sum of <output, direction>."""
        live = [name for name in directions if outputs[name].requires_grad]
        found: dict[Charged, float] = defaultdict(float)
        if live:
            with torch.enable_grad():  # given as grad_outputs, the directions would make torch import sympy
                total = torch.stack([(outputs[name] * directions[name]).sum() for name in live]).sum()
            gradients = torch.autograd.grad(total, [probe for _, probe in self._probes], materialize_grads=True)
            for (step, _), gradient in zip(self._probes, torch.stack(gradients).tolist(), strict=True):
                found[step] += gradient
        return found


def integrate(
    at: Callable[[float], Mapping[str, float]], total: float, at_zero: Mapping[str, float] | None, size: float = 0.0
) -> Mapping[str, float]:
    """The contributions averaged over t, with more points for as long as their sum misses `total`.

    The miss is measured against `size`, if that is larger.
    """
    estimate: Mapping[str, float] = {}
    for points, estimate in _estimates(at, at_zero):
        if abs(sum(estimate.values()) - total) <= max(total, size) * (_CLOSE if points == 1 else _ACCEPTABLE):
            break
    return estimate


def _estimates(
    at: Callable[[float], Mapping[str, float]], at_zero: Mapping[str, float] | None
) -> Iterator[tuple[int, Mapping[str, float]]]:
    if at_zero is not None:
        yield 1, at_zero
    sums: dict[str, float] = defaultdict(float)
    for parts in _PARTS:
        for index in range(parts):
            if parts == 1 or index % 3 != 1:
                for step, contribution in at((index + 0.5) / parts).items():
                    sums[step] += contribution
        yield parts, {step: value / parts for step, value in sums.items()}


@dataclass
class Shares(Generic[Charged]):
    """The weighted squared error `total` of some batches, and the contributions to it."""

    total: float = 0.0
    contributions: dict[Charged, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, contributions: Iterable[tuple[Charged, float]], total: float) -> None:
        self.total += total
        for charged, contribution in contributions:
            self.contributions[charged] += contribution

    def share(self, charged: Charged) -> float:
        return self.contributions.get(charged, 0.0) / self.total if self.total else 0.0


def weighted_error(
    errors: Iterable[tuple[Term, Tensor]], weights: Weights, outputs: Mapping[str, Value]
) -> tuple[dict[str, Tensor], float]:
    """Returns the direction in which each of the `outputs` errs, and the weighted squared error of all terms."""
    directions, total = dict[str, Tensor](), 0.0
    for term, error in errors:
        direction = directions.setdefault(term.value, torch.zeros_like(outputs[term.value]))
        direction[term.metric.index] += weights[term.key] * error
        total += weights[term.key] * dot(error, error).item()
    return directions, total


def contributions_at(
    run: Callable[[Probes[Charged]], Mapping[str, Value]],
    directions: Mapping[str, Tensor],
    t: float,
    guarded: bool = False,
) -> dict[Charged, float]:
    """Runs forward and backward at one point of the path. A pass that gives NaN or Inf is repeated with guards."""
    probes = Probes[Charged](t, guarded)
    with torch.enable_grad():
        found = probes.contributions(run(probes), directions)
    return found if guarded or math.isfinite(sum(found.values())) else contributions_at(run, directions, t, True)
