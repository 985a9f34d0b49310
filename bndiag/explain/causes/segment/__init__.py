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


def explain(problem: Problem, causes: Sequence[Callable[[Problem], list[Explanation]]] = CAUSES) -> list[Explanation]:
    """Returns the explanations of the first cause that fits, or an empty list."""
    for cause in causes:
        if found := cause(problem):
            if cause in (correction_search.explain_briefly, correction_search.explain_large):
                is_of_the_input = any(explanation.rule == "input-mismatch" for explanation in found)
                found = variant_search.explain_by_epsilon(problem, only_usual=is_of_the_input) or found
            return [replace(explanation, residual=problem.segment.residual) for explanation in found]
    return []
