"""Pairing the tensors again once faults are known. A large fault misleads the first pairing, or stops it."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

import numpy as np
from torch import Tensor

from bndiag.errors import Unsupported
from bndiag.exact.replay import Replay
from bndiag.explain.causes.correction import Correction, Place, rewrites_of
from bndiag.explain.causes.segment.gain_and_shift import SCALING_OPS
from bndiag.explain.causes.step import corrections_at
from bndiag.explain.search.anchors import Anchor
from bndiag.explain.search.diagnosis import Diagnosis
from bndiag.explain.search.explanation import Explanation, all_corrections, all_edits
from bndiag.graph.steps import Step, downstream
from bndiag.numerics.formats import Array
from bndiag.runtimes.program import widen
from bndiag.sides.matching.candidates import Match
from bndiag.sides.matching.matcher import Matcher
from bndiag.sides.matching.sketches import array_sketch, distances, inner_orientations, sketch

_MOST_ROUNDS = 5
_FIRST_STEPS, _STEPS_AHEAD = 6, 6
"""A correction is tried in the first steps after the last sound tensors, and followed for a few more."""
_NEAR_DISTANCE, _LEAST_IMPROVEMENT = 0.02, 30
"""A correction counts if it brings a value this near to a tensor, and this many times nearer than any was."""
_FEWEST_ELEMENTS = 8

Diagnose = Callable[[Sequence[Anchor], Sequence[Explanation], bool], Diagnosis]
"""It takes the anchors, further known explanations, and whether to be hasty."""


@dataclass(frozen=True)
class Dumped:
    """The other side's tensors for one batch. The `fixed` pairs are the user's, and those of the outputs."""

    arrays: Mapping[str, Array]
    channels_last: Mapping[str, bool]
    text_errors: Mapping[str, float]
    fixed: Sequence[Match]

    def anchors(self, replay: Replay, matches: Sequence[Match]) -> list[Anchor]:
        fitting = (match for match in matches if match.key in self.arrays and match.value in replay.shapes)
        fitting = (match for match in fitting if self.arrays[match.key].size == np.prod(replay.shapes[match.value]))
        anchors = (
            Anchor.of(replay, match, self.arrays[match.key], self.text_errors.get(match.key, 0.0)) for match in fitting
        )
        return sorted(anchors, key=lambda anchor: replay.position(anchor.value))


def best_diagnosis(
    replay: Replay, dumped: Dumped, anchors: Sequence[Anchor], diagnose: Diagnose
) -> tuple[Sequence[Anchor], Diagnosis]:
    """Alternates pairing and diagnosis. Only the anchors carry over, so each diagnosis finds its causes anew."""
    if len(dumped.arrays) == len(dumped.fixed):
        return anchors, diagnose(anchors, (), False)
    rounds = _Rounds(replay, dumped, diagnose, anchors)
    anchors, diagnosis = rounds.improved(anchors, diagnose(anchors, (), True), hasty=True)
    if not diagnosis.doubted:
        return rounds.without_feigned_shifts(anchors, diagnosis)
    thorough = diagnose(anchors, [explanation for explanation in diagnosis.explanations if explanation.reshapes], False)
    if [explanation.cause for explanation in thorough.explanations] == [old.cause for old in diagnosis.explanations]:
        return anchors, thorough
    return rounds.improved(anchors, thorough, hasty=False)


class _Rounds:
    def __init__(self, replay: Replay, dumped: Dumped, diagnose: Diagnose, anchors: Sequence[Anchor]) -> None:
        self._replay, self._dumped, self._diagnose = replay, dumped, diagnose
        self._hints: dict[Hashable, Correction] = {}
        self._seen = [_pairs(anchors)]

    def improved(
        self, anchors: Sequence[Anchor], diagnosis: Diagnosis, hasty: bool
    ) -> tuple[Sequence[Anchor], Diagnosis]:
        best = anchors, diagnosis
        with suppress(Unsupported):  # A later step may not take a new shape.
            for _ in range(_MOST_ROUNDS if hasty else 1):
                if not _is_in_doubt(self._replay, self._dumped, anchors, diagnosis):
                    break
                anchors, diagnosis = self._with_one_moved(anchors, diagnosis, hasty)
                best = min((anchors, diagnosis), best, key=lambda pair: _badness(*pair))
                pairings = self._pairings(anchors, diagnosis)
                if not (anchors := next((new for new in pairings if new and _pairs(new) not in self._seen), [])):
                    break
                self._seen.append(_pairs(anchors))
                reshaping = [Explanation.of([hint], None) for hint in self._hints.values() if hint.reshapes]
                diagnosis = self._diagnose(anchors, reshaping, hasty)
                best = min((anchors, diagnosis), best, key=lambda pair: _badness(*pair))
        return best

    def without_feigned_shifts(
        self, anchors: Sequence[Anchor], diagnosis: Diagnosis
    ) -> tuple[Sequence[Anchor], Diagnosis]:
        """Behind a fault, a tensor can pair with the value before a small bias, which then looks like a shift."""
        taken, moves = {anchor.value for anchor in anchors}, dict[str, str]()
        for anchor in (anchor for anchor in diagnosis.scaled if anchor.match not in self._dumped.fixed):
            if self._replay.producers[anchor.value].name not in self._replay.part_of:
                free = (value for value in _across_scalings(self._replay, anchor.value) if value not in taken)
                moves.update(zip([anchor.value], free, strict=False))
        if not moves or any(explanation.reshapes for explanation in diagnosis.explanations):
            return anchors, diagnosis
        matches = [anchor.match._replace(value=moves.get(anchor.value, anchor.value)) for anchor in anchors]
        moved = self._dumped.anchors(self._replay, matches)
        other = self._diagnose(moved, (), True)
        is_better = len(other.scaled) < len(diagnosis.scaled) and _badness(moved, other) <= _badness(anchors, diagnosis)
        return (moved, other) if is_better else (anchors, diagnosis)

    def _with_one_moved(
        self, anchors: Sequence[Anchor], diagnosis: Diagnosis, hasty: bool
    ) -> tuple[Sequence[Anchor], Diagnosis]:
        """A gain and a shift make a tensor fit on either side of a step that only scales and shifts."""
        best, reshaping = (anchors, diagnosis), [known for known in diagnosis.explanations if known.reshapes]
        for vague in diagnosis.scaled[:1] if diagnosis.failed else ():
            matches = [anchor.match for anchor in anchors if anchor is not vague]
            for value in _across_scalings(self._replay, vague.value):
                moved = self._dumped.anchors(self._replay, [*matches, vague.match._replace(value=value)])
                is_free = vague.match not in self._dumped.fixed and all(match.value != value for match in matches)
                if is_free and not reshaping and _pairs(moved) not in self._seen:
                    self._seen.append(_pairs(moved))
                    best = min(best, (moved, self._diagnose(moved, (), hasty)), key=lambda pair: _badness(*pair))
        return best

    def _pairings(self, anchors: Sequence[Anchor], diagnosis: Diagnosis) -> Iterator[Sequence[Anchor]]:
        """Yields other sets of anchors: those of the corrected model, and then these without a doubtful one.

        A tensor that the model lacks, such as one before a folded norm, fails and makes the next one fail too.
        """
        yield from (_paired(replay, self._dumped) for replay in self._corrected(anchors, diagnosis))
        for doubtful in [*diagnosis.doubted[:-1][:1], *diagnosis.bent[:1]]:
            is_of_norm = self._replay.producers[doubtful.value].name in self._replay.in_norms
            fits_a_layer = is_of_norm and doubtful not in diagnosis.failed
            if not (doubtful.match in self._dumped.fixed or doubtful is anchors[-1] or fits_a_layer):
                yield [anchor for anchor in anchors if anchor is not doubtful]

    def _corrected(self, anchors: Sequence[Anchor], diagnosis: Diagnosis) -> Iterator[Replay]:
        """Yields the model with its known faults corrected, both without and with those that a wrong pair can mimic."""
        found = {correction.slot: correction for correction in all_corrections(diagnosis.explanations)}
        self._hints = {slot: fix for slot, fix in found.items() if not fix.may_be_mispaired} | self._hints
        edits = all_edits(diagnosis.explanations)
        with_all = self._replay.changed(rewrites_of([*(found | self._hints).values()]), edits)
        self._hints |= {hint.slot: hint for hint in _next_correction(with_all, self._dumped, anchors, diagnosis)}
        firm, every = tuple(self._hints.values()), tuple((found | self._hints).values())
        for corrections, with_edits in dict.fromkeys(product((firm, every), (bool(edits), False))):
            if corrections or with_edits:
                yield self._replay.changed(rewrites_of(corrections), edits if with_edits else None)


def _across_scalings(replay: Replay, value: str) -> Iterator[str]:
    """Yields the neighbouring values of the same shape that only a layer or a constant scaling separates from it."""
    for step in (*replay.readers.get(value, ()), replay.producers[value]):
        site = next((site for site in replay.sites.values() if step.name in site.steps and not site.folded), None)
        data = [name for name in step.inputs if name in replay.shapes]
        if site or (step.plain_op in SCALING_OPS and len(data) == 1):
            ends = (site.input, site.output) if site else (data[0], step.outputs[0])
            yield from (end for end in ends if end != value and replay.shapes.get(end) == replay.shapes[value])


def _is_in_doubt(replay: Replay, dumped: Dumped, anchors: Sequence[Anchor], diagnosis: Diagnosis) -> bool:
    keys, values = {anchor.match.key for anchor in anchors}, {anchor.value for anchor in anchors}
    unpaired = {array.size for key, array in dumped.arrays.items() if key not in keys}
    could_pair = any(math.prod(shape) in unpaired for value, shape in replay.shapes.items() if value not in values)
    outputs = replay.shapes.keys() & replay.program.outputs.values()
    ends_early = bool(unpaired) and outputs.isdisjoint(values)
    corrections = all_corrections(diagnosis.explanations)
    may_change = any(correction.may_be_mispaired or could_pair for correction in corrections)
    return bool(diagnosis.doubted or (diagnosis.failed and diagnosis.scaled)) or may_change or ends_early


def _pairs(anchors: Sequence[Anchor]) -> set[tuple[str, str, str]]:
    return {(anchor.match.key, anchor.value, anchor.match.orientation) for anchor in anchors}


def _badness(anchors: Sequence[Anchor], diagnosis: Diagnosis) -> tuple[int, float]:
    """Ranks diagnoses: known causes, then gains and shifts, then failures. Within each, more anchors are better."""
    vague = sum(anchor not in diagnosis.failed for anchor in diagnosis.doubted)
    if diagnosis.failed:
        return 2, 2 * len(diagnosis.failed) + vague / 2 - len(anchors)
    if vague:
        return 1, 2 * vague - len(anchors)
    return 0, sum(correction.may_be_mispaired for correction in all_corrections(diagnosis.explanations)) - len(anchors)


def _paired(replay: Replay, dumped: Dumped) -> list[Anchor]:
    sketches: dict[str, Array] = {}
    shapes: dict[str, tuple[int, ...]] = {}

    def observe(name: str, value: Tensor) -> None:
        if name in replay.shapes:
            sketches[name], shapes[name] = sketch(value), tuple(value.shape)

    replay.run(observe=observe)
    replay = replay.with_shapes(shapes)
    matcher = Matcher(replay, sketches, dumped.arrays, dumped.channels_last, dumped.text_errors)
    matcher.settle([anchor.match for anchor in dumped.anchors(replay, dumped.fixed)])
    matcher.match()
    return dumped.anchors(replay, list(matcher.matches.values()))


def _next_correction(
    replay: Replay, dumped: Dumped, anchors: Sequence[Anchor], diagnosis: Diagnosis
) -> list[Correction]:
    """Looks among the first faulty steps for a correction that makes a value equal a tensor without a sound pair."""
    ends = [anchor.value for anchor in diagnosis.failed[:1]] or list(replay.program.outputs.values())
    last = replay.position(ends[0]) if diagnosis.failed else len(replay.steps)
    sound = {anchor.value: anchor for anchor in anchors if replay.position(anchor.value) < last}
    keys = dumped.arrays.keys() - {anchor.match.key for anchor in sound.values()}
    arrays = {key: array for key, array in dumped.arrays.items() if key in keys and array.size >= _FEWEST_ELEMENTS}
    segment = [step for step in replay.upstream(ends, sound) if not step.given]
    if not arrays or not segment or (len(arrays) == 1 and diagnosis.failed):  # That one was searched for.
        return []
    forced = {name: anchor.target for name, anchor in sound.items()}
    onward = downstream(replay.steps, [step.name for step in segment], sound)
    first = [step for step in segment if step.role != "view"][:_FIRST_STEPS]
    needed = replay.upstream((name for step in onward for name in step.outputs), sound)
    known = {name: widen(forced[name]) for step in needed for name in step.inputs if name in forced}
    values = replay.run({name for step in needed for name in (*step.inputs, *step.outputs)}, steps=needed, known=known)
    sketched = _Sketched(arrays)
    nearest = sketched.nearest(
        {name: values[name] for step in onward for name in step.outputs if name in replay.shapes}
    )
    best: tuple[float, list[Correction]] = _NEAR_DISTANCE, []
    for correction, steps in _candidates(replay, segment, first, onward, values):
        results: dict[str, Tensor] = {}
        try:
            replay.changed(correction.rewrites).run(steps=steps, known=values, observe=results.__setitem__)
        except (Unsupported, LookupError, RuntimeError):  # A later step cannot take what has changed.
            continue
        found = sketched.nearest(results)
        gains = [far for key, far in found.items() if _LEAST_IMPROVEMENT * far < nearest.get(key, np.inf)]
        if 2 * min(gains, default=np.inf) < best[0]:
            best = min(gains), [correction]
    return best[1]


def _candidates(
    replay: Replay, segment: Sequence[Step], first: Sequence[Step], onward: Sequence[Step], values: Mapping[str, Tensor]
) -> Iterator[tuple[Correction, list[Step]]]:
    """Yields each correction with the steps to run for it. One that changes a shape may show in any later step."""
    limit = replay.order[first[-1].name] if first else 0
    for correction in corrections_at(Place(replay, step, values) for step in segment):
        starts, reshapes = [rewrite.step for rewrite in correction.rewrites], correction.reshapes
        if not correction.must_fit and (reshapes or replay.order[starts[0]] <= limit):
            steps = downstream(onward, starts)
            yield correction, steps if reshapes and correction.common else steps[: len(starts) + _STEPS_AHEAD]


class _Sketched:
    """Arrays, with their sketches for each shape that is asked for."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays, self._by_shape = arrays, dict[tuple[int, ...], tuple[list[str], Array]]()

    def nearest(self, values: Mapping[str, Tensor]) -> dict[str, float]:
        """Returns each array's distance from the nearest value of its shape, if there is one."""
        groups, found = defaultdict(list), dict[str, float]()
        for value in (value for value in values.values() if value.numel() >= _FEWEST_ELEMENTS):
            groups[tuple(value.shape)].append(value)
        for shape, group in groups.items():
            keys, theirs = self._as(shape)
            least = distances(theirs, np.stack([*map(sketch, group)])).min(1).tolist() if keys else []
            for key, far in zip(keys, least, strict=True):
                found[key] = min(found.get(key, np.inf), far)
        return found

    def _as(self, shape: tuple[int, ...]) -> tuple[list[str], Array]:
        if shape not in self._by_shape:
            readings = [(key, how) for key, array in self._arrays.items() for how in inner_orientations(array, shape)]
            sketches = np.array([array_sketch(self._arrays[key], shape, how) for key, how in readings])
            self._by_shape[shape] = [key for key, _ in readings], sketches
        return self._by_shape[shape]
