"""Naming what differs in each region: stored numbers, then a known mistake, and else the steps themselves."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from bndiag.errors import Unsupported
from bndiag.exact.edits import LayerEdit
from bndiag.explain.causes.correction import Correction, Place
from bndiag.explain.causes.segment import clamped_model, explain
from bndiag.explain.causes.step import activation
from bndiag.explain.causes.step.weight_layout import dropped_bias, has_bias
from bndiag.explain.causes.step.written import ARITHMETIC, by_result
from bndiag.explain.diff import listing
from bndiag.explain.diff.constants import NewWeight, TheirConstant, layouts, their_constants, transplanted
from bndiag.explain.diff.frozen import Frozen
from bndiag.explain.diff.landmarks import Landmark, weighted_steps
from bndiag.explain.diff.tables import read_by_position
from bndiag.explain.diff.trace import PairedRun, Region
from bndiag.explain.diff.values import gap
from bndiag.explain.search import correction_search, variant_search
from bndiag.explain.search.anchors import Anchor
from bndiag.explain.search.explanation import Explanation, all_edits, all_rewrites
from bndiag.explain.search.noise import FP32_NOISE, Noise, Precisions
from bndiag.explain.search.segment import Problem, Segment
from bndiag.explain.weights.causes import WrongWeight, are_related
from bndiag.explain.weights.differences import explain_departures, explain_pairs
from bndiag.explain.weights.pairing import LayerPair, pair_layers
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.steps import Step, downstream
from bndiag.layers.batch_norm import BATCH_NORM
from bndiag.runtimes.grafted import THE_OUTPUTS, run_steps
from bndiag.runtimes.program import is_float
from bndiag.sides.matching.candidates import Match

_IN_NORMS = (
    correction_search.explain_briefly,
    variant_search.explain_briefly,
    correction_search.explain_large,
    variant_search.explain,
    clamped_model.explain,
    correction_search.explain_small,
)
_IN_STEPS = (correction_search.explain_briefly, correction_search.explain_large, correction_search.explain_small)
"""The catalogue's causes that two graphs can differ by. A free gain and shift is none: it would fit too much."""
_EFFORT = 1 / 16
"""A region is a few steps, so its search gets this part of the work that a stretch of a dump does."""
_MOST_ROUNDS = 3
_MOST_FAILURES = 3
"""After the catalogue has failed on so many regions, only its brief searches go on."""
_MOST_PRODUCTS, _MOST_ON_AN_EDGE = 2, 16
"""No known mistake spans more products than the first, or leaves out more steps than the second."""
_CONFIRMED = 0.5
"""Stored numbers that differ are a cause where they leave at most this part of a region's error."""


@dataclass
class Causes:
    """What the regions hold. Those with `other_steps`, `unrelated` weights or `tables` are cured by their grafts."""

    known: list[Explanation] = field(default_factory=list)
    weights: list[tuple[Region, Sequence[NewWeight], float]] = field(default_factory=list)
    unrelated: list[tuple[Region, Sequence[Landmark], float]] = field(default_factory=list)
    tables: list[tuple[Region, WrongWeight, float]] = field(default_factory=list)
    other_steps: list[tuple[Region, float]] = field(default_factory=list)
    frozen: dict[Region, str] = field(default_factory=dict)
    """The cause of each among the `other_steps` that holds a value fixed."""
    rounding: list[float] = field(default_factory=list)
    slight: list[float] = field(default_factory=list)
    """The errors that are more than rounding, and too small to be told from another way to write the same."""


