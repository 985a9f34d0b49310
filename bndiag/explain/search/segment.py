"""The steps between one of the other side's tensors and those before it."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from bndiag.exact.edits import Edits
from bndiag.exact.replay import Replay
from bndiag.explain.search.anchors import Anchor
from bndiag.graph.nodes import Rewrite
from bndiag.graph.steps import Site, Step, downstream
from bndiag.runtimes.program import widen

_STEP_OVERHEAD = 20_000
"""Calling a step takes about as long as computing so many elements."""


class Segment:
    """Its inputs come from the other side, so a residual at its anchor is made within it.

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
        """About how long one run takes, in elements computed."""
        return self.work_of(self.steps)

    def work_of(self, steps: Sequence[Step]) -> int:
        return sum(_STEP_OVERHEAD + math.prod(self.replay.shapes.get(step.outputs[0], ())) for step in steps)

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
        found = self.replay.run(
            [value], edits={**self.accepted, **edits}, steps=steps, known=self.values, forced=self.known
        )
        return self.anchor.error(found[value])
