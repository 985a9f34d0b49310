"""Where two sides part, from their layers' results alone. It needs no graph, and so names no cause."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from bndiag.explain.outcome import Outcome
from bndiag.measures.metric import distance
from bndiag.numerics.formats import Array, is_float
from bndiag.records import Pair
from bndiag.rules.evidence import Difference
from bndiag.sides.matching.sketches import orient, orientations

_RELATED = 0.7
"""A tensor that is further than this from another need not be its counterpart."""


def with_first_departure(outcome: Outcome, own: Mapping[str, Array], theirs: Mapping[str, Array]) -> Outcome:
    """It is the first tensor after the last that agrees. One before that may merely lack a counterpart."""
    run, drift = outcome.verdict.run, outcome.verdict.drift
    if not (run and drift and drift.differs(run.tolerance) and own and theirs) or outcome.differences:
        return outcome
    pairs = _nearest(own, theirs)
    agreeing = [place for place, pair in enumerate(pairs) if (pair.accumulated_error or 0) <= run.tolerance]
    later = pairs[agreeing[-1] + 1 :] if agreeing else pairs
    first = next(iter(later), None)
    known = f"{pairs[agreeing[-1]].model} is the last tensor that agrees" if agreeing else "no tensor agrees"
    if first is None:
        how = f"{known}, and only the outputs depart"
    elif (first.accumulated_error or 0) < _RELATED:
        how = f"{known}; the next is off the other side's {first.other} by {first.accumulated_error:.1e}"
    else:
        how = f"{known}; the next is like none of the other side's"
    parts = (first.model,) if first else ()
    difference = Difference(
        rule="unexplained-drift", cause="departure", side=outcome.verdict.role, how=how, parts=parts
    )
    related = [pair for pair in pairs if (pair.accumulated_error or 0) < _RELATED]
    comparison = replace(outcome.comparison, pairs=(*related, *outcome.comparison.pairs))
    return replace(outcome, differences=[difference], comparison=comparison)


def _nearest(own: Mapping[str, Array], theirs: Mapping[str, Array]) -> list[Pair]:
    """For each of the model's tensors, the other side's nearest of that shape in any layout."""
    by_size, pairs = defaultdict(list), []
    for key, array in theirs.items():
        by_size[array.size].append(key)
    for name, array in own.items():
        fits = [
            (distance(array, orient(theirs[key], array.shape, layout)), key)
            for key in by_size[array.size]
            for layout in orientations(theirs[key], array.shape)
        ]
        if fits and is_float(array) and array.any():
            error, key = min((error if error >= 0 else math.inf, key) for error, key in fits)
            pairs.append(Pair(other=key, model=name, matched_by="value", accumulated_error=error))
    return pairs
