"""The causes that are looked for in a segment as a whole."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from bndiag.explain.causes.segment import cancellation, clamped_model, gain_and_shift, one_pass
from bndiag.explain.search import correction_search, variant_search
from bndiag.explain.search.explanation import Explanation
from bndiag.explain.search.segment import Problem

CAUSES: list[Callable[[Problem], list[Explanation]]] = [
    cancellation.explain,
    correction_search.explain_briefly,
    variant_search.explain_briefly,
    correction_search.explain_large,
    variant_search.explain,
    clamped_model.explain,
    one_pass.explain,
    correction_search.explain_small,
    gain_and_shift.explain,
]
"""The first that fits is reported, so those that can fit almost anything come last. Brief searches go first."""
_SHARE = 3 / 4
"""Of the budget that is left, so that the later causes get their turn."""
_LEAST_RUNS, _MOST_FREE_WORK = 100, 1e8
"""A short segment is searched even when the budget is spent."""


def explain(problem: Problem, causes: Sequence[Callable[[Problem], list[Explanation]]] = CAUSES) -> list[Explanation]:
    """Returns the explanations of the first cause that fits, or an empty list."""
    segment = problem.segment
    for cause in causes:
        found = []
        with segment.replay.budget.limited(_SHARE, min(_LEAST_RUNS * segment.work, _MOST_FREE_WORK)):
            found = cause(problem)
        if found and cause in (correction_search.explain_briefly, correction_search.explain_large):
            is_of_the_input = any(explanation.rule == "input-mismatch" for explanation in found)
            found = variant_search.explain_by_epsilon(problem, only_usual=is_of_the_input) or found
        if found:
            return [replace(explanation, residual=segment.residual) for explanation in found]
    return []
