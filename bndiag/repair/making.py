"""Choosing the kind of copy that a request calls for, and making it."""

from dataclasses import replace
from pathlib import Path

from bndiag.engine import load, runs_quantized
from bndiag.errors import BndiagError
from bndiag.graph.model import Model
from bndiag.job import Inputs, ModelSource
from bndiag.options.settings import INT8, Settings
from bndiag.repair.patching import patched
from bndiag.repair.repairs import REPAIRS
from bndiag.repair.request import Copy, Request
from bndiag.support.wording import suggestion

KINDS = [*(kind for repair in REPAIRS for kind in repair.KINDS), "per-channel", "ranges"]


def make_copy(path: ModelSource, inputs: Inputs, request: Request, settings: Settings, file: Path) -> Copy:
    """Writes it as `file`. Its report has the original's path."""
    _check_request(request, inputs, settings)
    model = load(path, replace(settings, precision=settings.float_precision))
    copy = _copy(model, inputs, request, settings, file)
    return replace(copy, report=replace(copy.report, path=model.path))


def _check_request(request: Request, inputs: Inputs, settings: Settings) -> None:
    for kind in (kind for entry in request.skip if (kind := entry.partition(":")[0]) not in KINDS):
        raise BndiagError(f"--skip: {kind!r} is no kind of repair; {suggestion(kind, KINDS)}")
    if request.recalibrate and inputs is None:
        raise BndiagError("--recalibrate needs representative samples; pass them with --input")
    if request.convert and settings.precision not in ("fp16", "bf16"):
        raise BndiagError("--convert needs --precision fp16 or bf16")
    most = request.keep_float
    if most is not None and (not isinstance(most, int) or most < 0):
        raise BndiagError(f"--keep-float must be a whole number, 0 or more; got {most!r}")


def _copy(model: Model, inputs: Inputs, request: Request, settings: Settings, file: Path) -> Copy:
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
