"""The model's variances sit at an fp16 converter's limit, and the other side's are larger."""

from dataclasses import replace

import numpy as np

from bndiag.exact.edits import LayerEdit
from bndiag.explain.search.explanation import Explanation
from bndiag.explain.search.segment import Problem
from bndiag.numerics.batch_norm import Parameters
from bndiag.numerics.formats import CLAMPS, Array


def explain(problem: Problem) -> list[Explanation]:
    channels = {layer: clamped_channels(edit.parameters) for layer, edit in problem.originals.items()}
    fit = problem.fit_channels({layer: array for layer, array in channels.items() if array.size}, _grown)
    if not fit.leftover <= problem.goal:
        return []
    return [
        replace(unclamped(layer, edit, channels[layer]), leftover=fit.leftover) for layer, edit in fit.edits.items()
    ]


def clamped_channels(parameters: Parameters) -> Array:
    top = parameters.variance.max()
    return np.flatnonzero((parameters.variance == top) & (top in CLAMPS))


def unclamped(layer: str, edit: LayerEdit, channels: Array) -> Explanation:
    """`edit` has the other side's variances."""
    how = f"has variances up to {edit.parameters.variance.max():.3g} where an fp16 converter clamped the model's"
    return Explanation("parameter-mismatch", "clamped", how, {layer: edit}, channels=tuple(channels.tolist()))


def _grown(layer: LayerEdit, channels: Array, logarithms: Array) -> LayerEdit:
    variance = layer.parameters.variance.copy()
    variance[channels] *= np.exp(logarithms)
    return replace(layer, parameters=replace(layer.parameters, variance=variance))
