"""One model against a reference, another runtime's dump, or both."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, permutations
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from bndiag.analysis.rounding import expectation
from bndiag.comparison.batches import Batch, batches, start_model
from bndiag.comparison.matching.sketches import orient
from bndiag.comparison.outcome import Outcome
from bndiag.comparison.outputs.check import OutputCheck, with_outputs
from bndiag.comparison.references.dump import DumpComparison
from bndiag.comparison.references.model import compare_models
from bndiag.comparison.search.noise import NARROW_FORMATS, Precisions
from bndiag.errors import BndiagError
from bndiag.formats import is_model_file, load_model
from bndiag.formats.dumps.dump import Dump, read_dump
from bndiag.formats.pytorch.module import to_tensor
from bndiag.formats.pytorch.weights import is_averaged, is_module, is_tensor, to_array
from bndiag.graph.model import Model
from bndiag.inputs.feed import ConfiguredInputs, InputArrays
from bndiag.inputs.fitting import Fit, choose, is_input_name, looks_like_input
from bndiag.numerics.formats import FORMATS, FP32, Array
from bndiag.options.settings import Settings
from bndiag.records import Run, Skipped
from bndiag.rules.evidence import Measurements
from bndiag.support.wording import some, spell_shape


def load_other(source: Any, model: Model, settings: Settings) -> Model | Dump:
    """A reference or a dump: from a path, a live module, or a mapping of names to arrays."""
    if isinstance(source, Mapping):
        return Dump("the given arrays", [{str(key): to_array(each) for key, each in source.items() if is_tensor(each)}])
    settings = _for_the_reference(model, settings)
    if is_module(source):
        return load_model(source, settings)
    if not isinstance(source, str | os.PathLike):
        raise BndiagError(f"a reference is a path, a torch.nn.Module or a dict of arrays, not {type(source).__name__}")
    if not is_model_file(Path(source)):
        return _as_runs(read_dump(Path(source)), model)
    other = load_model(source, settings)
    return other if other.source or any(is_averaged(each.id) for each in model.layers) else _without_averages(other)


def _as_runs(dump: Dump, model: Model) -> Dump:
    """For a model of one input, input_0, output_0, input_1 and so on are a run for each number."""
    runs: dict[str, dict[str, Array]] = defaultdict(dict)
    for key, array in dump.runs[0].items():
        stem, _, number = key.rpartition("_")
        runs[number][stem] = array
    stems = [sorted(each) for each in runs.values()]
    numbered = len(runs) > 1 and all(map(str.isdigit, runs)) and all(each == stems[0] for each in stems)
    plain = len(dump.runs) == len(model.inputs) == 1 and not (dump.untyped or dump.text_errors)
    if plain and numbered and len(stems[0]) > 1 and any(is_input_name(each, model.inputs) for each in stems[0]):
        return replace(dump, runs=list(runs.values()))
    return dump


def _for_the_reference(model: Model, settings: Settings) -> Settings:
    """--factory and --weights describe the model if that is a PyTorch file. Else they can only mean the reference."""
    taken = model.framework == "pytorch" and os.path.isfile(model.path)  # noqa: PTH113
    factory, weights = (None, None) if taken else (settings.factory, settings.weights)
    return replace(settings, factory=settings.ref_factory or factory, weights=settings.ref_weights or weights)


def _without_averages(other: Model) -> Model:
    """A checkpoint that holds the net twice stands for the one that was trained."""
    layers = tuple(each for each in other.layers if not is_averaged(each.id))
    if len(layers) in (0, len(other.layers)):
        return other
    return replace(
        other,
        layers=layers,
        weights=lambda: (each for each in other.weights() if not is_averaged(each[0])),
        skipped=(*other.skipped, Skipped("the averaged copy", "choose its prefix with --ref-weights", "other-weights")),
    )


def run_comparison(
    model: Model, reference: Any, actual: Any, inputs: Any, settings: Settings
) -> tuple[list[Outcome], Any]:
    """The outcome for each side, the one that gives the drift first; and the inputs that were used."""
    theirs = None if reference is None else load_other(reference, model, settings)
    suspect = None if actual is None else load_other(actual, model, settings)
    if isinstance(suspect, Model):
        raise BndiagError(f"--actual {suspect.path} is a model, not a dump; pass it as MODEL, and the other as --ref")
    dumps = {side: each for side, each in (("actual", suspect), ("reference", theirs)) if isinstance(each, Dump)}
    names = {key for dump in dumps.values() for key in dump.runs[0]}
    if not isinstance(theirs, Model) and (unknown := [key for key in settings.pairs if key not in names]):
        raise BndiagError(f"--map: the dump has no tensor {unknown[0]!r}; it has {some(sorted(names))}")
    outcomes: list[Outcome] = []
    if isinstance(inputs, ConfiguredInputs):
        inputs = None if dumps and any(_input_fits(model, each) for each in dumps.values()) else inputs.given
    if dumps:
        outcomes, inputs = _with_likeliest_inputs(model, dumps, inputs, settings)
    if isinstance(theirs, Model):
        outcomes.append(compare_models(model, theirs, inputs, settings))
        choices = (each for each in theirs.skipped if each.kind == "other-weights")
        outcomes[-1].assumptions += [
            f"the reference is read without {each.what}; see --ref-weights" for each in choices
        ]
    return outcomes, inputs


def _with_likeliest_inputs(
    model: Model, dumps: Mapping[Any, Dump], inputs: Any, settings: Settings
) -> tuple[list[Outcome], Any]:
    """With the reading of the inputs from which the first matched tensor departs least."""
    results, failures = [], []
    for choice in [inputs] if inputs is not None else _dumped_inputs(model, list(dumps.values())):
        try:
            outcomes = _with_dumps(model, dumps, choice, settings)
        except BndiagError as error:
            failures.append(error)
            continue
        results.append((_first_departure(outcomes[0], len(model.inputs)), outcomes, choice))
        if results[-1][0] < 0.1:
            break
    if results:
        return min(results, key=lambda result: result[0])[1:]
    takes = some(f"{spec.name} {spell_shape(spec.shape or ())}" for spec in model.inputs)
    paths = " and ".join(each.path for each in dumps.values())
    missing = BndiagError(f"{paths}: holds no input for the model ({takes}); add it to the dump, or pass --input")
    raise failures[0] if failures else missing


def _first_departure(outcome: Outcome, inputs: int) -> float:
    residuals = [each.residual for each in outcome.comparison.pairs[:inputs] if each.residual is not None]
    return max(residuals, default=outcome.drift.relative_error if outcome.drift else math.inf)


def _dumped_inputs(model: Model, dumps: list[Dump]) -> Iterator[InputArrays]:
    """The ways to read the inputs that a dump holds, likeliest first."""
    if model.source is None:
        yield InputArrays("", [])  # refused when the model is started
        return
    holders = [(dump, fits) for dump in reversed(dumps) if (fits := _input_fits(model, dump))]
    if len(holders) == 2 and all(looks_like_input(each.key) for _, fits in holders for each in fits.values()):
        first, second = (np.sort(np.concatenate([each.array.ravel() for each in fits.values()])) for _, fits in holders)
        if first.shape != second.shape or not np.allclose(first, second, rtol=1e-2, atol=1e-3):
            raise BndiagError(f"{dumps[0].path} and {dumps[1].path} hold different inputs; make both from the same")
    for dump in reversed(dumps):
        for reading, _ in dump.readings():
            fits = _input_fits(model, reading)
            keys = {name: each.key for name, each in fits.items()}
            shapes = {name: each.array.shape for name, each in fits.items()}
            # Inputs of one shape whose names say nothing may be in any order.
            orders = [keys.values()] if all(name == key for name, key in keys.items()) else permutations(keys.values())
            for order in (dict(zip(keys, each, strict=True)) for each in islice(orders, 24) if fits):
                if all(reading.runs[0][key].shape == reading.runs[0][keys[name]].shape for name, key in order.items()):
                    runs = [{name: run[key] for name, key in order.items()} for run in reading.runs]
                    yield InputArrays(dump.path, runs)
                    turned = [{name: _channel_last(array, shapes[name]) for name, array in run.items()} for run in runs]
                    if any(turned[0][name] is not array for name, array in runs[0].items()):
                        yield InputArrays(f"{dump.path} (read as channel-last)", turned)


def _input_fits(model: Model, dump: Dump) -> dict[str, Fit]:
    """Empty unless every input is there. Any flat array has the size of something, so that needs a name too."""
    arrays, specs = dump.runs[0], model.inputs
    named = {key: each for key, each in arrays.items() if looks_like_input(key) or is_input_name(key, specs)}
    shaped = {key: each for key, each in arrays.items() if each.ndim != 1 or key in named}
    fits = choose(shaped, specs) or choose(named, [replace(spec, shape=None) for spec in specs if spec.guessed])
    return fits if len(fits) == len(specs) else {}


def _channel_last(array: Array, shape: tuple[int, ...]) -> Array:
    """The array read as channel-last, where its shape cannot tell: it is flat, or the same either way."""
    stored = (shape[0], *shape[2:], shape[1]) if len(shape) > 2 else None
    ambiguous = stored and (array.shape == stored == shape or array.shape == (math.prod(shape),))
    return np.moveaxis(array.reshape(stored), -1, 1) if stored and ambiguous else array


def _with_dumps(model: Model, dumps: Mapping[Any, Dump], inputs: Any, settings: Settings) -> list[Outcome]:
    started, settings = start_model(model, inputs, settings, runs=max(len(each.runs) for each in dumps.values()))
    comparisons = [DumpComparison(dump, side, settings) for side, dump in dumps.items()]
    between: OutputCheck | None = None
    for batch in batches(started):
        settings.progress("samples", batch.first, batch.total)
        arrays = [each.add(batch) for each in comparisons]
        if len(comparisons) == 2:
            between = _between_dumps(between, batch, comparisons, arrays)
    outcomes = [each.outcome(_precisions(model, each.dump, settings)) for each in comparisons]
    if "actual" in dumps:
        asked, feed = FORMATS[settings.precision or model.stored_format.name], started.feed
        expected = expectation(batch.program, batch.actual, asked, settings.outputs)
        run = Run(
            exact_device=str(started.runner.target.exact_device),
            precision=expected.precision.name,
            tolerance=expected.tolerance if settings.tolerance is None else settings.tolerance,
            input_source=feed.source,
            inputs=feed.description,
            samples=feed.samples,
            assumptions=(*feed.assumptions, *expected.assumptions),
        )
        outcomes[0].unscanned = Measurements(batch.program.layers, run)
    if between and outcomes[0].drift and (drift := between.drift(comparisons[1].dump.path, outcomes[0].drift.partial)):
        others = [each for each in outcomes[0].drift.outputs if each.name not in between.judged]
        outcomes[0].drift, outcomes[1].drift = with_outputs(drift, others), None
    elif between:
        reason = "the two dumps share no output, so each is judged against the model"
        outcomes[0].skipped.append(Skipped("the drift between the dumps", reason, "outputs"))
    return outcomes


def _between_dumps(
    check: OutputCheck | None,
    batch: Batch,
    comparisons: Sequence[DumpComparison],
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
    check.add(
        {"traced": dumped}, arrays[1], comparisons[1].dump.text_errors | comparisons[0].dump.text_errors, batch.first
    )
    return check


def _precisions(model: Model, dump: Dump, settings: Settings) -> Precisions:
    """A dump that bndiag wrote says how it was computed, so no other format is suspected."""
    weights = model.stored_format if model.stored_format.fraction_bits < FP32.fraction_bits else None
    formats = tuple(each for each in NARROW_FORMATS if dump.precision not in FORMATS or each.name == dump.precision)
    return Precisions(formats, weights, casts=settings.precision is None)
