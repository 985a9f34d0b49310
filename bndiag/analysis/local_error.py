"""Each step's own error: its actual output against the exact step on its actual inputs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bndiag.analysis.error_sums import ErrorSum, difference, peak
from bndiag.analysis.exact_run import exact_results
from bndiag.backends.program import Program, Step, Value, is_inexact
from bndiag.errors import Unsupported
from bndiag.evidence import NonFinite


@dataclass
class LocalErrors:
    """`sums`, `peaks`, `stops` and `non_finite` go by step; `tensors` and `origins` by value.

    `stops` says why the exact run cannot pass a step. `origins` names the step that first made the
    NaN or Inf that a value holds, and `non_finite` describes those steps.
    """

    sums: dict[str, ErrorSum] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    peaks: dict[str, float] = field(default_factory=dict)
    stops: dict[str, str] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    non_finite: dict[str, NonFinite] = field(default_factory=dict)


def compact(error: Tensor, actual: Tensor) -> Tensor:
    """An error needs few digits, so it is kept in float32 unless the run itself is wider."""
    return error.to(torch.promote_types(actual.dtype, torch.float32))


@torch.no_grad()
def local_errors(program: Program, actual: Mapping[str, Value]) -> LocalErrors:
    """Rounding a weight or an input is charged to the step that uses it."""
    found, values = LocalErrors(), {**actual, **program.inputs}
    absent = {name for step in program.steps for name in step.outputs} - actual.keys()
    for step in program.steps:
        if not absent.isdisjoint(step.inputs) or (step.given and absent.isdisjoint(step.outputs)):
            continue
        try:
            results = exact_results(program, step, values)
            check_shapes(results, actual)
        except Unsupported as reason:
            found.stops[step.name] = str(reason)
            continue
        for name, exact in results.items():
            if is_inexact(exact):
                _add(found, step, name, actual[name], exact)
    return found


def check_shapes(results: Mapping[str, Value], actual: Mapping[str, Value]) -> None:
    for name, exact in results.items():
        if name not in actual:
            raise Unsupported("the backend did not compute it")
        if isinstance(exact, Tensor) and exact.shape != actual[name].shape:
            raise Unsupported("its exact result has another shape than the backend's")


def _add(found: LocalErrors, step: Step, name: str, actual: Tensor, exact: Tensor) -> None:
    error, total = difference(actual, exact)
    found.sums[step.name] = found.sums.get(step.name, ErrorSum()) + total
    if total.squared_error != 0:
        found.tensors[name] = compact(error, actual)
    largest = peak(actual)
    if math.isfinite(largest):
        found.peaks[step.name] = max(largest, found.peaks.get(step.name, 0))
    elif total.squared_error != 0:  # not only a mask's -Inf
        inherited = next((found.origins[each] for each in step.inputs if each in found.origins), None)
        found.origins[name] = inherited or step.name
        if inherited is None:
            broken = ~actual.isfinite()
            exact_peak = peak(exact[broken])
            overflow = math.isfinite(exact_peak)
            found.non_finite[step.name] = NonFinite(step.name, step.op, int(broken.sum()), overflow, exact_peak)
