"""Going through a dump's tensors in order, and explaining each that differs from the model."""

import statistics
from collections.abc import Hashable, Mapping, Sequence

from bndiag.exact.edits import AffineEdit
from bndiag.exact.replay import Replay
from bndiag.explain.causes.segment import explain
from bndiag.explain.causes.step import preprocessing, written
from bndiag.explain.search.anchors import Anchor, AnchorResiduals
from bndiag.explain.search.explanation import Explanation, all_corrections, all_edits, all_rewrites
from bndiag.explain.search.merging import LEAST_RESIDUAL, merged
from bndiag.explain.search.noise import FP32_NOISE, Noise, Precisions
from bndiag.explain.search.segment import LARGE_RESIDUAL, Problem, Segment
from bndiag.graph.steps import downstream
from bndiag.numerics.formats import FP32, FloatFormat
from bndiag.options.settings import NEWS, Progress, no_progress
from bndiag.support.wording import count, some

_MOST_FAILURES = 3
"""After this many unexplained segments, the long searches are given up."""
_MOST_ROUNDS = 3
"""A segment is examined again after its steps were corrected, since smaller faults show only then."""
_DETECTION_LIMIT = 1 / 3
"""The noise limit is generous, so a good fit can tell a fault from rounding down to this fraction of the limit."""
_TEXT_GOAL = 0.4
"""The size of the noise in text is known well, so a cause may leave only this fraction of the generous limit."""
_UNRELATED_RESIDUAL = 0.5
"""A tensor that differs by this much may be of another model or other inputs."""
_MOST_NAMED, _NEXT_TENSORS = 6, 3


