"""The way of one model from its file to its report."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bndiag.errors import BndiagError, describe, wants_traceback
from bndiag.formats import find_models, load_model
from bndiag.formats.originals.files import preparing
from bndiag.graph.model import Model, inner_steps
from bndiag.numerics.formats import FORMATS, format_of
from bndiag.options.settings import DEFAULT_EPSILON, INT8, Settings
from bndiag.records import Drift, ModelReport, Run, Skipped
from bndiag.rules import apply_rules
from bndiag.rules.evidence import Difference, Evidence, Measurements
from bndiag.rules.ranking import find_part, model_report
from bndiag.support.wording import count
from bndiag.version import __version__

if TYPE_CHECKING:
    from bndiag.explain.correspondence import Correspondence


def expand(sources: Iterable[Any]) -> Iterator[Any]:
    """Each folder as the model files in it. One that has none stays, to be refused in its turn."""
    for source in sources:
        is_folder = isinstance(source, str | os.PathLike) and os.path.isdir(source)  # noqa: PTH112
        yield from (find_models(Path(source)) if is_folder else None) or [source]


def load(source: object, settings: Settings) -> Model:
    """The model, with the batch norms that --source shows to be folded into it."""
    model = load_model(source, settings)
    if settings.precision == INT8 and model.framework != "onnx":
        raise BndiagError(f"{model.path}: --precision int8 is for ONNX files; a module's fake quantisers need no flag")
    if settings.precision == INT8 and not model.is_quantized:
        raise BndiagError(
            f"{model.path} is not quantised, and --precision int8 quantises nothing; quantise it and compare the two, "
            "or prepare it with bndiag fix --precision int8"
        )
    if settings.source is None:
        return model
    if model.framework != "onnx":
        raise BndiagError(f"{model.path}: --source is for an ONNX file whose batch norms are folded; drop it")
    from bndiag.unfolding.source import with_source  # imports onnx

    return with_source(model, load_model(settings.source, settings))


@dataclass(frozen=True)
class Examination:
    """A model's report, and how it differs from its reference.

    The `model` has the folded layers that the reference shows, and the `inputs` may be those of a dump.
    `inner_steps` gives the norm that each of those steps is inside.
    """

    report: ModelReport
    model: Model
    differences: Sequence[Difference] = ()
    inputs: object = None
    correspondence: "Correspondence | None" = None
    inner_steps: Mapping[str, str] = field(default_factory=dict)


def examine(
    source: object, inputs: object, settings: Settings, reference: object = None, actual: object = None
) -> Examination:
    """Load, compare if there is another side, measure, apply the rules, and rank. Every command's way to a report."""
    with preparing(reference, actual):
        return _examine(source, inputs, settings, reference, actual)


def _examine(source: object, inputs: object, settings: Settings, reference: object, actual: object) -> Examination:
    model = source if isinstance(source, Model) else load(source, settings)
    if is_quantized := runs_quantized(model, settings):
        settings = replace(settings, precision=INT8)
    # Before the work. A module shows its steps only as it runs, and a reference the layers that are folded.
    elif settings.layer is not None and model.framework == "onnx" and (reference is None or model.layers):
        find_part(settings.layer, model.layers, model.origin.module_paths, model.origin)
    if reference is None and actual is None:
        measured = _measure(model, inputs, settings)
        findings = apply_rules(_evidence(model, measured, settings))
        report = model_report(model.path, measured, findings, settings.layer)
        return Examination(report, model, (), inputs, None, measured.inner_steps)

    if is_quantized:
        from bndiag.explain.quantization.examination import compare  # imports torch

        examined = Examination(*compare(model, reference, actual, inputs, settings, _completed))
        return replace(examined, inner_steps=inner_steps(model.layers, {}))
    from bndiag.explain.conclusion import conclude  # these import torch
    from bndiag.judge.comparison import run_comparison

    outcomes, inputs, model = run_comparison(model, reference, actual, inputs, settings)
    # Where another runtime is the suspect, how this machine's runs the model is beside the point.
    main = outcomes[0]
    own = _completed(model, main.unscanned) if main.unscanned else _measure_beside(model, inputs, settings, main.drift)
    least = float(f"{max(each.least_tolerance for each in outcomes):.1g}")
    if settings.tolerance is None and least > own.run.tolerance:
        note = f"the tolerance is raised to {least:.0e}, to allow for the digits that the dump has lost"
        own = replace(own, run=replace(own.run, tolerance=least, assumptions=(*own.run.assumptions, note)))
    report = conclude(model.path, _evidence(model, own, settings), outcomes, settings.layer)
    return Examination(report, model, outcomes[0].differences, inputs, main.correspondence, own.inner_steps)


