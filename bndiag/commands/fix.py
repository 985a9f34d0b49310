"""One run of fix, from the diagnosis to the file in its place."""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from bndiag.commands.job_files import JobFiles
from bndiag.engine import load, runs_quantized
from bndiag.errors import BndiagError
from bndiag.graph.model import Model
from bndiag.judge.decision import decide
from bndiag.judge.policy import Policy
from bndiag.options.settings import INT8, Settings
from bndiag.records import ModelReport
from bndiag.repair.patching import patched
from bndiag.repair.repairs import REPAIRS
from bndiag.repair.request import Copy, Request
from bndiag.support.wording import suggestion

KINDS = [kind for each in REPAIRS for kind in each.KINDS]


def repair(path: Path, inputs: object, request: Request, settings: Settings) -> ModelReport:
    """The report on the repaired file, under the original's path."""
    _check_request(request, inputs, settings)
    files = JobFiles([path, *request.protected], force=request.force or request.dry_run)
    files.claim(request.output)
    model = load(path, replace(settings, precision=settings.float_precision))
    with tempfile.TemporaryDirectory(prefix="bndiag-") as folder:
        copy = _copy(model, inputs, request, settings, Path(folder, request.output.name))
        if not request.dry_run:
            _install(copy.files, request.output, files)
    is_mixed = copy.record.mixed_precision is not None  # then the tolerance is what it was made for
    report = replace(copy.report, path=model.path, repair=copy.record)
    return decide(report, Policy(drift_accepted=not is_mixed, needs_outputs=False))


def _install(copies: Sequence[Path], output: Path, files: JobFiles) -> None:
    """The model is the last of the `copies`. If it cannot take its place, no new file is left beside it."""
    targets = [output.with_name(copy.name) for copy in copies]
    for target in targets:
        files.claim(target)
    with ExitStack() as undo:
        for copy, target in zip(copies, targets, strict=True):
            is_new = not target.exists()
            with copy.open("rb") as source, files.open(target) as file:
                shutil.copyfileobj(source, file)
            if is_new:
                undo.callback(target.unlink)
        undo.pop_all()


def _check_request(request: Request, inputs: object, settings: Settings) -> None:
    for kind in (kind for each in request.skip if (kind := each.partition(":")[0]) not in KINDS):
        raise BndiagError(f"--skip: {kind!r} is no kind of repair; {suggestion(kind, KINDS)}")
    if request.recalibrate and inputs is None:
        raise BndiagError("--recalibrate needs representative samples; pass them with --input")
    if request.convert and settings.precision not in ("fp16", "bf16"):
        raise BndiagError("--convert needs --precision fp16 or bf16")
    most = request.keep_float
    if most is not None and (not isinstance(most, int) or most < 0):
        raise BndiagError(f"--keep-float must be a whole number, 0 or more; got {most!r}")


def _copy(model: Model, inputs: object, request: Request, settings: Settings, file: Path) -> Copy:
    if model.framework != "onnx":
        if request.convert or settings.precision == INT8 or request.keep_float is not None:
            raise BndiagError(f"{model.path}: --convert, --keep-float and int8 need an ONNX file; export it first")
        return patched(model, inputs, request, settings, file)
    from bndiag.repair.precision import copies  # imports onnx

    if request.convert:
        return copies.converted(model, inputs, request, settings, file)
    if runs_quantized(model, settings):
        return copies.dequantized(model, inputs, request, settings, file)
    if original := copies.float32_original(model, request.reference, settings):
        return copies.repaired_or_converted_again(model, original, inputs, request, settings, file)
    if request.keep_float is not None:
        raise BndiagError(
            "--keep-float is for a quantised or fp16 ONNX file with its float32 original as --ref, or for --convert"
        )
    for_int8 = settings.precision == INT8
    return patched(model, inputs, request, replace(settings, precision=settings.float_precision), file, for_int8)
