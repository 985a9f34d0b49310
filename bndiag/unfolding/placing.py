"""Deciding which candidate holds which layer of the source."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bndiag.graph.model import Layer
from bndiag.numerics.batch_norm import PARAMETER_NAMES
from bndiag.numerics.formats import Array
from bndiag.unfolding.candidates import Candidate, Candidates
from bndiag.unfolding.epsilon import DEFAULTS
from bndiag.unfolding.filters import Bank
from bndiag.unfolding.terms import Check

_ALIKE = 0.02
"""A gain or a shift that is typically this near to a layer's is that layer's."""
_SAMPLED_CHANNELS = 64
_LARGEST_EPSILON = 0.1
"""A larger one would fit any constant factor on a layer that was never trained."""
_SURE = 0.1
"""A gain with a larger relative error is left out of the pairing."""


class Placed(NamedTuple):
    candidate: Candidate
    layer: Layer


def _misses(candidate: Candidate, vectors: Array) -> tuple[Array, Array]:
    """For each layer, the typical relative miss of the gain and of the shift; 0 if that is rounding.

    The shift is that for the candidate's own gain, so that either can pair a fold whose other term is wrong.
    """
    sure = np.flatnonzero((candidate.gain_error < _SURE * np.abs(candidate.gain)) & ~candidate.bent)
    channels = sure[:: max(1, len(sure) // _SAMPLED_CHANNELS)]
    if not channels.size:
        return np.ones(len(vectors)), np.ones(len(vectors))
    scale, bias, mean, variance = vectors[:, :, channels].swapaxes(0, 1)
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


def _is_linked(candidate: Candidate, layer: Layer) -> bool:
    """Whether the source itself shows that the layer follows these filters."""
    return bool(candidate.bank and layer.producer and layer.producer.name == candidate.bank.name)


class Placing:
    """`placed` is in the model's running order. The source's other layers are `unplaced`."""

    def __init__(self, candidates: Candidates, layers: Sequence[Layer], banks: Sequence[Bank]) -> None:
        self.placed: list[Placed] = []
        self._taken: set[str] = set()
        self._free = dict.fromkeys(layers)
        self._places = {each: place / len(layers) for place, each in enumerate(layers)}
        self._candidates = candidates
        ranked = sorted(self._by_value(layers), key=lambda each: each[0])
        for _, each in ranked:
            self._place(each)
        for rank, each in ranked:  # a layer that is called twice is folded twice
            if rank[0] == 0 and not each.candidate.is_unchanged and self._is_free(each.candidate):
                self._free[each.layer] = None
                self._place(each)
        if self._free:
            self._place_the_rest([*candidates.all, *candidates.with_other_filters(banks)])
        self.placed.sort(key=lambda each: candidates.position(each.candidate))
        self.unplaced = list(self._free)

    def _is_free(self, candidate: Candidate) -> bool:
        return self._taken.isdisjoint(candidate.steps)

    def _place(self, pair: Placed) -> None:
        if pair.layer in self._free and self._is_free(pair.candidate):
            del self._free[pair.layer]
            self._taken.update(pair.candidate.steps)
            self.placed.append(pair)

    def _ties(self, candidate: Candidate, layer: Layer) -> tuple[float, ...]:
        """Untrained layers are all alike. A Mul and an Add go before the same with the unchanged step ahead of them."""
        place = self._candidates.position(candidate) / len(self._candidates.arithmetic.graph.node)
        is_composed = bool(candidate.product and (candidate.kept or any(each.scales for each in candidate.span)))
        return (
            is_composed,
            not _is_linked(candidate, layer),
            -len(candidate.steps),
            abs(place - self._places[layer]),
        )

    def _by_value(self, layers: Sequence[Layer]) -> Iterator[tuple[tuple[float, ...], Placed]]:
        groups: dict[int, list[Layer]] = defaultdict(list)
        for layer in layers:
            groups[layer.channel_count].append(layer)
        vectors = {
            size: np.array([[getattr(each.parameters, key) for key in PARAMETER_NAMES] for each in group])
            for size, group in groups.items()
        }
        for candidate in (each for each in self._candidates.all if each.size in groups):
            misses = _misses(candidate, vectors[candidate.size])
            for layer, gain, shift in zip(groups[candidate.size], *misses, strict=True):
                if candidate.is_unchanged:
                    fits = gain == shift == 0
                else:
                    fits = gain < _ALIKE or (shift < _ALIKE and (layer.bias.any() or layer.mean.any()))
                if fits:
                    miss = min(gain, _ALIKE) + min(shift, _ALIKE)
                    yield (miss, candidate.is_unchanged, *self._ties(candidate, layer)), Placed(candidate, layer)

    def _place_the_rest(self, candidates: Sequence[Candidate]) -> None:
        """By a known fault, by the source's own structure, or where as many are left on each side."""
        free = [each for each in candidates if self._is_free(each)]
        changed = [each for each in free if not each.is_unchanged]
        first_steps: dict[int, set[str]] = defaultdict(set)
        for each in changed:
            if not any(each.steps[0] in other.steps[1:] for other in changed):
                first_steps[each.size].add(each.steps[0])
        left = Counter(each.channel_count for each in self._free)
        ranked = []
        for candidate in free:
            for layer in (each for each in self._free if each.channel_count == candidate.size):
                is_linked = _is_linked(candidate, layer)
                if candidate.is_unchanged and not is_linked:
                    continue
                departure = Check(candidate, layer.parameters, layer.has_epsilon).departure()
                is_named = departure is None or (departure.is_named and not candidate.is_unchanged)
                if is_named or is_linked or len(first_steps[candidate.size]) == left[candidate.size]:
                    rank = (not is_named, candidate.is_unchanged, *self._ties(candidate, layer))
                    ranked.append((rank, Placed(candidate, layer)))
        for _, pair in sorted(ranked, key=lambda each: each[0]):
            self._place(pair)
