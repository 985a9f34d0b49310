"""Comparing a model with the tensors of another side: the outputs for the verdict, and all for its causes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

from torch import Tensor

from bndiag.cases.batches import Batch
from bndiag.cases.starting import Started
from bndiag.errors import BndiagError, CannotRun, describe, not_deployable, wants_traceback
from bndiag.exact.replay import Replay
from bndiag.explain.correspondence import Correspondence
from bndiag.explain.explainer import Explainer, last_before, replay_with_sketches
from bndiag.explain.outcome import Outcome, Side
from bndiag.explain.search.amended import AmendedProgram
from bndiag.formats.dumps.dump import Dump
from bndiag.judge.alignment import Aligner, Alignment
from bndiag.judge.output_check import Judged, OutputCheck
from bndiag.judge.pairing import Theirs, is_output_name
from bndiag.measures.drift import wanted_outputs
from bndiag.measures.metric import Metric
from bndiag.measures.padding import Padding
from bndiag.numerics.formats import Array, is_float
from bndiag.options.settings import Settings
from bndiag.records import Comparison, Pair, Skipped
from bndiag.rules.evidence import Difference
from bndiag.runtimes.arrays import arrays_of
from bndiag.runtimes.program import Program, Value
from bndiag.sides.matching.candidates import Match
from bndiag.sides.matching.matcher import Matcher, is_input
from bndiag.sides.side import Reference, Tensors
from bndiag.support.wording import count, some, spell_shape


class Follower(Protocol):
    """Explains a comparison in its own way, in place of the search for causes."""

    def begin(self, started: Started) -> None:
        """A run begins. It takes the place of any before."""

    def metrics(self, batch: Batch, judged: Mapping[str, str]) -> Mapping[str, Mapping[str, Metric]]:
        """Given the value of each judged output, the metrics for those that need their own."""

    def add(self, batch: Batch, expected: Mapping[str, Tensor]) -> None:
        """`expected` has the other side's numbers for those values."""


