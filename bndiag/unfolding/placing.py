"""Deciding which candidate holds which layer of the source."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from bndiag.graph.model import Layer, parameter_table
from bndiag.numerics.batch_norm import Parameters
from bndiag.numerics.formats import Array
from bndiag.rules.untrained_statistics import is_untrained
from bndiag.unfolding.candidates import Candidate, FoldCandidates
from bndiag.unfolding.epsilon import DEFAULT_EPSILONS
from bndiag.unfolding.filters import Bank
from bndiag.unfolding.fold_check import FoldCheck
from bndiag.unfolding.traces import Traces

_ALIKE = 0.02
"""A candidate holds a layer if its gain or its shift has a median relative error below this."""
_SAMPLED_CHANNELS = 64
_LARGEST_EPSILON = 0.1
"""A larger one would fit any constant factor on a layer that was never trained."""
_MOST_TRIED = 4
"""A fold whose values fit no layer is checked against this many, chosen by structure and order."""
_SURE = 0.1
"""A gain with a larger relative error is left out of the pairing."""
_MOST_EXTRAS = 64


class Placement(NamedTuple):
    candidate: Candidate
    layer: Layer


def _misses(candidate: Candidate, table: Array) -> tuple[Array, Array]:
    """For each layer in the table, the median relative error of the gain and of the shift, beyond rounding.

    The shift is computed with the candidate's own gain, so that either term can pair a fold whose other is wrong.
    """
    sure = np.flatnonzero((candidate.gain_error < _SURE * np.abs(candidate.gain)) & ~candidate.bent)
    channels = sure[:: max(1, len(sure) // _SAMPLED_CHANNELS)]
    if not channels.size:
        return np.ones(len(table)), np.ones(len(table))
    scale, bias, mean, variance = table[:, :, channels].swapaxes(0, 1)
    gain, before, error = candidate.gain[channels], candidate.bias_before[channels], candidate.gain_error[channels]
    fitted = np.nan_to_num(np.median((scale / gain) ** 2 - variance, axis=1, keepdims=True)).clip(0, _LARGEST_EPSILON)
    gaps = np.array([np.abs(scale / np.sqrt(variance + eps) - gain) for eps in (fitted, *DEFAULT_EPSILONS)])
    gain_miss = _typical(gaps, error, np.abs(gain)).min(0)
    terms = (np.abs(before) + np.abs(mean)) * np.abs(gain) + np.abs(bias)
    gaps = np.abs((before - mean) * gain + bias - candidate.offset[channels])
    errors = candidate.offset_error[channels] + terms * error / np.abs(gain)
    return gain_miss, _typical(gaps, errors, terms + np.abs(candidate.offset[channels]) + errors)


def _typical(gaps: Array, errors: Array, sizes: Array) -> Array:
    return np.median(np.nan_to_num((gaps - errors).clip(min=0) / sizes, nan=1, posinf=1), axis=-1)


def _varies(gain: Array) -> bool:
    """A gain that is equal in all channels more likely comes from a scaling of the inputs than from a batch norm."""
    return not np.allclose(gain, gain[0], _ALIKE)


def _is_linked(candidate: Candidate, layer: Layer) -> bool:
    """Whether the source itself shows that the layer follows these filters."""
    return bool(candidate.bank and layer.producer and layer.producer.name == candidate.bank.name)


class Placing:
    """Assigns the source's layers to candidates greedily, best fit first.

    `placed` is in the model's running order. The other layers are `unplaced`, unless the model applies them
    `elsewhere`, in a step that is no candidate. `unchecked` says, by step, what else is folded into it that the source
    does not show.
    """

    def __init__(self, candidates: FoldCandidates, layers: Sequence[Layer], traces: Traces) -> None:
        self.unchecked: dict[str, str] = {}
        self.candidates, self.traces, self._vectors = candidates, traces, candidates.weights.vectors
        self.placed: list[Placement] = []
        self._taken: set[str] = set()
        self._free = dict.fromkeys(layers)
        self._places = {layer: place / len(layers) for place, layer in enumerate(layers)}
        ranked = sorted(self._by_value(layers), key=lambda entry: entry[0])
        for _, placement in ranked:
            self._place(placement)
        for rank, placement in ranked:  # A layer that is called twice is folded twice.
            if rank[0] == 0 and not placement.candidate.is_unchanged and self._is_free(placement.candidate):
                self._free[placement.layer] = None
                self._place(placement)
        known = {(step, candidate.size) for candidate in candidates.all for step in candidate.steps}
        holders = ((layer, step) for layer in self._free for step in traces.steps_with(layer))
        self.elsewhere = {layer: step for layer, step in holders if (step, layer.channel_count) not in known}
        self._free = {layer: None for layer in self._free if layer not in self.elsewhere}
        if self._free:
            self._place_the_rest([*candidates.all, *candidates.with_other_filters()])
        self.placed = [self._without_extra(placement) for placement in self.placed]
        self.placed.sort(key=lambda placement: candidates.position(placement.candidate))
        self.unplaced = list(self._free)

    def _without_extra(self, placement: Placement) -> Placement:
        candidate, layer = placement
        departure = FoldCheck(candidate, layer.parameters, layer.has_epsilon).departure()
        if departure is None or departure.is_named:
            return placement
        if (extra := _find_extra(candidate, layer, self._vectors, list(self._free))) is None:
            return placement
        if extra.layer:
            del self._free[extra.layer]
        if unchecked := extra.unchecked or (extra.layer and f"the epsilon and the rules of {extra.layer.name}"):
            self.unchecked[candidate.steps[0]] = unchecked
        return Placement(extra.without, layer)

    def repeated(self) -> Iterator[Placement]:
        """The placements that apply a layer again to its own result."""
        seen = set()
        for placement in self.placed:
            key = placement.layer, self.candidates.product_before(placement.candidate)
            if key[1] and key in seen and not is_untrained(placement.layer):
                yield placement
            seen.add(key)

    def applied_again(self) -> Iterator[tuple[Placement, str]]:
        """Each folded layer whose result goes into a step with the same parameters, and that step."""
        placed = {candidate.steps[0] for candidate, _ in self.placed if self.candidates.product_before(candidate)}
        for candidate, layer in self.placed:
            is_folded = candidate.product and not candidate.is_unchanged
            if is_folded and (others := [step for step in self.traces.steps_with(layer) if step not in placed]):
                following = self.traces.next_steps(candidate.steps)
                yield from ((Placement(candidate, layer), step) for step in others if step in following)

    def misplaced(self) -> Iterator[tuple[Placement, Bank]]:
        """Each layer that follows other filters than in the source, and the bank of those filters.

        A checkpoint's names only suggest which filters a layer follows, so there two layers must have changed places.
        """
        links = [
            (placement, producer, bank)
            for placement in self.placed
            if (producer := placement.layer.producer) and (bank := self.candidates.bank_before(placement.candidate))
        ]
        names = {(producer.name, bank.name) for _, producer, bank in links}
        for placement, producer, bank in links:
            is_sure = (bank.name, producer.name) in names or not producer.assumed
            if producer.name != bank.name and is_sure and not is_untrained(placement.layer):
                yield placement, bank

    def _is_free(self, candidate: Candidate) -> bool:
        return self._taken.isdisjoint(candidate.steps)

    def _place(self, placement: Placement) -> None:
        if placement.layer in self._free and self._is_free(placement.candidate):
            for reading in [layer for layer in self._free if layer.id == placement.layer.id]:
                del self._free[reading]
            self._taken.update(placement.candidate.steps)
            self.placed.append(placement)

    def _tie_breakers(self, candidate: Candidate, layer: Layer) -> tuple[float, ...]:
        """Untrained layers all fit equally. A lone Mul and Add rank above the same with their unchanged product."""
        place = self.candidates.position(candidate) / len(self.candidates.arithmetic.graph.node)
        is_composed = bool(candidate.product and (candidate.kept or any(step.scales for step in candidate.span)))
        return is_composed, not _is_linked(candidate, layer), -len(candidate.steps), abs(place - self._places[layer])

    def _by_value(self, layers: Sequence[Layer]) -> Iterator[tuple[tuple[float, ...], Placement]]:
        groups: dict[int, list[Layer]] = defaultdict(list)
        for layer in layers:
            groups[layer.channel_count].append(layer)
        tables = {size: parameter_table(group) for size, group in groups.items()}
        for candidate in (candidate for candidate in self.candidates.all if candidate.size in groups):
            misses = _misses(candidate, tables[candidate.size])
            for layer, gain, shift in zip(groups[candidate.size], *misses, strict=True):
                if candidate.is_unchanged:
                    fits = gain == shift == 0
                else:
                    fits = gain < _ALIKE or (shift < _ALIKE and (layer.bias.any() or layer.mean.any()))
                if fits:
                    miss = min(gain, _ALIKE) + min(shift, _ALIKE)
                    rank = (miss, candidate.is_unchanged, *self._tie_breakers(candidate, layer))
                    yield rank, Placement(candidate, layer)

    def _place_the_rest(self, candidates: Sequence[Candidate]) -> None:
        """Where values fit no layer, a known fault decides, or the source's structure, or equal counts left over."""
        free = [candidate for candidate in candidates if self._is_free(candidate)]
        changed = [candidate for candidate in free if not candidate.is_unchanged]
        first_steps: dict[int, set[str]] = defaultdict(set)
        later_steps = {step for candidate in changed for step in candidate.steps[1:]}
        for candidate in (candidate for candidate in changed if candidate.steps[0] not in later_steps):
            first_steps[candidate.size].add(candidate.steps[0])
        left = Counter(layer.channel_count for layer in self._free)
        ranked = []
        for candidate in free:
            layers = [layer for layer in self._free if layer.channel_count == candidate.size]
            is_surely_folded = candidate.bank in self.candidates.paired_banks and not candidate.kept
            for layer in sorted(layers, key=partial(self._tie_breakers, candidate))[:_MOST_TRIED]:
                is_linked = _is_linked(candidate, layer)
                if candidate.is_unchanged and not is_linked:
                    continue
                departure = FoldCheck(candidate, layer.parameters, layer.has_epsilon).departure()
                is_named = departure is None or (departure.is_named and not candidate.is_unchanged)
                is_named = is_named or _find_extra(candidate, layer, self._vectors, layers[:_MOST_TRIED]) is not None
                as_many = len(first_steps[candidate.size]) == left[candidate.size]
                if is_named or is_linked or as_many or (is_surely_folded and _varies(candidate.gain)):
                    rank = (not is_named, candidate.is_unchanged, *self._tie_breakers(candidate, layer))
                    ranked.append((rank, Placement(candidate, layer)))
        for _, placement in sorted(ranked, key=lambda entry: entry[0]):
            self._place(placement)


