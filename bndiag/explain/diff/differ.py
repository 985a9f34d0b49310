"""Explaining a comparison with another model, by the diff of the two."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from bndiag.cases.batches import Batch, batches
from bndiag.cases.variations import Variations
from bndiag.errors import BndiagError
from bndiag.exact.replay import Replay
from bndiag.explain.causes.step import activation, preprocessing, written
from bndiag.explain.coverage import with_pairs
from bndiag.explain.diff.faults import Faults
from bndiag.explain.diff.frozen import Frozen
from bndiag.explain.diff.landmarks import landmarks
from bndiag.explain.diff.naming import Causes, Naming
from bndiag.explain.diff.tables import in_unread_rows
from bndiag.explain.diff.trace import PairedRun
from bndiag.explain.diff.values import TheirValues, gap
from bndiag.explain.diff.walk import walk
from bndiag.explain.outcome import INT8_STEP_ERROR, Outcome, describe, weigh
from bndiag.explain.search.amended import AmendedProgram
from bndiag.explain.search.anchors import Anchor
from bndiag.explain.search.explanation import Explanation, all_corrections
from bndiag.explain.search.noise import FP32_NOISE, Precisions
from bndiag.explain.search.swapped_inputs import swapped_inputs
from bndiag.graph.model import Model
from bndiag.graph.steps import channels_to_end, channels_to_front
from bndiag.judge.side_check import SideCheck, WorstBatch, last_before
from bndiag.measures.drift import wanted_outputs
from bndiag.options.settings import DEFAULT_TOLERANCES, Settings, rounding_level
from bndiag.rules.evidence import Difference
from bndiag.rules.wording import CALLED
from bndiag.runtimes.grafted import Counterpart
from bndiag.runtimes.program import Program, is_float
from bndiag.sides.matching.candidates import Match
from bndiag.sides.matching.sketches import Orientation
from bndiag.sides.model import ModelSide

_SAME = 10 * FP32_NOISE
"""Two float32 tensors are the same within this distance, if each is one step away from the same inputs."""
_ROUNDINGS = 16
"""With narrow weights on one side, they are the same within so many of those weights' roundings."""


def _within_wholes(replay: Replay) -> set[str]:
    """The values inside a norm, an activation or an input's scaling. Each of those is compared as a whole."""
    found = {name for step in replay.steps if step.name in replay.program.inner_steps for name in step.outputs}
    found |= written.inner_values(replay) | preprocessing.inner_values(replay)
    return found.difference(replay.program.outputs.values())


def _orders(rank: int) -> dict[Orientation, tuple[int, ...] | None]:
    """How the axes of their tensor are moved for each way in which it can be laid out."""
    return {
        "same": None,
        "channels_last": channels_to_front(rank),
        "channels_first": channels_to_end(rank),
    }


