"""Matching the other side's tensors to the model's, and finding the causes of what differs."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from bndiag.explain.causes import folded_training
from bndiag.explain.coverage import with_pairs
from bndiag.explain.knowledge import Knowledge
from bndiag.explain.outcome import Outcome, weigh
from bndiag.explain.search.amended import AmendedProgram
from bndiag.explain.search.anchors import Anchor
from bndiag.explain.search.diagnosis import Diagnosis
from bndiag.explain.search.explanation import Explanation, all_edits, all_rewrites
from bndiag.explain.search.other_inputs import OF_THE_SAMPLES, OtherInputs
from bndiag.explain.search.rematching import Dumped, best_diagnosis
from bndiag.explain.search.swapped_inputs import swapped_inputs
from bndiag.explain.search.unmatched import without_the_folded_away, without_the_inner, without_the_statistics
from bndiag.explain.weights.differences import confirmed_departures
from bndiag.graph.steps import downstream
from bndiag.judge.alignment import Alignment
from bndiag.judge.pairing import repeats
from bndiag.judge.side_check import SideCheck, WorstBatch, last_before
from bndiag.measures.drift import wanted_outputs
from bndiag.numerics.formats import Array, is_float
from bndiag.options.settings import DEFAULT_TOLERANCES, Settings
from bndiag.records import Skipped
from bndiag.rules.evidence import SPENT_BUDGET, Difference
from bndiag.runtimes.rewritten import run_chain
from bndiag.sides.matching.candidates import Match
from bndiag.sides.matching.matcher import Matcher
from bndiag.sides.matching.reading import activations, best_reading, imposed_pairs, replay_with_sketches
from bndiag.support.wording import count, some

_LEAST_WORK, _LEAST_RUNS = 2e9, 80
"""The default budget is so many elements, or so many runs of the model if that is more."""
_SAID_FIRST = (*OF_THE_SAMPLES, folded_training.CAUSE)
"""These causes put all other differences in doubt, so they are reported first."""


class Explainer:
    """Explains the worst batch of a `check`. It matches the tensors with the outputs as the verdict has paired them."""

    def __init__(self, check: SideCheck, worst: WorstBatch, settings: Settings) -> None:
        self._dump, self._role, batch = check.side.dump, check.role, worst.batch
        self._settings = settings
        reading = worst.reading or best_reading(check.side, batch, worst.tensors, settings.pairs)
        found = check.alignment
        program, actual, given = batch.program, batch.actual, worst.tensors.inner
        if found.endings:
            program = AmendedProgram(program, found.endings)
            actual = program.completed(actual)
        wanted = wanted_outputs(program, settings.outputs)
        arrays = activations(given, program, worst.tensors.outputs or (), settings.pairs)
        arrays = {key: array for key, array in arrays.items() if key not in found.set_aside}
        matcher, replay = reading.matcher, reading.replay
        settled = [
            match
            for match in _output_matches(found, wanted, given)
            if match.value in replay.shapes or match.value not in batch.actual
        ]
        agreed = all(
            match.key in matcher.matches and matcher.matches[match.key].value == match.value for match in settled
        )
        if found.endings or found.set_aside or not agreed:
            replay, sketches = replay_with_sketches(program, actual)
            earlier = matcher.matches
            matcher = Matcher(replay, sketches, arrays, self._dump.channels_last, self._dump.text_errors)
            matcher.settle([match for match in settled if match.value in replay.shapes])
            matcher.impose(
                {key: name for key, name in imposed_pairs(given, settings.pairs).items() if key in matcher.unmatched}
            )
            live = {name for step in replay.upstream(wanted.values()) for name in step.outputs}
            matcher.settle(
                [match for match in earlier.values() if match.value in live and match.by in ("name", "value")]
            )
            matcher.match()
        self.matches, self.unmatched, self._unwritten = dict(matcher.matches), matcher.unmatched, matcher.unwritten
        self._broken = [
            key for key in self.unmatched if not (np.isfinite(arrays[key]) | np.isneginf(arrays[key])).all()
        ]
        unfit = (pair.key for pair in found.pairs.values() if pair.orientation is None and pair.key in found.set_aside)
        self._misshapen = [key for key in unfit if key in given and is_float(given[key])]
        known = {*self.matches, *self.unmatched}
        self._keys = [key for key in arrays if key in known and is_float(arrays[key])]
        self._keys += self._misshapen
        fixed = [match for match in self.matches.values() if match.by == "option" or match.value in wanted.values()]
        kept = {key: given[key] for key in self._keys}
        self._dumped = Dumped(kept, self._dump.channels_last, self._dump.text_errors, fixed)
        self._replay, self._given, self._outputs = replay, given, list(wanted.values())
        self._anchors: Sequence[Anchor] = self._dumped.anchors(replay, list(self.matches.values()))

    @property
    def _ends(self) -> list[Anchor]:
        """Effects are measured at these anchors, which are the last before each output."""
        anchors, program = {anchor.value: anchor for anchor in self._anchors}, self._replay.program
        last = dict.fromkeys(value for output in self._outputs for value in last_before(program, output, anchors))
        return [anchors[value] for value in last] or list(self._anchors[-1:])

    def explain(self, outcome: Outcome, knowledge: Knowledge) -> Outcome:
        """Returns the outcome with the causes of its drift added."""
        assert outcome.verdict.run is not None
        tolerance, ends = outcome.verdict.run.tolerance, self._ends
        differs = outcome.verdict.drift is not None and outcome.verdict.drift.differs(tolerance)
        if differs and (swapped := swapped_inputs(self._replay, ends, tolerance)):
            differences, exact_drift, corrected = weigh(self._replay, ends, [swapped], self._role)
            return replace(outcome, differences=differences, exact_drift=exact_drift, corrected_drift=corrected)
        budget = self._replay.budget
        budget.left = (
            math.inf
            if self._settings.thorough
            else max(_LEAST_WORK, _LEAST_RUNS * self._replay.work_of(self._replay.steps))
        )
        diagnosis, skipped = self._diagnose(knowledge)
        if budget.has_run_out and diagnosis.failed:
            skipped.append(SPENT_BUDGET)
        replay, skipped = self._replay, [*outcome.skipped, *self._skipped(), *skipped]
        if not self._anchors:
            return replace(outcome, skipped=skipped)
        found = folded_training.joined(diagnosis.explanations, replay) if knowledge.is_saved else diagnosis.explanations
        explanations = [*found, *diagnosis.unexplained]
        differences, exact_drift, corrected = weigh(replay, self._ends, explanations, self._role)
        kept = [known for known in outcome.differences if not self._is_a_consequence(known, diagnosis)]
        outcome = replace(outcome, differences=kept)
        if (narrow := diagnosis.rounding) and (narrow != "text" or corrected > tolerance):
            rounding = Difference("rounding-noise", narrow, side=self._role, residual=diagnosis.rounding_size)
            if corrected <= DEFAULT_TOLERANCES.get(narrow, DEFAULT_TOLERANCES["fp16"]) or diagnosis.unexplained:
                differences.append(rounding)
        if self._broken and not (differences or self._unwritten):
            how = f"{some(self._broken, 2)} holds NaN or Inf, and matches no tensor of the model"
            differences.append(Difference(rule="unexplained-drift", cause="non-finite", side=self._role, how=how))
        if outcome.differences:  # The shares would be of the drift with the last steps corrected.
            differences = [replace(difference, share=None) for difference in differences]
        assert outcome.correspondence is not None
        paired = list(self.matches.values())
        comparison = with_pairs(outcome.comparison, replay, paired, self._anchors, diagnosis.residuals)
        matches = [anchor.match for anchor in self._anchors if anchor.value in diagnosis.residuals]
        return replace(
            outcome,
            correspondence=replace(
                outcome.correspondence, matches=matches, rounding=diagnosis.rounding, precisions=knowledge.precisions
            ),
            comparison=replace(comparison, unmatched=tuple(self.unmatched)),
            differences=sorted(
                [*self._garbage(), *outcome.differences, *differences],
                key=lambda difference: difference.cause not in _SAID_FIRST,
            ),
            exact_drift=exact_drift,
            corrected_drift=corrected,
            residuals={replay.part(value): size for value, size in diagnosis.residuals.items()},
            skipped=[*replay.skipped, *skipped],
        )

    def _is_a_consequence(self, difference: Difference, diagnosis: Diagnosis) -> bool:
        """Whether a difference in the kind of the outputs is gone once the earlier steps are corrected."""
        rewrites = all_rewrites(diagnosis.explanations)
        if diagnosis.failed or not rewrites:
            return False
        if difference.cause == "shape" and any(rewrite.reshapes for rewrite in rewrites):
            reached = [self._given[anchor.match.key] for anchor in self._ends]
            return all(repeats(self._given[key], reached) for key in self._misshapen)
        if difference.cause != "last-step-missing" or not difference.rewrites:
            return False
        replay, added = self._replay.changed(rewrites, all_edits(diagnosis.explanations)), difference.rewrites[-1]
        value = replay.step(added.step).outputs[0]
        result = replay.run([value])[value]
        return torch.allclose(run_chain(added.after, result), result)

    def _skipped(self) -> Iterator[Skipped]:
        if self.unmatched:
            what = f"{count(len(self.unmatched), 'tensor')} of {self._dump.path} ({some(self.unmatched, 2)})"
            yield Skipped(what, "nothing in the model matches; pair one with --map if it should", "unmatched")

    def _diagnose(self, knowledge: Knowledge) -> tuple[Diagnosis, list[Skipped]]:
        """Diagnoses the batch, and updates the pairs to those that the causes have shown to be right."""
        replay, precisions = self._replay, knowledge.precisions
        known = knowledge.known_differences(replay.program.layers)
        garbage = [replay.producers[pair.value].name for pair in self._anchors if pair.match.key in self._unwritten]
        if garbage:
            spoilt = {step.name for step in downstream(replay.steps, garbage)}
            sound = [anchor for anchor in self._anchors if replay.producers[anchor.value].name not in spoilt]
            later = len(self._anchors) - len(sound) - len(garbage)
            skipped = Skipped(
                f"the causes in {count(later, 'later tensor')}", "they follow unwritten memory", "explanation"
            )
            return Diagnosis(replay, sound, precisions, known), [skipped] if later else []
        other_inputs = OtherInputs(replay, self._given, self._anchors)
        known, hopeless = [*other_inputs.explanations, *known], set[Hashable]()
        known += confirmed_departures(replay, self._anchors, known, named=True)
        for judges in (self._anchors, self._ends):  # A wrong fold can mislead the pairing of the inner tensors.
            known += confirmed_departures(replay, judges, known, named=False)

        def diagnose(anchors: Sequence[Anchor], more: Sequence[Explanation], hasty: bool) -> Diagnosis:
            return Diagnosis(replay, anchors, precisions, [*known, *more], hopeless, hasty, self._settings.progress)

        anchors, diagnosis = best_diagnosis(replay, self._dumped, self._anchors, diagnose)
        if anchors is not self._anchors:
            self.matches = {anchor.match.key: anchor.match for anchor in anchors}
            self.unmatched = [key for key in self._keys if key not in (*self.matches, *self._misshapen)]
        arrays = [self._given[anchor.match.key] for anchor in anchors]
        unmatched = (key for key in self.unmatched if key in self._given and key not in other_inputs.keys)
        self.unmatched = [key for key in unmatched if not repeats(self._given[key], arrays)]
        self.unmatched = without_the_inner(self.unmatched, replay)
        self.unmatched = without_the_statistics(self.unmatched, self._given, replay)
        self.unmatched = without_the_folded_away(self.unmatched, self._given, replay, anchors)
        self._anchors = anchors
        return diagnosis, []

    def _garbage(self) -> Iterator[Difference]:
        for key, (pattern, value, elements) in self._unwritten.items():
            yield Difference(
                rule="uninitialized-memory",
                cause=pattern,
                side=self._role,
                parts=(self._replay.part(self.matches[key].value),) if key in self.matches else (),
                how=f"{key} holds {value:.6g} in {count(elements, 'element')}",
            )


def _output_matches(found: Alignment, wanted: Mapping[str, str], arrays: Mapping[str, Array]) -> Iterator[Match]:
    for label, pair in found.pairs.items():
        how = found.endings[label].orientation if label in found.endings else pair.orientation
        if how and pair.key not in found.set_aside and pair.key in arrays and is_float(arrays[pair.key]):
            yield Match(pair.key, wanted[label], how, by="value" if label in found.endings else pair.by)
