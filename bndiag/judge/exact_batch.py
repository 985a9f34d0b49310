"""One batch against the model's own exact run, which is the other side of a scan."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from bndiag.errors import Unsupported
from bndiag.exact.exact_run import Visitor, borrowed, exact_results, exact_run
from bndiag.graph.steps import Step
from bndiag.measures.drift import Term, batch_drift, judged_terms
from bndiag.numerics.formats import nan_as_inf
from bndiag.runtimes.program import Program, Value

_NOT_COMPUTED = "the backend did not compute it"


@dataclass(frozen=True)
class ExactBatch:
    """`steps` are those that the exact run reaches, and `exact` holds its values for the `terms`.

    `given` are the values that it borrows from the actual run. `stops` says why it cannot pass a step, and `unreached`
    names the outputs behind those.
    """

    program: Program
    steps: Sequence[Step]
    terms: Sequence[Term]
    exact: Mapping[str, Value]
    given: Mapping[str, Value]
    drift: float
    stops: Mapping[str, str]
    unreached: Sequence[str]

    @cached_property
    def judged(self) -> list[str]:
        return list(dict.fromkeys(term.value for term in self.terms))

    def drift_of(self, values: Mapping[str, Value]) -> float:
        """Only the terms that another run gives are judged. NaN or a wrong shape counts as an infinite drift."""
        terms = [term for term in self.terms if term.value in values]
        if any(values[term.value].shape != self.exact[term.value].shape for term in terms):
            return math.inf
        return nan_as_inf(batch_drift(terms, values, self.exact) if terms else 0.0)


def run_exactly(
    program: Program, actual: Mapping[str, Value], wanted: Mapping[str, str], watch: Callable[[], Visitor] | None = None
) -> ExactBatch:
    """The run begins again without each step that it cannot pass.

    `watch` gives a visitor for each attempt. That may attach gradients to a result, but leaves its value as it is.
    """
    stops = _stops_of_the_backend(program, actual)
    while True:
        steps, reached = _reachable(program, actual, stops)
        terms, pending = (
            judged_terms(program, wanted, reached, actual),
            [step for step in steps[::-1] if not step.given],
        )
        visit = _checking(actual, pending, watch() if watch else None)
        try:
            exact = exact_run(program, steps, actual, {term.value for term in terms}, visit)
        except Unsupported as reason:
            stops[pending[-1].name] = str(reason)
            continue
        given = {name: value for step in steps for name, value in borrowed(step, actual).items()}
        variables = program.graph.producers
        unreached = [label for label, value in wanted.items() if value in variables and value not in reached]
        drift = batch_drift(terms, actual, exact) if terms else 0.0
        return ExactBatch(program, steps, terms, exact, given, drift, stops, unreached)


def check_shapes(results: Mapping[str, Value], actual: Mapping[str, Value]) -> None:
    """A shape that depends on the values can differ between the two runs."""
    for name, exact in results.items():
        if name not in actual:
            raise Unsupported(_NOT_COMPUTED)
        if isinstance(exact, Tensor) and exact.shape != actual[name].shape:
            raise Unsupported("its exact result has another shape than the backend's")


def _checking(actual: Mapping[str, Value], pending: list[Step], then: Visitor | None) -> Visitor:
    """Takes each step that has passed off the end of `pending`."""

    def visit(step: Step, values: Mapping[str, Value], results: dict[str, Value]) -> None:
        check_shapes(results, actual)
        if then:
            then(step, values, results)
        pending.pop()

    return visit


def _stops_of_the_backend(program: Program, actual: Mapping[str, Value]) -> dict[str, str]:
    """The first steps whose results the actual run lacks. Trying the exact form of one often tells why."""
    absent, stops = {name for step in program.steps for name in step.outputs} - actual.keys(), {}
    for step in program.steps:
        if absent.isdisjoint(step.inputs) and not absent.isdisjoint(step.outputs):
            try:
                check_shapes(exact_results(program, step, {**actual, **program.inputs}), actual)
            except Unsupported as reason:
                stops[step.name] = str(reason)
    return stops


def _reachable(program: Program, actual: Mapping[str, Value], stops: Mapping[str, str]) -> tuple[list[Step], set[str]]:
    steps, reached, lost = [], set[str](), set[str]()
    for step in program.steps:
        computed = not actual.keys().isdisjoint(step.outputs)
        if computed and step.name not in stops and (step.given or lost.isdisjoint(step.inputs)):
            steps.append(step)
            reached.update(name for name in step.outputs if name in actual)
        lost.update(name for name in step.outputs if name not in reached)
    return steps, reached
