"""Telling the tensors that the model lacks only because a batch norm was folded into the step that gave them."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor

from bndiag.exact.replay import Replay
from bndiag.explain.search.anchors import Anchor
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import Layer
from bndiag.numerics.formats import Array
from bndiag.runtimes.batch_norm import unfolded
from bndiag.sides.matching.sketches import orient, orientations

_CHANNELS, _VALUES = 16, 256
"""So many are looked at, and so many values of each."""
_FEWEST_VALUES = 4
"""Fewer lie on a line by chance."""
_CORRELATED, _NEAR = 0.999, 0.02
"""Both allow for bf16."""


def without_the_folded_away(
    keys: Sequence[str], arrays: Mapping[str, Array], replay: Replay, anchors: Sequence[Anchor]
) -> list[str]:
    """Such a tensor is, but for a gain and a shift in each channel, the result of that step on either side."""
    results = list(_results(replay, anchors)) if keys else []
    return [key for key in keys if not any(_precedes(arrays[key], *result) for result in results)]


def without_the_inner(keys: Sequence[str], replay: Replay) -> list[str]:
    """Without those that are named as a step within a written-out norm, or as its result. The norm is judged whole."""
    sites = (site for site in replay.sites.values() if not replay.layers[site.layer].norm.stores_statistics)
    steps = [replay.steps[replay.order[name]] for site in sites for name in site.steps[:-1]]
    inner = {name for step in steps for name in (step.name, *step.outputs)}
    return [key for key in keys if key not in inner]


def without_the_statistics(keys: Sequence[str], arrays: Mapping[str, Array], replay: Replay) -> list[str]:
    """Without the mean and the inverse deviation that torch's norms give too, and that dumps may hold as `name#2`."""
    results = {step.name: step.outputs[0] for step in replay.steps if step.role == "norm"}
    shapes = {
        _unnumbered(name): tuple(replay.actual[value].shape)
        for name, value in results.items()
        if value in replay.actual
    }
    return [key for key in keys if not _is_one_for_each_group(arrays[key].shape, shapes.get(_unnumbered(key)))]


def _unnumbered(name: str) -> str:
    return re.sub(r"(#\d+)+$", "", name)


def _is_one_for_each_group(shape: tuple[int, ...], result: tuple[int, ...] | None) -> bool:
    if result is None or shape == result:
        return False
    is_by_row = len(shape) == len(result) and shape[-1] == 1
    is_by_group = len(shape) == 2 and len(result) > 1 and shape[0] == result[0] and result[1] % max(shape[1], 1) == 0
    return is_by_row or is_by_group


def _results(replay: Replay, anchors: Sequence[Anchor]) -> Iterator[tuple[Tensor, int, Layer | None]]:
    """Each with the axis of its channels, and the folded layer that gives it, if that is known."""
    targets = {anchor.value: anchor.target for anchor in anchors}
    for value in replay.shapes:
        step = replay.producers[value]
        site = replay.sites.get(step.name)
        layer = replay.layers[site.layer] if site and site.folded else None
        if layer or step.role in ("convolution", "matrix product"):
            biased = (step.outputs[0] for step in replay.readers.get(value, ()) if step.op == "Add" and not layer)
            theirs = (targets[each] for each in (value, *biased) if each in targets)
            y: Tensor = next(theirs, replay.actual[value])
            axis = layer.norm.channel_axis(y.ndim) if layer else 1 if step.role == "convolution" else y.ndim - 1
            yield from [(y, axis, layer)] if y.ndim > 1 else ()


def _precedes(array: Array, y: Tensor, axis: int, layer: Layer | None) -> bool:
    shape = tuple(y.shape)
    for how in orientations(array, shape):
        theirs, ours = _sample(orient(array, shape, how), axis), _sample(to_array(y), axis)
        with np.errstate(all="ignore"):
            if ours.shape[1] >= _FEWEST_VALUES:
                theirs, ours = (each - each.mean(1, keepdims=True) for each in (theirs, ours))
                cosines = np.abs((theirs * ours).sum(1)) / np.linalg.norm(theirs, axis=1) / np.linalg.norm(ours, axis=1)
                fits = cosines[np.isfinite(cosines)] > _CORRELATED
            elif layer:
                gaps = np.linalg.norm(_sample(to_array(unfolded(layer, y)), axis) - theirs, axis=1)
                fits = gaps <= _NEAR * np.linalg.norm(theirs, axis=1)
            else:
                return False
        if fits.size and fits.mean() > 1 / 2:
            return True
    return False


def _sample(array: Array, axis: int) -> Array:
    channels = np.moveaxis(array, axis, 0)[:: max(1, array.shape[axis] // _CHANNELS)]
    rows = channels.reshape(len(channels), -1)
    return rows[:, :: max(1, rows.shape[1] // _VALUES)].astype(np.float64)
