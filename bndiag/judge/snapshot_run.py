"""Taking a model's snapshot."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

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
from bndiag.judge.snapshot import Fingerprint, Recipe, Snapshot
from bndiag.measures.drift import LOGITS, WHOLE, judged_terms, output_metrics, wanted_outputs
from bndiag.options.settings import Settings
from bndiag.runtimes.program import Program, Value, as_array
from bndiag.runtimes.targets import candidate_targets

_MOST_SAMPLES, _MOST_ELEMENTS = 16, 640_000
"""The first samples alone are run, as many on every device: sixteen small ones, or four photos."""
_OUTPUT_LENGTH, _LAYER_LENGTH = 64, 8
"""The numbers kept of each. They give a movement to about a tenth, and to about a quarter."""
_SUPPRESSIONS = ("NonMaxSuppression", "torchvision::nms")
"""Later shapes depend on what these keep, so the actual run's choice has to stand."""
_RANDOM_OPERATORS = ("Random", "Bernoulli", "Multinomial")


def take_snapshot(model: Model, inputs: Inputs, settings: Settings) -> Snapshot:
    """Raises `CannotRun`, or `Unsupported` if the model has no repeatable float64 run."""
    settings = replace(settings, precision=None, batch_size=None)
    feeds = candidate_feeds(model, inputs, settings)
    elements = min(_MOST_ELEMENTS, _MOST_SAMPLES * feeds[0].sample_elements)
    program, actual, _ = next(start(model, candidate_targets(model, settings), feeds, settings.seed, elements).runs())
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
    return Snapshot(recipe, given, *_fingerprints(program, actual, wanted_outputs(program, settings.outputs)))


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


@torch.no_grad()
def _fingerprints(
    program: Program, actual: Mapping[str, Value], wanted: Mapping[str, str]
) -> tuple[dict[str, Fingerprint], dict[str, Fingerprint]]:
    """Those of the outputs, with the scores and logits behind them; and those of the layers."""
    steps = program.graph.upstream(wanted.values())
    if lost := [step.name for step in steps if actual.keys().isdisjoint(step.outputs)]:
        raise Unsupported(f"the float64 run stops at {lost[0]}")
    sites, layers = {site.steps[-1]: site.layer for site in program.sites}, dict[str, Fingerprint]()

    def visit(step: Step, values: Mapping[str, Value], results: dict[str, Value]) -> None:
        name = sites.get(step.name, step.name)
        if (step.name in sites or step.role in WEIGHTED_ROLES) and name not in layers:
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
            outputs[name] = Fingerprint.of(array[metric.index], length, metric.floor)
    for term in (term for term in terms if term.value not in wanted.values() and term.kind in (WHOLE, LOGITS)):
        label = term.output + f" before its {term.activation}" * term.metric.is_logits
        outputs[label] = Fingerprint.of(to_array(exact[term.value]), _OUTPUT_LENGTH, term.metric.floor)
    return outputs, layers
