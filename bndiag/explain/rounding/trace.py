"""One batch, followed through the actual and the exact run."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from bndiag.exact.exact_run import Visitor, exact_results, exact_run
from bndiag.exact.spilling import spilling_what_autograd_saves
from bndiag.explain.rounding.blame import Nudge, Probes, Weights, contributions_at, integrate, weighted_error
from bndiag.explain.rounding.local_error import local_errors
from bndiag.graph.steps import Step
from bndiag.judge.exact_batch import run_exactly
from bndiag.measures.error_sums import ErrorSum, compact, difference, start_difference
from bndiag.rules.evidence import NonFinite
from bndiag.runtimes.program import Program, Value, is_float, is_inexact


class Trace:
    """It watches the exact run that gives the `batch` its drift, so that a scan needs no second one.

    `flipped` names the steps that read an index, mask or quantised level on which the two runs
    disagree. With `linear`, the exact run also prepares the backward pass at t = 0, which is
    enough for errors as small as float32's. Without `blames`, the local errors' tensors are not kept.
    """

    def __init__(
        self,
        program: Program,
        actual: Mapping[str, Value],
        wanted: Mapping[str, str],
        linear: bool,
        blames: bool = True,
    ) -> None:
        self.program, self.actual, self._linear = program, actual, linear
        self.local = local_errors(program, actual, keep=blames)
        with torch.set_grad_enabled(linear), spilling_what_autograd_saves():
            found = run_exactly(program, actual, wanted, self._watch)
        self._outputs = found.exact
        self.batch = replace(found, exact={name: found.exact[name].detach() for name in found.judged})
        rows = torch.stack([figures for _, _, figures in self._started]).tolist() if self._started else []
        for (step, size, _), (squared_error, squared_size, _) in zip(self._started, rows, strict=True):
            self.accumulated[step] += ErrorSum(squared_error, squared_size, size)

    def _watch(self) -> Visitor:
        self.accumulated: dict[str, ErrorSum] = defaultdict(ErrorSum)
        self.flipped: set[str] = set()
        self._nudges: dict[str, Nudge] = {}
        self._discrete: dict[str, Tensor] = {}
        self._secants: dict[str, Secant] = {}
        self._ends: dict[str, Tensor] = {}  # where a value stands at t = 1, if that is not the actual one
        self._probes = Probes[str](0.0) if self._linear else None
        self._started: list[tuple[str, int, Tensor]] = []
        return self._first_visit

    def _first_visit(self, step: Step, values: Mapping[str, Value], results: dict[str, Value]) -> None:
        """Measures the accumulated error, and settles the nudges.

        The path from the exact run to the actual one has to be continuous. So along it, integers stay
        as in the exact run, and so does what is NaN or Inf in the actual one. The step that reads such
        a value is nudged by the jump.
        """
        jumps = [name for name in step.inputs if name in self._ends]
        at_end = self._from_actual(step, self._ends) if jumps else {}
        for name, exact in results.items():
            if not isinstance(exact, Tensor):
                continue
            actual = self.actual[name]
            if name in self.local.finite:
                self._started.append((step.name, exact.numel(), start_difference(actual, exact, keep=False)[1]))
            elif is_inexact(exact):
                self.accumulated[step.name] += difference(actual, exact)[1]
            else:
                self._discrete[name] = results[name] = exact.detach()
                if not torch.equal(actual.to(exact.dtype), exact):
                    self._ends[name] = exact.detach()
                continue
            if step.role == "rounding":  # no error passes through it, and all that it has is its own
                self._discrete[name] = exact = exact.detach()
                self.flipped.add(step.name)
                nudge: Nudge | None = Nudge(step.name, compact((actual - exact).nan_to_num(0, 0, 0), actual))
            else:
                nudge = self._nudge(step, name, exact.detach(), at_end.get(name), jumps)
                if step.name in self.program.in_runtime:
                    exact = self._bridge(step, name, values, exact.detach(), nudge)
            if nudge:
                self._nudges[name] = nudge
            if self._probes:
                results[name] = self._probes.nudge(exact, nudge)

    @torch.no_grad()
    def _from_actual(self, step: Step, instead: Mapping[str, Value]) -> dict[str, Value]:
        return exact_results(self.program, step, {**self.actual, **self.program.inputs, **instead})

    def _bridge(self, step: Step, name: str, values: Mapping[str, Value], exact: Tensor, own: Nudge | None) -> Tensor:
        """The runtime gives no derivative for this step, so a secant through the same value takes its place."""
        operands = {key: values[key] for key in step.inputs if key in values and key not in self.program.inputs}
        from_actual = self.actual[name].to(exact.dtype) - (own.error if own else 0)
        if secant := Secant.of(operands, self.actual, exact, from_actual):
            self._secants[name] = secant
        return secant.at(values) if secant else exact

    def _nudge(self, step: Step, name: str, exact: Tensor, at_end: Tensor | None, jumps: Sequence[str]) -> Nudge | None:
        actual, origins = self.actual[name], self.local.origins
        if at_end is None and name not in origins:
            error = self.local.tensors.get(name)
            if error is not None and not math.isfinite(self.local.sums[step.name].squared_error):
                error = error.nan_to_num(0, 0, 0)
            return None if error is None else Nudge(step.name, error)
        end = torch.where(actual.isfinite(), actual, exact)
        if name in origins:
            self._ends[name] = end
        if at_end is None:
            at_end = self._from_actual(step, {})[name]
        if any(jump not in origins for jump in jumps):
            self.flipped.add(step.name)
        charged = next((origins[value] for value in (*jumps, name) if value in origins), step.name)
        return Nudge(charged, compact((end - at_end).nan_to_num(0, 0, 0), actual))

    def first_non_finite(self) -> NonFinite | None:
        """Returns the origin of a NaN or Inf in the outputs, or else the first overflow that later steps hid."""
        found, origins = self.local.non_finite, self.local.origins
        visible = {origins[name] for name in self.batch.judged if name in origins}
        candidates = [finite for step, finite in found.items() if step in visible] or [
            origin for origin in found.values() if origin.overflow or not math.isfinite(self.batch.drift)
        ]
        return candidates[0] if candidates else None

    def blame(self, weights: Weights) -> tuple[Mapping[str, float], float]:
        """Returns each step's contribution to the weighted squared error of the terms, and that error itself.

        A term that `weights` lacks is entered with the weight that it has in this batch. The local errors' tensors are
        freed, so this can be called once.
        """
        terms, exact = self.batch.terms, self.batch.exact
        for term in (term for term in terms if term.key not in weights):
            weights[term.key] = term.weight(term.difference(self.actual, exact)[1])
        errors = ((term, term.difference(self.actual, exact)[0]) for term in terms)
        directions, total = weighted_error(errors, weights, exact)
        if total == 0:
            return {}, 0.0

        at = partial(contributions_at, self._nudged_run, directions)
        at_zero = self._probes.contributions(self._outputs, directions) if self._probes else None
        with spilling_what_autograd_saves():
            if at_zero and not math.isfinite(sum(at_zero.values())):
                at_zero = at(0.0, guarded=True)
            found = integrate(at, total, at_zero)
        self._nudges, self._secants, self.local.tensors, self._outputs, self._probes = {}, {}, {}, {}, None
        return found, total

    def _nudged_run(self, probes: Probes[str]) -> dict[str, Value]:
        def visit(step: Step, values: Mapping[str, Value], results: dict[str, Value]) -> None:
            results.update({name: self._discrete[name] for name in results if name in self._discrete})
            results.update({name: self._secants[name].at(values) for name in results if name in self._secants})
            results.update({name: probes.nudge(value, self._nudges.get(name)) for name, value in results.items()})

        return exact_run(self.program, self.batch.steps, self.actual, self.batch.judged, visit)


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
        starts = {name: value.detach() for name, value in exact.items() if is_float(value) and name in actual}
        errors = {name: (actual[name] - start).nan_to_num(0, 0, 0) for name, start in starts.items()}
        if not (squared := sum(float(error.square().sum()) for error in errors.values())):
            return None
        directions = {name: error / squared for name, error in errors.items()}
        return cls(starts, directions, result, (from_actual - result).nan_to_num(0, 0, 0))

    def at(self, values: Mapping[str, Value]) -> Tensor:
        moves = (
            (values[name] - start).nan_to_num(0, 0, 0) * self.directions[name] for name, start in self.starts.items()
        )
        return self.result + torch.stack([move.sum() for move in moves]).sum() * self.change
