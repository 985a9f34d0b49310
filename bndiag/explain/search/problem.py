"""A segment that differs, as the causes see it."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bndiag.exact.edits import LayerEdit
from bndiag.explain.causes.correction import Correction, rewrites_of
from bndiag.explain.search.explanation import Explanation, all_corrections
from bndiag.explain.search.fitting import Fitter, gauss_newton
from bndiag.explain.search.segment import Segment
from bndiag.numerics.formats import Array

LARGE_RESIDUAL = 0.02
"""Over this, a wrong step is likelier than a wrong norm, and the tensor may be paired wrongly."""
_MOST_LEFT = 0.25
"""Whatever the noise allows, a cause must account for most of the residual."""
_MOST_FREE_CHANNELS = 8
"""Each costs a run in every iteration, and many numbers fit anything."""


class ChannelFit(NamedTuple):
    edits: dict[str, LayerEdit]
    numbers: dict[str, Array]
    leftover: float


class Problem:
    """An explanation counts if it leaves at most `goal`. `originals` holds each layer's edit that changes nothing.

    The causes `found` so far are likely here too: `earlier` has those in norms, and `corrected` the others. Unless
    `thorough`, long searches are left out. The `cleared` steps also lead to a tensor that is right.
    """

    def __init__(
        self,
        segment: Segment,
        noise: float,
        found: Sequence[Explanation],
        thorough: bool,
        cleared: Collection[str] = (),
    ) -> None:
        self.segment, self.thorough, self._found = segment, thorough, found
        self.earlier = [each.source for each in found if each.source]
        self.cleared, self.is_large = cleared, segment.residual > LARGE_RESIDUAL
        self.corrected = all_corrections(found)
        self.goal = min(noise, _MOST_LEFT * segment.residual)
        self.originals = {layer: segment.replay.as_it_is(layer, segment.values) for layer in segment.layers}
        self.fitter = Fitter(segment.error, self.originals)

    def with_corrections(self, corrections: Sequence[Correction]) -> "Problem":
        return Problem(self.segment.rewritten(rewrites_of(corrections)), self.goal, self._found, self.thorough)

    def fit_channels(
        self, channels: Mapping[str, Array], edit: Callable[[LayerEdit, Array, Array], LayerEdit]
    ) -> ChannelFit:
        """Fits one number, from 0, for each of these channels. `edit` takes a layer, its channels and their numbers."""
        ends = np.cumsum([each.size for each in channels.values()])

        def by_layer(numbers: Array) -> dict[str, Array]:
            return dict(zip(channels, np.split(numbers, ends[:-1]), strict=True))

        def edits(numbers: Array) -> dict[str, LayerEdit]:
            return {
                layer: edit(self.originals[layer], channels[layer], own) for layer, own in by_layer(numbers).items()
            }

        if not channels or ends[-1] > min(_MOST_FREE_CHANNELS, self.segment.anchor.target.numel() // 2):
            return ChannelFit({}, {}, math.inf)
        numbers, leftover = gauss_newton(lambda numbers: self.fitter.error(edits(numbers)), np.zeros(ends[-1]))
        return ChannelFit(edits(numbers), by_layer(numbers), leftover)
