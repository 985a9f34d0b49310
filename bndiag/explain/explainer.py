"""Matching the other side's tensors to the model's, and finding the causes of what differs."""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from bndiag.exact.replay import Replay
from bndiag.explain.causes import folded_training
from bndiag.explain.causes.step import activation, written
from bndiag.explain.outcome import Outcome, Side, drift_at, weigh
from bndiag.explain.search.anchors import Anchor
from bndiag.explain.search.diagnosis import Diagnosis
from bndiag.explain.search.explanation import Explanation, all_edits, all_rewrites
from bndiag.explain.search.folded_away import without_the_folded_away, without_the_inner, without_the_statistics
from bndiag.explain.search.other_inputs import OTHER_INPUT, OtherInputs
from bndiag.explain.search.pairing_again import Dumped, best_diagnosis
from bndiag.explain.weights import departures
from bndiag.formats.dumps.dump import Dump
from bndiag.graph.steps import Step, downstream
from bndiag.judge.pairing import repeats
from bndiag.numerics.formats import Array, is_float
from bndiag.options.settings import DEFAULT_TOLERANCES
from bndiag.records import Comparison, Pair, Skipped
from bndiag.rules.evidence import Difference
from bndiag.runtimes.program import Program, Value
from bndiag.runtimes.rewritten import run_chain
from bndiag.sides.matching.candidates import Match
from bndiag.sides.matching.matcher import Matcher
from bndiag.sides.matching.observation import sketch
from bndiag.sides.side import Reference
from bndiag.support.wording import count, some

_TEXT_MARGIN = 8
"""The digits that an input has lost can grow this much on their way to the output."""
_INTEGER_PRODUCTS = (
    *("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul", "QGemm"),
    *("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulNBits"),
)
_SAID_FIRST = (OTHER_INPUT, folded_training.CAUSE)
"""They put all other differences in doubt."""


def replay_with_sketches(program: Program, actual: Mapping[str, Value]) -> tuple[Replay, dict[str, Array]]:
    sketches: dict[str, Array] = {}
    replay = Replay(
        program, actual, lambda name, value: sketches.update({name: sketch(value)}) if value.numel() else None
    )
    return replay, sketches


def last_before(program: Program, output: str, known: Iterable[str]) -> list[str]:
    """Those of the `known` values from which the output is computed with no other of them between."""
    known, needed, found = set(known), {output}, []
    for step in reversed(program.steps):
        if not step.given and (used := needed.intersection(step.outputs)):
            found += [name for name in step.outputs if name in used & known]
            needed.update(step.inputs if used - known else ())
    return found


@dataclass
class Paired:
    """One batch of the other side, matched to the model. Effects are measured at the anchors `ends`."""

    replay: Replay
    dumped: Dumped
    anchors: Sequence[Anchor]
    outputs: Sequence[str]
    given: Mapping[str, Array]
    """All the other side's arrays, its inputs too."""

    @property
    def ends(self) -> list[Anchor]:
        anchors, program = {each.value: each for each in self.anchors}, self.replay.program
        last = dict.fromkeys(value for output in self.outputs for value in last_before(program, output, anchors))
        return [anchors[value] for value in last] or list(self.anchors[-1:])


