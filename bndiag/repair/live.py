"""Recalibrating a live module, by way of its checkpoint, so that it gets the proof that a file gets."""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from bndiag.errors import BndiagError
from bndiag.formats import load_model
from bndiag.job import Inputs
from bndiag.options.settings import Settings
from bndiag.repair.making import make_copy
from bndiag.repair.repairs import recalibration
from bndiag.repair.request import Request


def recalibrated(module: torch.nn.Module, inputs: Inputs, settings: Settings) -> torch.nn.Module:
    """The copy is on the module's device, and in eval mode."""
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
