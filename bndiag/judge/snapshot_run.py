"""Taking a model's snapshot."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from bndiag.cases.batches import Batch, batches
from bndiag.cases.candidates import candidate_feeds
from bndiag.cases.feed import InputFiles, named_paths
from bndiag.cases.starting import start
from bndiag.errors import Unsupported
from bndiag.exact.exact_run import exact_run
from bndiag.exact.rounding import WEIGHTED_ROLES
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import Model
from bndiag.graph.steps import Step
from bndiag.job import Inputs
from bndiag.judge.snapshot import Fingerprint, Projection, Recipe, Snapshot, Survey
from bndiag.measures.drift import LOGITS, WHOLE, judged_terms, output_metrics, wanted_outputs
from bndiag.measures.metric import in_float64
from bndiag.measures.predictions import scores_axis
from bndiag.numerics.formats import Array, is_float
from bndiag.options.settings import Settings
from bndiag.runtimes.program import Value, as_array
from bndiag.runtimes.targets import candidate_targets

_MOST_SAMPLES, _MOST_ELEMENTS = 16, 640_000
"""A batch is the same on every device: sixteen small samples, or four photos."""
_MOST_PREDICTIONS = 10_000
_FEWEST_ROWS, _FEW_COLUMNS = 8, 32
"""With fewer rows, some of many columns are small by chance."""
_LEAST_COLUMN = 1e-9
"""A column this much smaller than the largest may be float64's rounding."""
_OUTPUT_LENGTH, _LAYER_LENGTH = 64, 8
"""The numbers kept of each. They give a movement to about a tenth, and to about a quarter."""
_SURVEY_LENGTH = 16
_SUPPRESSIONS = ("NonMaxSuppression", "torchvision::nms")
"""Later shapes depend on what these keep, so the actual run's choice has to stand."""
_RANDOM_OPERATORS = ("Bernoulli", "Multinomial")


def take_snapshot(model: Model, inputs: Inputs, settings: Settings) -> Snapshot:
    """Raises `CannotRun`, or `Unsupported` if the model has no repeatable float64 run."""
    settings = replace(settings, precision=None, batch_size=None)
    model = replace(model, inputs=tuple(replace(spec, calibrated=None) for spec in model.inputs))
    feeds = candidate_feeds(model, inputs, settings)
    elements = min(_MOST_ELEMENTS, _MOST_SAMPLES * feeds[0].sample_elements)
    runs = batches(start(model, candidate_targets(model, settings), feeds, settings.seed, elements))
    first = next(runs)
    program = first.program
    if program.opaque:
        raise Unsupported(f"the module cannot be followed, since {program.opaque}")
    if any(step.op.startswith(_RANDOM_OPERATORS) for step in program.steps):
        raise Unsupported("the model draws random numbers")
    shapes = {spec.name: tuple(x.shape) for spec, x in zip(model.inputs, program.inputs.values(), strict=False)}
    recipe = Recipe(
        files=tuple(named_paths(inputs)),
        image=dict(settings.image),
        seed=settings.seed,
        shapes=shapes if inputs is None else {},
        outputs=tuple(settings.outputs),
        weights=settings.weights,
    )
    given = tuple(Fingerprint.of(to_array(tensor), _LAYER_LENGTH) for tensor in program.inputs.values())
    layers, surveyor = dict[str, Fingerprint](), _Surveyor()
    outputs = _outputs(first, settings, layers)
    for batch in chain([first], runs):
        settings.progress("snapshot", batch.first, batch.total)
        surveyor.add(batch, outputs if batch is first else _outputs(batch, settings, None))
    fingerprints = {name: Fingerprint.of(found.array, found.length, found.floor) for name, found in outputs.items()}
    return Snapshot(recipe, given, fingerprints, layers, surveyor.survey(first.total))


def retake_snapshot(model: Model, recorded: Snapshot, settings: Settings) -> Snapshot:
    """On the inputs of an earlier one."""
    recipe = recorded.recipe
    if len(recorded.inputs) == len(model.inputs):
        model = replace(model, optional_inputs=())
    # The name of a lone input does not matter.
    shapes = {name if len(recipe.shapes) > 1 else "": [shape] for name, shape in recipe.shapes.items()}
    files = [(name, Path(path)) for name, path in recipe.files]
    inputs = InputFiles(files) if files else None
    settings = replace(settings, image=recipe.image, seed=recipe.seed, shapes=shapes, outputs=recipe.outputs)
    return take_snapshot(model, inputs, settings)


class _Output(NamedTuple):
    """`length` is how many numbers are kept of it, and `floor` the least size of an element."""

    array: Array
    length: int
    floor: float


