"""Judging a model's outputs against one other side, batch by batch."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
from torch import Tensor

from bndiag.cases.batches import Batch
from bndiag.cases.starting import Started
from bndiag.cases.variations import Variation
from bndiag.errors import BndiagError, CannotRun, not_deployable, wants_traceback
from bndiag.exact.replay import Replay
from bndiag.formats.pytorch.weights import to_array
from bndiag.judge.alignment import Aligner, Alignment
from bndiag.judge.output_check import Judged, OutputCheck
from bndiag.judge.pairing import Theirs
from bndiag.judge.verdict import Verdict, allowing, storage_error
from bndiag.measures.criteria import Criteria
from bndiag.measures.drift import WHOLE, output_metrics, unreadable_outputs, wanted_outputs
from bndiag.measures.metric import Metric, distance
from bndiag.numerics.formats import Array, is_float
from bndiag.options.settings import DEFAULT_TOLERANCES, Settings
from bndiag.records import Pair, Run, Skipped
from bndiag.rules.evidence import Difference
from bndiag.runtimes.program import Program, Value, arrays_of
from bndiag.sides.matching.candidates import Match
from bndiag.sides.matching.reading import Reading, activations, best_reading
from bndiag.sides.matching.sketches import orient
from bndiag.sides.side import Role, Side, Tensors
from bndiag.support.wording import count, some, spell_shape


class Follower(Protocol):
    """Sees every batch beside the reference's outputs, as the ranking of a quantised model's tensors must."""

    def begin(self, started: Started) -> None:
        """A run begins. It takes the place of any before."""

    def metrics(self, batch: Batch, judged: Mapping[str, str]) -> Mapping[str, Mapping[str, Metric]]:
        """Given the value of each judged output, the metrics for those that need their own."""

    def add(self, batch: Batch, expected: Mapping[str, Tensor]) -> None:
        """`expected` has the other side's numbers for those values."""


@dataclass
class WorstBatch:
    """The one that is explained. It has a `reading` if its tensors had to be matched for the verdict.

    If it is a `variation`, the `given` one has passed. Its `batch` has no actual values if the model does not run on
    it.
    """

    drift: float
    batch: Batch
    tensors: Tensors
    reading: Reading | None = None
    variation: Variation | None = None
    given: "WorstBatch | None" = None


def last_before(program: Program, output: str, known: Iterable[str]) -> list[str]:
    """Those of the `known` values from which the output is computed with no other of them between."""
    known, needed, found = set(known), {output}, []
    for step in reversed(program.steps):
        if not step.given and (used := needed.intersection(step.outputs)):
            found += [name for name in step.outputs if name in used & known]
            needed.update(step.inputs if used - known else ())
    return found


def _holds(arrays: Mapping[str, Array], x: Tensor) -> bool:
    own = to_array(x)
    return any(array.shape == own.shape and np.array_equal(array.astype(own.dtype), own) for array in arrays.values())


