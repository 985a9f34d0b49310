"""The loop of a comparison: each batch through the model and its other sides."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from bndiag.cases.batches import Batch, batches, start_model
from bndiag.cases.feed import ConfiguredInputs
from bndiag.cases.random_inputs import guess_shapes, size_guesses
from bndiag.errors import BndiagError, OptionError, OtherSideRefuses
from bndiag.formats.pytorch.module import to_tensor
from bndiag.graph.model import InputSpec, Model
from bndiag.job import Inputs
from bndiag.judge.other_cases import OtherCases
from bndiag.judge.output_check import OutputCheck
from bndiag.judge.side_check import Follower, SideCheck
from bndiag.judge.verdict import Verdict, run_of
from bndiag.measures.criteria import Criteria
from bndiag.measures.output_sums import with_outputs
from bndiag.numerics.formats import Array, nan_as_inf
from bndiag.options.settings import Settings
from bndiag.records import Skipped
from bndiag.sides.dump import check_all_given, check_samples, dumped_inputs, input_fits
from bndiag.sides.matching.sketches import orient
from bndiag.sides.side import Role, Side
from bndiag.support.wording import some, spell_shape

_RIGHT_INPUTS = 0.1
"""Where the first tensors agree this well, no other reading of the inputs is tried."""


@dataclass(frozen=True)
class Judgement:
    """A verdict for each side, with the check that gave it; and the `model` and the `inputs` as they were used."""

    model: Model
    inputs: Inputs
    verdicts: Sequence[tuple[Verdict, SideCheck]]

    @property
    def first_error(self) -> float:
        """Of the first tensors that were paired, which tell best whether the inputs were read rightly."""
        verdict, check = self.verdicts[0]
        return nan_as_inf(max(check.first_errors, default=verdict.drift.relative_error if verdict.drift else math.inf))


def judge(
    model: Model, sides: Mapping[Role, Side], inputs: Inputs, settings: Settings, follower: Follower | None = None
) -> Judgement:
    """The verdict that gives the drift comes first. A `follower` gets the run against the reference that counts.

    A reference model runs apart from a suspect, since it may take only batches of one size.
    """
    together = {role: side for role, side in sides.items() if role == "actual" or side.is_saved or side.is_original}
    dumps = [side.dump for side in sides.values() if side.is_saved]
    if len(dumps) == len(sides):
        _check_mapped_names(sides, settings)
    if isinstance(inputs, ConfiguredInputs):
        inputs = None if any(input_fits(model, dump) for dump in dumps) else inputs.given
    found = Judgement(model, inputs, ())
    if dumps or (together and inputs is not None):
        found = _with_likeliest_inputs(model, together, inputs, settings, follower)
    elif together:
        found = _with_random_inputs(model, together, settings, follower)
    if len(together) < len(sides):
        settings = replace(settings, batch_size=sides["reference"].batch_size or settings.batch_size)
        reference: dict[Role, Side] = {"reference": sides["reference"]}
        if found.inputs is None and not together:
            return _with_random_inputs(model, reference, settings, follower)
        apart = _run(found.model, reference, found.inputs, settings, follower)
        return replace(found, verdicts=[*found.verdicts, *apart.verdicts])
    if all(side.is_saved or side.is_original for side in sides.values()):  # An original has told its names only now.
        _check_mapped_names(sides, settings)
    return found


def _run(
    model: Model, sides: Mapping[Role, Side], inputs: Inputs, settings: Settings, follower: Follower | None
) -> Judgement:
    started, settings = start_model(model, inputs, settings, runs=max(len(side.dump.runs) for side in sides.values()))
    if follower:
        follower.begin(started)
    checks, between = list[SideCheck](), None
    for batch in batches(started, settings.progress):
        if not batch.first:
            run = run_of(started, batch, settings)
            criteria = Criteria.of(run.precision, run.tolerance, settings, started.feed)
            checks = [SideCheck(side, role, settings, run, criteria, follower) for role, side in sides.items()]
            for dump in (side.dump for side in sides.values() if side.is_saved):
                check_all_given(model, dump, batch.program.named_inputs, settings.pairs)
                if started.feed.source == "given":
                    check_samples(model, dump, started.feed.samples)
        if batch.samples == batch.total:
            started.runner.rest()
        arrays = [check.add(batch) for check in checks]
        if len(checks) == 2:
            between = _between_sides(between, batch, checks, arrays)
    verdicts = [check.verdict() for check in checks]
    if len(checks) == 1 and _is_to_be_varied(checks[0], verdicts[0], settings):
        verdicts[0], checks[0] = OtherCases(model, started.runner, checks[0], verdicts[0]).judged()
        started.runner.rest()
    for side in sides.values():
        side.rest()
    return Judgement(model, inputs, list(zip(_against_each_other(verdicts, between), checks, strict=True)))


def _is_to_be_varied(check: SideCheck, verdict: Verdict, settings: Settings) -> bool:
    """Both sides run, and agree so far. Tensors that the user has chosen are no outputs of a plain run."""
    assert verdict.run is not None
    agree = verdict.drift and not (verdict.drift.differs(verdict.run.tolerance) or verdict.mismatches)
    are_outputs = check.worst and check.worst.batch.program.outputs.keys() >= check.outputs.judged.keys()
    return bool(settings.vary and check.side.can_vary and agree and are_outputs and not verdict.not_compared)


def _check_mapped_names(sides: Mapping[Role, Side], settings: Settings) -> None:
    names = {name for side in sides.values() for name in side.names()}
    if unknown := [key for key in settings.pairs if key not in names]:
        what = "the dump" if all(side.is_saved for side in sides.values()) else "the other side"
        raise OptionError("map", f"--map: {what} has no tensor {unknown[0]!r}; it has {some(sorted(names))}")


def _with_random_inputs(
    model: Model, sides: Mapping[Role, Side], settings: Settings, follower: Follower | None
) -> Judgement:
    """In the sizes that an original fixes, and in the first layout with which the model runs."""
    choices = (
        [] if settings.shapes else [specs for side in sides.values() for specs in side.narrowed_inputs(model.inputs)]
    )
    failures = []
    for specs in dict.fromkeys(choices or [model.inputs]):
        for sized in (specs, *_in_other_sizes(specs, settings)):
            try:
                narrowed = model if sized == model.inputs else replace(model, inputs=sized)
                return _run(narrowed, sides, None, settings, follower)
            except OtherSideRefuses as error:
                failures.append(BndiagError(f"{error}; no guessed size suits both sides, so pass --input or --shape"))
            except BndiagError as error:
                failures.append(error)
                if sized is specs:
                    break
    raise failures[0]


def _in_other_sizes(specs: Sequence[InputSpec], settings: Settings) -> Iterator[tuple[InputSpec, ...]]:
    """For a reference that does not take the first size with which the model runs."""
    is_open = any(spec.shape is None or None in spec.shape[1:] for spec in specs)
    for size in size_guesses(specs)[1:] if is_open and not settings.shapes else ():
        shapes = guess_shapes(specs, 1, size)
        yield tuple(replace(spec, shape=shapes[spec.name]) for spec in specs)


def _with_likeliest_inputs(
    model: Model, sides: Mapping[Role, Side], inputs: Inputs, settings: Settings, follower: Follower | None
) -> Judgement:
    """With the reading of the inputs for which the first matched tensor differs least."""
    dumps, failures = [side.dump for side in sides.values() if side.is_saved], []
    best: Judgement | None = None
    for choice in [inputs] if inputs is not None else dumped_inputs(model, dumps):
        try:
            found = _run(model, sides, choice, settings, follower)
        except BndiagError as error:
            failures.append(error)
            continue
        if best is None or found.first_error < best.first_error:
            best = found
        if found.first_error < _RIGHT_INPUTS:
            break
    if best:  # A follower has the last run, which need not be the best.
        return _run(model, sides, best.inputs, settings, follower) if follower and best.inputs is not choice else best
    takes = some(f"{spec.name} {spell_shape(spec.shape or ())}" for spec in model.inputs)
    paths = " and ".join(dump.path for dump in dumps)
    missing = BndiagError(f"{paths}: holds no input for the model ({takes}); add it to the dump, or pass --input")
    raise failures[0] if failures else missing


def _between_sides(
    between: OutputCheck | None, batch: Batch, checks: Sequence[SideCheck], arrays: Sequence[Mapping[str, Array]]
) -> OutputCheck:
    """Adds a batch of the suspect's outputs against the reference's."""
    suspect, reference = (check.outputs for check in checks)
    if between is None:
        sound = [label for label in suspect.judged if label in reference.judged]
        sound = [label for label in sound if not (suspect.sums[label].mismatch or reference.sums[label].mismatch)]
        between = OutputCheck({label: reference.judged[label] for label in sound}, reference.criteria)
    dumped = {}
    for judged in (suspect.judged[label] for label in between.judged):
        like, array = batch.actual.get(judged.value), arrays[0].get(judged.key)
        if isinstance(like, Tensor) and array is not None and array.size == like.numel():
            dumped[judged.value] = to_tensor(orient(array, tuple(like.shape), judged.orientation))
    between.add(batch, {"traced": dumped}, arrays[1], checks[1].side.dump.text_errors | checks[0].side.dump.text_errors)
    return between


def _against_each_other(verdicts: Sequence[Verdict], between: OutputCheck | None) -> Sequence[Verdict]:
    """With a suspect and a reference, the drift is that between the two, and the model only explains it."""
    if between is None:
        return verdicts
    suspect, reference = verdicts
    if suspect.drift and (drift := between.drift(reference.path)):
        drift = replace(drift, partial=suspect.drift.partial)
        others = [output for output in suspect.drift.outputs if output.name not in between.judged]
        return replace(suspect, drift=with_outputs(drift, others)), replace(reference, drift=None)
    reason = "the two dumps share no output, so each is judged against the model"
    skipped = Skipped("the drift between the dumps", reason, "outputs")
    return replace(suspect, skipped=(*suspect.skipped, skipped)), reference
