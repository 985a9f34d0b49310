"""Matching the other side's tensors to the model's, and finding the causes of what differs."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from bndiag.comparison.matching.anchors import Anchor
from bndiag.comparison.matching.candidates import Match
from bndiag.comparison.matching.matcher import Matcher, sketch
from bndiag.comparison.outcome import Outcome, Side, drift_at, weigh
from bndiag.comparison.search.diagnosis import Diagnosis
from bndiag.comparison.search.explanation import Explanation
from bndiag.comparison.search.noise import Precisions
from bndiag.comparison.search.replay import Replay
from bndiag.formats.dumps.dump import Dump
from bndiag.graph.steps import downstream
from bndiag.numerics.formats import Array
from bndiag.options.settings import DEFAULT_TOLERANCES
from bndiag.records import Comparison, Pair, Skipped
from bndiag.rules.evidence import Difference
from bndiag.runtimes.program import Program, Value
from bndiag.support.wording import count, some

_TEXT_MARGIN = 8
"""The digits that an input has lost can grow this much on their way to the output."""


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
    anchors: list[Anchor]
    ends: list[Anchor]


class Explainer:
    """Takes the pairs that `matcher` found on the first batch, and explains the worst batch."""

    def __init__(self, matcher: Matcher, dump: Dump, side: Side, arrays: Mapping[str, Array]) -> None:
        self._dump, self._side = dump, side
        self.matches, self.unmatched, self._unwritten = dict(matcher.matches), matcher.unmatched, matcher.unwritten
        self._broken = [
            key for key in self.unmatched if not (np.isfinite(arrays[key]) | np.isneginf(arrays[key])).all()
        ]
        self._worst: tuple[float, Paired] | None = None

    def add(self, replay: Replay, arrays: Mapping[str, Array], outputs: Iterable[str]) -> None:
        anchors = {
            each.value: Anchor.of(replay, each, arrays[each.key], self._dump.text_errors.get(each.key, 0.0))
            for each in self.matches.values()
            if each.value in replay.shapes
            and each.key in arrays
            and arrays[each.key].size == math.prod(replay.shapes[each.value])
        }
        if not anchors:
            return
        ordered = [anchors[value] for value in sorted(anchors, key=replay.position)]
        last = dict.fromkeys(value for output in outputs for value in last_before(replay.program, output, anchors))
        paired = Paired(replay, ordered, [anchors[value] for value in last] or ordered[-1:])
        own = replay.plain([each.value for each in paired.ends]) if self._side == "actual" else replay.actual
        drift = drift_at(paired.ends, own)
        if self._worst is None or drift > self._worst[0] or (math.isnan(drift) and not math.isnan(self._worst[0])):
            self._worst = drift, paired

    def explain(
        self, outcome: Outcome, precisions: Precisions, known: Sequence[Explanation], tolerance: float | None
    ) -> Outcome:
        """The outcome with its causes. `known` are explanations that were found in another way."""
        skipped = list(outcome.skipped)
        if self.unmatched:
            what = f"{count(len(self.unmatched), 'tensor')} of {self._dump.path} ({some(self.unmatched, 2)})"
            skipped.append(Skipped(what, "nothing in the model matches; pair one with --map if it should", "unmatched"))
        if self._worst is None:
            return replace(outcome, skipped=skipped)
        paired = self._worst[1]
        replay = paired.replay
        garbage = [replay.producers[each.value].name for each in paired.anchors if each.match.key in self._unwritten]
        spoilt = {step.name for step in downstream(replay.steps, garbage)}
        sound = [each for each in paired.anchors if replay.producers[each.value].name not in spoilt]
        if later := len(paired.anchors) - len(sound) - len(garbage):
            what = f"the causes in {count(later, 'later tensor')}"
            skipped.append(Skipped(what, "they follow unwritten memory", "explanation"))
        diagnosis = Diagnosis(replay, sound, precisions, known)
        explanations = [*diagnosis.explanations, *diagnosis.unexplained]
        differences, exact_drift, corrected = weigh(replay, paired.ends, explanations, self._side)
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
        return replace(
            outcome,
            comparison=self._comparison(paired, diagnosis.residuals, outcome.comparison),
            differences=[*self._garbage(replay), *outcome.differences, *differences],
            exact_drift=exact_drift,
            corrected_drift=corrected,
            residuals={replay.part(value): each for value, each in diagnosis.residuals.items()},
            skipped=[*replay.skipped, *skipped],
        )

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
            if name in anchors:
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


def _coverage(replay: Replay, values: Iterable[str]) -> dict[str, tuple[int, int]]:
    """A layer or product is judged alone if no other of its kind lies between it and a matched tensor."""
    kinds = {
        replay.owner(step): "batch norms" if step.name in replay.part_of else "products"
        for step in replay.steps
        if step.name in replay.part_of or step.role in ("convolution", "matrix product")
    }
    anchored, alone = set(values), set[str]()
    for value in anchored:
        parts = {replay.owner(step) for step in replay.upstream([value], anchored)} & kinds.keys()
        sizes = Counter(kinds[part] for part in parts)
        alone.update(part for part in parts if sizes[kinds[part]] == 1)
    judged, totals = Counter(kinds[part] for part in alone), Counter(kinds.values())
    return {kind: (judged[kind], total) for kind, total in sorted(totals.items())}