class Explainer:
    """Takes the pairs that `matcher` found on the first batch, and explains the worst batch."""

    def __init__(
        self, matcher: Matcher, dump: Dump, side: Side, arrays: Mapping[str, Array], misshapen: Sequence[str]
    ) -> None:
        """`misshapen` names the other side's outputs whose shape the model does not give."""
        self._dump, self._side = dump, side
        self.matches, self.unmatched, self._unwritten = dict(matcher.matches), matcher.unmatched, matcher.unwritten
        self._broken = [
            key for key in self.unmatched if not (np.isfinite(arrays[key]) | np.isneginf(arrays[key])).all()
        ]
        known = {*self.matches, *self.unmatched}
        self._keys = [key for key in arrays if key in known and is_float(arrays[key])]
        self._keys += misshapen
        self._misshapen = misshapen
        self._worst: tuple[float, Paired] | None = None

    def add(self, replay: Replay, arrays: Mapping[str, Array], outputs: Collection[str]) -> None:
        keys = [key for key in self._keys if key in arrays]
        fixed = [each for each in self.matches.values() if each.by == "option" or each.value in outputs]
        dumped = Dumped({key: arrays[key] for key in keys}, self._dump.channels_last, self._dump.text_errors, fixed)
        paired = Paired(replay, dumped, dumped.anchors(replay, list(self.matches.values())), list(outputs), arrays)
        own = replay.plain([each.value for each in paired.ends]) if self._side == "actual" else replay.actual
        drift = drift_at(paired.ends, own) if paired.anchors else 0.0
        if self._worst is None or drift > self._worst[0] or (math.isnan(drift) and not math.isnan(self._worst[0])):
            self._worst = drift, paired

    def explain(self, outcome: Outcome, reference: Reference, tolerance: float | None) -> Outcome:
        """The outcome with its causes."""
        if self._worst is None:
            return replace(outcome, skipped=[*outcome.skipped, *self._skipped()])
        paired, diagnosis, skipped = self._diagnosed(self._worst[1], reference)
        replay, skipped = paired.replay, [*outcome.skipped, *self._skipped(), *skipped]
        if not paired.anchors:
            return replace(outcome, skipped=skipped)
        found = folded_training.joined(diagnosis.explanations, replay) if reference.is_saved else diagnosis.explanations
        explanations = [*found, *diagnosis.unexplained]
        differences, exact_drift, corrected = weigh(replay, paired.ends, explanations, self._side)
        kept = [each for each in outcome.differences if not self._is_a_consequence(each, paired, diagnosis)]
        outcome = replace(outcome, differences=kept)
        tolerance = max(self.least_tolerance, DEFAULT_TOLERANCES["fp32"]) if tolerance is None else tolerance
        if (narrow := diagnosis.rounding) and (narrow != "text" or corrected > tolerance):
            rounding = Difference(
                rule="rounding-noise", cause=narrow, side=self._side, residual=diagnosis.rounding_size
            )
            if corrected <= DEFAULT_TOLERANCES.get(narrow, DEFAULT_TOLERANCES["fp16"]) or diagnosis.unexplained:
                differences.append(rounding)
        if self._broken and not (differences or self._unwritten):
            how = f"{some(self._broken, 2)} holds NaN or Inf, and matches no tensor of the model"
            differences.append(Difference(rule="unexplained-drift", cause="non-finite", side=self._side, how=how))
        if outcome.differences:  # the shares are of the drift with the last steps corrected
            differences = [replace(each, share=None) for each in differences]
        assert outcome.correspondence is not None
        matches = [anchor.match for anchor in paired.anchors if anchor.value in diagnosis.residuals]
        return replace(
            outcome,
            correspondence=replace(outcome.correspondence, matches=matches, rounding=diagnosis.rounding),
            comparison=self._comparison(paired, diagnosis.residuals, outcome.comparison),
            differences=sorted(
                [*self._garbage(replay), *outcome.differences, *differences],
                key=lambda each: each.cause not in _SAID_FIRST,
            ),
            exact_drift=exact_drift,
            corrected_drift=corrected,
            residuals={replay.part(value): each for value, each in diagnosis.residuals.items()},
            skipped=[*replay.skipped, *skipped],
        )

    def first_errors(self, number: int) -> list[float]:
        paired = self._worst[1] if self._worst else None
        return [each.residual(paired.replay.actual[each.value]) for each in paired.anchors[:number]] if paired else []

    def _is_a_consequence(self, difference: Difference, paired: Paired, diagnosis: Diagnosis) -> bool:
        """Whether a difference in the kind of the outputs is gone once the earlier steps are corrected."""
        rewrites = all_rewrites(diagnosis.explanations)
        if diagnosis.failed or not rewrites:
            return False
        if difference.cause == "shape" and any(each.reshapes for each in rewrites):
            reached = [paired.given[each.match.key] for each in paired.ends]
            return all(repeats(paired.given[key], reached) for key in self._misshapen)
        if difference.cause != "last-step-missing" or not difference.rewrites:
            return False
        replay, added = paired.replay.changed(rewrites, all_edits(diagnosis.explanations)), difference.rewrites[-1]
        value = replay.steps[replay.order[added.step]].outputs[0]
        result = replay.run([value])[value]
        return torch.allclose(run_chain(added.after, result), result)

    def _skipped(self) -> Iterator[Skipped]:
        if self.unmatched:
            what = f"{count(len(self.unmatched), 'tensor')} of {self._dump.path} ({some(self.unmatched, 2)})"
            yield Skipped(what, "nothing in the model matches; pair one with --map if it should", "unmatched")

    def _diagnosed(self, paired: Paired, reference: Reference) -> tuple[Paired, Diagnosis, list[Skipped]]:
        """With the pairs as the causes have shown them to be."""
        replay, precisions = paired.replay, reference.precisions()
        known = reference.known_differences(replay.program.layers)
        garbage = [replay.producers[each.value].name for each in paired.anchors if each.match.key in self._unwritten]
        if garbage:
            spoilt = {step.name for step in downstream(replay.steps, garbage)}
            sound = [each for each in paired.anchors if replay.producers[each.value].name not in spoilt]
            later = len(paired.anchors) - len(sound) - len(garbage)
            skipped = Skipped(
                f"the causes in {count(later, 'later tensor')}", "they follow unwritten memory", "explanation"
            )
            return paired, Diagnosis(replay, sound, precisions, known), [skipped] if later else []
        other_inputs = OtherInputs(replay, paired.given, paired.anchors)
        known, hopeless = [*other_inputs.explanations, *known], set[Hashable]()
        known += departures.confirmed(replay, paired.anchors, known, named=True)
        for judges in (paired.anchors, paired.ends):  # a wrong fold can mislead the pairing of the inner tensors
            known += departures.confirmed(replay, judges, known, named=False)

        def diagnose(anchors: Sequence[Anchor], more: Sequence[Explanation], hasty: bool) -> Diagnosis:
            return Diagnosis(replay, anchors, precisions, [*known, *more], hopeless, reference.plain_differences, hasty)

        anchors, diagnosis = best_diagnosis(replay, paired.dumped, paired.anchors, diagnose)
        if anchors is not paired.anchors:
            self.matches = {each.match.key: each.match for each in anchors}
            self.unmatched = [key for key in self._keys if key not in (*self.matches, *self._misshapen)]
        arrays = [paired.given[each.match.key] for each in anchors]
        unmatched = (key for key in self.unmatched if key in paired.given and key not in other_inputs.keys)
        self.unmatched = [key for key in unmatched if not repeats(paired.given[key], arrays)]
        self.unmatched = without_the_inner(self.unmatched, replay)
        self.unmatched = without_the_statistics(self.unmatched, paired.given, replay)
        self.unmatched = without_the_folded_away(self.unmatched, paired.given, replay, anchors)
        theirs = {each.value: found for each in anchors if (found := reference.activations.get(each.match.key))}
        diagnosis.add_unseen(activation.unlike(written.by_result(replay), theirs) if theirs else ())
        return replace(paired, anchors=anchors), diagnosis, []

    @property
    def least_tolerance(self) -> float:
        """What the dump's own digits allow. Text in any tensor counts, since the inputs may be text too."""
        anchors = self._worst[1].anchors if self._worst else []
        blurs = [each.text_error * math.sqrt(each.target.numel()) / each.size for each in anchors if each.text_error]
        narrow = any(each.target.dtype != torch.float64 for each in anchors)
        blur = min(_TEXT_MARGIN * max(blurs, default=0), DEFAULT_TOLERANCES["tf32"])
        return max(blur, DEFAULT_TOLERANCES["fp32"] * narrow)

    def _garbage(self, replay: Replay) -> Iterator[Difference]:
        for key, (pattern, value, elements) in self._unwritten.items():
            yield Difference(
                rule="uninitialized-memory",
                cause=pattern,
                side=self._side,
                parts=(replay.part(self.matches[key].value),) if key in self.matches else (),
                how=f"{key} holds {value:.6g} in {count(elements, 'element')}",
            )

    def _accumulated(self, paired: Paired) -> dict[str, float]:
        """Against the same run as the drift: the actual one for a reference, and the exact one for a suspect."""
        anchors, found = {each.value: each for each in paired.anchors}, dict[str, float]()

        def observe(name: str, value: Tensor) -> None:
            if name in anchors and value.shape == anchors[name].target.shape:
                found[name] = anchors[name].residual(value)

        if self._side == "actual":
            paired.replay.run(observe=observe)
        else:
            for name in anchors:
                observe(name, paired.replay.actual[name])
        return found

    def _comparison(self, paired: Paired, residuals: Mapping[str, float], of_outputs: Comparison) -> Comparison:
        """With the pairs of outputs that are no anchors, such as integers, at the end."""
        replay, accumulated = paired.replay, self._accumulated(paired)
        matches: list[Match] = [each for each in self.matches.values() if each.value in replay.producers]
        pairs = [
            Pair(
                other=each.key,
                model=replay.part(each.value),
                matched_by=each.by,
                transposed=each.orientation != "same",
                residual=residuals.get(each.value),
                accumulated_error=accumulated.get(each.value),
            )
            for each in sorted(matches, key=lambda each: replay.position(each.value))
        ]
        pairs += [each for each in of_outputs.pairs if each.other not in self.matches]
        coverage = _coverage(replay, [each.value for each in paired.anchors])
        return replace(of_outputs, pairs=tuple(pairs), unmatched=tuple(self.unmatched), coverage=coverage)


