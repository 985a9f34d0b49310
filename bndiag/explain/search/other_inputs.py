"""A dump that was made from other inputs than the model was given."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch.nn.functional import avg_pool2d

from bndiag.cases.fitting import looks_like_input
from bndiag.exact.replay import Replay
from bndiag.explain.causes.correction import Correction, rewrites_of
from bndiag.explain.causes.step.preprocessing import Scale, channel_axis
from bndiag.explain.search.anchors import Anchor
from bndiag.explain.search.explanation import Explanation
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.nodes import SUBSTITUTING, Node, Rewrite
from bndiag.measures.metric import distance
from bndiag.numerics.formats import Array
from bndiag.runtimes.program import is_float
from bndiag.sides.matching.matcher import copies_of_inputs
from bndiag.sides.matching.sketches import orient, orientations

OTHER_INPUT, RESIZE = "other-input", "resize"
OF_THE_SAMPLES = (OTHER_INPUT, RESIZE)
"""These causes lie in what the model was given, so nothing in it is repaired."""
_BLOCK, _SAME_PICTURE, _SMOOTHED = 4, 0.25, 0.75
"""Means over blocks of this width must agree within this distance, and within this part of the pixels' own."""
_WITH_THE_EDGES = 0.5
"""Between filters, the error's correlation with a photo's detail is about 0.9. That of noise is below 0.3."""
_RELATED = 0.01
"""One input counts as a function of the other if the fit leaves no more than rounding to whole pixel values does."""
_FITS_AS_GIVEN, _MUCH_WORSE = 0.02, 3
"""A dump may hold its input as it was before preprocessing.

So the given input is kept if the first tensor's residual is within the first number, or if the dump's input multiplies
that residual by the second.
"""


class OtherInputs:
    """The `explanations` replace the given inputs by the dump's own, whose names are in `keys`."""

    def __init__(self, replay: Replay, arrays: Mapping[str, Array], anchors: Sequence[Anchor]) -> None:
        self.keys: list[str] = []
        self.explanations: list[Explanation] = []
        inputs = {name: tensor for name, tensor in replay.program.inputs.items() if is_float(tensor)}
        named = {key: array for key, array in arrays.items() if looks_like_input(key) or key in inputs}
        own = copies_of_inputs(named, replay.program)
        if len(own) >= len(inputs):
            return
        for name, x in inputs.items():
            keys = [name] if name in named else list(named) if len(inputs) == 1 else []
            shape = tuple(x.shape)
            fits = [(key, how) for key in keys if key not in own for how in orientations(named[key], shape)]
            readings = [orient(named[key], shape, how).astype(float) for key, how in fits if key == fits[0][0]]
            if readings and replay.readers.get(name):
                self.keys.append(fits[0][0])
                correction = _substitution(replay, name, fits[0][0], readings)
                if _is_needed(replay, correction, anchors):
                    self.explanations.append(Explanation.of([correction], None))


def _substitution(replay: Replay, name: str, key: str, readings: Sequence[Array]) -> Correction:
    x = replay.program.inputs[name]
    relations = [(*_relation(to_array(x).astype(float), reading, channel_axis(x)), reading) for reading in readings]
    _, relation, theirs = min(relations, key=lambda fitted: fitted[0])
    cause, how = OTHER_INPUT, f"with x for --input, the dump's {key} {relation or 'has no plain relation to x'}"
    line = "prepare the deployed input as the original's was" if relation else "give both sides the same samples"
    twins = (other for other, y in replay.program.named_inputs.items() if y.shape == x.shape and y is not x)
    if twin := next(
        (other for other in twins if np.allclose(to_array(replay.program.named_inputs[other]), theirs)), None
    ):
        how = f"the dump's {key} is what --input gives as {twin}"
        line = "give each array to the input that it is meant for"
    elif (
        not relation
        and (resized := next((reading for reading in readings if _is_resized(to_array(x), reading)), None)) is not None
    ):
        cause, theirs = RESIZE, resized
        how = f"the dump's {key} is the same picture with other fine detail, as after resizing with another filter"
        line = "resize as the original did: with the same library, filter and antialiasing"
    chain, readers = (Node("Identity", (theirs,)),), replay.readers[name]
    return Correction(
        "input-mismatch",
        cause,
        replay.owner(readers[0]),
        "",
        how,
        line,
        tuple(Rewrite(step.name, before={name: chain}, stage=SUBSTITUTING) for step in readers),
        aspect=(name, OTHER_INPUT),
    )


def _relation(given: Array, theirs: Array, axis: int | None) -> tuple[float, str]:
    """Fits `theirs` as an affine function of `given`, and returns the relative error and the function in words."""
    given, theirs = np.atleast_1d(given, theirs)
    forms = {"": given, " with the samples in reverse order": given[::-1]}
    if axis:
        forms[" with the channels reversed, as from RGB to BGR"] = np.flip(given, axis)
    found = []
    for words, form in forms.items():
        x, y = (np.moveaxis(side, axis or 0, 0).reshape(side.shape[axis] if axis else 1, -1) for side in (form, theirs))
        with np.errstate(all="ignore"):
            gain = ((x - x.mean(1, keepdims=True)) * y).mean(1) / x.var(1)
        shift = y.mean(1) - gain * x.mean(1)
        left = distance(gain[:, None] * x + shift[:, None] - y.mean(), y - y.mean())
        found.append((left if np.isfinite(left) else np.inf, f"is {Scale(gain, shift).rounded()}{words}"))
    left, words = min(found, key=lambda fitted: fitted[0])
    return left, words if left < _RELATED else ""


def _is_resized(given: Array, theirs: Array) -> bool:
    """Two filters give the same means over blocks of pixels, and differ in the detail within those."""
    if given.ndim != 4:
        return False
    pictures = [
        torch.from_numpy(np.moveaxis(x, channel_axis(torch.from_numpy(x)) or 1, 1).astype(float))
        for x in (given, theirs)
    ]
    if min(pictures[0].shape[2:]) < 2 * _BLOCK:
        return False
    a, b = (x - pictures[1].mean((2, 3), keepdim=True) for x in pictures)
    fine, coarse = (distance(to_array(avg_pool2d(a, size)), to_array(avg_pool2d(b, size))) for size in (1, _BLOCK))
    # Noise averages out over a block too, but it is as strong on a plain surface as at an edge.
    edges, error = (
        avg_pool2d(x.abs(), _BLOCK).flatten() for x in (b - avg_pool2d(b, 3, 1, 1, count_include_pad=False), a - b)
    )
    is_at_edges = torch.corrcoef(torch.stack([edges, error]))[0, 1].item() > _WITH_THE_EDGES
    return coarse < min(_SAME_PICTURE, _SMOOTHED * fine) and is_at_edges


def _is_needed(replay: Replay, correction: Correction, anchors: Sequence[Anchor]) -> bool:
    if not anchors:
        return True
    first, steps = anchors[0], replay.upstream([anchors[0].value])
    runs = (model.run([first.value], steps=steps) for model in (replay, replay.changed(rewrites_of([correction]))))
    as_given, substituted = (first.residual(run[first.value]) for run in runs)
    return substituted < as_given or (as_given > _FITS_AS_GIVEN and substituted < _MUCH_WORSE * as_given)