class Naming:
    """Unless the outputs `differ`, a region without a known cause is taken for another way to write the same."""

    def __init__(
        self, trace: PairedRun, landmarks: Mapping[str, Landmark], precisions: Precisions, differ: bool, frozen: Frozen
    ) -> None:
        self._frozen = frozen
        self._trace, self._replay, self._landmarks = trace, trace.replay, landmarks
        self._precisions, self._differ, self._failures = precisions, differ, 0
        self._layer_pairs = {pair.own.id: pair for pair in self._paired_layers()}
        self._their_products = {step.steps[0].name for step in weighted_steps(trace.theirs.replay) if step.weight}
        self.found = Causes()

    def _paired_layers(self) -> Iterator[LayerPair]:
        """Two norms are a pair if they read the same tensor. Equal parameters alone would pair a norm's twin too."""
        trace, other = self._trace, self._trace.theirs.replay
        theirs: dict[str, list[str]] = {}
        for site in (site for site in other.sites.values() if not site.folded):
            theirs.setdefault(site.input, []).append(site.layer)
        for site in (site for site in self._replay.sites.values() if not site.folded):
            own, results = (
                self._replay.layers[site.layer],
                {anchor.name for anchor in trace.anchors.get(site.output, ())},
            )
            names = [name for x in trace.counterparts(site.steps[0], site.input) for name in theirs.get(x.name, ())]
            exact = [norm.layer for norm in other.sites.values() if norm.output in results and norm.layer in names]
            others = [other.layers[name] for name in exact or names if other.layers[name].norm.kind == own.norm.kind]
            yield from pair_layers([own], others, {})

    def causes(self) -> Causes:
        regions = sorted(self._trace.regions.values(), key=lambda region: self._position(region.value))
        stored = explain_pairs(list(self._layer_pairs.values()))
        self.found.known = [found for found in stored if found.source or found.cause == "clamped"]
        for named in (True, False):
            layers = [layer for layer in self._replay.program.layers if layer.id not in all_edits(self.found.known)]
            self._keep_confirmed(
                [departure for departure in explain_departures(layers, named) if departure.edits], regions, named
            )
        self._keep_confirmed([found for found in stored if found not in self.found.known], regions, is_named=False)
        for region in regions:
            self._name(region)
        return self.found

    def _position(self, value: str) -> int:
        return self._replay.position(value) if value in self._replay.producers else -1

    def _keep_confirmed(self, doubtful: Sequence[Explanation], regions: Sequence[Region], is_named: bool) -> None:
        """A known mistake need only help, since another may lie beside it. Other numbers must leave only rounding."""
        for explanation in doubtful:
            touched = [
                region for region in regions if any(self._replay.owner(s) in explanation.edits for s in region.open)
            ]
            for region in touched:
                before, after = self._segment(region), self._segment(region, explanation)
                if not (before and after) or before.residual <= (limit := self._limit(after)):
                    continue
                is_beside = is_named and not math.isclose(after.residual, before.residual) and len(region.open) > 1
                if after.residual <= max(limit, is_named * _CONFIRMED * before.residual) or is_beside:
                    self.found.known.append(replace(explanation, residual=before.residual, leftover=after.residual))
                    break

    def _segment(self, region: Region, *more: Explanation, end: str | None = None) -> Segment | None:
        """The region with all that is known corrected. It reaches back through views, which a mistake can lie in."""
        trace, explanations = self._trace, [*self.found.known, *more]
        end = end or region.value
        target = trace.theirs.laid_out(region.graft.result if end == region.value else trace.anchors[end][0])
        if not (is_float(target) and target.numel() and end in self._replay.computing):
            return None
        forced, pending = {}, [end]
        while pending:
            for step in self._replay.upstream([pending.pop()], trace.anchors, with_sizes=True):
                for name in (name for name in step.inputs if name in trace.anchors and name in self._replay.computing):
                    is_own = name == region.value or not any(name == other.value for other in trace.regions.values())
                    read = trace.counterparts(THE_OUTPUTS if name == region.value else step.name, name)[0]
                    if self._replay.producers[name].role == "view" and is_own:
                        pending.append(name)
                    else:
                        forced[name] = trace.theirs.laid_out(trace.anchors[name][0] if name == region.value else read)
        try:
            replay = self._replay.changed(all_rewrites(explanations))
            return Segment(
                replay, Anchor.at(self._replay, Match("", end, "same"), target), forced, all_edits(explanations)
            )
        except Unsupported:
            return None

    def _limit(self, segment: Segment) -> float:
        if segment.values[segment.anchor.value].shape != segment.anchor.target.shape:
            return self._trace.theirs.tolerance
        noise = Noise(
            segment.replay, [segment.anchor], self._precisions, segment.accepted, segment.steps, segment.known
        )
        return noise.limit(segment.anchor)

    def _error(self, region: Region) -> float:
        """Both sides' steps get the very same tensors here, so neither their rounding nor a flipped tie counts."""
        trace, graft = self._trace, region.graft
        try:
            starts = (trace.theirs.laid_out(start.counterpart) for start in graft.starts)
            theirs = graft.run(list(starts))
            given = {**self._replay.program.inputs, **region.given}
            own = run_steps(self._replay.program, region.steps, given).get(region.value)
        except Unsupported:
            return math.inf
        return gap(own if region.steps else trace.read("no step", region.value), theirs)

    def _name(self, region: Region) -> None:
        segment = self._segment(region) if region.steps else None
        if segment and segment.residual <= FP32_NOISE:
            return
        limit = self._limit(segment) if segment else self._trace.theirs.tolerance
        error = min(self._error(region), segment.residual if segment else math.inf)
        if error <= limit:
            self.found.rounding.append(error)
            return
        if self._differ and region.is_cut and (table := self._table(region)):
            self.found.tables.append((region, table, error))
            return
        if self._differ and (cause := self._frozen.cause(region)):
            self.found.other_steps.append((region, error))
            self.found.frozen[region] = cause
            return
        theirs = [step for step in region.graft.steps if step.name in self._their_products]
        # One part of a fused weight can be right, which has cleared its step.
        suspects = region.steps if theirs and not self._products(region.open) else region.open
        own, is_serious = self._products(suspects), self._differ and region.is_cut
        weights = self._weights(region, suspects, segment, limit) if segment and is_serious else []
        is_plain = weights and own and not any(weight.is_reordered for weight in weights)
        if not is_plain and len(own) == len(theirs) <= _MOST_PRODUCTS and self._is_known(region, segment, limit):
            return
        unrelated = [landmark for landmark in own if self._has_an_unrelated_weight(landmark)]
        if weights:
            self.found.weights.append((region, weights, error))
        elif is_serious and unrelated and self._has_like_steps(region):
            self.found.unrelated.append((region, unrelated, error))
        elif is_serious:
            self.found.other_steps.append((region, error))
        else:
            self.found.slight.append(error)

    def _table(self, region: Region) -> WrongWeight | None:
        own, theirs = self._items(region)
        is_one_step = len(own) == len(theirs) == 1 and own[0].kind == theirs[0].kind
        return read_by_position(own[0], theirs[0]) if is_one_step else None

    def _has_an_unrelated_weight(self, landmark: Landmark) -> bool:
        if landmark.aligned is None or landmark.aligned in landmark.parallel:
            return False
        own = self._replay.program.constant(landmark.own.weight)
        theirs = self._trace.theirs.replay.program.constant(landmark.aligned.weight)
        return not any(are_related(to_array(own), to_array(layout)) for layout in layouts(own, theirs))

    def _products(self, steps: Sequence[Step]) -> list[Landmark]:
        return [found for step in steps if (found := self._landmarks.get(step.name)) and found.own.weight]

    def _has_like_steps(self, region: Region) -> bool:
        own, theirs = ([item.kind for item in side if item.kind != BATCH_NORM.kind] for side in self._items(region))
        return own == theirs

    def _their_constants(self, region: Region) -> list[TheirConstant]:
        sites = (self._replay.sites[step.name] for step in region.open if step.name in self._replay.sites)
        folds = not any(self._replay.layers[site.layer].norm.stores_statistics and not site.folded for site in sites)
        return their_constants(self._trace.theirs.replay, region.graft.steps, folds)

    def _weights(self, region: Region, steps: Sequence[Step], segment: Segment, limit: float) -> Sequence[NewWeight]:
        found = transplanted(segment, steps, self._their_constants(region), self._trace.theirs.tolerance)
        if not found.weights or found.leftover > _CONFIRMED * segment.residual:
            return []
        cured = segment.rewritten([weight.rewrite for weight in found.weights])
        return found.weights if found.leftover <= max(limit, self._limit(cured)) else []

    def _is_known(self, region: Region, segment: Segment | None, limit: float) -> bool:
        """Adds the known mistakes with which the region gives their tensor, if there are such."""
        before = list(self.found.known)
        with suppress(Unsupported):
            if segment and region.steps:
                has_norms = any(step.name in self._replay.part_of for step in region.open)
                is_known = self._fits_as_stated(region, segment, limit)
                is_known = is_known or self._fits(region, region.value, limit, _IN_NORMS if has_norms else _IN_STEPS)
            elif missing := self._missing_activation(region):
                self.found.known += missing
                is_known = True
            else:
                ends = self._ends_of_an_edge(region)
                is_known = bool(ends) and all(self._fits(region, end, None, _IN_STEPS) for end in ends)
                is_known = is_known and not all_edits(self.found.known[len(before) :])
            if is_known and len(self.found.known) > len(before):
                self.found.known[-1] = self._curable(self.found.known[-1], region)
                return True
        self.found.known, self._failures = before, self._failures + 1
        return False

    def _curable(self, explanation: Explanation, region: Region) -> Explanation:
        """No numbers can give a norm another formula, so their steps are the cure for that."""
        norms = ((self._replay.layers[part].norm, edit) for part, edit in explanation.edits.items())
        if len(explanation.edits) == 1 and any(
            isinstance(edit, LayerEdit) and edit.norm != norm for norm, edit in norms
        ):
            return replace(explanation, edits={}, grafts=(region.graft,))
        return explanation

    def _missing_activation(self, region: Region) -> list[Explanation]:
        """If all that the model lacks is one of their activations, it is that very one."""
        replay, graft = self._replay, region.graft
        theirs, readers = by_result(self._trace.theirs.replay).get(graft.result.name), sorted(graft.readers or ())
        is_whole = theirs and theirs.steps == graft.steps and [start.value for start in graft.starts] == [graft.value]
        if not (theirs and is_whole and graft.value in replay.computing and replay.order.keys() >= set(readers)):
            return []
        places = (Place(replay, replay.step(name), {}) for name in readers)
        kind, numbers = theirs.activation.kind, theirs.activation.numbers
        return [Explanation.of([activation.inserted(place, graft.value, kind, numbers)], 0.0) for place in places]

    def _ends_of_an_edge(self, region: Region) -> list[str]:
        """The first anchor behind each reader of a value that lacks some steps."""
        readers, anchors = region.graft.readers, self._trace.anchors
        if readers is None or len(region.graft.steps) > _MOST_ON_AN_EDGE:
            return []
        ends = [region.value] if THE_OUTPUTS in readers else []
        for reader in sorted(readers - {THE_OUTPUTS}):
            later = (name for step in downstream(self._replay.steps, [reader], anchors) for name in step.outputs)
            ends.append(next((name for name in later if name in anchors), ""))
        return list(dict.fromkeys(ends)) if all(ends) else []

    def _fits(
        self, region: Region, end: str, limit: float | None, causes: Sequence[Callable[[Problem], list[Explanation]]]
    ) -> bool:
        for _ in range(_MOST_ROUNDS):
            if (segment := self._segment(region, end=end)) is None:
                return False
            if segment.residual <= (goal := limit or self._limit(segment)):
                return True
            cleared = {step.name for step in segment.steps if not self._is_suspect(region, step)}
            problem = Problem(segment, goal, self.found.known, self._failures < _MOST_FAILURES, cleared, _EFFORT)
            if not (found := explain(problem, causes)) or not all(self._is_shown(cause, region) for cause in found):
                return False
            self.found.known += found
        return False

    def _is_shown(self, explanation: Explanation, region: Region) -> bool:
        """A fitted number can mimic other steps, so the other side's graph must bear the cause out."""
        if explanation.rule == activation.RULE and explanation.cause not in ("extra", "dropout"):
            return any(item.is_activation and item.op in explanation.how for item in self._items(region)[1])
        if explanation.rule == "padding-mismatch":
            pairs = ((a, b) for a, b in zip(*self._items(region), strict=False) if a.kind == b.kind)
            return not any("ceil_mode" in side for pair in pairs for side in listing.differing_settings(*pair))
        if (explanation.rule, explanation.cause) == ("pooling-mismatch", "kind"):  # A masked mean is no pool.
            return any(re.search("pool|max", item.kind) for item in self._items(region)[1])
        if explanation.rule == "input-mismatch":
            before = [step for value, _ in region.graft.starts for step in self._replay.upstream([value])]
            is_at_the_input = all(step.role == "view" or step.plain_op in ARITHMETIC for step in before)
            scales = any(step.plain_op in ARITHMETIC for step in (*before, *region.steps[:1], *region.graft.steps[:1]))
            return is_at_the_input and (scales or explanation.cause != "scale")
        return True

    def _items(self, region: Region) -> tuple[list[listing.Item], list[listing.Item]]:
        return listing.items(self._replay, region.open), listing.items(self._trace.theirs.replay, region.graft.steps)

    def _is_suspect(self, region: Region, step: Step) -> bool:
        return (
            step.role == "view"
            or step in region.steps
            or step.name in (region.graft.readers or ())
            or (region.value in step.outputs)
        )

    def _fits_as_stated(self, region: Region, segment: Segment, limit: float) -> bool:
        """Whether the model only has another activation than theirs, or lacks their bias. That takes no search."""
        own, theirs = by_result(self._replay), by_result(self._trace.theirs.replay).get(region.graft.result.name)
        activations = activation.unlike(own, {region.value: theirs.activation} if theirs else {})
        for correction in (*activations, *self._biases(region, segment)):
            if (left := segment.rewritten(correction.rewrites).residual) <= limit:
                self.found.known.append(replace(Explanation.of([correction], left), residual=segment.residual))
                return True
        return False

    def _biases(self, region: Region, segment: Segment) -> Iterator[Correction]:
        step = next((step for step in reversed(region.open) if step.is_product), None)
        if step and not has_bias(place := Place(segment.replay, step, segment.values)):
            shape = place.shape(step.outputs[0])
            later_axes = len(shape) - 2 if step.role == "convolution" else 0
            vectors = (constant.values.flatten() for constant in self._their_constants(region) if not constant.folded)
            fitting = (vector for vector in vectors if len(vector) == shape[-1 - later_axes])
            yield from (dropped_bias(place, later_axes, vector.tolist()) for vector in fitting)
