"""Choosing the kind of copy that a request calls for, and making it."""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from bndiag.engine import load, runs_quantized
from bndiag.errors import BndiagError
from bndiag.formats import load_model
from bndiag.graph.model import Model
from bndiag.job import Inputs, ModelSource
from bndiag.options.settings import INT8, Settings
from bndiag.repair.patching import patched
from bndiag.repair.repairs import REPAIRS, recalibration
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


def recalibrated(module: torch.nn.Module, inputs: Inputs, settings: Settings) -> torch.nn.Module:
    """A live module goes by way of its checkpoint, for a file's proof. The copy is on its device, and in eval mode."""
    if not isinstance(module, torch.nn.Module):
        raise BndiagError("recalibrate takes a torch.nn.Module; for a file, use fix with recalibrate=True")
    if not any(layer.norm.stores_statistics for layer in load_model(module, settings).layers):
        raise BndiagError(f"{type(module).__name__} stores no running statistics, so there is nothing to recalibrate")
    settings = replace(settings, factory=lambda: copy.deepcopy(module).cpu())
    with tempfile.TemporaryDirectory(prefix="bndiag-") as folder:
        before, after = Path(folder, type(module).__name__), Path(folder, "recalibrated.pt")
        torch.save(module.state_dict(), before)
        request = Request(after, recalibrate=True, only=recalibration.KIND)
        try:
            make_copy(before, inputs, request, settings, after)
        except BndiagError as error:
            raise BndiagError(str(error).replace(str(before), before.name)) from error
        result = copy.deepcopy(module).eval()
        result.load_state_dict(torch.load(after, map_location="cpu", weights_only=True))
    return result
