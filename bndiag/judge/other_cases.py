"""Holding a model against another beyond the given inputs, which may be the very ones that it was traced with.

Each case gets a plain run on both sides. Only the first that looks different is checked in full.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from bndiag.cases.batches import Batch
from bndiag.cases.state import next_inputs, state_of
from bndiag.cases.variations import Variation, Variations
from bndiag.errors import BndiagError, CannotRun
from bndiag.exact.replay import Replay
from bndiag.formats.pytorch.module import to_tensor
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import Model
from bndiag.judge.output_check import OutputCheck
from bndiag.judge.side_check import SideCheck, WorstBatch
from bndiag.judge.verdict import Verdict
from bndiag.measures.error_sums import worst
from bndiag.measures.metric import distance
from bndiag.measures.output_sums import NO_OUTPUTS, with_outputs
from bndiag.numerics.formats import FP32, Array, is_float
from bndiag.records import Case, Drift, OutputDrift
from bndiag.rules.evidence import Difference
from bndiag.runtimes.program import Runner, arrays_of

_STEPS = 8
_WORSE = 4
"""Rounding differs from input to input, so a case's drift must be this many times that of the given inputs."""
_NO_ROUNDING = 100
"""Beyond so many tolerances, a drift counts even if the two float64 runs agree: the runtime is then at fault."""


@dataclass(frozen=True)
class _Trial:
    """`own` is None where the model does not run, and `problem` says why."""

    variation: Variation
    own: Mapping[str, Array] | None
    theirs: Mapping[str, Array]
    problem: str = ""
    on_their_state: Variation | None = None


