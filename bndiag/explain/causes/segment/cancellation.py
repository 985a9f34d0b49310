"""The other side's kernel is off in the cancelling channels, by a few roundings of mean * gain."""

import math
from dataclasses import replace

import numpy as np

from bndiag.exact.edits import LayerEdit
from bndiag.explain.search.explanation import Explanation
from bndiag.explain.search.segment import Problem
from bndiag.numerics.formats import FP32, Array

_MOST_ULPS = 8
"""No order of evaluation loses more ulps of mean * gain than this."""
_LEAST_ULPS = 0.01
"""A layer whose channels are off by less than this is not reported."""


def explain(problem: Problem) -> list[Explanation]:
    stored = {layer: edit.parameters for layer, edit in problem.originals.items() if not edit.training}
    channels = {layer: parameters.cancelling for layer, parameters in stored.items() if parameters.cancelling.size}
    edits, ulps, leftover = problem.fit_channels(channels, _shifted)
    worst = {layer: np.abs(array).max() for layer, array in ulps.items()}
    if leftover <= problem.goal and all(size <= _MOST_ULPS for size in worst.values()):
        layers = [layer for layer in channels if worst[layer] > _LEAST_ULPS]
    else:  # A channel that is not constant rounds differently in each element.
        last = problem.segment.replay.part(problem.segment.anchor.value)
        leftover = _left_beside(problem, last, channels[last]) if last in channels else math.inf
        layers, edits = [last] if leftover <= problem.goal else [], problem.originals
    found = Explanation("cancellation", "kernel", "loses digits to cancellation", leftover=leftover)
    return [replace(found, edits={layer: edits[layer]}, channels=tuple(channels[layer].tolist())) for layer in layers]


def _ulp(layer: LayerEdit) -> Array:
    return FP32.ulp(layer.parameters.mean * layer.parameters.gain)


def _shifted(layer: LayerEdit, channels: Array, ulps: Array) -> LayerEdit:
    bias = layer.parameters.bias.copy()
    bias[channels] += ulps * _ulp(layer)[channels]
    return replace(layer, parameters=replace(layer.parameters, bias=bias))


def _left_beside(problem: Problem, layer: str, channels: Array) -> float:
    """Returns the error of the other channels, or Inf if these are off by more than cancellation explains."""
    whole = problem.segment.error({})
    error = whole.movedim(problem.originals[layer].norm.channel_axis(whole.ndim), 0).flatten(1).cpu().numpy()
    bound = _MOST_ULPS * _ulp(problem.originals[layer]) / problem.segment.anchor.size
    if len(error) != len(bound) or (np.abs(error).max(1) > bound)[channels].any():
        return math.inf
    return float(np.linalg.norm(np.delete(error, channels, 0)))
