"""One model against a reference, another runtime's dump, or both."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor

from bndiag.cases.batches import Batch, batches, check_runnable, start_model
from bndiag.cases.feed import ConfiguredInputs
from bndiag.errors import BndiagError, describe, wants_traceback
from bndiag.exact.rounding import expectation
from bndiag.explain.narrow_files import without_quantization
from bndiag.explain.outcome import Outcome, Side
from bndiag.formats.pytorch.module import to_tensor
from bndiag.graph.model import Model
from bndiag.judge.output_check import OutputCheck
from bndiag.judge.side_check import Follower, TensorComparison
from bndiag.measures.output_sums import with_outputs
from bndiag.measures.padding import Padding
from bndiag.numerics.formats import FORMATS, Array
from bndiag.options.settings import Settings
from bndiag.records import Run, Skipped
from bndiag.rules.evidence import Measurements
from bndiag.sides.dump_inputs import check_all_given, check_samples, dumped_inputs, input_fits
from bndiag.sides.matching.sketches import orient
from bndiag.sides.readers import read_reference
from bndiag.sides.side import Reference
from bndiag.support.wording import some, spell_shape

_RIGHT_INPUTS = 0.1
"""Where the first tensors agree this well, no other reading of the inputs is tried."""


def run_comparison(
    model: Model,
    reference: object,
    actual: object,
    inputs: object,
    settings: Settings,
    follower: Follower | None = None,
) -> tuple[list[Outcome], Any, Model]:
    """The outcome for each side, the one that gives the drift first; and the inputs and the model as they were used.

    A `follower` gets the run against the reference that counts, and no causes are searched for.
    """
    suspect = None if actual is None else _read_suspect(actual, model, settings)
    theirs = None if reference is None else read_reference(reference, model, settings)
    model = _unfolded(model, theirs) if theirs else model
    sides: dict[Side, Reference | None] = {"actual": suspect, "reference": theirs}
    together = {side: each for side, each in sides.items() if each and (each.is_saved or each.is_original)}
    apart = theirs if "reference" not in together else None
    dumps = [each.dump for each in together.values() if each.is_saved]
    if not apart and len(dumps) == len(together):
        _check_mapped_names(together, settings)
    if isinstance(inputs, ConfiguredInputs):
        inputs = None if any(input_fits(model, each) for each in dumps) else inputs.given
    outcomes: list[Outcome] = []
    if dumps or (together and inputs is not None):
        outcomes, inputs = _with_likeliest_inputs(model, together, inputs, settings, follower)
    elif together:
        outcomes, model = _with_random_inputs(model, together, settings, follower)
    if not apart:  # an original has told its names only now
        _check_mapped_names(together, settings)
    elif by_weights := apart.compared_by_weights(inputs):
        outcomes.append(apart.completed(by_weights))
    else:
        settings = replace(settings, batch_size=apart.batch_size or settings.batch_size)
        outcomes += _Run(model, {"reference": apart}, inputs, settings, follower).outcomes()
    return outcomes, inputs, model


def _unfolded(model: Model, reference: Reference) -> Model:
    """The folded layers only explain, so the verdict does without them if they cannot be found."""
    try:
        return reference.unfolded(model)
    except Exception as error:
        if wants_traceback(error):
            raise
        skipped = Skipped("the search for folded layers", describe(error), "explanation")
        return replace(model, skipped=(*model.skipped, skipped))


def _check_mapped_names(sides: Mapping[Side, Reference], settings: Settings) -> None:
    names = {name for each in sides.values() for name in each.names()}
    if unknown := [key for key in settings.pairs if key not in names]:
        what = "the dump" if all(each.is_saved for each in sides.values()) else "the other side"
        raise BndiagError(f"--map: {what} has no tensor {unknown[0]!r}; it has {some(sorted(names))}")


def _read_suspect(source: object, model: Model, settings: Settings) -> Reference:
    suspect = read_reference(source, model, replace(settings, ref_factory=None))
    if suspect.is_saved or suspect.is_original:
        return suspect
    check_runnable(model)
    refusal = f"--actual {suspect.dump.path} is a model, not a dump; pass it as MODEL, and the other as --ref"
    raise suspect.not_runnable or BndiagError(refusal)


def _with_random_inputs(
    model: Model, sides: Mapping[Side, Reference], settings: Settings, follower: Follower | None
) -> tuple[list[Outcome], Model]:
    """In the sizes that an original fixes, and in the first layout with which the model runs."""
    choices = [] if settings.shapes else [specs for each in sides.values() for specs in each.narrowed_inputs()]
    failures = []
    for specs in dict.fromkeys(choices or [model.inputs]):
        narrowed = model if specs == model.inputs else replace(model, inputs=specs)
        try:
            return _Run(narrowed, sides, None, settings, follower).outcomes(), narrowed
        except BndiagError as error:
            failures.append(error)
    raise failures[0]


def _with_likeliest_inputs(
    model: Model, sides: Mapping[Side, Reference], inputs: object, settings: Settings, follower: Follower | None
) -> tuple[list[Outcome], Any]:
    """With the reading of the inputs for which the first matched tensor differs least."""
    dumps, failures = [each.dump for each in sides.values() if each.is_saved], []
    best: tuple[_Run, Any] | None = None
    for choice in [inputs] if inputs is not None else dumped_inputs(model, dumps):
        try:
            run = _Run(model, sides, choice, settings, follower)
        except BndiagError as error:
            failures.append(error)
            continue
        if best is None or run.first_error < best[0].first_error:
            best = run, choice
        if run.first_error < _RIGHT_INPUTS:
            break
    if best:  # a follower has the last run, which need not be the best
        run = _Run(model, sides, best[1], settings, follower) if follower and best[1] is not choice else best[0]
        return run.outcomes(), best[1]
    takes = some(f"{spec.name} {spell_shape(spec.shape or ())}" for spec in model.inputs)
    paths = " and ".join(each.path for each in dumps)
    missing = BndiagError(f"{paths}: holds no input for the model ({takes}); add it to the dump, or pass --input")
    raise failures[0] if failures else missing


class _Run:
    """All batches through the model and its other sides. The search for causes waits for `outcomes`."""

    def __init__(
        self,
        model: Model,
        sides: Mapping[Side, Reference],
        inputs: object,
        settings: Settings,
        follower: Follower | None,
    ) -> None:
        self._model, self._has_suspect = model, "actual" in sides
        runs = max(len(each.dump.runs) for each in sides.values())
        self._started, self._settings = start_model(model, inputs, settings, runs=runs)
        for each in (each for each in sides.values() if each.is_saved and self._started.feed.source == "given"):
            check_samples(model, each.dump, self._started.feed.samples)
        if follower:
            follower.begin(self._started)
        self._comparisons = [TensorComparison(each, side, self._settings, follower) for side, each in sides.items()]
        self._between: OutputCheck | None = None
        for batch in batches(self._started):
            settings.progress("samples", batch.first, batch.total)
            for each in (each for each in sides.values() if each.is_saved and not batch.first):
                check_all_given(model, each.dump, batch.program.named_inputs, settings.pairs)
            if batch.samples == batch.total:
                self._started.runner.rest()
            arrays = [each.add(batch) for each in self._comparisons]
            if len(self._comparisons) == 2:
                self._between = _between_dumps(self._between, batch, self._comparisons, arrays)
        self._last_batch = batch

    @cached_property
    def first_error(self) -> float:
        error = self._comparisons[0].first_error(len(self._model.inputs))
        return math.inf if math.isnan(error) else error

    def outcomes(self) -> list[Outcome]:
        outcomes, between = [each.outcome() for each in self._comparisons], self._between
        if self._last_batch.program.fake_quantized:  # which the search, on the exact run, does not see
            outcomes = [without_quantization(each, self._model.path) for each in outcomes]
        main = outcomes[0]
        if self._has_suspect:
            main.unscanned = self._unscanned()
        if between and main.drift and (drift := between.drift(self._comparisons[1].dump.path, main.drift.partial)):
            others = [each for each in main.drift.outputs if each.name not in between.judged]
            main.drift, outcomes[1].drift = with_outputs(drift, others), None
        elif between:
            reason = "the two dumps share no output, so each is judged against the model"
            main.skipped.append(Skipped("the drift between the dumps", reason, "outputs"))
        return outcomes

    def _unscanned(self) -> Measurements:
        settings, batch, feed = self._settings, self._last_batch, self._started.feed
        asked = FORMATS[settings.float_precision or self._model.stored_format.name]
        expected = expectation(batch.program, batch.actual, asked, settings.outputs)
        run = Run(
            exact_device=str(self._started.runner.target.exact_device),
            precision=expected.name,
            tolerance=expected.tolerance if settings.tolerance is None else settings.tolerance,
            input_source=feed.source,
            inputs=feed.description,
            samples=feed.samples,
            assumptions=(*feed.assumptions, *expected.assumptions),
        )
        return Measurements(batch.program.layers, run)


def _between_dumps(
    check: OutputCheck | None,
    batch: Batch,
    comparisons: Sequence[TensorComparison],
    arrays: Sequence[Mapping[str, Array]],
) -> OutputCheck:
    """Adds a batch of the suspect's outputs against the reference's."""
    suspect, reference = (each.check for each in comparisons)
    if check is None:
        sound = [label for label in suspect.judged if label in reference.judged]
        sound = [label for label in sound if not (suspect.sums[label].mismatch or reference.sums[label].mismatch)]
        check = OutputCheck(batch.program, batch.actual, {label: reference.judged[label] for label in sound}, {})
    dumped = {}
    for each in (suspect.judged[label] for label in check.judged):
        like = batch.actual.get(each.value)
        if isinstance(like, Tensor) and each.key in arrays[0] and arrays[0][each.key].size == like.numel():
            dumped[each.value] = to_tensor(orient(arrays[0][each.key], tuple(like.shape), each.orientation))
    lossy = comparisons[1].dump.text_errors | comparisons[0].dump.text_errors
    check.add({"traced": dumped}, arrays[1], lossy, batch.first, Padding.of(batch.program))
    return check
