"""Explanations that stored parameters show without a search: of paired layers, and of folds against their source."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from bndiag.exact.edits import Edits, LayerEdit
from bndiag.exact.replay import Replay
from bndiag.explain.causes.layer import variants_for
from bndiag.explain.causes.layer.epsilon import EPSILON
from bndiag.explain.causes.layer.mode import OTHER_MODE
from bndiag.explain.causes.layer.own_statistics import OWN_EPSILON
from bndiag.explain.causes.segment.clamped_model import clamped_channels, unclamped
from bndiag.explain.search.anchors import Anchor, AnchorResiduals
from bndiag.explain.search.explanation import Explanation, Guess, all_edits
from bndiag.explain.search.fitting import Fitter, simplest
from bndiag.explain.weights.pairing import LayerPair
from bndiag.graph.model import SAME_EPSILON, Layer
from bndiag.numerics.batch_norm import PARAMETER_NAMES, Parameters
from bndiag.numerics.formats import FP16, FP32, Array, format_of
from bndiag.rules.departures import grouped

STATISTICS = "statistics"
_ROUNDINGS = 16
"""Converting and rescaling the parameters can cost this many roundings."""
_NEGLIGIBLE = 1e-7
"""fp16 converters move smaller values by up to this."""
_LOST_IN_FP16 = 1.2e-7
"""A converter raises a smaller epsilon to this, at most."""
_NOT_FINITE = 1e3
"""The error where only one side is finite."""
_MOST_LEFT_IF_NAMED, _MOST_LEFT_OTHERWISE = 1.5, 0.5
"""An edit may leave this much of the residual. A known fault need only do no harm, as a larger one can hide it."""
_MOST_TRIED = 8
"""Each departure that is tried alone costs a run."""


def explain_pairs(pairs: Sequence[LayerPair]) -> list[Explanation]:
    """The differences of all pairs. A cause that is in every layer of a kind becomes one explanation."""
    groups: dict[object, list[Explanation]] = defaultdict(list)
    for pair in pairs:
        for difference in _differences(pair):
            guess = difference.source
            groups[(guess.variant, f"{guess.value:.3g}") if guess else difference].append(difference)
    found = []
    for group in groups.values():
        first = group[0]
        kinds = {pair.own.norm.kind for pair in pairs if pair.own.id in all_edits(group)}
        if first.source and len(group) == sum(pair.own.norm.kind in kinds for pair in pairs) > 1:
            edits = all_edits(group)
            found.append(replace(first, edits=edits, source=replace(first.source, layers=tuple(edits))))
        else:
            found += group
    return sorted(found, key=lambda entry: entry.rule == "parameter-mismatch")  # Their edits include the others.


def _differences(pair: LayerPair) -> list[Explanation]:
    """Edits that make the layer behave as its counterpart. The last edit includes the earlier ones."""
    own, other = pair.own, pair.other
    mine, found = LayerEdit.of(own), []
    if not own.norm.stores_statistics:
        return _other_epsilon(own, other)
    if mine.training != (other.mode != "inference"):
        start = LayerEdit(other.parameters, True) if own.missing else mine
        found.append(Guess(OTHER_MODE, (own.id,)).explanation({own.id: start}))
    elif own.has_epsilon and other.has_epsilon and not np.isclose(own.epsilon, other.epsilon, SAME_EPSILON, 0):
        found.append(Guess(EPSILON, (own.id,), float(f"{other.epsilon:.6g}")).explanation({own.id: mine}))
    if own.missing or other.missing or other.mode != "inference":
        return found
    theirs = other.parameters if other.has_epsilon else replace(other.parameters, epsilon=own.epsilon)
    if not own.has_epsilon:
        mine = LayerEdit(replace(mine.parameters, epsilon=theirs.epsilon), norm=own.norm)
    probe = _Probe(own, other, theirs)
    if not probe.differing(mine.parameters).any() and probe.changed(mine.parameters):
        return []  # Other numbers give the same function, as after a rescaling.
    start = LayerEdit(replace(mine.parameters, epsilon=theirs.epsilon), norm=own.norm)
    if probe.differing(start.parameters).any():
        found.append(probe.explain(start))
    return found


def _other_epsilon(own: Layer, other: Layer) -> list[Explanation]:
    """Of norms without stored statistics, only epsilon is compared. Their tensors show any other difference."""
    formats = [format_of(slot.dtype) for layer in (own, other) for slot in layer.slots.get("epsilon", ())]
    coarsest = max((stored.unit_roundoff for stored in formats), default=0)
    lost = _LOST_IN_FP16 if FP16 in formats else 0
    is_same = np.isclose(own.epsilon, other.epsilon, max(SAME_EPSILON, 2 * coarsest), lost)
    if is_same or own.norm.formula != other.norm.formula or not (own.has_epsilon and other.has_epsilon):
        return []
    return [Guess(OWN_EPSILON, (own.id,), float(f"{other.epsilon:.6g}")).explanation({own.id: LayerEdit.of(own)})]


class _Probe:
    """Judges parameters against the reference's, on two inputs a channel: a deviation to each side of its mean."""

    def __init__(self, own: Layer, other: Layer, theirs: Parameters) -> None:
        self._own, self._theirs = own, theirs
        roundoffs = (format_of(layer.variance.dtype).unit_roundoff for layer in (own, other))
        self._noise = _ROUNDINGS * max(FP32.unit_roundoff, *roundoffs)
        root = np.sqrt(np.abs(theirs.variance) + theirs.epsilon)
        self._x = torch.from_numpy(np.stack([theirs.mean - root, theirs.mean + root]))
        self._target = LayerEdit(theirs).apply(self._x)
        with np.errstate(all="ignore"):
            sizes = np.abs(theirs.scale) + np.abs(theirs.bias) + np.abs(theirs.mean * theirs.gain)
        self._sizes = torch.from_numpy(np.nan_to_num(sizes, nan=1, posinf=1) + FP32.smallest_normal)

    def _errors(self, parameters: Parameters) -> torch.Tensor:
        y = LayerEdit(parameters).apply(self._x)
        errors = ((y - self._target) / self._sizes).nan_to_num(_NOT_FINITE, _NOT_FINITE, -_NOT_FINITE)
        return errors.masked_fill(~(y.isfinite() | self._target.isfinite()), 0)

    def differing(self, parameters: Parameters) -> Array:
        return (self._errors(parameters).abs() > self._noise).any(0).numpy()

    def changed(self, parameters: Parameters) -> list[str]:
        pairs = ((key, getattr(parameters, key), getattr(self._theirs, key)) for key in PARAMETER_NAMES)
        return [key for key, a, b in pairs if not np.allclose(a, b, self._noise, _NEGLIGIBLE, equal_nan=True)]

    def explain(self, start: LayerEdit) -> Explanation:
        layer, differing = self._own.id, self.differing(start.parameters)

        def error(edits: Edits) -> torch.Tensor:
            edit = edits[layer]
            assert isinstance(edit, LayerEdit)
            return self._errors(edit.parameters)

        fitter = Fitter(error, {layer: start})
        variants = [variant for variant in variants_for(self._own, start) if variant.rule == "parameter-mismatch"]
        best = fitter.tidy(simplest([fitter.from_scratch(variant, (layer,)) for variant in variants]))
        named = best.guesses[0].explanation({layer: start})
        edit = named.edits[layer]
        if isinstance(edit, LayerEdit) and not self.differing(edit.parameters).any() and differing.size > 1:
            return named
        channels, edit = np.flatnonzero(differing), LayerEdit(self._theirs, norm=self._own.norm)
        if set(channels) <= set(clamped_channels(start.parameters)):
            return unclamped(layer, edit, channels)
        changed = self.changed(start.parameters)
        cause = STATISTICS if {"mean", "variance"}.issuperset(changed) else "values"
        how = f"has another {' and '.join(changed)}"
        return Explanation("parameter-mismatch", cause, how, {layer: edit}, channels=tuple(channels.tolist()))


