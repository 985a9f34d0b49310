"""What every user of the path integral in `blame` does before and after it.

The error of the outputs is weighted so that each term counts by its drift. Backward passes split that error into
contributions, and the contributions of all batches add up to shares.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Generic

import torch
from torch import Tensor

from bndiag.explain.rounding.blame import Charged, Probes
from bndiag.measures.drift import Term
from bndiag.measures.error_sums import dot
from bndiag.runtimes.program import Value

NOT_FINITE = "the outputs hold NaN or Inf"
Weights = dict[tuple[str, str], float]
"""The factor on each term's squared error, by `Term.key`."""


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
