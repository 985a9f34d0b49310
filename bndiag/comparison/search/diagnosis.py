"""Going through a dump's tensors in order, and explaining each that differs from the model."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from bndiag.comparison.causes.segment import explain
from bndiag.comparison.causes.variant import changes
from bndiag.comparison.matching.anchors import Anchor
from bndiag.comparison.search.edits import Edits, LayerEdit
from bndiag.comparison.search.explanation import Explanation, Guess, all_edits
from bndiag.comparison.search.noise import FP32_NOISE, Noise, Precisions
from bndiag.comparison.search.problem import Problem
from bndiag.comparison.search.replay import Replay
from bndiag.comparison.search.segment import Segment
from bndiag.graph.steps import downstream
from bndiag.numerics.formats import FP32, FloatFormat
from bndiag.runtimes.program import widen
from bndiag.support.wording import count, some

_LEAST_RESIDUAL = 10 * FP32.unit_roundoff
"""A layer whose input is in the dump too is examined from here, far below `FP32_NOISE`."""
_MOST_FAILURES = 3
"""After so many segments that nothing explained, the long searches are given up."""
_CLEAR_OF_NOISE = 1 / 3
"""The limit on rounding is generous, so from this part of it on, a fault can be told from rounding by its fit."""
_UNRELATED = 0.5
"""A tensor that differs by this much may be of another model or other inputs."""
_MOST_NAMED = 3
_SAME_NUMBER = 0.1
"""Fitted numbers within this of each other may be one."""
_NO_WORSE = 1.5
"""One number for all layers may leave this multiple of what a number for each leaves."""


class Diagnosis:
    """`residuals` holds each anchor's own error, by value, before any explanation.

    `unexplained` lists the segments that nothing explained, and `rounding` the narrow format, or "text",
    that accounts for the other residuals, if one does, and `rounding_size` is their median.
    """

    def __init__(
        self, replay: Replay, anchors: Sequence[Anchor], precisions: Precisions, known: Sequence[Explanation] = ()
    ) -> None:
        self._replay = replay
        self._anchors = sorted(anchors, key=lambda each: replay.position(each.value))
        self._forced = {each.value: each.target for each in anchors}
        self._noise = Noise(replay, anchors, precisions)
        self.explanations = list(known)
        self.unexplained: list[Explanation] = []
        self.rounding: str | None = None
        self.rounding_size = 0.0
        self.residuals: dict[str, float] = self._residuals({})
        self._explain_all()
        self._merge()
        self._split()

    def _residuals(self, edits: Edits) -> dict[str, float]:
        """With edits, only the segments that hold an edited step are run again."""
        replay, anchors = self._replay, {each.value: each for each in self._anchors}
        found, steps, known = {}, replay.steps, {}
        if edits:
            edited = {step.name for step in steps if replay.owner(step) in edits}
            changed = (name for step in downstream(steps, edited, anchors) for name in step.outputs if name in anchors)
            found, steps = dict(self.residuals), replay.upstream(changed, anchors)
            known = {name: widen(self._forced[name]) for step in steps for name in step.inputs if name in anchors}

        def observe(name: str, value: Tensor) -> None:
            if name in anchors:
                found[name] = anchors[name].residual(value)

        replay.run(edits=edits, forced=self._forced, steps=steps, known=known, observe=observe)
        return found

    def _explain_all(self) -> None:
        left = self._residuals(all_edits(self.explanations)) if self.explanations else dict(self.residuals)
        if self.explanations:
            self._noise.use_edits(all_edits(self.explanations))
        failed = self._pass(left, FP32)
        if failed and (narrow := self._noise.format_behind(left)):
            self.rounding, failed = narrow.name, self._pass(left, narrow)
        elif lossy := [each for each in self._anchors if each.storage is not FP32]:
            self.rounding = lossy[0].storage.name
        elif any(each.text_error for each in self._anchors):
            self.rounding = "text"
        elif self._noise.inherent_format:
            self.rounding = self._noise.inherent_format.name
        unexplained = {each.value for each in failed}
        noise = [size for value, size in left.items() if size > FP32_NOISE and value not in unexplained]
        self.rounding_size = statistics.median(noise or [0.0])
        if len(noise) <= len(failed):
            self.rounding = None
        blamed: set[str] = set()
        for anchor in failed:
            steps = self._replay.upstream([anchor.value], self._forced)
            if blamed.isdisjoint(step.name for step in steps):  # else it inherits, over a skip connection
                self.unexplained.append(self._unexplained(anchor, [step.name for step in steps], left[anchor.value]))
            blamed.update(step.name for step in steps)

    def _pass(self, left: dict[str, float], narrow: FloatFormat) -> list[Anchor]:
        """Explains what exceeds this format's rounding, and updates `left`. Returns the anchors that it could not."""
        failed: list[Anchor] = []
        for anchor in self._anchors:
            site = self._replay.sites.get(self._replay.producers[anchor.value].name)
            alone = site is not None and (site.input in self._forced or site.input in self._replay.program.inputs)
            if left[anchor.value] <= (_LEAST_RESIDUAL if alone and narrow is FP32 else FP32_NOISE):
                continue
            segment = Segment(self._replay, anchor, self._forced, all_edits(self.explanations))
            left[anchor.value] = segment.residual
            if segment.residual <= _LEAST_RESIDUAL:
                continue
            limit = self._noise.limit(anchor, narrow) if segment.residual > FP32_NOISE else FP32_NOISE
            lossless = anchor.storage is FP32 and not anchor.text_error and not self._noise.inherent_format
            floor = 0 if alone and lossless and narrow is FP32 else max(FP32_NOISE, _CLEAR_OF_NOISE * limit)
            if segment.residual <= floor:
                continue
            earlier = [each.source for each in self.explanations if each.source]
            thorough = len(failed) < _MOST_FAILURES and segment.residual > limit
            found = explain(Problem(segment, limit, earlier, thorough))
            found = [each for each in found if each.source or segment.residual > limit]
            if found:
                self.explanations += found
                left[anchor.value] = found[0].leftover or 0.0
                if not segment.values[anchor.value].isfinite().all() or segment.residual > 1:
                    self._noise.use_edits(all_edits(self.explanations))
            elif segment.residual > limit:
                failed.append(anchor)
        return failed

    def _unexplained(self, anchor: Anchor, steps: Sequence[str], residual: float) -> Explanation:
        replay = self._replay
        shown = [step for step in replay.steps if step.name in steps and not step.given and step.role != "view"]
        parts = list(dict.fromkeys(replay.owner(step) for step in shown))
        part = replay.part(anchor.value)
        others = [each for each in parts if each != part]
        how = f"{anchor.match.key} is the first tensor that differs, with a relative error of {residual:.1e}"
        if self.unexplained or any(self._comes_before(each, anchor) for each in self.explanations):
            how = f"{anchor.match.key} has a relative error of {residual:.1e} that earlier steps do not account for"
        if anchor.match.by == "shape" and residual > _UNRELATED:
            how += "; it was paired by its shape alone, so check that the dump is of this model and these inputs"
        elif len(others) > _MOST_NAMED:
            how += f"; the cause lies in this step or the {count(len(others), 'step')} before it, from {others[0]} on"
        elif others:
            how += f"; the cause lies in this step or in {some(others)}"
        computed = Segment(replay, anchor, self._forced, all_edits(self.explanations)).values[anchor.value]
        offsets = {anchor.value: anchor.target - computed}
        return Explanation("unexplained-drift", "unexplained", how, {}, residual=residual, place=part, offsets=offsets)

    def _comes_before(self, explanation: Explanation, anchor: Anchor) -> bool:
        earlier = self._replay.steps[: self._replay.position(anchor.value)]
        return any(self._replay.owner(step) in explanation.edits for step in earlier)

    def _merge(self) -> None:
        """One cause in several layers becomes one in all, if that fits every tensor as well.

        So the layers in which it has no visible effect do not split the report.
        """
        layers = tuple(dict.fromkeys(site.layer for site in self._replay.sites.values()))
        sourced = [each for each in self.explanations if each.source]
        for first in sourced:
            assert first.source is not None
            group = [each for each in sourced if each.source and _same(each.source, first.source)]
            if len(group) < 2 or first is not group[0]:
                continue
            clearest = max(group, key=lambda each: (each.residual or 0) / (each.leftover or FP32.unit_roundoff))
            others = [each for each in self.explanations if each not in group]
            free = tuple(layer for layer in layers if layer not in all_edits(others))
            originals = {each: self._replay.as_it_is(each, self._replay.actual) for each in free}
            assert clearest.source is not None
            merged = replace(
                replace(clearest.source, layers=free).explanation(originals),
                residual=clearest.residual,
                leftover=clearest.leftover,
            )
            before, after = self._residuals(all_edits(self.explanations)), self._residuals(all_edits([*others, merged]))
            fits_as_well = all(after[name] <= _NO_WORSE * before[name] + _LEAST_RESIDUAL for name in before)
            if len(all_edits(group)) > len(free) / 2 and fits_as_well:
                self.explanations = [merged, *others]

    def _split(self) -> None:
        """A cause in some layers but not all is reported for each that it changes."""
        replay, found = self._replay, []
        layers = {site.layer for site in replay.sites.values()}
        for each in self.explanations:
            if each.source is None or len(each.edits) == 1:
                found.append(each)
                continue
            edits = {layer: edit for layer, edit in each.edits.items() if isinstance(edit, LayerEdit)}
            changed = [layer for layer, edit in edits.items() if changes(replay.as_it_is(layer, replay.actual), edit)]
            if layers == set(changed):
                found.append(each)
            else:
                found += [
                    replace(each, edits={layer: edits[layer]}, source=replace(each.source, layers=(layer,)))
                    for layer in changed
                ]
        self.explanations = found


def _same(a: Guess, b: Guess) -> bool:
    return a.variant.change is b.variant.change and math.isclose(a.value, b.value, rel_tol=_SAME_NUMBER)
