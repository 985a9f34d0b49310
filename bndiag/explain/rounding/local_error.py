"""Each step's own error: its actual output against the exact step on its actual inputs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from bndiag.errors import Unsupported
from bndiag.exact.exact_run import exact_results
from bndiag.exact.spilling import evict, spilled
from bndiag.graph.steps import Step
from bndiag.judge.exact_batch import check_shapes
from bndiag.measures.error_sums import ErrorSum, compact, difference, peak, start_difference, start_peak, worst
from bndiag.rules.evidence import NonFinite
from bndiag.runtimes.program import Program, Value, is_inexact

_STEPS_AHEAD = 32
"""How many steps a GPU is given before their figures are waited for."""


@dataclass
class LocalErrors:
    """`sums`, `peaks` and `non_finite` go by step; `tensors`, `finite` and `origins` by value.

    `origins` names the step that first made the NaN or Inf that a value holds, and `non_finite` describes those steps.
    """

    sums: dict[str, ErrorSum] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    finite: set[str] = field(default_factory=set)
    peaks: dict[str, float] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    non_finite: dict[str, NonFinite] = field(default_factory=dict)


class _Started(NamedTuple):
    """One output's `start_difference`."""

    step: Step
    name: str
    error: Tensor | None
    figures: Tensor


@torch.no_grad()
def local_errors(program: Program, actual: Mapping[str, Value], keep: bool = True) -> LocalErrors:
    """Rounding a weight or an input is charged to the step that uses it."""
    found, values, started = LocalErrors(), {**actual, **program.inputs}, list[_Started]()

    def collect() -> None:
        rows = torch.stack([output.figures for output in started]).tolist() if started else []
        for (step, name, error, _), (squared_error, squared_size, largest) in zip(started, rows, strict=True):
            total = ErrorSum(squared_error, squared_size, actual[name].numel())
            if math.isfinite(squared_error):
                found.finite.add(name)
                _add(found, step, name, error if keep else None, total, largest)
            else:
                exact = _with_masks(step, actual, actual[name], exact_results(program, step, values)[name])
                _add_non_finite(found, step, name, actual[name], exact)
        started.clear()

    absent = {name for step in program.steps for name in step.outputs} - actual.keys()
    for step in program.steps:
        evict()
        if not absent.isdisjoint(step.inputs) or step.given:
            continue
        try:
            results = exact_results(program, step, values)
            check_shapes(results, actual)
        except Unsupported:
            continue
        for name, exact in results.items():
            if is_inexact(exact):
                started.append(_Started(step, name, *start_difference(actual[name], exact, keep=True)))
        if started and len(started) >= (_STEPS_AHEAD if started[0].figures.is_cuda else 1):
            collect()
    collect()
    return found


def peaks_of(program: Program, actual: Mapping[str, Value]) -> dict[str, float]:
    """The `LocalErrors.peaks` alone, with NaN and Inf among them. They need no exact run."""
    steps = (step for step in program.steps if not step.given)
    found = [(step.name, actual[name]) for step in steps for name in step.outputs if is_inexact(actual.get(name))]
    sizes = torch.stack([start_peak(x).double() for _, x in found]).tolist() if found else []
    peaks: dict[str, float] = {}
    for (step, _), size in zip(found, sizes, strict=True):
        peaks[step] = worst(size, peaks.get(step, 0))
    return peaks


def _add(found: LocalErrors, step: Step, name: str, error: Tensor | None, total: ErrorSum, largest: float) -> None:
    found.sums[step.name] = found.sums.get(step.name, ErrorSum()) + total
    if error is not None and total.squared_error != 0:
        found.tensors[name] = spilled(error)
    if math.isfinite(largest):
        found.peaks[step.name] = max(largest, found.peaks.get(step.name, 0))


def _with_masks(step: Step, values: Mapping[str, Value], actual: Tensor, exact: Tensor) -> Tensor:
    """A mask filled with the lowest float becomes -Inf once a score is added. That does harm only to a whole row."""
    if step.plain_op != "add" or not actual.ndim:
        return exact
    harmless = actual.isneginf() & actual.isfinite().any(-1, keepdim=True)
    for operand in (values[name] for name in step.inputs if is_inexact(values.get(name))):
        exact = exact.masked_fill(harmless & (operand == torch.finfo(actual.dtype).min), -math.inf)
    return exact


def _add_non_finite(found: LocalErrors, step: Step, name: str, actual: Tensor, exact: Tensor) -> None:
    (error, total), largest = difference(actual, exact), peak(actual)
    _add(found, step, name, compact(error, actual), total, largest)
    if not math.isfinite(largest) and total.squared_error != 0:  # not only a mask's -Inf
        inherited = next((found.origins[operand] for operand in step.inputs if operand in found.origins), None)
        found.origins[name] = inherited or step.name
        if inherited is None:
            broken = ~actual.isfinite()
            exact_peak = peak(exact[broken])
            overflow = math.isfinite(exact_peak)
            found.non_finite[step.name] = NonFinite(step.name, step.op, int(broken.sum()), overflow, exact_peak)
