"""Filtering out the unmatched tensors that the model lacks for a harmless reason, such as a folded batch norm."""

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
"""A sample has about this many channels, and this many values of each."""
_FEWEST_VALUES = 4
"""Fewer values could be correlated by chance."""
_CORRELATED, _NEAR = 0.999, 0.02
"""Both thresholds allow for the rounding of bf16."""


def without_the_folded_away(
    keys: Sequence[str], arrays: Mapping[str, Array], replay: Replay, anchors: Sequence[Anchor]
) -> list[str]:
    """A tensor before a folded batch norm is the folded step's result, up to a gain and a shift per channel."""
    results = list(_results(replay, anchors)) if keys else []
    return [key for key in keys if not any(_precedes(arrays[key], *result) for result in results)]


def without_the_inner(keys: Sequence[str], replay: Replay) -> list[str]:
    """A written-out norm is judged whole, so the tensors that are named after its inner steps are dropped."""
    sites = (site for site in replay.sites.values() if not replay.layers[site.layer].norm.stores_statistics)
    steps = [replay.step(name) for site in sites for name in site.steps[:-1]]
    inner = {name for step in steps for name in (step.name, *step.outputs)}
    return [key for key in keys if key not in inner]


def without_the_statistics(keys: Sequence[str], arrays: Mapping[str, Array], replay: Replay) -> list[str]:
    """torch's norms also return a mean and an inverse deviation, which dumps may hold as `name#2`."""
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
    """Yields each result that may hold a folded norm, with its channel axis and, if it is known, the layer."""
    targets = {anchor.value: anchor.target for anchor in anchors}
    for value in replay.shapes:
        step = replay.producers[value]
        site = replay.sites.get(step.name)
        layer = replay.layers[site.layer] if site and site.folded else None
        if layer or step.is_product:
            biased = (step.outputs[0] for step in replay.readers.get(value, ()) if step.plain_op == "add" and not layer)
            theirs = (targets[name] for name in (value, *biased) if name in targets)
            y: Tensor = next(theirs, replay.actual[value])
            axis = layer.norm.channel_axis(y.ndim) if layer else 1 if step.role == "convolution" else y.ndim - 1
            yield from [(y, axis, layer)] if y.ndim > 1 else ()


def _precedes(array: Array, y: Tensor, axis: int, layer: Layer | None) -> bool:
    shape = tuple(y.shape)
    for how in orientations(array, shape):
        theirs, ours = _sample(orient(array, shape, how), axis), _sample(to_array(y), axis)
        with np.errstate(all="ignore"):
            if ours.shape[1] >= _FEWEST_VALUES:
                theirs, ours = (rows - rows.mean(1, keepdims=True) for rows in (theirs, ours))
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
