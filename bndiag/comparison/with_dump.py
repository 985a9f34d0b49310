"""Comparing a model with the tensors of another side."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from bndiag.analysis.drift import wanted_outputs
from bndiag.comparison.anchors import Anchor
from bndiag.comparison.batches import Batch
from bndiag.comparison.candidates import Match
from bndiag.comparison.diagnosis import Diagnosis
from bndiag.comparison.fitting import Explanation
from bndiag.comparison.matching import Matcher, sketch
from bndiag.comparison.outcome import Outcome, Side, judge, weigh
from bndiag.comparison.replay import Replay, downstream
from bndiag.comparison.totals import DriftTotals
from bndiag.errors import BndiagError, CannotRun
from bndiag.evidence import Difference
from bndiag.loaders.dumps import Dump
from bndiag.numerics.formats import Array
from bndiag.records import Comparison, Pair, Skipped
from bndiag.settings import DEFAULT_TOLERANCES, Settings
from bndiag.wording import count, some, spell_shape

_TEXT_MARGIN = 8


def replay_with_sketches(batch: Batch) -> tuple[Replay, dict[str, Array]]:
    sketches: dict[str, Array] = {}
    replay = Replay(
        batch.program,
        batch.actual,
        lambda name, value: sketches.update({name: sketch(value)}) if value.numel() else None,
    )
    return replay, sketches


@dataclass
class Paired:
    """One batch of a dump, matched to the model. `ends` are the anchors at which the drift is judged."""

    replay: Replay
    anchors: list[Anchor]
    ends: dict[str, Anchor]


class DumpComparison:
    """Matches on the first batch, adds up the drift of all, and explains the worst.

    `arrays_of` gives the other side's arrays for a batch.
    """

    def __init__(
        self,
        dump: Dump,
        side: Side,
        settings: Settings,
        arrays_of: Callable[[Dump, Batch], Mapping[str, Array]] | None = None,
    ) -> None:
        self.dump, self._side, self._settings = dump, side, settings
        self._arrays_of = arrays_of or (lambda dump, batch: batch.arrays(dump))
        self._matches: list[Match] = []
        self._unwritten: dict[str, tuple[str, float, int]] = {}
        self._unmatched: list[str] = []
        self._broken: list[str] = []
        self._assumptions: list[str] = []
        self._missed: list[str] = []
        self._totals = DriftTotals()
        self._worst: tuple[float, Paired] | None = None

    def add(self, batch: Batch) -> Paired:
        arrays = self._arrays_of(self.dump, batch)
        if self._matches:
            replay = Replay(batch.program, batch.actual)
        else:
            replay, sketches = replay_with_sketches(batch)
            arrays = self._match(replay, sketches, batch, arrays)
        anchors = [
            Anchor.of(replay, each, arrays[each.key], self.dump.text_errors.get(each.key, 0.0))
            for each in self._matches
            if each.value in replay.shapes
            and each.key in arrays
            and arrays[each.key].size == math.prod(replay.shapes[each.value])
        ]
        if not anchors:
            raise BndiagError(f"{self.dump.path}: has no tensors for sample {batch.first + 1}; dump every sample")
        paired = Paired(replay, anchors, self._ends(replay, anchors))
        if self._missed:
            self._refuse_truncated(replay, arrays)
        drift = self._add_drift(paired, batch)
        if self._worst is None or drift > self._worst[0] or (math.isnan(drift) and not math.isnan(self._worst[0])):
            self._worst = drift, paired
        return paired

    def _match(
        self, replay: Replay, sketches: Mapping[str, Array], batch: Batch, as_read: Mapping[str, Array]
    ) -> Mapping[str, Array]:
        pairs, options = self._settings.pairs, []
        for reading, dtype in self.dump.readings():
            found = as_read if reading is self.dump else self._arrays_of(reading, batch)
            arrays = {key: each for key, each in found.items() if pairs.get(key) != ""}
            matcher = Matcher(replay, sketches, arrays, reading.channels_last)
            options.append((matcher.resemblance + len(matcher.unwritten) / 2, matcher, reading, dtype, arrays))
        _, matcher, self.dump, dtype, arrays = max(options, key=lambda option: option[0])
        matcher.impose({key: name for key, name in pairs.items() if name and key in arrays})
        matcher.match()
        # Layers that resemble nothing, and an output that only has the right shape, come from another run.
        foreign = len(matcher.unmatched) > 1 and all(
            each.value in replay.program.outputs.values()
            and each.by != "option"
            and each.dissimilarity > 0.75
            and 0.75 < each.distance < math.inf
            for each in matcher.matches.values()
        )
        if not matcher.matches or (foreign and self.dump.runs[0]):
            holds = some(f"{key} {spell_shape(arrays[key].shape)}" for key in matcher.unmatched) or "only inputs"
            gives = some(
                f"{label} {spell_shape(replay.shapes.get(value, ()))}"
                for label, value in replay.program.outputs.items()
            )
            raise BndiagError(
                f"{self.dump.path}: no tensor matches the model; it holds {holds}. Supply the output ({gives}) "
                "or a layer's, computed from these same inputs, or pair one with --map"
            )
        self._matches = sorted(matcher.matches.values(), key=lambda each: replay.position(each.value))
        self._broken = [
            key for key in matcher.unmatched if not (np.isfinite(arrays[key]) | np.isneginf(arrays[key])).all()
        ]
        self._unwritten, self._unmatched = matcher.unwritten, matcher.unmatched
        self._assumptions += [f"the raw files were read as {dtype}"] if dtype else []
        return arrays

    def _refuse_truncated(self, replay: Replay, arrays: Mapping[str, Array]) -> None:
        """A raw or text file has no header to say that it was cut short, and without the output the rest could pass."""
        sizes = {math.prod(shape) for shape in replay.shapes.values()}
        for key in self._unmatched:
            shapeless = key in self.dump.untyped or key in self.dump.text_errors
            if shapeless and key in arrays and arrays[key].size not in sizes and (arrays[key] % 1).any():
                raise BndiagError(
                    f"{self.dump.path}: {key} holds {count(arrays[key].size, 'value')}, which no tensor of the model "
                    f"has, and the output is missing; if it is truncated, write it again, else pass --map {key}="
                )

    def _ends(self, replay: Replay, anchors: Sequence[Anchor]) -> dict[str, Anchor]:
        """The outputs. For one that the dump lacks, the last anchors before it stand in."""
        by_value, ends = {each.value: each for each in anchors}, {}
        self._missed = []
        for label, value in wanted_outputs(replay.program, self._settings.outputs).items():
            if value in by_value:
                ends[label] = by_value[value]
                continue
            # The program's own steps, since the exact run may stop before the output.
            needed, last, only_views = {value}, [], True
            for step in reversed(replay.program.steps):
                if not step.given and needed.intersection(step.outputs):
                    last += [by_value[name] for name in step.outputs if name in needed and name in by_value]
                    if needed.intersection(step.outputs) - by_value.keys():
                        needed.update(step.inputs)
                        only_views &= step.role == "view"
            ends |= {label if only_views else replay.part(each.value): each for each in last}
            self._missed += [] if only_views else [label]
        return ends or {replay.part(anchors[-1].value): anchors[-1]}

    def _add_drift(self, paired: Paired, batch: Batch) -> float:
        values = [each.value for each in paired.ends.values()]
        if self._side == "actual":
            runs = {"traced": paired.replay.plain(values)}
        else:
            runs = {"traced": dict(batch.actual)}
            try:
                runs["deployed"] = batch.program.deployed(values)
            except CannotRun:
                runs["deployed"] = {}  # the model's own scan says so
        for label, anchor in paired.ends.items():
            for run, computed in runs.items():
                if anchor.value in computed:
                    self._totals.add(label, run, anchor, computed[anchor.value])
        return judge(list(paired.ends.values()), runs["traced"])

    def outcome(self, known: Sequence[Explanation] = ()) -> Outcome:
        """`known` are explanations that were found in another way."""
        assert self._worst is not None
        paired = self._worst[1]
        replay, skipped = paired.replay, list(paired.replay.skipped)
        garbage = [each for each in paired.anchors if each.match.key in self._unwritten]
        spoilt = {
            step.name for step in downstream(replay.steps, [replay.producers[each.value].name for each in garbage])
        }
        sound = [each for each in paired.anchors if replay.producers[each.value].name not in spoilt]
        if later := len(paired.anchors) - len(sound) - len(garbage):
            skipped.append(Skipped(f"the causes in {count(later, 'later tensor')}", "they follow unwritten memory"))
        diagnosis = Diagnosis(replay, sound, known)
        explanations = [*diagnosis.explanations, *diagnosis.unexplained]
        differences, exact_drift, corrected = weigh(replay, list(paired.ends.values()), explanations, self._side)
        tolerance = self._settings.tolerance or max(self._least_tolerance(paired), DEFAULT_TOLERANCES["fp32"])
        if (narrow := diagnosis.rounding) and (narrow != "text" or corrected > tolerance):
            residual = float(np.median([each for each in diagnosis.residuals.values() if each > 1e-5] or [0]))
            differences.append(Difference(rule="rounding-noise", cause=narrow, side=self._side, residual=residual))
        if self._broken and not (differences or self._unwritten):
            how = f"{some(self._broken, 2)} holds NaN or Inf, and matches no tensor of the model"
            differences.append(Difference(rule="unexplained-drift", cause="non-finite", side=self._side, how=how))
        if self._unmatched:
            what = f"{count(len(self._unmatched), 'tensor')} of {self.dump.path} ({some(self._unmatched, 2)})"
            skipped.append(Skipped(what, "nothing in the model matches; pair one with --map if it should"))
        if self.dump.unread:
            what = f"{count(len(self.dump.unread), 'file')} of {self.dump.path} ({some(self.dump.unread, 2)})"
            skipped.append(Skipped(what, "in no known format; name raw floats *.bin"))
        if self._missed:
            instead = some(paired.ends)
            skipped.append(
                Skipped(
                    f"the drift of {some(self._missed)}",
                    f"no float tensor of the dump matches it; judged instead: {instead}",
                )
            )
        return Outcome(
            self._comparison(paired, diagnosis.residuals),
            [*self._garbage(replay), *differences],
            self._totals.drift(partial=bool(self._missed)),
            exact_drift,
            corrected,
            {replay.part(value): each for value, each in diagnosis.residuals.items()},
            skipped,
            self._assumptions,
            least_tolerance=self._least_tolerance(paired),
        )

    def _least_tolerance(self, paired: Paired) -> float:
        """What the dump's own digits allow. Text in any tensor counts, since the inputs may be text too."""
        blurs = [each.text_error * math.sqrt(each.target.numel()) / each.size for each in paired.anchors]
        narrow = any(each.target.itemsize < 8 for each in paired.anchors)
        return max(min(_TEXT_MARGIN * max(blurs), DEFAULT_TOLERANCES["tf32"]), DEFAULT_TOLERANCES["fp32"] * narrow)

    def _garbage(self, replay: Replay) -> Iterator[Difference]:
        places = {each.key: replay.part(each.value) for each in self._matches}
        for key, (pattern, value, elements) in self._unwritten.items():
            yield Difference(
                rule="uninitialized-memory",
                cause=pattern,
                side=self._side,
                parts=(places[key],) if key in places else (),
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

    def _comparison(self, paired: Paired, residuals: Mapping[str, float]) -> Comparison:
        replay, accumulated = paired.replay, self._accumulated(paired)
        pairs = tuple(
            Pair(
                other=each.key,
                model=replay.part(each.value),
                matched_by=each.by,
                transposed=each.orientation != "same",
                residual=residuals.get(each.value),
                accumulated_error=accumulated.get(each.value),
            )
            for each in self._matches
        )
        coverage = _coverage(replay, [each.value for each in paired.anchors])
        return Comparison(
            role=self._side,
            path=self.dump.path,
            unit="tensor",
            pairs=pairs,
            unmatched=tuple(self._unmatched),
            coverage=coverage,
        )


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