class Diagnosis:
    """Explains the anchors in running order. `residuals` holds each one's error, by value, before any explanation.

    `failed` lists the anchors that nothing explained, and `unexplained` reports their segments. The `doubted` anchors
    have a large residual that nothing explains, or only a gain and a shift. `rounding` is the narrow format, or "text",
    that accounts for the other residuals, and `rounding_size` is their median.

    `hopeless` caches the searches that failed, for a later diagnosis of the same tensors. A `hasty` diagnosis makes no
    long search for a large residual, since the tensors may yet be paired differently.
    """

    def __init__(
        self,
        replay: Replay,
        anchors: Sequence[Anchor],
        precisions: Precisions,
        known: Sequence[Explanation] = (),
        hopeless: set[Hashable] | None = None,
        hasty: bool = False,
        progress: Progress = no_progress,
    ) -> None:
        self._replay, self._precisions, self._progress = replay, precisions, progress
        self._hopeless = set() if hopeless is None else hopeless
        self._hasty, self._vague = hasty, set[str]()
        self.doubted: list[Anchor] = []
        self.bent: list[Anchor] = []
        """These anchors fit only with a step added at the very end, as the tensor of a neighbouring step would."""
        self.scaled: list[Anchor] = []
        """These anchors are explained by a gain and a shift."""
        self.explanations = list(known)
        self.unexplained: list[Explanation] = []
        self.failed: list[Anchor] = []
        self.rounding: str | None = None
        self.rounding_size = 0.0
        self._use(anchors)
        if max(self.residuals.values(), default=0) > FP32_NOISE:
            inner = written.inner_values(replay) | preprocessing.inner_values(replay)
            if inner.intersection(self.residuals) and (
                kept := [anchor for anchor in anchors if anchor.value not in inner]
            ):
                self._use(kept)
        self._explain_all()
        self.explanations = merged(self.explanations, self._residuals)

    def _use(self, anchors: Sequence[Anchor]) -> None:
        """A step that a known correction gives another shape must have it in every run."""
        self._anchors = sorted(anchors, key=lambda anchor: self._replay.position(anchor.value))
        self._residuals = AnchorResiduals(
            self._replay, anchors, [known for known in self.explanations if known.reshapes]
        )
        self.residuals, self._forced = self._residuals.own, self._residuals.forced
        self._renew_noise()

    def _renew_noise(self) -> None:
        """Correcting a NaN or a wrong scale changes how the later steps round, so the noise is simulated anew."""
        replay = self._replay.changed(all_rewrites(self.explanations))
        self._noise = Noise(replay, self._anchors, self._precisions, all_edits(self.explanations))

    def _segment(self, anchor: Anchor) -> Segment:
        replay = self._replay.changed(all_rewrites(self.explanations))
        return Segment(replay, anchor, self._forced, all_edits(self.explanations))

    def _explain_all(self) -> None:
        left = self._residuals.left_by(self.explanations)
        failed = self._pass(left, FP32)
        if failed and (narrow := self._noise.format_behind(left)):
            self.rounding, failed = narrow.name, self._pass(left, narrow)
        elif lossy := [anchor for anchor in self._anchors if anchor.storage is not FP32]:
            self.rounding = lossy[0].storage.name
        elif any(anchor.text_error for anchor in self._anchors):
            self.rounding = "text"
        elif self._noise.inherent_format:
            self.rounding = self._noise.inherent_format.name
        self.failed, unexplained = failed, {anchor.value for anchor in failed}
        doubted = self._vague | {value for value in unexplained if left[value] > LARGE_RESIDUAL}
        self.doubted = [anchor for anchor in self._anchors if anchor.value in doubted]
        noise = [size for value, size in left.items() if size > FP32_NOISE and value not in unexplained]
        self.rounding_size = statistics.median(noise or [0.0])
        if len(noise) <= len(failed):
            self.rounding = None
        blamed: set[str] = set()
        for anchor in failed:
            steps = {step.name for step in self._replay.upstream([anchor.value], self._forced)}
            if blamed.isdisjoint(steps):  # Otherwise it inherits its error over a skip connection.
                self.unexplained.append(self._unexplained(self._segment(anchor)))
            blamed.update(steps)

    def _pass(self, left: dict[str, float], narrow: FloatFormat) -> list[Anchor]:
        """Explains what exceeds this format's rounding, and updates `left`. Returns the anchors that it could not."""
        failed: list[Anchor] = []
        for anchor in self._anchors:
            for _ in range(_MOST_ROUNDS):
                found = self._examine(anchor, left, narrow, thorough=len(failed) < _MOST_FAILURES)
                if found is None:
                    failed.append(anchor)
                if not (found and all_rewrites(found)):
                    break
        return failed

    def _examine(
        self, anchor: Anchor, left: dict[str, float], narrow: FloatFormat, thorough: bool
    ) -> list[Explanation] | None:
        """Returns the anchor's explanations: an empty list if its residual is rounding, and None if nothing fits."""
        site = self._replay.sites.get(self._replay.producers[anchor.value].name)
        given = (*self._forced, *self._replay.program.inputs)
        alone = site is not None and not site.folded and site.input in given
        if left[anchor.value] <= (LEAST_RESIDUAL if alone and narrow is FP32 else FP32_NOISE):
            return []
        segment = self._segment(anchor)
        left[anchor.value] = segment.residual
        if segment.residual <= LEAST_RESIDUAL:
            return []
        limit = self._noise.limit(anchor, narrow) if segment.residual > FP32_NOISE else FP32_NOISE
        lossless = anchor.is_lossless and not self._noise.inherent_format
        floor = 0 if alone and lossless and narrow is FP32 else max(FP32_NOISE, _DETECTION_LIMIT * limit)
        if segment.residual <= floor:
            return []
        is_fault = segment.residual > limit
        thorough = thorough and not (self._hasty and segment.residual > LARGE_RESIDUAL)
        goal = limit * (_TEXT_GOAL if anchor.text_error and narrow is FP32 else 1)
        found = self._search(
            Problem(segment, goal, self.explanations, thorough and is_fault, self._cleared(segment, left)), narrow
        )
        found = [explanation for explanation in found if explanation.source or is_fault]
        if not found:
            return None if is_fault else []
        self.explanations += found
        for explanation in found:
            self._progress(f"{NEWS}perhaps {explanation.rule} at {some(explanation.parts, 2)}", 1, 1)
        if any(isinstance(edit, AffineEdit) for edit in all_edits(found).values()):
            self.scaled.append(anchor)
            self._vague.update([anchor.value] if segment.residual > LARGE_RESIDUAL else ())
        ends_anew = any(fix.may_be_mispaired and fix.rewrites[0].after for fix in all_corrections(found))
        if ends_anew or anchor.value in self._vague:
            self.bent.append(anchor)
        left[anchor.value] = found[0].leftover or 0.0
        if all_rewrites(found):
            left.update(self._residuals.changed_by(found, self.explanations))
        rescaled = any(explanation.rule == "input-mismatch" for explanation in found)
        if not segment.values[anchor.value].isfinite().all() or segment.residual > 1 or rescaled:
            self._renew_noise()
        return found

    def _cleared(self, segment: Segment, left: Mapping[str, float]) -> set[str]:
        reached = downstream(self._replay.steps, {step.name for step in segment.steps}, self._forced)
        right = (name for step in reached for name in step.outputs if left.get(name, 1) <= FP32_NOISE)
        return {step.name for step in self._replay.upstream(right, self._forced)}

    def _search(self, problem: Problem, narrow: FloatFormat) -> list[Explanation]:
        segment = problem.segment
        key = segment.anchor.match.key, segment.residual, narrow, problem.thorough
        if key in self._hopeless:
            return []
        if not (found := explain(problem)):
            self._hopeless.add(key)
        return found

    def _unexplained(self, segment: Segment) -> Explanation:
        replay, anchor, residual = self._replay, segment.anchor, segment.residual
        parts = tuple(dict.fromkeys(replay.owner(step) for step in segment.steps if not step.given))
        part = replay.part(anchor.value)
        others = [other for other in parts if other != part]
        how = f"{anchor.match.key} is the first tensor that differs, with a relative error of {residual:.1e}"
        if self.unexplained or any(self._comes_before(explanation, anchor) for explanation in self.explanations):
            how = f"{anchor.match.key} has a relative error of {residual:.1e} that earlier steps do not account for"
        if anchor.match.by == "shape" and residual > _UNRELATED_RESIDUAL:
            how += "; it was paired by its shape alone, so check that the dump is of this model and these inputs"
        if len(others) > _MOST_NAMED:
            how += f"; the cause lies in this step or the {count(len(others), 'step')} before it, from {others[0]} on"
            how += f"; to narrow it down, dump {some(self._to_dump(segment), _NEXT_TENSORS)} too"
        elif others:
            how += f"; the cause lies in this step or in {some(others, _MOST_NAMED)}"
        computed = segment.values[anchor.value]
        offsets = {anchor.value: anchor.target - computed} if computed.shape == anchor.target.shape else {}
        return Explanation(
            "unexplained-drift", "unexplained", how, residual=residual, place=part, offsets=offsets, suspects=parts
        )

    def _to_dump(self, segment: Segment) -> list[str]:
        """A few steps at even distances. Those that every later step depends on split the segment cleanly."""
        steps = [step for step in segment.steps if step.outputs[0] in self._replay.shapes and step.role != "view"]
        places, crossed = {name: place for place, step in enumerate(steps) for name in step.outputs}, set[int]()
        for place, step in enumerate(steps):
            crossed.update(at for name in step.inputs for at in range(places.get(name, place) + 1, place))
        cuts = [step for place, step in enumerate(steps[:-1]) if place not in crossed] or steps
        chosen = (cuts[len(cuts) * (part + 1) // (_NEXT_TENSORS + 1)] for part in range(_NEXT_TENSORS) if cuts)
        return list(dict.fromkeys(map(self._replay.owner, chosen)))

    def _comes_before(self, explanation: Explanation, anchor: Anchor) -> bool:
        earlier = self._replay.steps[: self._replay.position(anchor.value) + 1]
        return any(self._replay.owner(step) in explanation.parts for step in earlier)