class Differ:
    """Explains the worst batch of a `check`, whose other side has run it whole. The outputs are the verdict's pairs."""

    def __init__(
        self,
        model: Model,
        check: SideCheck,
        worst: WorstBatch,
        settings: Settings,
        precisions: Precisions,
        is_quantized: bool,
    ) -> None:
        exact, program, actual = worst.tensors.exact, worst.batch.program, worst.batch.actual
        assert exact.replay is not None
        self._worst, self._model, self._has_run = worst, model, bool(actual)
        if worst.given and not actual:  # Its steps are those of the run on the given inputs.
            program, actual = worst.given.batch.program, worst.given.batch.actual
        if check.alignment.endings:
            program = AmendedProgram(program, check.alignment.endings)
            actual = program.completed(actual)
        self._check, self._precisions, self._replay = check, precisions, Replay(program, actual)
        self._replay.program = worst.batch.program if not self._has_run else program
        self._is_quantized = is_quantized
        self._keys = {value: key for key, value in exact.values.items()}
        narrow = precisions.weights
        tolerance = INT8_STEP_ERROR if is_quantized else _ROUNDINGS * narrow.unit_roundoff if narrow else _SAME
        self._level = INT8_STEP_ERROR if is_quantized else rounding_level(narrow.name if narrow else "fp32")
        tensors = {**exact.replay.program.inputs, **exact.replay.actual}
        self._theirs = TheirValues(exact.replay, tensors, _within_wholes(exact.replay), tolerance)
        self._outputs = list(wanted_outputs(program, settings.outputs).values())
        self._targets = dict(self._paired({**exact.values, **exact.replay.program.outputs}, settings))

    def _paired(self, values: Mapping[str, str], settings: Settings) -> Iterator[tuple[str, Counterpart]]:
        """The outputs, and the tensors that the user has paired. `values` has their value for each of their names."""
        replay, found = self._replay, self._check.alignment
        wanted = wanted_outputs(replay.program, settings.outputs)
        pairs: list[tuple[str | None, str, Orientation | None]]
        pairs = [(replay.program.value_named(name), key, None) for key, name in settings.pairs.items() if name]
        for label, pair in found.pairs.items():
            ending = found.endings.get(label)
            if not (ending and pair.key in found.set_aside):
                pairs.append((wanted[label], pair.key, ending.orientation if ending else pair.orientation))
        for value, key, orientation in pairs:
            like = replay.actual.get(value or "")
            if value in replay.producers and key in values and like is not None and not isinstance(like, list):
                options = list(self._theirs.counterparts(values[key], like, any_size=True))[:1]
                order = _orders(like.ndim)[orientation or "same"]
                moved = [replace(option, order=order, own_shape=None) for option in options if order]
                moved = [
                    option for option in moved if len(option.shape) == like.ndim and option.permuted_shape == like.shape
                ]
                yield from ((str(value), counterpart) for counterpart in moved or options)

    def explain(self, outcome: Outcome) -> Outcome:
        """Returns the outcome with the causes of its drift added."""
        replay, theirs, role = self._replay, self._theirs, self._check.role
        if not self._has_run:
            return self._where_it_fails(outcome)
        plain = replay.plain(self._targets.keys())
        drift = max((gap(plain[value], theirs.laid_out(to)) for value, to in self._targets.items()), default=1.0)
        is_lost = drift > (FP32_NOISE if theirs.tolerance == _SAME else self._level)
        ends = [self._anchor(value, counterpart) for value, counterpart in self._targets.items()]
        swapped = swapped_inputs(replay, ends, self._level) if drift > self._level else None
        marks = landmarks(replay, theirs.replay) if is_lost and not swapped else {}
        barred = [name for name, landmark in marks.items() if landmark.has_anothers_weight]
        trace = PairedRun(replay, theirs, _within_wholes(replay), barred, keeps_shapes=self._worst.given is not None)
        walk(trace, marks, {} if swapped else self._targets)
        frozen = Frozen(replay, theirs.replay, self._contrast, self._worst.variation if self._worst.given else None)
        causes = Naming(trace, marks, self._precisions, drift > self._level, frozen).causes()
        causes.known += [*filter(None, [swapped]), *self._unseen(trace, causes.known)]
        other = CALLED[role]
        explanations = Faults(trace, marks, other).explanations(causes)
        matches = list(self._matches(trace))
        anchors = {
            match.value: Anchor.at(replay, match, theirs.laid_out(counterpart)) for match, counterpart in matches
        }
        before = (
            value for output in self._outputs if output in replay.producers for value in self._last(output, anchors)
        )
        ends += [anchors[value] for value in dict.fromkeys(before) if value not in self._targets]
        if not ends:
            return replace(outcome, skipped=[*replay.skipped, *outcome.skipped])
        differences, exact_drift, corrected = weigh(replay, ends, explanations, role)
        differences = [replace(difference, doubt="") for difference in differences]  # Their graph has settled it.
        kept = [known for known in outcome.differences if not self._is_a_consequence(known, explanations, corrected)]
        narrow = self._precisions.weights
        rounding = narrow.name if narrow and len(causes.rounding) else None
        if rounding and corrected <= DEFAULT_TOLERANCES[rounding]:
            size = statistics.median(causes.rounding)
            differences.append(Difference("rounding-noise", rounding, side=role, residual=size))
        if self._is_quantized:  # These become one finding on the quantisation.
            differences += [
                Difference("unexplained-drift", "unexplained", side=role, residual=x) for x in causes.slight
            ]
        if self._worst.given is None and not swapped and (model := self._check.side.model):
            differences += [describe(fault, role, None) for fault in in_unread_rows(trace, model, other)]
        if kept:  # The shares would be of the drift with the last steps corrected.
            differences = [replace(difference, share=None) for difference in differences]
        residuals = {value: trace.gaps[value] for value in anchors}
        paired = [match for match, _ in matches]
        assert outcome.correspondence is not None
        return replace(
            outcome,
            correspondence=replace(
                outcome.correspondence, matches=paired, rounding=rounding, precisions=self._precisions
            ),
            comparison=with_pairs(outcome.comparison, replay, paired, list(anchors.values()), residuals),
            differences=[*kept, *differences],
            exact_drift=exact_drift,
            corrected_drift=corrected,
            residuals={replay.part(value): size for value, size in residuals.items()},
            skipped=[*replay.skipped, *outcome.skipped],
        )

    def _where_it_fails(self, outcome: Outcome) -> Outcome:
        """The model has run at another size, so each step that does not give the other side's tensor holds that one."""
        marks, role = landmarks(self._replay, self._theirs.replay), self._check.role
        trace = PairedRun(self._replay, self._theirs, _within_wholes(self._replay), keeps_shapes=True)
        walk(trace, marks, self._targets)
        regions = [region for region in trace.regions.values() if region.is_cut]
        causes = Causes(other_steps=[(region, math.inf) for region in regions], frozen=dict.fromkeys(regions, "size"))
        found = [describe(fault, role, None) for fault in Faults(trace, marks, "").explanations(causes)]
        return replace(outcome, differences=found)

    def _contrast(self) -> Program | None:
        """The other side's recorded run on the given inputs, if these are derived; or else on some of another size."""
        side, batch = self._check.side, self._worst.batch
        if self._worst.given:
            return next((run.program for run in self._worst.given.tensors.runs or ()), None)
        for variation in Variations(batch.program, self._model.inputs).resized():
            with suppress(BndiagError):
                other = Batch(variation.in_place_of(batch.program), {}, 0, 1, 1)
                return next(batches(side.start(other)[0])).program if isinstance(side, ModelSide) else None
        return None

    def _anchor(self, value: str, counterpart: Counterpart) -> Anchor:
        match = Match(self._keys.get(counterpart.name, counterpart.name), value, "same")
        return Anchor.at(self._replay, match, self._theirs.laid_out(counterpart))

    def _last(self, output: str, anchors: Mapping[str, Anchor]) -> list[str]:
        """Labels say little of an effect, so it is measured at the last real numbers before them too."""
        has_numbers = output in self._targets and is_float(self._replay.actual[output])
        return [] if has_numbers else last_before(self._replay.program, output, anchors)

    def _matches(self, trace: PairedRun) -> Iterator[tuple[Match, Counterpart]]:
        """The anchors that have a name on the other side. A view stands back for the step that computes it."""
        replay, found = self._replay, dict[str, tuple[Match, Counterpart]]()
        by = {pair.key: pair.by for pair in self._check.alignment.pairs.values()}
        for value in sorted(trace.anchors.keys() & replay.shapes.keys(), key=replay.position):
            ways = {order: name for name, order in _orders(len(replay.shapes[value])).items() if name != "same"}
            for counterpart in trace.anchors[value]:
                key, how = (
                    self._keys.get(counterpart.name),
                    ways.get(counterpart.order) if counterpart.order else "same",
                )
                if key and how and (key not in found or value in self._outputs):
                    found[key] = Match(key, value, how, by=by.get(key, "value")), counterpart
                    if value not in self._outputs:
                        break
        return iter(found.values())

    def _unseen(self, trace: PairedRun, explanations: Sequence[Explanation]) -> Iterator[Explanation]:
        """Activations that differ, although not on these inputs, as ReLU and ReLU6 may."""
        own, other = written.by_result(self._replay), written.by_result(self._theirs.replay)
        agreeing = (value for value in own if value in trace.anchors and trace.gaps[value] <= FP32_NOISE)
        options = {value: [other[x.name] for x in trace.anchors[value] if x.name in other] for value in agreeing}
        theirs = {value: found[0].activation for value, found in options.items() if len(found) == 1}
        taken = {correction.slot for correction in all_corrections(explanations)}
        unlike = (correction for correction in activation.unlike(own, theirs) if correction.slot not in taken)
        return (replace(Explanation.of([correction], None), unseen=1) for correction in unlike)

    def _is_a_consequence(self, known: Difference, explanations: Sequence[Explanation], corrected: float) -> bool:
        """Whether an output has its other shape only because of earlier steps."""
        reshapes = any(explanation.grafts or explanation.reshapes for explanation in explanations)
        is_paired = len(self._targets) >= len(self._check.alignment.pairs)
        return known.cause == "shape" and reshapes and is_paired and corrected <= self._level
