"""Making one explanation of a mistake that was found in many places."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from bndiag.errors import Unsupported
from bndiag.exact.edits import LayerEdit
from bndiag.exact.replay import Replay
from bndiag.explain.causes.correction import Correction, Place
from bndiag.explain.causes.step import corrections_at
from bndiag.explain.causes.variant import changes
from bndiag.explain.search.anchors import AnchorResiduals
from bndiag.explain.search.explanation import Explanation, Guess, all_corrections, all_edits
from bndiag.numerics.formats import FP32

LEAST_RESIDUAL = 10 * FP32.unit_roundoff
"""A layer whose input is in the dump too is examined from here, far below `FP32_NOISE`."""
_SAME_NUMBER = 0.1
"""Fitted numbers within this relative distance of each other may be the same number."""
_NO_WORSE = 1.5
"""One cause for all places may leave this multiple of the leftover of a separate cause for each."""
_SYSTEMATIC = 3
"""A mistake that shows in this many steps, and is refuted in none, is assumed in all steps of their kind."""


def merged(explanations: Sequence[Explanation], residuals: AnchorResiduals) -> list[Explanation]:
    """Joins equal causes, so that the places in which a mistake has no visible effect do not split the report."""
    found = _merged_corrections(_merged_guesses(list(explanations), residuals), residuals)
    return [part for explanation in found for part in _split(explanation, residuals.replay)]


def _fits_as_well(after: Mapping[str, float], before: Mapping[str, float]) -> bool:
    return all(after[name] <= _NO_WORSE * before[name] + LEAST_RESIDUAL for name in before)


def _clearest(group: Sequence[Explanation]) -> Explanation:
    """Returns the explanation with the best signal-to-noise ratio: its residual over its leftover."""
    return max(group, key=lambda found: (found.residual or 0) / (found.leftover or FP32.unit_roundoff))


def _same(a: Guess, b: Guess) -> bool:
    return a.variant.change is b.variant.change and math.isclose(a.value, b.value, rel_tol=_SAME_NUMBER)


def _merged_guesses(explanations: list[Explanation], residuals: AnchorResiduals) -> list[Explanation]:
    """A cause in most layers of a kind is extended to all of them, if that fits every tensor as well."""
    replay = residuals.replay
    layers = tuple(dict.fromkeys(site.layer for site in replay.sites.values()))
    kinds = {layer: replay.layers[layer].norm.kind for layer in layers}
    sourced = [explanation for explanation in explanations if explanation.source]
    for first in sourced:
        assert first.source is not None
        group = [other for other in sourced if other.source and _same(other.source, first.source)]
        others = [explanation for explanation in explanations if explanation not in group]
        found_in = {kinds[layer] for layer in all_edits(group)}
        free = tuple(layer for layer in layers if layer not in all_edits(others) and kinds[layer] in found_in)
        if len(group) < 2 or first is not group[0] or len(all_edits(group)) <= len(free) / 2:
            continue
        clearest, originals = _clearest(group), {name: replay.as_it_is(name, replay.actual) for name in free}
        assert clearest.source is not None
        in_all = replace(clearest.source, layers=free).explanation(originals)
        in_all = replace(in_all, residual=clearest.residual, leftover=clearest.leftover)
        if _fits_as_well(residuals.left_by([*others, in_all]), residuals.left_by(explanations)):
            explanations = [in_all, *others]
    return explanations


def _split(explanation: Explanation, replay: Replay) -> Iterator[Explanation]:
    """A cause in only some layers of a kind is reported separately for each layer that it changes."""
    if explanation.source is None or len(explanation.edits) == 1:
        yield explanation
        return
    edits = {layer: edit for layer, edit in explanation.edits.items() if isinstance(edit, LayerEdit)}
    changed = [layer for layer, edit in edits.items() if changes(replay.as_it_is(layer, replay.actual), edit)]
    kinds = {replay.layers[layer].norm.kind for layer in changed}
    if set(changed) == {site.layer for site in replay.sites.values() if replay.layers[site.layer].norm.kind in kinds}:
        yield explanation if len(changed) == len(edits) else _only_in(explanation, changed)
        return
    for layer in changed:
        yield _only_in(explanation, [layer])


def _only_in(explanation: Explanation, layers: Sequence[str]) -> Explanation:
    assert explanation.source is not None
    edits = {layer: explanation.edits[layer] for layer in layers}
    return replace(explanation, edits=edits, source=replace(explanation.source, layers=tuple(layers)))


def joined(explanations: Sequence[Explanation], replay: Replay) -> list[Explanation]:
    """One explanation for all the steps with one mistake."""
    families: dict[Hashable, list[Explanation]] = defaultdict(list)
    for explanation in explanations:
        families[explanation.corrections[0].family if explanation.corrections else explanation].append(explanation)
    return [_joined(group, replay) if group[0].corrections else group[0] for group in families.values()]


def _merged_corrections(explanations: Sequence[Explanation], residuals: AnchorResiduals) -> list[Explanation]:
    found = joined(explanations, residuals.replay)
    for index, habit in enumerate(found):
        known = habit.corrections
        if len(known) >= _SYSTEMATIC and (unseen := _elsewhere(known[0], found, residuals.replay)):
            wider = replace(habit, corrections=(*known, *unseen), unseen=habit.unseen + len(unseen))
            trial = [*found[:index], wider, *found[index + 1 :]]
            if _is_unrefuted(wider, trial, found, residuals):
                found[index] = wider
    return found


def _is_unrefuted(
    wider: Explanation, after: Sequence[Explanation], before: Sequence[Explanation], residuals: AnchorResiduals
) -> bool:
    try:
        return _fits_as_well(residuals.changed_by([wider], after), residuals.changed_by([wider], before))
    except Unsupported:
        return False


def _joined(group: Sequence[Explanation], replay: Replay) -> Explanation:
    corrections = sorted(all_corrections(group), key=lambda correction: replay.order[correction.rewrites[0].step])
    return replace(
        _clearest(group),
        how=corrections[0].theirs,
        corrections=tuple(corrections),
        unseen=sum(explanation.unseen for explanation in group),
    )


def _elsewhere(correction: Correction, found: Sequence[Explanation], replay: Replay) -> list[Correction]:
    """Finds the same mistake in the other steps of this operator that have no correction in its slot yet."""
    if correction.may_be_mispaired or correction.groups is not None:
        return []
    op = replay.step(correction.rewrites[-1].step).op
    taken = {known.slot for known in all_corrections(found)}
    places = (Place(replay, step, {}) for step in replay.steps if step.op == op)
    same = (other for other in corrections_at(places) if other.family == correction.family and not other.reshapes)
    return list({other.slot: other for other in same if other.slot not in taken}.values())