class OtherCases:
    """`check` has passed the given inputs, with this `verdict`."""

    def __init__(self, model: Model, runner: Runner, check: SideCheck, verdict: Verdict) -> None:
        assert check.worst is not None and verdict.run is not None and verdict.drift is not None  # noqa: PT018
        self._model, self._runner, self._check, self._verdict = model, runner, check, verdict
        self._given, self._run = check.worst, verdict.run
        self._limit = max(verdict.run.tolerance, _WORSE * verdict.drift.relative_error)

    def judged(self) -> tuple[Verdict, SideCheck]:
        """The verdict is that of the first case that differs, if one does."""
        cases, found = [], None
        for trial in (*self._variations(), *self._steps()):
            drift = self._drift(trial)
            is_off = not drift <= self._limit
            if is_off and found is None:
                found, drift = self._in_full(trial)
                is_off = found is not None
            cases.append(Case(label=trial.variation.label, relative_error=drift, differs=is_off))
        verdict, check = found or (self._verdict, self._check)
        assumptions = tuple(dict.fromkeys((*self._verdict.assumptions, *verdict.assumptions)))
        return replace(verdict, run=replace(self._run, cases=tuple(cases)), assumptions=assumptions), check

    def _trial(self, variation: Variation, for_them: Variation | None = None) -> _Trial | None:
        """None where the other side refuses the inputs, or makes NaN of them."""
        try:
            theirs = self._check.side.outputs_for((for_them or variation).in_place_of(self._given.batch.program))
        except BndiagError:
            return None
        judged = (theirs.get(output.key) for output in self._check.outputs.judged.values())
        if any(array is None or (is_float(array) and np.isnan(array).any()) for array in judged):
            return None
        try:
            own = self._runner.outputs_for(variation.for_runner(self._given.batch.program))
        except CannotRun as error:
            return None if variation.is_long else _Trial(variation, None, theirs, str(error), for_them)
        return _Trial(variation, own, theirs, on_their_state=for_them)

    def _variations(self) -> Iterator[_Trial]:
        is_quantized = self._model.is_quantized or self._check.side.is_quantized(self._model)
        for substitutes in Variations(self._given.batch.program, self._model.inputs, as_loud=is_quantized).groups():
            yield from filter(None, [next(filter(None, map(self._trial, substitutes)), None)])

    def _steps(self) -> Iterator[_Trial]:
        """Each side goes on from its own state."""
        batch, judged = self._given.batch, self._check.outputs.judged
        given = {name: to_array(x) for name, x in batch.program.named_inputs.items()}
        own = arrays_of({label: output.value for label, output in judged.items()}, [batch.actual])
        state, theirs = state_of(given, own), self._given.tensors.arrays
        inputs = their_inputs = given
        for step in range(2, _STEPS + 1) if state else ():
            inputs = next_inputs(
                inputs, {name: own[label].astype(given[name].dtype) for name, label in state.items()}, given, step
            )
            fed = {
                name: judged[label].laid_out(theirs[judged[label].key], own[label].shape)
                for name, label in state.items()
            }
            their_inputs = next_inputs(
                their_inputs, {name: y.astype(given[name].dtype) for name, y in fed.items()}, given, step
            )
            trial = self._trial(
                *(_Step(list(arrays.values()), change=f"step {step}") for arrays in (inputs, their_inputs))
            )
            yield from filter(None, [trial])
            if trial is None or trial.own is None:
                return
            own, theirs = dict(trial.own), trial.theirs

    def _drift(self, trial: _Trial) -> float:
        if trial.own is None:
            return math.inf
        drifts = [0.0]
        for label, output in self._check.outputs.judged.items():
            own = trial.own.get(label)
            theirs = None if own is None else output.laid_out(trial.theirs[output.key], own.shape)
            if own is None or theirs is None or own.shape != theirs.shape:
                return math.inf
            drifts += [distance(own, theirs)] if own.size else []
        return worst(*drifts)

    def _in_full(self, trial: _Trial) -> tuple[tuple[Verdict, SideCheck] | None, float]:
        """Padding, ties and rounding can all make a case look different. Also returns its drift with those left out."""
        variation, check = trial.on_their_state or trial.variation, self._check.anew()
        program = variation.in_place_of(self._given.batch.program)
        size = program.batch_size
        try:
            program = self._runner.bind(variation.for_runner(self._given.batch.program))
            batch = Batch(program, program.run(), 0, size, size)
        except CannotRun as error:
            return self._unrun(trial, Batch(program, {}, 0, size, size), trial.problem or str(error)), math.inf
        if trial.own is None:
            return self._unrun(trial, batch, trial.problem), math.inf
        check.add(batch)
        verdict = check.verdict()
        assert check.worst is not None
        check.worst = replace(check.worst, variation=variation, given=self._given)
        if verdict.drift is None:
            return None, 0.0
        drift = verdict.drift.relative_error
        shown = with_outputs(NO_OUTPUTS, (y for y in verdict.drift.outputs if not self._is_magnified(y, check)))
        is_off = shown.differs(self._limit) if check.outputs.is_exact else not shown.relative_error <= self._limit
        if is_off and (not drift <= _NO_ROUNDING * self._limit or self._differs_exactly(check)):
            return (self._on(verdict, variation), check), drift
        if trial.on_their_state and not (built_up := self._drift(trial)) <= self._limit:
            return (self._on(replace(verdict, drift=self._built_up(trial, batch)), variation), check), built_up
        return None, drift

    def _is_magnified(self, output: OutputDrift, check: SideCheck) -> bool:
        """Whether its drift has only grown as the other side's own rounding has, from the given inputs to these."""
        assert self._verdict.drift is not None and check.worst is not None  # noqa: PT018
        given = next((known for known in self._verdict.drift.outputs if known.name == output.name), None)
        if given is None or output.name not in check.outputs.judged or output.relative_error <= self._limit:
            return False
        key = check.outputs.judged[output.name].key
        before, now = (batch.tensors.own_drifts.get(key, 0.0) for batch in (self._given, check.worst))
        growth = now / max(before, FP32.unit_roundoff)
        return math.isfinite(growth) and output.relative_error <= _WORSE * growth * given.relative_error

    def _differs_exactly(self, check: SideCheck) -> bool:
        """Whether the two float64 runs differ too. They agree where the inputs are only ill-conditioned."""
        assert check.worst is not None
        batch, theirs = check.worst.batch, check.worst.tensors.inner
        if batch.program.opaque or not theirs:
            return True
        values = {output.value_in(batch.program, label) for label, output in check.outputs.judged.items()}
        exact = OutputCheck(check.outputs.judged)
        exact.add(
            batch,
            {"traced": Replay(batch.program, batch.actual).plain(values)},
            {**check.worst.tensors.arrays, **theirs},
            {},
        )
        return (drift := exact.drift("")) is None or drift.differs(self._limit / _WORSE)

    def _built_up(self, trial: _Trial, batch: Batch) -> Drift | None:
        """The drift of a step on each side's own state, where the two agree on the same state."""
        assert trial.own is not None
        found = OutputCheck(self._check.outputs.judged)
        own = {
            output.value_in(batch.program, label): to_tensor(trial.own[label]) for label, output in found.judged.items()
        }
        found.add(batch, {"deployed": own, "traced": own}, trial.theirs, {})
        return found.drift(self._verdict.path)

    def _unrun(self, trial: _Trial, batch: Batch, problem: str) -> tuple[Verdict, SideCheck]:
        variation, check = trial.on_their_state or trial.variation, self._check
        how = f"it does not run on {variation.label}, as the other side does ({problem})"
        refused = OutputCheck({}, unequal=dict.fromkeys(check.outputs.judged, f"it does not run on {variation.label}"))
        check.worst = WorstBatch(math.inf, batch, check.side.tensors(batch), variation=variation, given=self._given)
        unequal = (Difference("frozen-value", "size", how, side=check.role),)
        return replace(self._verdict, drift=refused.drift(self._verdict.path), unequal=unequal), check

    def _on(self, verdict: Verdict, variation: Variation) -> Verdict:
        assert verdict.drift is not None
        return replace(verdict, drift=replace(verdict.drift, case=variation.label))


@dataclass(frozen=True)
class _Step(Variation):
    @property
    def label(self) -> str:
        return self.change
