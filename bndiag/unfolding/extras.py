"""What else an exporter may have folded into the step that holds a batch norm."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bndiag.graph.model import Layer
from bndiag.numerics.batch_norm import Parameters
from bndiag.numerics.formats import Array
from bndiag.unfolding.candidates import Candidate
from bndiag.unfolding.epsilon import DEFAULTS
from bndiag.unfolding.fold_check import Check

_MOST_TRIED = 64


class Extra(NamedTuple):
    """`without` is the candidate with it taken out. `unchecked` says what it is, unless the source vouches for it."""

    without: Candidate
    unchecked: str = ""
    layer: Layer | None = None


def find_extra(candidate: Candidate, layer: Layer, vectors: Sequence[Array], others: Sequence[Layer]) -> Extra | None:
    """One that leaves exactly this layer. `vectors` are the source's, and `others` its layers without a place."""
    if candidate.kept or candidate.bent.any() or candidate.size == 1:
        return None
    for epsilon in (layer.epsilon,) if layer.has_epsilon else DEFAULTS:
        source = replace(layer.parameters, epsilon=epsilon)
        for each in _extras(candidate, source, vectors, [other for other in others if other is not layer]):
            if Check(each.without, source, has_epsilon=True).departure() is None:
                return each
    return None


def _extras(
    candidate: Candidate, source: Parameters, vectors: Sequence[Array], others: Sequence[Layer]
) -> Iterator[Extra]:
    ratios = candidate.gain / source.gain
    for vector in [each for each in vectors if each.size == candidate.size][:_MOST_TRIED]:  # as of a LayerScale
        if np.isclose(vector, ratios, rtol=1 / 2).mean() > 1 / 2:
            yield Extra(_undone(candidate, vector, 0))
    for other in [each for each in others if each.channel_count == candidate.size][:_MOST_TRIED]:
        second = other.parameters if other.has_epsilon else replace(other.parameters, epsilon=source.epsilon)
        yield Extra(_undone(candidate, second.gain, second.bias - second.mean * second.gain), layer=other)
    sure = np.isfinite(ratios) & np.isfinite(candidate.gain_error)
    if sure.any() and (factor := np.median(ratios[sure])):
        what, after = f"a factor of {factor:.4g}", _undone(candidate, factor, 0)
        of_filters = replace(after, offset=candidate.offset, offset_error=candidate.offset_error)
        yield from (Extra(each, what) for each in (after, of_filters))  # as of spectral normalisation
        yield Extra(replace(of_filters, bias_before=candidate.bias_before * factor), what)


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