class _Extra(NamedTuple):
    """A further factor or layer in a fold, and the candidate `without` it.

    `unchecked` describes it, unless the source holds it too.
    """

    without: Candidate
    unchecked: str = ""
    layer: Layer | None = None


def _find_extra(candidate: Candidate, layer: Layer, vectors: Sequence[Array], others: Sequence[Layer]) -> _Extra | None:
    """The extra whose removal leaves exactly this layer. It may be among the source's `vectors` or `others`."""
    if candidate.kept or candidate.bent.any() or candidate.size == 1:
        return None
    for epsilon in (layer.epsilon,) if layer.has_epsilon else DEFAULT_EPSILONS:
        source = replace(layer.parameters, epsilon=epsilon)
        for extra in _extras(candidate, source, vectors, [other for other in others if other is not layer]):
            if FoldCheck(extra.without, source, has_epsilon=True).departure() is None:
                return extra
    return None


def _extras(
    candidate: Candidate, source: Parameters, vectors: Sequence[Array], others: Sequence[Layer]
) -> Iterator[_Extra]:
    ratios = candidate.gain / source.gain
    for vector in [vector for vector in vectors if vector.size == candidate.size][:_MOST_EXTRAS]:  # LayerScale has one.
        if np.isclose(vector, ratios, rtol=1 / 2).mean() > 1 / 2:
            yield _Extra(_undone(candidate, vector, 0))
    for other in [layer for layer in others if layer.channel_count == candidate.size][:_MOST_EXTRAS]:
        second = other.parameters if other.has_epsilon else replace(other.parameters, epsilon=source.epsilon)
        yield _Extra(_undone(candidate, second.gain, second.bias - second.mean * second.gain), layer=other)
    sure = np.isfinite(ratios) & np.isfinite(candidate.gain_error)
    if sure.any() and (factor := np.median(ratios[sure])):
        what, after = f"a factor of {factor:.4g}", _undone(candidate, factor, 0)
        of_filters = replace(after, offset=candidate.offset, offset_error=candidate.offset_error)
        yield from (_Extra(without, what) for without in (after, of_filters))  # Spectral norm has such a factor.
        yield _Extra(replace(of_filters, bias_before=candidate.bias_before * factor), what)


def _undone(candidate: Candidate, gain: Array | np.floating, shift: Array | float) -> Candidate:
    """The candidate without a gain and a shift that follow the layer. Their rounding adds to its errors."""
    relative, size = candidate.rounding.relative, np.abs(gain)
    return replace(
        candidate,
        gain=candidate.gain / gain,
        offset=(candidate.offset - shift) / gain,
        gain_error=(candidate.gain_error + relative * np.abs(candidate.gain)) / size,
        offset_error=(candidate.offset_error + relative * (np.abs(candidate.offset) + 2 * np.abs(shift))) / size,
        holds_more=True,
    )
