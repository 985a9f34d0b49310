"""The steps between one of the other side's tensors and those before it."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from bndiag.exact.edits import Edits, LayerEdit
from bndiag.exact.replay import Replay
from bndiag.explain.causes.correction import Correction, rewrites_of
from bndiag.explain.search.anchors import Anchor
from bndiag.explain.search.explanation import Explanation, all_corrections
from bndiag.explain.search.fitting import Fitter, gauss_newton
from bndiag.graph.nodes import Rewrite
from bndiag.graph.steps import Site, Step, downstream
from bndiag.numerics.formats import Array
from bndiag.runtimes.float64_convolution import coarse_convolutions
from bndiag.runtimes.program import Value, widen

LARGE_RESIDUAL = 0.02
"""Above this residual, a wrong step is likelier than a wrong norm, and the tensor may be paired wrongly."""
_MOST_LEFTOVER = 0.25
"""However large the noise is, a cause may leave at most this fraction of the residual."""
_MOST_FREE_CHANNELS = 8
"""Each fitted channel costs a run in every iteration, and many free numbers would fit anything."""
_LEAST_COARSE_ELEMENTS, _COARSE_MARGIN = 1e6, 1e4
"""Coarse runs pay from so many convolved elements on. Finite differences need an error this far above their noise."""


class Segment:
    """A segment's inputs come from the other side, so a residual at its anchor is made within it.

    `values` holds all that it computes with the edits that are already `accepted`.
    """

    def __init__(self, replay: Replay, anchor: Anchor, forced: Mapping[str, Tensor], accepted: Edits) -> None:
        self.replay, self.anchor, self.accepted = replay, anchor, accepted
        self._forced = forced
        self.steps = replay.upstream([anchor.value], forced)
        names = {name for step in self.steps for name in step.inputs}
        self.known = {name: widen(forced[name]) for name in names if name in forced and name != anchor.value}
        keep = {anchor.value, *names}
        self.values = replay.run(keep, edits=accepted, steps=self.steps, known=self.known, forced=self.known)
        self.sites = [replay.sites[step.name] for step in self.steps if step.name in replay.sites]
        self.layers = tuple(dict.fromkeys(site.layer for site in self.sites if site.layer not in accepted))
        self.residual = anchor.residual(self.values[anchor.value])

    @property
    def work(self) -> int:
        return self.replay.work_of(self.steps)

    def rewritten(self, rewrites: Sequence[Rewrite]) -> "Segment":
        return Segment(self.replay.changed(rewrites), self.anchor, self._forced, self.accepted)

    def last_step(self, part: str) -> Step:
        return next(step for step in reversed(self.steps) if self.replay.owner(step) == part)

    def makes_nan(self, site: Site) -> bool:
        x, y = self.values.get(site.input), self.values.get(site.output)
        return x is not None and y is not None and bool(x.isfinite().all()) and not y.isfinite().all()

    def error(self, edits: Edits) -> Tensor:
        """Runs only the steps that these further edits can change."""
        starts = {step.name for step in self.steps if self.replay.owner(step) in edits}
        steps, value = downstream(self.steps, starts), self.anchor.value
        edits = {**self.accepted, **edits}
        return self.trial(
            lambda: self.replay.run([value], edits=edits, steps=steps, known=self.values, forced=self.known)
        )

    def trial(self, run: Callable[[], Mapping[str, Value]]) -> Tensor:
        """The error that this run leaves.

        Most guesses are far off, which a coarse run shows as well as an exact one.
        """
        if self.is_coarse:
            with coarse_convolutions():
                error = self.anchor.error(run()[self.anchor.value])
            if self._coarse_limit < error.norm() < math.inf:
                return error
        return self.anchor.error(run()[self.anchor.value])

    @property
    def is_coarse(self) -> bool:
        """Whether a coarse run shows the residual well enough."""
        return self.residual > self._coarse_limit

    @cached_property
    def _coarse_limit(self) -> float:
        """The least error that a coarse run can be trusted with."""
        value, convolved = self.anchor.value, (step.outputs[0] for step in self.steps if step.role == "convolution")
        if sum(math.prod(self.replay.shapes.get(name, ())) for name in convolved) < _LEAST_COARSE_ELEMENTS:
            return math.inf
        with coarse_convolutions():
            coarse = self.replay.run(
                [value], edits=self.accepted, steps=self.steps, known=self.known, forced=self.known
            )
        return _COARSE_MARGIN * self.anchor.residual(coarse[value], self.values[value]) or math.inf


class ChannelFit(NamedTuple):
    edits: dict[str, LayerEdit]
    numbers: dict[str, Array]
    leftover: float


class Problem:
    """A segment to explain. An explanation counts if its leftover is at most `goal`.

    `originals` holds each layer's identity edit. The causes `found` so far are likely here too: `repeated` has the
    latest one in a norm, moved to this segment's layers, and `corrected` has those in other steps. Long searches run
    only if `thorough`, and their budget is scaled by the `effort`. The `cleared` steps also lead to a tensor that
    agrees, so they are not suspected.
    """

    def __init__(
        self,
        segment: Segment,
        noise: float,
        found: Sequence[Explanation],
        thorough: bool,
        cleared: Collection[str] = (),
        effort: float = 1.0,
    ) -> None:
        self.effort = effort
        self.segment, self.thorough, self._found = segment, thorough, found
        earlier = [explanation.source for explanation in found if explanation.source]
        self.repeated = [replace(guess, layers=segment.layers) for guess in earlier[-1:] if segment.layers]
        self.cleared, self.is_large = cleared, segment.residual > LARGE_RESIDUAL
        self.corrected = all_corrections(found)
        self.goal = min(noise, _MOST_LEFTOVER * segment.residual)
        self.originals = {layer: segment.replay.as_it_is(layer, segment.values) for layer in segment.layers}
        self.fitter = Fitter(segment.error, self.originals)

    def with_corrections(self, corrections: Sequence[Correction]) -> "Problem":
        segment = self.segment.rewritten(rewrites_of(corrections))
        return Problem(segment, self.goal, self._found, self.thorough, effort=self.effort)

    def fit_channels(
        self, channels: Mapping[str, Array], edit: Callable[[LayerEdit, Array, Array], LayerEdit]
    ) -> ChannelFit:
        """Fits one number, from 0, for each of these channels. `edit` takes a layer, its channels and their numbers."""
        ends = np.cumsum([channel.size for channel in channels.values()])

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