def with_statistics_joined(explanations: Sequence[Explanation]) -> list[Explanation]:
    """Running statistics that alone have moved do so in many layers at once, which is one fault."""
    moved = [explanation for explanation in explanations if explanation.cause == STATISTICS]
    if len(moved) < 2:
        return list(explanations)
    whole = replace(moved[0], edits=all_edits(moved), channels=())
    return [whole, *(explanation for explanation in explanations if explanation not in moved)]


def explain_departures(layers: Sequence[Layer], named: bool) -> Iterator[Explanation]:
    """Explains the departures that are `named`, or else the others. Some cannot be corrected, and have no edit."""
    for group in grouped(layers):
        found = group[0].departure
        if found is None or found.is_named != named:
            continue
        editable = [layer for layer in group if (layer.site or not layer.fold) and found.corrects]
        if editable and found.cause == "epsilon":
            guess = Guess(EPSILON, tuple(layer.id for layer in editable), float(f"{found.wanted.epsilon:.6g}"))
            yield guess.explanation({layer.id: LayerEdit.of(layer) for layer in editable})
        elif editable:
            edits = {own.id: LayerEdit(own.departure.wanted, norm=own.norm) for own in editable if own.departure}
            channels = found.channels if len(editable) == 1 else ()
            yield Explanation(found.rule, found.cause, found.how, edits, channels=channels, is_departure=True)
        value = found.wanted.epsilon if found.cause == "epsilon" else None
        unedited = Explanation(found.rule, found.cause, found.how, {}, value, found.channels, is_departure=True)
        yield from (replace(unedited, place=layer.id) for layer in group if layer not in editable)


def confirmed_departures(
    replay: Replay, anchors: Sequence[Anchor], known: Sequence[Explanation], named: bool
) -> list[Explanation]:
    """The departures that a re-run confirms. The other side may share a departure, or make up for it."""
    layers = [layer for layer in replay.program.layers if layer.id not in all_edits(known)]
    doubtful = [explanation for explanation in explain_departures(layers, named) if explanation.edits]
    if not (doubtful and anchors):
        return []
    residuals, most_left = AnchorResiduals(replay, anchors, []), _MOST_LEFT_IF_NAMED if named else _MOST_LEFT_OTHERWISE

    def helps(chosen: Sequence[Explanation]) -> bool:
        before, after = (residuals.changed_by(chosen, [*known, *more]) for more in ((), chosen))
        return sum(after.values()) < most_left * sum(before.values())

    return doubtful if helps(doubtful) else [single for single in doubtful[:_MOST_TRIED] if helps([single])]
