"""What the loader assumed and skipped belongs in every report, however the model was then measured."""

import sys
from dataclasses import replace

from bndiag.errors import BndiagError
from bndiag.graph.model import Model
from bndiag.options.settings import DEFAULT_EPSILON
from bndiag.rules.evidence import Measurements
from bndiag.support.wording import count
from bndiag.version import __version__


def with_loader_notes(model: Model, measured: Measurements) -> Measurements:
    """Also adds the libraries' versions and the folded weights, and refuses a model with nothing to check."""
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
