"""The way of one model from its file to its report."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bndiag.errors import BndiagError, OptionError, describe, wants_traceback
from bndiag.explain.examination import Examination
from bndiag.explain.loader_notes import with_loader_notes
from bndiag.formats import find_models, load_model
from bndiag.formats.hugging_face.pretrained import Pretrained
from bndiag.formats.originals.files import library_for, load_original, preparing
from bndiag.formats.originals.original import Description, NotRunnable
from bndiag.formats.sniff import saved_model_folder
from bndiag.graph.model import Model
from bndiag.job import Inputs, Job, ModelSource
from bndiag.numerics.formats import FORMATS, format_of
from bndiag.options.settings import DEFAULT_TOLERANCES, INT8, Settings, rounding_level
from bndiag.records import Run, Skipped
from bndiag.rules import apply_rules
from bndiag.rules.evidence import Evidence, Measurements
from bndiag.rules.ranking import find_part, model_report

if TYPE_CHECKING:
    from bndiag.explain.rounding.scan import Depth
    from bndiag.judge.verdict import Verdict


def expand(sources: Iterable[Any]) -> Iterator[Any]:
    """Replaces each folder by the model files in it.

    One that is a model stays, and so does an empty one, to be refused.
    """
    for source in sources:
        is_folder = isinstance(source, str | os.PathLike) and os.path.isdir(source)  # noqa: PTH112
        if not is_folder or saved_model_folder(Path(source)):
            yield source
        elif pretrained := Pretrained.of(source):
            yield from (source, *(file for file in find_models(Path(source)) if not pretrained.has_weights_in(file)))
        else:
            yield from find_models(Path(source)) or [source]


def load(source: ModelSource, settings: Settings) -> Model:
    """Loads the model, with the batch norms that --source shows to be folded into it."""
    model = load_model(source, settings)
    if settings.precision == INT8 and model.framework != "onnx":
        raise OptionError(
            "precision", f"{model.path}: --precision int8 is for ONNX files; a module's fake quantisers need no flag"
        )
    if settings.precision == INT8 and not model.is_quantized:
        raise OptionError(
            "precision",
            f"{model.path} is not quantised, and --precision int8 quantises nothing; quantise it and compare the two, "
            "or prepare it with bndiag fix --precision int8",
        )
    if settings.source is None:
        return model
    if model.framework != "onnx":
        raise OptionError("source", f"{model.path}: --source is for an ONNX file whose batch norms are folded; drop it")
    from bndiag.unfolding.source import with_source  # imports onnx

    return with_source(model, load_model(settings.source, settings))


def load_for(job: Job) -> Model:
    """An original is run where that gives a comparison its verdict. Else a Keras file shows its weights."""
    if isinstance(job.model, Model):
        return job.model
    if job.has_other_side and not job.settings.static and (library := library_for(job.model)):
        try:
            return load_original(Path(job.label), library, job.settings)
        except NotRunnable as refusal:
            if library != "keras":
                raise
            model = load(job.model, job.settings)
            return replace(model, assumptions=(*model.assumptions, str(refusal)))
    return load(job.model, job.settings)


def run(job: Job) -> Examination:
    """Every command gets its report here: open the sides, run each batch on both, judge, and then explain."""
    with preparing(job.reference, job.actual):
        settings, model = job.settings, load_for(job)
        if model.framework == "original":
            job = replace(job, settings=_allowing_for(model.source.description, settings))
        elif runs_quantized(model, settings):
            job = replace(job, settings=replace(settings, precision=INT8))
        # Before the work. A module shows its steps only as it runs, and a reference the layers that are folded.
        elif settings.layer is not None and model.framework == "onnx" and (job.reference is None or model.layers):
            find_part(settings.layer, model.layers, model.origin.module_paths, model.origin)
        found = _compare(model, job) if job.has_other_side else _scan(model, job)
    if job.crash is None:
        return found
    skipped = (*found.report.skipped, Skipped("the search for causes", job.crash, "explanation"))
    return replace(found, report=replace(found.report, skipped=skipped))


def _allowing_for(description: Description, settings: Settings) -> Settings:
    """The limits for the integers or the rounded weights that an original is stored with."""
    if description.precision == INT8:
        return replace(settings, precision=INT8)
    if description.weights and description.precision == "fp32" and settings.tolerance is None:
        return replace(settings, tolerance=DEFAULT_TOLERANCES["tf32" if description.weights == "fp16" else "fp16"])
    return settings


def _scan(model: Model, job: Job) -> Examination:
    """The other side is the model's own exact run, which gives the shares too. If they fail, it runs without them."""
    try:
        measured = _measure(model, job.inputs, job.settings)
    except Exception as error:
        if isinstance(error, BndiagError) or wants_traceback(error) or job.settings.static or job.settings.verdict_only:
            raise
        measured = _measure(model, job.inputs, replace(job.settings, verdict_only=True))
        measured = replace(measured, skipped=[*measured.skipped, Skipped("the causes", describe(error), "explanation")])
    measured = _beyond(model, job.inputs, job.settings, measured) if measured.drift else measured
    findings = apply_rules(_evidence(model, measured, job.settings))
    report = model_report(model.path, measured, findings, job.settings.layer)
    return Examination(report, model, (), job.inputs, None, measured.inner_steps)