class _Surveyor:
    def __init__(self) -> None:
        self._inputs, self._predictions = Projection(_LAYER_LENGTH), list[int]()
        self._outputs: dict[str, Projection] = defaultdict(partial(Projection, _SURVEY_LENGTH))
        self._columns: dict[str, Projection] = defaultdict(partial(Projection, _SURVEY_LENGTH))

    def add(self, batch: Batch, outputs: Mapping[str, _Output]) -> None:
        for x in batch.program.inputs.values():
            self._inputs.add(to_array(x).astype(np.float64))
        for name, (array, _, floor) in outputs.items():
            self._outputs[name].add(array, floor)
            self._columns[name].add(np.zeros(0) if floor else _at_one_size(array), 1)
        predictions = (_predictions(name, output.array, batch) for name, output in outputs.items())
        self._predictions += next(filter(None, predictions), [])[: _MOST_PREDICTIONS - len(self._predictions)]

    def survey(self, samples: int) -> Survey:
        outputs, columns = (
            {name: sums.fingerprint() for name, sums in found.items()} for found in (self._outputs, self._columns)
        )
        return Survey(samples, self._inputs.fingerprint(), outputs, columns, tuple(self._predictions))


def _at_one_size(array: Array) -> Array:
    """Each column over its size, plus the logarithm of that. One that is mostly 0 counts at the largest one's size."""
    if array.ndim < 2 or not is_float(array) or not np.isfinite(array).all() or not array.any():
        return np.zeros(0)
    columns = np.moveaxis(array, 2 if array.ndim == 3 else 1, -1)
    columns = columns.reshape(-1, columns.shape[-1])
    if len(columns) < _FEWEST_ROWS and columns.shape[1] > _FEW_COLUMNS:
        return np.zeros(0)
    sizes = np.sqrt(np.square(columns).mean(0))
    is_dense = 2 * np.count_nonzero(columns, axis=0) > len(columns)
    sizes = np.where(is_dense, np.maximum(sizes, _LEAST_COLUMN * sizes.max()), sizes.max())
    return columns / sizes + np.log(sizes)


def _predictions(name: str, array: Array, batch: Batch) -> list[int]:
    """The labels that an output gives or is, if any."""
    if not array.ndim or len(array) != batch.program.batch_size:
        return []
    array = array[: batch.samples]
    axis = scores_axis(name, in_float64(array), None) if is_float(array) else None
    return (
        []
        if axis is None and is_float(array)
        else (array if axis is None else array.argmax(axis)).astype(int).ravel().tolist()
    )


@torch.no_grad()
def _outputs(batch: Batch, settings: Settings, layers: dict[str, Fingerprint] | None) -> dict[str, _Output]:
    """The outputs, with the scores and logits behind them. The fingerprints of the layers go into `layers`."""
    program, actual, wanted = batch.program, batch.actual, wanted_outputs(batch.program, settings.outputs)
    steps = program.graph.upstream(wanted.values())
    if lost := [step.name for step in steps if actual.keys().isdisjoint(step.outputs)]:
        raise Unsupported(f"the float64 run stops at {lost[0]}")
    sites = {site.steps[-1]: site.layer for site in program.sites}

    def visit(step: Step, values: Mapping[str, Value], results: dict[str, Value]) -> None:
        name = sites.get(step.name, step.name)
        if layers is not None and (step.name in sites or step.role in WEIGHTED_ROLES) and name not in layers:
            layers[name] = Fingerprint.of(to_array(results[step.outputs[0]]), _LAYER_LENGTH)

    # Unlike the analysis, it borrows no order from the actual run, which differs between machines.
    own = {name for step in steps if step.role == "ranking" and step.op not in _SUPPRESSIONS for name in step.outputs}
    borrowed = {name: value for name, value in actual.items() if name not in own}
    terms = judged_terms(program, wanted, actual.keys(), actual)
    exact = exact_run(program, steps, borrowed, {*wanted.values(), *(term.value for term in terms)}, visit)
    outputs = {}
    for label, value in wanted.items():
        if (array := as_array(exact[value] if value in exact else program.constant(value))) is None:
            raise Unsupported(f"the output {label} is no tensor of numbers")
        for kind, metric in output_metrics(value, program.graph.producers, actual).items():
            name, length = (label, _OUTPUT_LENGTH) if kind == WHOLE else (f"{label}, {kind}", _LAYER_LENGTH)
            outputs[name] = _Output(array[metric.index], length, metric.floor)
    for term in (term for term in terms if term.value not in wanted.values() and term.kind in (WHOLE, LOGITS)):
        label = term.output + f" before its {term.activation}" * term.metric.is_logits
        outputs[label] = _Output(to_array(exact[term.value]), _OUTPUT_LENGTH, term.metric.floor)
    return outputs
