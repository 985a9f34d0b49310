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
from bndiag.unfolding.epsilon import DEFAULTS
from bndiag.unfolding.filters import Bank
from bndiag.unfolding.fold_check import FoldCheck
from bndiag.unfolding.traces import Traces

_ALIKE = 0.02
"""A gain or a shift that is typically this near to a layer's is that layer's."""
_SAMPLED_CHANNELS = 64
_LARGEST_EPSILON = 0.1
"""A larger one would fit any constant factor on a layer that was never trained."""
_MOST_TRIED = 4
"""For a fold whose values fit no layer: those that the structure and the order suggest."""
_SURE = 0.1
"""A gain with a larger relative error is left out of the pairing."""
_MOST_EXTRAS = 64


class Placement(NamedTuple):
    candidate: Candidate
    layer: Layer


def _misses(candidate: Candidate, table: Array) -> tuple[Array, Array]:
    """For each layer, the typical relative miss of the gain and of the shift; 0 if that is rounding.

    The shift is that for the candidate's own gain, so that either can pair a fold whose other term is wrong.
    """
    sure = np.flatnonzero((candidate.gain_error < _SURE * np.abs(candidate.gain)) & ~candidate.bent)
    channels = sure[:: max(1, len(sure) // _SAMPLED_CHANNELS)]
    if not channels.size:
        return np.ones(len(table)), np.ones(len(table))
    scale, bias, mean, variance = table[:, :, channels].swapaxes(0, 1)
    gain, before, error = candidate.gain[channels], candidate.bias_before[channels], candidate.gain_error[channels]
    fitted = np.nan_to_num(np.median((scale / gain) ** 2 - variance, axis=1, keepdims=True)).clip(0, _LARGEST_EPSILON)
    gaps = np.array([np.abs(scale / np.sqrt(variance + each) - gain) for each in (fitted, *DEFAULTS)])
    gain_miss = _typical(gaps, error, np.abs(gain)).min(0)
    terms = (np.abs(before) + np.abs(mean)) * np.abs(gain) + np.abs(bias)
    gaps = np.abs((before - mean) * gain + bias - candidate.offset[channels])
    errors = candidate.offset_error[channels] + terms * error / np.abs(gain)
    return gain_miss, _typical(gaps, errors, terms + np.abs(candidate.offset[channels]) + errors)


def _typical(gaps: Array, errors: Array, sizes: Array) -> Array:
    return np.median(np.nan_to_num((gaps - errors).clip(min=0) / sizes, nan=1, posinf=1), axis=-1)


def _varies(gain: Array) -> bool:
    """One factor for all channels is rather a scaling of the inputs that was folded in."""
    return not np.allclose(gain, gain[0], _ALIKE)


def _is_linked(candidate: Candidate, layer: Layer) -> bool:
    """Whether the source itself shows that the layer follows these filters."""
    return bool(candidate.bank and layer.producer and layer.producer.name == candidate.bank.name)


class Placing:
    """`placed` is in the model's running order. The source's other layers are `unplaced`, unless the model applies
    them `elsewhere`, in a step that is no candidate.

    `unchecked` says, by step, what else is folded into it that the source's `vectors` and layers do not show.
    """

    def __init__(self, candidates: FoldCandidates, layers: Sequence[Layer], traces: Traces) -> None:
        self.unchecked: dict[str, str] = {}
        self.candidates, self.traces, self._vectors = candidates, traces, candidates.weights.vectors
        self.placed: list[Placement] = []
        self._taken: set[str] = set()
        self._free = dict.fromkeys(layers)
        self._places = {layer: place / len(layers) for place, layer in enumerate(layers)}
        ranked = sorted(self._by_value(layers), key=lambda each: each[0])
        for _, placement in ranked:
            self._place(placement)
        for rank, placement in ranked:  # a layer that is called twice is folded twice
            if rank[0] == 0 and not placement.candidate.is_unchanged and self._is_free(placement.candidate):
                self._free[placement.layer] = None
                self._place(placement)
        known = {(step, candidate.size) for candidate in candidates.all for step in candidate.steps}
        holders = ((layer, step) for layer in self._free for step in traces.steps_with(layer))
        self.elsewhere = {layer: step for layer, step in holders if (step, layer.channel_count) not in known}
        self._free = {layer: None for layer in self._free if layer not in self.elsewhere}
        if self._free:
            self._place_the_rest([*candidates.all, *candidates.with_other_filters()])
        self.placed = [self._without_extra(each) for each in self.placed]
        self.placed.sort(key=lambda each: candidates.position(each.candidate))
        self.unplaced = list(self._free)

    def _without_extra(self, pair: Placement) -> Placement:
        candidate, layer = pair
        departure = FoldCheck(candidate, layer.parameters, layer.has_epsilon).departure()
        if departure is None or departure.is_named:
            return pair
        if (extra := _find_extra(candidate, layer, self._vectors, list(self._free))) is None:
            return pair
        if extra.layer:
            del self._free[extra.layer]
        if unchecked := extra.unchecked or (extra.layer and f"the epsilon and the rules of {extra.layer.name}"):
            self.unchecked[candidate.steps[0]] = unchecked
        return Placement(extra.without, layer)

    def repeated(self) -> Iterator[Placement]:
        """Those that apply a layer again to its own result."""
        seen = set()
        for placement in self.placed:
            key = placement.layer, self.candidates.product_before(placement.candidate)
            if key[1] and key in seen and not is_untrained(placement.layer):
                yield placement
            seen.add(key)

    def applied_again(self) -> Iterator[tuple[Placement, str]]:
        """The folded layers whose result goes into a step that has their numbers too, with that step."""
        placed = {each.candidate.steps[0] for each in self.placed if self.candidates.product_before(each.candidate)}
        for placement in (each for each in self.placed if each.candidate.product and not each.candidate.is_unchanged):
            if others := [step for step in self.traces.steps_with(placement.layer) if step not in placed]:
                following = self.traces.next_steps(placement.candidate.steps)
                yield from ((placement, step) for step in others if step in following)

    def misplaced(self) -> Iterator[tuple[Placement, Bank]]:
        """The layers that follow other filters than in the source, with those.

        Where a checkpoint's names only suggest what each follows, two must have changed places.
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

    def _place(self, pair: Placement) -> None:
        if pair.layer in self._free and self._is_free(pair.candidate):
            for reading in [layer for layer in self._free if layer.id == pair.layer.id]:
                del self._free[reading]
            self._taken.update(pair.candidate.steps)
            self.placed.append(pair)

    def _ties(self, candidate: Candidate, layer: Layer) -> tuple[float, ...]:
        """Untrained layers are all alike. A Mul and an Add go before the same with the unchanged step ahead of them."""
        place = self.candidates.position(candidate) / len(self.candidates.arithmetic.graph.node)
        is_composed = bool(candidate.product and (candidate.kept or any(step.scales for step in candidate.span)))
        return (
            is_composed,
            not _is_linked(candidate, layer),
            -len(candidate.steps),
            abs(place - self._places[layer]),
        )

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
                    yield (miss, candidate.is_unchanged, *self._ties(candidate, layer)), Placement(candidate, layer)

    def _place_the_rest(self, candidates: Sequence[Candidate]) -> None:
        """By a known fault, by the source's own structure, or where as many are left on each side."""
        free = [candidate for candidate in candidates if self._is_free(candidate)]
        changed = [candidate for candidate in free if not candidate.is_unchanged]
        first_steps: dict[int, set[str]] = defaultdict(set)
        later_steps = {step for candidate in changed for step in candidate.steps[1:]}
        for each in (candidate for candidate in changed if candidate.steps[0] not in later_steps):
            first_steps[each.size].add(each.steps[0])
        left = Counter(layer.channel_count for layer in self._free)
        ranked = []
        for candidate in free:
            layers = [layer for layer in self._free if layer.channel_count == candidate.size]
            is_surely_folded = candidate.bank in self.candidates.paired_banks and not candidate.kept
            for layer in sorted(layers, key=partial(self._ties, candidate))[:_MOST_TRIED]:
                is_linked = _is_linked(candidate, layer)
                if candidate.is_unchanged and not is_linked:
                    continue
                departure = FoldCheck(candidate, layer.parameters, layer.has_epsilon).departure()
                is_named = departure is None or (departure.is_named and not candidate.is_unchanged)
                is_named = is_named or _find_extra(candidate, layer, self._vectors, layers[:_MOST_TRIED]) is not None
                as_many = len(first_steps[candidate.size]) == left[candidate.size]
                if is_named or is_linked or as_many or (is_surely_folded and _varies(candidate.gain)):
                    rank = (not is_named, candidate.is_unchanged, *self._ties(candidate, layer))
                    ranked.append((rank, Placement(candidate, layer)))
        for _, pair in sorted(ranked, key=lambda each: each[0]):
            self._place(pair)


class _Extra(NamedTuple):
    """`without` is the candidate with it taken out. `unchecked` says what it is, unless the source vouches for it."""

    without: Candidate
    unchecked: str = ""
    layer: Layer | None = None


def _find_extra(candidate: Candidate, layer: Layer, vectors: Sequence[Array], others: Sequence[Layer]) -> _Extra | None:
    """One that leaves exactly this layer. `vectors` are the source's, and `others` its layers without a place."""
    if candidate.kept or candidate.bent.any() or candidate.size == 1:
        return None
    for epsilon in (layer.epsilon,) if layer.has_epsilon else DEFAULTS:
        source = replace(layer.parameters, epsilon=epsilon)
        for extra in _extras(candidate, source, vectors, [other for other in others if other is not layer]):
            if FoldCheck(extra.without, source, has_epsilon=True).departure() is None:
                return extra
    return None


def _extras(
    candidate: Candidate, source: Parameters, vectors: Sequence[Array], others: Sequence[Layer]
) -> Iterator[_Extra]:
    ratios = candidate.gain / source.gain
    for vector in [vector for vector in vectors if vector.size == candidate.size][:_MOST_EXTRAS]:  # as of a LayerScale
        if np.isclose(vector, ratios, rtol=1 / 2).mean() > 1 / 2:
            yield _Extra(_undone(candidate, vector, 0))
    for other in [layer for layer in others if layer.channel_count == candidate.size][:_MOST_EXTRAS]:
        second = other.parameters if other.has_epsilon else replace(other.parameters, epsilon=source.epsilon)
        yield _Extra(_undone(candidate, second.gain, second.bias - second.mean * second.gain), layer=other)
    sure = np.isfinite(ratios) & np.isfinite(candidate.gain_error)
    if sure.any() and (factor := np.median(ratios[sure])):
        what, after = f"a factor of {factor:.4g}", _undone(candidate, factor, 0)
        of_filters = replace(after, offset=candidate.offset, offset_error=candidate.offset_error)
        yield from (_Extra(each, what) for each in (after, of_filters))  # as of spectral normalisation
        yield _Extra(replace(of_filters, bias_before=candidate.bias_before * factor), what)


def _undone(candidate: Candidate, gain: Array | np.floating, shift: Array | float) -> Candidate:
    """Without a gain and a shift that follow it, and with their rounding."""
    relative, size = candidate.rounding.relative, np.abs(gain)
    return replace(
        candidate,
        gain=candidate.gain / gain,
        offset=(candidate.offset - shift) / gain,
        gain_error=(candidate.gain_error + relative * np.abs(candidate.gain)) / size,
        offset_error=(candidate.offset_error + relative * (np.abs(candidate.offset) + 2 * np.abs(shift))) / size,
        holds_more=True,
    )