class TensorComparison:
    """Pairs on the first batch, and compares the outputs of all."""

    check: OutputCheck

    def __init__(self, reference: Reference, side: Side, settings: Settings, follower: Follower | None = None) -> None:
        self._reference, self._side, self._settings, self._follower = reference, side, settings, follower
        self._alignment: Alignment | None = None
        self._explainer: Explainer | None = None
        self._skipped: list[Skipped] = []
        self._assumptions: list[str] = []
        self._not_compared: dict[str, str] = {}
        self._stopped_before: list[str] = []

    @property
    def dump(self) -> Dump:
        return self._reference.dump

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Whatever goes wrong in the search for causes leaves the verdict as it is."""
        try:
            yield
        except Exception as error:
            if isinstance(error, BndiagError) or wants_traceback(error):
                raise
            self._explainer = None
            self._skipped.append(Skipped("the search for causes", describe(error), "explanation"))

    def add(self, batch: Batch) -> Mapping[str, Array]:
        """Returns the other side's arrays for this batch."""
        program, tensors, replay = batch.program, self._reference.tensors(batch), None
        wanted = wanted_outputs(program, self._settings.outputs)
        if self._alignment is None:
            tensors, replay = self._start(batch, wanted, tensors)
        assert self._alignment is not None
        runs = self._runs(batch, {label: each.value for label, each in self.check.judged.items()}, replay)
        self.check.add(runs, tensors.for_the_verdict, self.dump.text_errors, batch.first, Padding.of(program))
        if self._follower:
            self._follower.add(batch, self.check.expected(batch.actual, tensors.for_the_verdict))
        if self._explainer:
            with self._explaining():
                replay = replay or Replay(*self._amended(batch))
                self._explainer.add(
                    replay, tensors.arrays, wanted_outputs(replay.program, self._settings.outputs).values()
                )
        return tensors.for_the_verdict

    def _runs(self, batch: Batch, wanted: Mapping[str, str], replay: Replay | None) -> dict[str, Mapping[str, Value]]:
        """A suspect's dump is judged by the model's exact run, and the model by its own."""
        if self._side == "actual" and not batch.program.opaque:
            return {"traced": (replay or Replay(batch.program, batch.actual)).plain(set(wanted.values()))}
        try:
            return {"traced": batch.actual, "deployed": batch.program.deployed(list(wanted.values()))}
        except CannotRun as error:
            self._not_compared |= dict.fromkeys(wanted, not_deployable(error))
            return {"traced": batch.actual}

    def _amended(self, batch: Batch) -> tuple[Program, Mapping[str, Value]]:
        if not (self._alignment and self._alignment.endings):
            return batch.program, batch.actual
        program = AmendedProgram(batch.program, self._alignment.endings)
        return program, program.completed(batch.actual)

    def _start(self, batch: Batch, wanted: Mapping[str, str], tensors: Tensors) -> tuple[Tensors, Replay | None]:
        """Pairs the outputs, and matches the rest. Gives the tensors as they are best read, and the exact run."""
        program, replay, matcher = batch.program, None, None
        if program.opaque:
            reason = f"the module cannot be followed, since {program.opaque}; export it to ONNX"
            self._skipped.append(Skipped("the search for causes", reason, "explanation"))
        elif self._reference.has_inner_tensors:
            with self._explaining():
                replay, sketches = replay_with_sketches(program, batch.actual)
                matcher, tensors = self._match(replay, sketches, batch, tensors)
        outputs = arrays_of(wanted, self._runs(batch, wanted, replay).values())
        theirs = self._theirs(program, tensors, matcher.matches if matcher else None)
        saved = {label: each for label, each in outputs.items() if is_float(each) or not self.dump.floats_only}
        imposed = {key: value for key, name in self._settings.pairs.items() if (value := program.value_named(name))}
        aligner = Aligner(program, batch.actual, wanted, saved, theirs, imposed, chosen=bool(self._settings.outputs))
        self._alignment = aligner.found
        judged = self._judged(program, wanted, outputs, saved, theirs)
        values = {label: each.value for label, each in judged.items()}
        metrics = self._follower.metrics(batch, values) if self._follower else None
        self.check = OutputCheck(program, batch.actual, judged, aligner.found.unequal, metrics)
        self._refuse_unusable(batch, outputs, theirs)
        if matcher and replay and not self._follower:
            with self._explaining():
                replay = self._agree_on_outputs(batch, matcher, replay, tensors)
        return tensors, replay

    def _activations(
        self, program: Program, arrays: Mapping[str, Array], known: Sequence[str] = ()
    ) -> dict[str, Array]:
        """Without the dump's inputs, and without what the user has left out."""
        outputs = {*known, *(self.dump.outputs or ()), *program.outputs}
        kept = {key: each for key, each in arrays.items() if self._settings.pairs.get(key) != ""}
        return {
            key: each
            for key, each in kept.items()
            if key in outputs or is_output_name(key) or not is_input(each, program)
        }

    def _theirs(self, program: Program, tensors: Tensors, found: Mapping[str, Match] | None) -> Theirs:
        """A match with a step that leads to no output does not count: the model may return the wrong tensor."""
        live = {
            name
            for step in program.graph.upstream(wanted_outputs(program, self._settings.outputs).values())
            for name in step.outputs
        }
        matches = {key: each for key, each in (found or {}).items() if each.value in live}
        declared = self.dump.outputs if tensors.outputs is None else tensors.outputs
        return Theirs(
            "the reference" if self._side == "reference" else "the dump",
            self._activations(program, tensors.for_the_verdict, declared or ()),
            program.batch_size,
            None if declared is None else [key for key in declared if self._settings.pairs.get(key) != ""],
            tensors.any_layout,
            matches,
            searched=found is not None,
            ordered=self.dump.ordered_outputs,
        )

    def _match(
        self, replay: Replay, sketches: Mapping[str, Array], batch: Batch, as_read: Tensors
    ) -> tuple[Matcher, Tensors]:
        options = []
        for reading, dtype in self._reference.readings():
            tensors = as_read if reading is self._reference else reading.tensors(batch)
            arrays = self._activations(batch.program, tensors.arrays, list(tensors.deployed or ()))
            known = None if self._settings.pairs else tensors.counterparts
            matcher = Matcher(replay, sketches, arrays, reading.dump.channels_last, known)
            options.append((matcher.resemblance + len(matcher.unwritten) / 2, matcher, reading, dtype, tensors))
        _, matcher, self._reference, dtype, tensors = max(options, key=lambda option: option[0])
        self._assumptions += [f"the raw files were read as {dtype}"] if dtype else []
        matcher.impose(self._imposed(tensors))
        matcher.match()
        return matcher, tensors

    def _imposed(self, tensors: Tensors) -> dict[str, str]:
        floats = (key for key, each in tensors.arrays.items() if is_float(each))
        return {key: name for key in floats if (name := self._settings.pairs.get(key))}

    def _agree_on_outputs(self, batch: Batch, matcher: Matcher, replay: Replay, tensors: Tensors) -> Replay:
        """Matches again if the outputs were paired otherwise, and with the other side's last steps."""
        assert self._alignment is not None
        found, (program, actual) = self._alignment, self._amended(batch)
        wanted, settled = wanted_outputs(program, self._settings.outputs), []
        for label, pair in found.pairs.items():
            how = found.endings[label].orientation if label in found.endings else pair.orientation
            if (
                how
                and pair.key not in found.set_aside
                and pair.key in tensors.arrays
                and is_float(tensors.arrays[pair.key])
            ):
                settled.append(Match(pair.key, wanted[label], how, by="value" if label in found.endings else pair.by))
        settled = [each for each in settled if each.value in replay.shapes or each.value not in batch.actual]
        agreed = all(each.key in matcher.matches and matcher.matches[each.key].value == each.value for each in settled)
        arrays = self._activations(program, tensors.arrays, list(tensors.deployed or ()))
        arrays = {key: each for key, each in arrays.items() if key not in found.set_aside}
        if found.endings or found.set_aside or not agreed:
            replay, sketches = replay_with_sketches(program, actual)
            earlier, matcher = matcher.matches, Matcher(replay, sketches, arrays, self.dump.channels_last)
            matcher.settle([each for each in settled if each.value in replay.shapes])
            matcher.impose({key: name for key, name in self._imposed(tensors).items() if key in matcher.unmatched})
            live = {name for step in replay.upstream(wanted.values()) for name in step.outputs}
            matcher.settle([each for each in earlier.values() if each.value in live and each.by in ("name", "value")])
            matcher.match()
        unfit = (each.key for each in found.pairs.values() if each.orientation is None and each.key in found.set_aside)
        misshapen = [key for key in unfit if key in tensors.arrays and is_float(tensors.arrays[key])]
        self._explainer = Explainer(matcher, self.dump, self._side, arrays, misshapen)
        return replay

    def _judged(
        self,
        program: Program,
        wanted: Mapping[str, str],
        outputs: Mapping[str, Array],
        saved: Mapping[str, Array],
        theirs: Theirs,
    ) -> dict[str, Judged]:
        """The paired outputs. Where the dump stops before the outputs, its last tensors stand in."""
        assert self._alignment is not None
        pairs, matches = self._alignment.pairs, {each.value: each for each in theirs.matches.values()}
        judged = {label: Judged(wanted[label], each.key, each.orientation or "same") for label, each in pairs.items()}
        stops_early = not (pairs or self._settings.outputs or theirs.outputs)
        layers = {site.output: site.layer for site in program.sites}
        names = {name: layers.get(name, step.name) for step in program.steps for name in step.outputs}
        for label in (each for each in wanted if each not in pairs and each not in self._alignment.unequal):
            last = last_before(program, wanted[label], matches)
            if (stops_early or (label in outputs and label not in saved)) and (last or judged):
                judged |= {names[each]: Judged(each, matches[each].key, matches[each].orientation) for each in last}
                self._stopped_before.append(label)
            elif label in outputs:
                self._not_compared[label] = (
                    f"no tensor of {self.dump.path} pairs with it; add it, pair it with --map, "
                    "or name the outputs to judge with --outputs"
                )
            else:
                self._not_compared[label] = (
                    "it is not computed, or is no tensor of numbers; leave it out with --outputs"
                )
        return judged

    def _refuse_unusable(self, batch: Batch, outputs: Mapping[str, Array], theirs: Theirs) -> None:
        """A dump that has nothing of this model, or a raw or text file that was cut short, which no header tells."""
        assert self._alignment is not None
        sizes = {each.numel() for each in batch.actual.values() if not isinstance(each, list)}
        unfit = [each.key for each in self._alignment.pairs.values() if each.orientation is None]
        unmatched = [key for key in theirs.arrays if key not in theirs.matches]
        for key in unmatched if self._stopped_before or self._not_compared else unfit:
            shapeless, array = key in self.dump.untyped or key in self.dump.text_errors, theirs.arrays[key]
            if shapeless and array.size not in sizes and (array % 1).any():
                raise BndiagError(
                    f"{self.dump.path}: {key} holds {count(array.size, 'value')}, which no tensor of the model "
                    f"has, and the output is missing; if it is truncated, write it again, else pass --map {key}="
                )
        if outputs and not (self.check.sums or theirs.matches):
            holds = some(f"{key} {spell_shape(theirs.arrays[key].shape)}" for key in unmatched) or "only inputs"
            if unusable := self.dump.runs[0].keys() - batch.arrays(self.dump).keys():
                holds = f"{some(sorted(unusable))}, whose rows do not divide among {count(batch.total, 'sample')}"
            gives = some(f"{label} {spell_shape(each.shape)}" for label, each in outputs.items())
            raise BndiagError(
                f"{self.dump.path}: no tensor matches the model; it holds {holds}. Supply the output ({gives}) "
                "or a layer's, computed from these same inputs, or pair one with --map"
            )

    def first_error(self, inputs: int) -> float:
        """Of the first tensors that were paired, one for each of so many inputs."""
        if self._explainer and (errors := self._explainer.first_errors(inputs)):
            return max(errors)
        drift = self.check.drift(self.dump.path, bool(self._stopped_before))
        return drift.relative_error if drift else math.inf

    def outcome(self) -> Outcome:
        assert self._alignment is not None
        drift, skipped = self.check.drift(self.dump.path, bool(self._stopped_before)), []
        if self.dump.unread:
            what = f"{count(len(self.dump.unread), 'file')} of {self.dump.path} ({some(self.dump.unread, 2)})"
            skipped.append(Skipped(what, "in no known format; name raw floats *.bin", "unmatched"))
        if self._stopped_before:
            reason = f"the dump stops before it; judged instead: {some(self.check.judged)}"
            skipped.append(Skipped(f"the drift of {some(self._stopped_before)}", reason, "outputs"))
        pairs = tuple(
            Pair(other=each.key, model=label, matched_by=each.by, transposed=each.orientation not in (None, "same"))
            for label, each in self._alignment.pairs.items()
        )
        outcome = Outcome(
            Comparison(role=self._side, path=self.dump.path, unit="tensor", pairs=pairs),
            list(self._output_differences()),
            drift,
            "inner-tensors" if self._stopped_before else "outputs",
            self.check.not_compared | self._alignment.doubts | self._not_compared,
            skipped=skipped,
            assumptions=[*self._assumptions, *self.check.assumptions],
            correspondence=Correspondence(
                self._reference, self.check.judged, self._alignment.unequal, self._alignment.endings
            ),
        )
        if explainer := self._explainer:
            with self._explaining():
                outcome.least_tolerance = explainer.least_tolerance
                outcome = explainer.explain(outcome, self._reference, self._settings.tolerance)
        outcome.differences += self._unaccounted(outcome.differences)
        outcome.skipped += self._skipped
        return self._reference.completed(outcome)

    def _output_differences(self) -> Iterator[Difference]:
        assert self._alignment is not None
        for each in self._alignment.mismatches:
            parts = (each.part,) if each.part else ()
            left = each.left if each.left is not None and math.isfinite(each.left) else None
            yield Difference(
                rule="output-mismatch",
                cause=each.cause,
                side=self._side,
                parts=parts,
                how=each.how,
                leftover=left,
                line=each.line,
                rewrites=each.rewrites,
            )

    def _unaccounted(self, differences: Sequence[Difference]) -> list[Difference]:
        """Other integers, or another shape in a later batch, where nothing that was found can have caused them."""
        assert self._alignment is not None
        if any(each.rule != "rounding-noise" for each in differences):
            return []
        unequal = Difference(rule="output-mismatch", cause="labels", side=self._side)
        return [
            replace(unequal, cause="shape" if each.mismatch else "labels", how=f"the output {label} differs: {how}")
            for label, each in self.check.sums.items()
            if (how := each.mismatch or each.unequal)
        ]