def kinds_of_parts(program: Program, steps: Sequence[Step]) -> dict[str, str]:
    """For the layers and products among these steps, as `Comparison.coverage` counts them."""
    layers = {step: site.layer for site in program.sites for step in site.steps}
    kinds = {each.id: "batch norms" if each.norm.stores_statistics else "other norms" for each in program.layers}
    return {
        layers.get(step.name, step.name): kinds[layers[step.name]] if step.name in layers else "products"
        for step in steps
        if step.name in layers or step.role in ("convolution", "matrix product") or step.op in _INTEGER_PRODUCTS
    }


def _coverage(replay: Replay, values: Iterable[str]) -> dict[str, tuple[int, int]]:
    """A layer or product is judged alone if no other of its kind lies between it and a matched tensor."""
    kinds = kinds_of_parts(replay.program, replay.steps)
    anchored, alone = set(values), set[str]()
    for value in anchored:
        parts = {replay.owner(step) for step in replay.upstream([value], anchored)} & kinds.keys()
        sizes = Counter(kinds[part] for part in parts)
        alone.update(part for part in parts if sizes[kinds[part]] == 1)
    judged, totals = Counter(kinds[part] for part in alone), Counter(kinds.values())
    return {kind: (judged[kind], total) for kind, total in sorted(totals.items())}