def runs_quantized(model: Model, settings: Settings) -> bool:
    """Whether it is judged as int8. A narrow --precision asks about its floats instead."""
    return model.is_quantized and settings.precision in (None, INT8, "fp32")


def _evidence(model: Model, measured: Measurements, settings: Settings) -> Evidence:
    precision = settings.float_precision
    chosen = format_of(FORMATS[precision].dtype) if precision else model.stored_format
    return Evidence(model.framework, None if chosen is model.stored_format else chosen, measured)


def _measure(model: Model, inputs: object, settings: Settings) -> Measurements:
    if settings.static:
        precision = settings.precision or model.stored_format.name
        run = Run(precision=precision, tolerance=settings.tolerance_for(precision))
        what = "recomputation, drift and shares" + (", and the given inputs" if inputs is not None else "")
        measured = Measurements(model.layers, run, skipped=[Skipped(what, "--static runs nothing", "static")])
    elif runs_quantized(model, settings):
        from bndiag.explain.quantization.examination import scan  # imports torch

        measured = scan(model, inputs, settings)
    else:
        from bndiag.explain.rounding.measure import measure  # imports torch

        measured = measure(model, inputs, settings)
    return _completed(model, measured)


def _is_large(model: Model) -> bool:
    from bndiag.sides.model import MANY_NODES

    return model.framework == "onnx" and len(model.source.proto.graph.node) >= MANY_NODES


def _measure_beside(model: Model, inputs: object, settings: Settings, compared: Drift | None) -> Measurements:
    """Once the outputs have been `compared`, the model's own scan only explains, and may fail."""
    try:
        return _measure(model, inputs, replace(settings, blames_rounding=not _is_large(model)))
    except Exception as error:
        if compared is None or wants_traceback(error):
            raise
        measured = _measure(model, None, replace(settings, static=True, exact=False))
        skipped = Skipped("the model's own scan", describe(error), "explanation")
        return replace(measured, skipped=[*model.skipped, skipped])


def _completed(model: Model, measured: Measurements) -> Measurements:
    """With what the loader assumed and skipped."""
    unread = [layer for layer in model.layers if layer.missing and layer.mode == "inference"]
    if unread and len(unread) == len(model.layers) and not measured.recomputed:
        raise BndiagError(
            f"{model.path}: nothing to check, since its batch norms' parameters are not in the file; "
            "export it with its weights, or pass them with --input"
        )
    assumptions = model.assumptions + measured.run.assumptions
    if assumed := sum(layer.epsilon_source == "assumed" for layer in measured.layers):
        assumptions += (
            f"epsilon {DEFAULT_EPSILON:g} is assumed for {count(assumed, 'layer')}, since the file stores none; "
            "set it with --assume-epsilon",
        )
    if hidden := sum(layer.epsilon_source == "unknown" for layer in measured.layers):
        assumptions += (f"the weights do not show the epsilon of {count(hidden, 'folded layer')}",)
    libraries = ["numpy", "onnx"] if model.framework == "onnx" else ["numpy"]
    versions = {"bndiag": __version__} | {name: sys.modules[name].__version__ for name in libraries}
    run = replace(measured.run, assumptions=assumptions, versions=versions | measured.run.versions)
    measured = replace(measured, run=run, skipped=[*model.skipped, *measured.skipped], origin=model.origin)
    if model.framework != "onnx" or model.origin.had_batch_norms is False:
        return measured
    from bndiag.formats.onnx.products import folded_weights

    return replace(measured, folded_weights=list(folded_weights(model)))