class SideCheck:
    """Pairs the outputs on the first batch, and compares those of all.

    Inner tensors are matched only where a dump does not say which are its outputs, or the user asks for one.
    """

    alignment: Alignment
    outputs: OutputCheck

    def __init__(
        self, side: Side, role: Role, settings: Settings, run: Run, criteria: Criteria, follower: Follower | None = None
    ) -> None:
        self.side, self.role, self._settings, self._follower = side, role, settings, follower
        self._run, self._criteria = run, criteria
        self.worst: WorstBatch | None = None
        self.first_errors: list[float] = []
        """Of the matched tensors, in running order."""
        self._reading: Reading | None = None
        self._not_compared: dict[str, str] = {}
        self._stopped_before: list[str] = []
        self._storage_error = 0.0

    def anew(self) -> "SideCheck":
        """A check of the same side for other inputs, which have no labels."""
        return SideCheck(self.side, self.role, self._settings, self._run, replace(self._criteria, truth=None, files=()))

    def add(self, batch: Batch) -> Mapping[str, Array]:
        """Returns the other side's arrays for this batch."""
        tensors = self.side.tensors(batch)
        if self.worst is None:
            tensors = self._pair(batch, tensors)
        arrays, reading, self._reading = self._arrays(tensors), self._reading, None
        values = {label: judged.value_in(batch.program, label) for label, judged in self.outputs.judged.items()}
        drift = self.outputs.add(batch, self._runs(batch, values, reading), arrays, self.side.dump.text_errors)
        if not self._settings.outputs:
            self._not_compared |= unreadable_outputs({**tensors.unreadable, **batch.program.unreadable})
        if self._follower:
            self._follower.add(batch, self.outputs.expected(batch.actual, arrays))
        if self.worst is None or drift > self.worst.drift:
            self.worst = WorstBatch(drift, batch, tensors, reading)
        return arrays

    def _arrays(self, tensors: Tensors) -> Mapping[str, Array]:
        return {**tensors.inner, **tensors.arrays} if self._settings.outputs or self._settings.pairs else tensors.arrays

    def _runs(self, batch: Batch, wanted: Mapping[str, str], reading: Reading | None) -> dict[str, Mapping[str, Value]]:
        """A suspect is judged by the model's exact run, and the model by its own."""
        if self.role == "actual" and not batch.program.opaque:
            replay = reading.replay if reading else Replay(batch.program, batch.actual)
            return {"traced": replay.plain(set(wanted.values()))}
        try:
            return {"traced": batch.actual, "deployed": batch.program.deployed(list(wanted.values()))}
        except CannotRun as error:
            self._not_compared |= dict.fromkeys(wanted, not_deployable(error))
            return {"traced": batch.actual}

    def _read(self, batch: Batch, tensors: Tensors) -> Reading | None:
        """None where the tensors cannot be matched. The outputs are then paired by their names, order and values."""
        if self._reading is None and not batch.program.opaque:
            try:
                self._reading = best_reading(self.side, batch, tensors, self._settings.pairs)
            except Exception as error:
                if isinstance(error, BndiagError) or wants_traceback(error):
                    raise
                return None
            self.side = self._reading.side
            if self._reading.dtype:
                self.side.assumptions[f"the raw files were read as {self._reading.dtype}"] = None
        return self._reading

    def _pair(self, batch: Batch, tensors: Tensors) -> Tensors:
        """Gives the tensors as they are best read."""
        program, settings = batch.program, self._settings
        if tensors.outputs is None and (reading := self._read(batch, tensors)):
            tensors = reading.tensors
        wanted = wanted_outputs(program, settings.outputs)
        outputs, theirs = (
            arrays_of(wanted, self._runs(batch, wanted, self._reading).values()),
            self._theirs(batch, tensors),
        )
        saved = {label: array for label, array in outputs.items() if is_float(array) or not self.side.dump.floats_only}
        imposed = {key: value for key, name in settings.pairs.items() if (value := program.value_named(name))}
        self.alignment = Aligner(program, batch.actual, wanted, saved, theirs, imposed, bool(settings.outputs)).found
        if program.has_spare_outputs and self.alignment.pairs and theirs.outputs is not None and not settings.outputs:
            wanted = {label: wanted[label] for label in self.alignment.pairs}
        judged = self._judged(program, wanted, outputs, saved, theirs)
        values = {label: output.value for label, output in judged.items()}
        metrics = self._follower.metrics(batch, values) if self._follower else None
        self._measure_matches(batch, judged, theirs.arrays)
        criteria = replace(
            self._criteria, tolerance=self._allowing(self._run).tolerance, trusts_model=self.role == "actual"
        )
        self.outputs = OutputCheck(judged, criteria, self.alignment.unequal, metrics)
        self._refuse_unusable(batch, outputs, theirs)
        return tensors

    def _theirs(self, batch: Batch, tensors: Tensors) -> Theirs:
        program, imposed, dump = batch.program, self._settings.pairs, self.side.dump

        def live_matches() -> dict[str, Match] | None:
            """A match with a step that leads to no output does not count: the model may return the wrong tensor."""
            steps = program.graph.upstream(wanted_outputs(program, self._settings.outputs).values())
            live, reading = {name for step in steps for name in step.outputs}, self._read(batch, tensors)
            if reading is None:
                return None
            return {key: match for key, match in reading.matcher.matches.items() if match.value in live}

        return Theirs(
            self.role,
            activations(self._arrays(tensors), program, tensors.outputs or (), imposed),
            program.batch_size,
            None if tensors.outputs is None else [key for key in tensors.outputs if imposed.get(key) != ""],
            tensors.any_layout,
            self.side.dump.ordered_outputs,
            live_matches,
            lambda: activations(tensors.arrays if self._follower else tensors.inner, program, (), imposed),
            not Path(dump.path).is_dir(),
            self.side.is_saved and any(_holds(tensors.arrays, x) for x in program.inputs.values() if x.ndim > 2),
            {*dump.untyped, *dump.text_errors, *dump.channels_last},
            bool(self.side.model and self.side.model.is_pretrained),
            dump.text_errors,
        )

    def _judged(
        self,
        program: Program,
        wanted: Mapping[str, str],
        outputs: Mapping[str, Array],
        saved: Mapping[str, Array],
        theirs: Theirs,
    ) -> dict[str, Judged]:
        """The paired outputs. Where the dump stops before the outputs, its last tensors stand in."""
        pairs = self.alignment.pairs
        judged = {label: Judged(wanted[label], pair.key, pair.orientation or "same") for label, pair in pairs.items()}
        stops_early = not (pairs or self._settings.outputs or theirs.outputs)
        layers = {site.output: site.layer for site in program.sites}
        names = {name: layers.get(name, step.name) for step in program.steps for name in step.outputs}
        for label in (label for label in wanted if label not in pairs and label not in self.alignment.unequal):
            may_stand_in = stops_early or (label in outputs and label not in saved)
            matches = {match.value: match for match in theirs.matches.values()} if may_stand_in else {}
            last = last_before(program, wanted[label], matches)
            if may_stand_in and (last or judged):
                judged |= {
                    names[value]: Judged(value, matches[value].key, matches[value].orientation) for value in last
                }
                self._stopped_before.append(label)
            elif label in outputs:
                self._not_compared[label] = (
                    f"no tensor of {self.side.dump.path} pairs with it; add it, pair it with --map, "
                    "or name the outputs to judge with --outputs"
                )
            else:
                self._not_compared[label] = (
                    "it is not computed, or is no tensor of numbers; leave it out with --outputs"
                )
        return judged

    def _refuse_unusable(self, batch: Batch, outputs: Mapping[str, Array], theirs: Theirs) -> None:
        """A dump that has nothing of this model, or a raw or text file that was cut short, which no header tells."""
        dump, matched = self.side.dump, self._reading.matcher.matches if self._reading else {}
        sizes = {value.numel() for value in batch.actual.values() if not isinstance(value, list)}
        unfit = [pair.key for pair in self.alignment.pairs.values() if pair.orientation is None]
        unmatched = [key for key in theirs.arrays if key not in matched]
        for key in unmatched if self._stopped_before or self._not_compared else unfit:
            shapeless, array = key in dump.untyped or key in dump.text_errors, theirs.arrays[key]
            if shapeless and array.size not in sizes and (array % 1).any():
                raise BndiagError(
                    f"{dump.path}: {key} holds {count(array.size, 'value')}, which no tensor of the model "
                    f"has, and the output is missing; if it is truncated, write it again, else pass --map {key}="
                )
        if outputs and not (self.outputs.sums or theirs.matches):
            holds = some(f"{key} {spell_shape(theirs.arrays[key].shape)}" for key in unmatched) or "only inputs"
            if unusable := dump.runs[0].keys() - self.side.tensors(batch).arrays.keys() if self.side.is_saved else ():
                holds = f"{some(sorted(unusable))}, whose rows do not divide among {count(batch.total, 'sample')}"
            gives = some(f"{label} {spell_shape(array.shape)}" for label, array in outputs.items())
            raise BndiagError(
                f"{dump.path}: no tensor matches the model; it holds {holds}. Supply the output ({gives}) "
                "or a layer's, computed from these same inputs, or pair one with --map"
            )

    def _measure_matches(self, batch: Batch, judged: Mapping[str, Judged], arrays: Mapping[str, Array]) -> None:
        """What the matched tensors say of the dump's digits, and of how the inputs were read."""
        producers, order = batch.program.graph.producers, batch.program.graph.order
        matches = (
            [match for match in self._reading.matcher.matches.values() if match.key in arrays] if self._reading else []
        )
        values = {match.key: match.value for match in matches}
        values |= {output.key: output.value for output in judged.values()}
        values = {key: value for key, value in values.items() if is_float(arrays[key])}
        floors = {key: output_metrics(value, producers, {})[WHOLE].floor for key, value in values.items()}
        text_errors = self.side.dump.text_errors
        self._storage_error = storage_error((arrays[key], text_errors.get(key, 0), floors[key]) for key in values)
        for match in sorted(matches, key=lambda match: order[producers[match.value].name])[: len(batch.program.inputs)]:
            own = arrays_of({"": match.value}, [batch.actual])[""]
            self.first_errors.append(
                distance(own, orient(arrays[match.key], own.shape, match.orientation), floors[match.key])
            )

    def _allowing(self, run: Run) -> Run:
        """With the default tolerance raised for what the other side has lost."""
        if self._settings.tolerance is None:
            run = allowing(run, self._storage_error, "the digits that the dump has lost")
            if precision := self.side.asked_precision:
                run = allowing(run, DEFAULT_TOLERANCES[precision], f"the reference's {precision}")
        return run

    def verdict(self) -> Verdict:
        dump, skipped, run = self.side.dump, [], self._allowing(self._run)
        drift, not_compared = self.outputs.drift(dump.path), self._not_compared
        if dump.unread:
            what = f"{count(len(dump.unread), 'file')} of {dump.path} ({some(dump.unread, 2)})"
            skipped.append(Skipped(what, "in no known format; name raw floats *.bin", "unmatched"))
        assert self.worst is not None
        if self.worst.batch.program.draws_noise:
            self.side.assumptions["the model draws random numbers, so it was given fixed ones"] = None
            is_foreign = self.side.is_original or (self.side.is_saved and dump.outputs is None)
            if is_foreign and drift and drift.differs(run.tolerance):
                reason = (
                    f"the model draws other random numbers than {dump.path} did; judge earlier tensors with --outputs"
                )
                if not self._settings.outputs:
                    drift, not_compared = None, not_compared | dict.fromkeys(self.outputs.judged, reason)
        if self._stopped_before:
            last = ",".join(self.outputs.judged)
            reason = f"the dump stops before it; add it, or judge what it has with --outputs {last}"
            drift = drift and replace(drift, partial=True)
            if dump.floats_only:  # It could not hold labels, so their scores stand in.
                skipped.append(Skipped(f"the drift of {some(self._stopped_before)}", reason, "outputs"))
            not_compared = not_compared | dict.fromkeys(() if dump.floats_only else self._stopped_before, reason)
        pairs = tuple(
            Pair(other=pair.key, model=label, matched_by=pair.by, transposed=pair.orientation not in (None, "same"))
            for label, pair in self.alignment.pairs.items()
        )
        return Verdict(
            self.role,
            dump.path,
            run,
            self.worst.batch.program.layers,
            drift,
            "inner-tensors" if self._stopped_before else "outputs",
            self.outputs.not_compared | self.alignment.doubts | not_compared,
            pairs,
            tuple(self.alignment.mismatches),
            tuple(self._unequal()),
            tuple(skipped),
            (*self.outputs.assumptions, *self.side.assumptions),
        )

    def _unequal(self) -> Iterator[Difference]:
        for label, sums in self.outputs.sums.items():
            if how := sums.mismatch or sums.unequal:
                cause = "shape" if sums.mismatch else "labels"
                yield Difference(
                    rule="output-mismatch", cause=cause, side=self.role, how=f"the output {label} differs: {how}"
                )
