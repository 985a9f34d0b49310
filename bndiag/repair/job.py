"""One repair, from the diagnosis to the file in its place."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bndiag.analysis.error_sums import peak
from bndiag.backends.program import is_float
from bndiag.comparison.batches import Batch, batches, start_model
from bndiag.errors import BndiagError
from bndiag.evidence import Evidence, Measurements
from bndiag.files import atomic_file, check_writable
from bndiag.gating.policy import Policy, judge
from bndiag.loaders import load_model
from bndiag.model import Model
from bndiag.numerics.formats import FP16, FP32
from bndiag.pipeline import examine
from bndiag.records import ModelReport, Repair, Run, Skipped
from bndiag.repair.editor import Editor
from bndiag.repair.plan import Plan
from bndiag.repair.recalibration import Recalibration
from bndiag.repair.verification import check_drift, check_layers, function_change
from bndiag.rules import apply_rules
from bndiag.settings import DEFAULT_TOLERANCES, Settings


@dataclass(frozen=True)
class Request:
    output: Path
    reference: Any = None
    recalibrate: bool = False
    force: bool = False
    dry_run: bool = False
    protected: Sequence[Path] = ()
    """The other files that this run reads."""


def repair(path: Path, inputs: Any, request: Request, settings: Settings) -> ModelReport:
    """The report on the repaired file, under the original's path."""
    model = load_model(path, settings)
    protected = [path, *request.protected, *(model.source.data_files() if model.framework == "onnx" else ())]
    _check_destination(request.output, protected, request)
    if request.recalibrate and inputs is None:
        raise BndiagError("--recalibrate needs representative samples; pass them with --input")
    editor = _editor(model, settings)
    examined = examine(model, inputs, settings, request.reference)
    before, used = examined.report, examined.inputs
    as_stored = replace(settings, precision=None)
    first = _first_batch(model, used, as_stored) if before.drift or request.recalibrate else None
    plan = Plan(first.program.layers if first else model.layers, editor)
    if not plan.layers:
        raise BndiagError(f"{path}: no batch norm is left to repair; export the model with them kept")

    for difference in sorted(examined.differences, key=lambda each: each.rule == "parameter-mismatch"):
        plan.follow(difference)
    if request.recalibrate:
        everywhere = any(each.rule == "stale-statistics" and each.layer is None for each in before.findings)
        recalibration = Recalibration(plan.layers, plan.intended, everywhere)
        recalibration.run(lambda: batches(start_model(model, inputs, as_stored)[0]))
        plan.recalibrate(recalibration.statistics)
    plan.centre(
        {site.layer: first.actual[site.input].ndim for site in first.program.sites if site.input in first.actual}
        if first
        else {}
    )
    if settings.precision == "fp16":
        plan.rescale_for_fp16()
    plan.flush_subnormals()
    keep = tuple(map(editor.step_name, _to_keep_in_fp32(plan, first))) if settings.precision == "fp16" else ()
    del first

    with tempfile.TemporaryDirectory(prefix="bndiag-") as folder:
        draft = Path(folder, request.output.name)
        files = editor.write(draft)
        written = load_model(draft, settings)
        check_layers(plan, written)
        after = examine(written, inputs, settings, request.reference).report
        change = function_change(model, written, plan, used, as_stored) if before.drift else None
        if not request.recalibrate:  # which means to change the outputs
            check_drift(before, after)
        if not request.dry_run:
            for file in files[:-1]:
                _check_destination(request.output.with_name(file.name), protected, request)
            for file in files:
                with file.open("rb") as source, atomic_file(request.output.with_name(file.name)) as target:
                    shutil.copyfileobj(source, target)

    skipped = list(plan.skipped)
    if model.framework == "pytorch" and any(each.kind in ("rescaling", "cancellation") for each in plan.changes):
        skipped.append(Skipped("further training", "the repaired checkpoint is for inference only"))
    record = Repair(
        output=str(request.output),
        written=not request.dry_run,
        changes=tuple(plan.changes),
        source_changes=tuple(plan.source_changes),
        keep_in_fp32=keep,
        drift_before=before.drift.relative_error if before.drift else None,
        drift_after=after.drift.relative_error if after.drift else None,
        function_change=change,
    )
    report = replace(after, path=str(path), repair=record, skipped=(*after.skipped, *skipped))
    return judge(report, Policy(drift_accepted=True))


def _check_destination(path: Path, protected: Sequence[Path], request: Request) -> None:
    check_writable(path, protected)
    if path.exists() and not (request.force or request.dry_run):
        raise BndiagError(f"{path} already exists; pass --force to replace it")


def _editor(model: Model, settings: Settings) -> Editor:
    if model.framework == "keras":
        raise BndiagError(f"{model.path}: Keras files cannot be repaired; fix an ONNX export or a PyTorch checkpoint")
    if model.framework == "onnx":
        from bndiag.repair.onnx_editor import OnnxEditor

        return OnnxEditor(model)
    from bndiag.repair.checkpoint_editor import CheckpointEditor

    return CheckpointEditor(model, settings)


def _first_batch(model: Model, inputs: Any, settings: Settings) -> Batch:
    return next(batches(start_model(model, inputs, settings)[0]))


def _to_keep_in_fp32(plan: Plan, batch: Batch | None) -> list[str]:
    """The layers that fp16 still cannot hold, and the steps that make or read an activation beyond its range."""
    run = Run(precision="fp16", tolerance=DEFAULT_TOLERANCES["fp16"])
    findings = apply_rules(Evidence("", FP16, Measurements(list(plan.layers.values()), run)))
    parts = [each.layer for each in findings if each.rule in ("precision-overflow", "zero-denominator") and each.layer]
    if batch:
        sizes = {name: peak(value) for name, value in batch.actual.items() if is_float(value)}
        beyond = {name for name, size in sizes.items() if FP16.largest < size < FP32.largest / 2}
        parts += [step.name for step in batch.program.steps if not beyond.isdisjoint((*step.inputs, *step.outputs))]
    return list(dict.fromkeys(parts))
