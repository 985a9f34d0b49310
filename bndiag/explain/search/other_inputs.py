"""A dump that was made from other inputs than the model was given."""

from collections.abc import Mapping, Sequence

import numpy as np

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
from bndiag.sides.matching.matcher import is_input
from bndiag.sides.matching.sketches import orient, orientations

OTHER_INPUT = "other-input"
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
        own = {key for key, array in named.items() if is_input(array, replay.program)}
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
    chain, readers = (Node("Identity", (theirs,)),), replay.readers[name]
    return Correction(
        "input-mismatch",
        OTHER_INPUT,
        replay.owner(readers[0]),
        "",
        f"with x for --input, the dump's {key} {relation}",
        "leave out --input, so that the dump's own is used",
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
    return left, words if left < _RELATED else "has no plain relation to x"


def _is_needed(replay: Replay, correction: Correction, anchors: Sequence[Anchor]) -> bool:
    if not anchors:
        return True
    first, steps = anchors[0], replay.upstream([anchors[0].value])
    runs = (model.run([first.value], steps=steps) for model in (replay, replay.changed(rewrites_of([correction]))))
    as_given, substituted = (first.residual(run[first.value]) for run in runs)
    return substituted < as_given or (as_given > _FITS_AS_GIVEN and substituted < _MUCH_WORSE * as_given)
