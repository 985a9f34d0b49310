"""Pairing the layers of two models, and explaining how a pair's parameters differ."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from bndiag.errors import BndiagError
from bndiag.exact.edits import Edits, LayerEdit
from bndiag.explain.causes.layer import variants_for
from bndiag.explain.causes.layer.epsilon import EPSILON
from bndiag.explain.causes.layer.mode import OTHER_MODE
from bndiag.explain.causes.layer.own_statistics import OWN_EPSILON
from bndiag.explain.causes.segment.clamped_model import clamped_channels, unclamped
from bndiag.explain.search.explanation import Explanation, Guess, all_edits
from bndiag.explain.search.fitting import Fitter, simplest
from bndiag.graph.model import SAME_EPSILON, Layer
from bndiag.numerics.batch_norm import PARAMETER_NAMES, Parameters
from bndiag.numerics.formats import FP16, FP32, Array, format_of
from bndiag.records import Pair

_ALIKE = 0.02
"""Two layers whose vectors are this near are one, even after rounding to bf16."""
_SAMPLED_CHANNELS = 16
"""Enough to tell layers apart, when every layer is held against every other."""
_OTHER_VECTORS, _NAME_AND_PLACE = 1e-3, 1e-9
"""The weights of what only breaks ties, in that order."""
_ROUNDINGS = 16
"""What converting and rescaling the parameters can lose."""
_NEGLIGIBLE = 1e-7
"""fp16 converters move smaller values by up to this."""
_LOST_IN_FP16 = 1.2e-7
"""A converter raises a smaller epsilon to this, at most."""
_NOT_FINITE = 1e3
"""The error where only one side is finite."""


@dataclass(frozen=True)
class LayerPair:
    own: Layer
    other: Layer
    record: Pair


def _unlikeness(own: Sequence[Layer], others: Sequence[Layer]) -> Array:
    """Over the two vectors that agree best, in whichever role, so that no one fault hides a pair."""
    a, b = (
        np.array([[getattr(layer.parameters, key)[:_SAMPLED_CHANNELS] for key in PARAMETER_NAMES] for layer in side])
        for side in (own, others)
    )
    found = np.empty((len(a), len(b)))
    with np.errstate(all="ignore"):
        for row, vectors in enumerate(a):
            gaps = np.linalg.norm(vectors[:, None, None] - b, axis=-1) / np.linalg.norm(b, axis=-1)
            nearest = np.sort(np.where(np.isfinite(gaps), gaps, 1).min(-1).clip(max=1), axis=0)
            found[row] = nearest[:2].mean(0) + _OTHER_VECTORS * nearest[2:].sum(0)
    return found


def _shape(layer: Layer) -> tuple[bool, int]:
    return layer.norm.stores_statistics, layer.channel_count


def _can_pair(own: Layer, other: Layer) -> bool:
    """A norm without parameters has no width, until an exporter gives it a scale of ones."""
    has_no_width = not own.norm.stores_statistics and 1 in (own.channel_count, other.channel_count)
    return _shape(own) == _shape(other) or (has_no_width and own.norm.kind == other.norm.kind)


def pair_layers(
    own: Sequence[Layer], others: Sequence[Layer], imposed: Mapping[str, str], names_first: bool = False
) -> list[LayerPair]:
    """By the user's choice, then by values, then by name, then by order where as many are left on each side.

    With `names_first`, two layers whose values have changed places are not taken for each other.
    """
    own, others = ([layer for layer in side if layer.channel_count] for side in (own, others))
    free, unpaired = {layer.id: layer for layer in own}, {each.id: each for each in others}
    pairs: dict[str, LayerPair] = {}

    def pair(mine: str, theirs: str, by: str) -> None:
        if mine in free and theirs in unpaired and _can_pair(free[mine], unpaired[theirs]):
            record = Pair(other=theirs, model=mine, matched_by=by)  # type: ignore[arg-type]
            pairs[mine] = LayerPair(free.pop(mine), unpaired.pop(theirs), record)

    for theirs, mine in imposed.items():
        pair(mine, theirs, "option")
        if mine and mine not in pairs:
            raise BndiagError(f"--map {theirs}={mine}: these are not two layers of one size; --all lists the layers")
        unpaired.pop(theirs, None)
    for name in list(free) if names_first else ():
        pair(name, name, "name")
    for size in set(map(_shape, own)) & set(map(_shape, others)):
        a, b = ([layer for layer in side if _shape(layer) == size] for side in (own, others))
        ties = np.array([[(x.id != y.id) + abs(i - j) / len(a) for j, y in enumerate(b)] for i, x in enumerate(a)])
        costs = _unlikeness(a, b) + _NAME_AND_PLACE * ties
        for row, column in sorted(np.argwhere(costs < _ALIKE).tolist(), key=lambda at: costs[at[0], at[1]]):
            pair(a[row].id, b[column].id, "value")
    for name in list(free):
        pair(name, name, "name")
    for stores in (True, False):
        a, b = ([each for each in side.values() if each.norm.stores_statistics == stores] for side in (free, unpaired))
        if len(a) == len(b) and all(map(_can_pair, a, b)):
            for first, second in zip(a, b, strict=True):
                pair(first.id, second.id, "order")
    return [pairs[layer.id] for layer in own if layer.id in pairs]


def explain_pairs(pairs: Sequence[LayerPair]) -> list[Explanation]:
    """One cause in every layer is one explanation."""
    groups: dict[object, list[Explanation]] = defaultdict(list)
    for pair in pairs:
        for each in _differences(pair):
            groups[(each.source.variant, f"{each.source.value:.3g}") if each.source else each].append(each)
    found = []
    for group in groups.values():
        first = group[0]
        kinds = {pair.own.norm.kind for pair in pairs if pair.own.id in all_edits(group)}
        if first.source and len(group) == sum(pair.own.norm.kind in kinds for pair in pairs) > 1:
            edits = all_edits(group)
            found.append(replace(first, edits=edits, source=replace(first.source, layers=tuple(edits))))
        else:
            found += group
    return sorted(found, key=lambda each: each.rule == "parameter-mismatch")  # these edits hold the others


def _differences(pair: LayerPair) -> list[Explanation]:
    """Edits that make the layer behave as its counterpart. The last holds them all."""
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
    if not probe.differing(mine.parameters).any() and not probe.same_vectors(mine.parameters):
        return []  # other numbers for the same function, as after a rescaling
    start = LayerEdit(replace(mine.parameters, epsilon=theirs.epsilon), norm=own.norm)
    if probe.differing(start.parameters).any():
        found.append(probe.explain(start))
    return found


def _other_epsilon(own: Layer, other: Layer) -> list[Explanation]:
    """Any other difference between two such norms is left to their tensors."""
    formats = [format_of(slot.dtype) for layer in (own, other) for slot in layer.slots.get("epsilon", ())]
    coarsest = max((each.unit_roundoff for each in formats), default=0)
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

    def _changed(self, parameters: Parameters) -> list[str]:
        pairs = ((key, getattr(parameters, key), getattr(self._theirs, key)) for key in PARAMETER_NAMES)
        return [key for key, a, b in pairs if not np.allclose(a, b, self._noise, _NEGLIGIBLE, equal_nan=True)]

    def same_vectors(self, parameters: Parameters) -> bool:
        return not self._changed(parameters)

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
        how = f"has another {' and '.join(self._changed(start.parameters))}"
        return Explanation("parameter-mismatch", "values", how, {layer: edit}, channels=tuple(channels.tolist()))