def _compare(model: Model, job: Job) -> Examination:
    if runs_quantized(model, job.settings) and not job.settings.static:
        from bndiag.explain.quantization import examination  # imports torch

        return examination.compare(model, job)
    from bndiag.explain.comparison import compare  # these import torch
    from bndiag.explain.conclusion import conclude

    compared = compare(model, job)
    model, main = compared.model, compared.outcomes[0]
    own = _own_scan(model, compared.inputs, job, main.verdict)
    if main.correspondence and main.correspondence.reference.is_saved and main.verdict.role == "reference":
        own = _beyond(model, compared.inputs, job.settings, own) if main.verdict.drift else own
    report = conclude(model.path, _evidence(model, own, job.settings), compared.outcomes, job.settings.layer)
    return Examination(report, model, main.differences, compared.inputs, main.correspondence, own.inner_steps)


def _own_scan(model: Model, inputs: Inputs, job: Job, verdict: "Verdict") -> Measurements:
    """After a comparison this scan only explains, so it may fail. It is left out for a suspect from elsewhere."""
    settings, skipped = job.settings, []
    if model.framework == "original" and verdict.run:
        backend, _, version = model.source.description.runtime.partition(" ")
        run = replace(verdict.run, backend=backend, versions={backend: version}, device="cpu", exact_device=None)
        return Measurements((), replace(run, assumptions=(*run.assumptions, *model.assumptions)))
    if verdict.role == "reference" and not (settings.verdict_only and verdict.run):
        try:
            is_plain = verdict.run and verdict.run.precision == "fp32" and settings.layer is None
            is_sound = verdict.drift and not verdict.drift.differs(rounding_level("fp32"))
            may_spare = is_plain and is_sound and not job.measures_all
            return _measure(model, inputs, settings, "suspects" if may_spare else "errors")
        except Exception as error:
            if verdict.run is None or wants_traceback(error):
                raise
            skipped.append(Skipped("the model's own scan", describe(error), "explanation"))
    assert verdict.run is not None
    return with_loader_notes(model, Measurements(verdict.layers, verdict.run, skipped=skipped))


def _beyond(model: Model, inputs: Inputs, settings: Settings, measured: Measurements) -> Measurements:
    if settings.static or model.framework != "onnx":
        return measured
    from bndiag.explain.by_itself import with_other_inputs  # imports torch

    return with_other_inputs(model, inputs, settings, measured)


def runs_quantized(model: Model, settings: Settings) -> bool:
    """Whether it is judged as int8. A narrow --precision asks about its floats instead."""
    return model.is_quantized and settings.precision in (None, INT8, "fp32")


def _evidence(model: Model, measured: Measurements, settings: Settings) -> Evidence:
    precision = settings.float_precision
    chosen = format_of(FORMATS[precision].dtype) if precision else model.stored_format
    return Evidence(model.framework, None if chosen is model.stored_format else chosen, measured)


def _measure(model: Model, inputs: Inputs, settings: Settings, depth: "Depth" = "shares") -> Measurements:
    if settings.static:
        precision = settings.precision or model.stored_format.name
        run = Run(precision=precision, tolerance=settings.tolerance_for(precision))
        what = "recomputation, drift and shares" + (", and the given inputs" if inputs is not None else "")
        measured = Measurements(model.layers, run, skipped=[Skipped(what, "--static runs nothing", "static")])
    elif runs_quantized(model, settings):
        from bndiag.explain.quantization.examination import measure_int8  # imports torch

        measured = measure_int8(model, inputs, settings)
    else:
        from bndiag.explain.rounding.measure import measure  # imports torch

        measured = measure(model, inputs, settings, depth)
    return with_loader_notes(model, measured)
