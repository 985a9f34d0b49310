"""Comparing the weights outside the batch norms, where the reference cannot be run."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np

from bndiag.formats.pytorch.weights import sole_attribute
from bndiag.graph.model import Model, batch_norms
from bndiag.numerics.formats import FP32, Array, FloatFormat, stored_as

Weight = tuple[str, Array, float]
_WEIGHTS_SAMPLED = 16
"""A converter may leave a few weights wide, so the format is that of most of these."""
_LEAST_SLACK = 1e-6
"""Summing in another order moves a norm this much."""
_ELEMENT_SLACK = 4
"""Rounding errors cancel in a norm, so the values themselves may be this many times further apart."""


def weights_format(model: Model) -> FloatFormat:
    """fp16 or bf16 if the weights have been through that format, even if they are stored wider again."""
    if model.stored_format.fraction_bits < FP32.fraction_bits:
        return model.stored_format
    filters = islice((array for _, array in model.weights() if array.ndim > 1), _WEIGHTS_SAMPLED)
    formats = Counter(map(stored_as, filters))
    return formats.most_common(1)[0][0] if formats else FP32


def unlike_weights(model: Model, reference: Model) -> tuple[list[str], list[str], list[str]]:
    """The model's weights that differ from one of the same size; the reference's that it lacks; and its own extra ones.

    Names mean nothing across frameworks, so unless both sides have the same, weights are paired by size and norm.
    They are then compared in the layout that each framework uses.
    """
    own, others = list(_weights(model)), list(_weights(reference))
    same_names = sorted(name for name, _, _ in own) == sorted(name for name, _, _ in others)
    slack = max(_LEAST_SLACK, 2 * model.stored_format.unit_roundoff, 2 * reference.stored_format.unit_roundoff)
    left = []
    for name, array, norm in others:
        alike = (
            at for at, each in enumerate(own) if each[1].size == array.size and np.isclose(each[2], norm, slack, 0)
        )
        alike = (at for at in alike if own[at][0] == name or not same_names)
        match = next((at for at in alike if _same(own[at][1], array, model, reference, slack)), None)
        if match is None:
            left.append((name, array.size))
        else:
            del own[match]
    sizes = {size for _, size in left} & {array.size for _, array, _ in own}
    differing = [name for name, array, _ in own if array.size in sizes]
    surplus = [name for name, array, _ in own if array.size not in sizes and _is_learnt(name, array, model)]
    return differing, [name for name, size in left if size not in sizes], surplus


def _is_learnt(name: str, array: Array, model: Model) -> bool:
    """A graph also holds constants that no checkpoint has, such as anchors, or ones for a norm that has no scale."""
    widths = {layer.channel_count for layer in model.layers}
    is_bias = array.ndim == 1 and array.size in widths and not (array == 1).all()
    return is_bias or name.endswith(("weight", "bias", "kernel"))


def _weights(model: Model) -> Iterator[Weight]:
    """Without the layers' own vectors, and without zeros, which stand for an absent bias."""
    vectors = {array.tobytes() for layer in batch_norms(model.layers) for array in layer.stored.values()}
    # Beside the net, a training wrapper may hold vectors of its own, such as the loss's class weights.
    weights = list(model.weights())
    net = sole_attribute((layer.id for layer in model.layers), {name: array.shape for name, array in weights})
    for name, array in (weight for weight in weights if model.framework != "pytorch" or weight[0].startswith(net)):
        if array.size > 1 and array.any() and not (array.size in array.shape and array.tobytes() in vectors):
            yield name, array, float(np.linalg.norm(array.astype(np.float64).ravel()))


def _same(own: Array, other: Array, model: Model, reference: Model, slack: float) -> bool:
    def close(a: Array, b: Array) -> bool:
        return a.size == b.size and bool(
            np.linalg.norm(a.ravel() - b.ravel()) <= _ELEMENT_SLACK * slack * np.linalg.norm(b)
        )

    own, other = own.astype(np.float64), other.astype(np.float64)
    crosses = (model.framework == "keras") != (reference.framework == "keras")
    if own.ndim == other.ndim == 2:
        # Flattening channel-last data reorders a matrix's inputs, so only each output's norm must agree.
        theirs = np.linalg.norm(other, axis=int(reference.framework != "keras"))
        axes = (0, 1) if model.framework == "onnx" else (int(model.framework != "keras"),)
        if crosses:
            return any(close(np.linalg.norm(own, axis=axis), theirs) for axis in axes)
        return close(own, other) or ("onnx" in (model.framework, reference.framework) and close(own.T, other))
    if not crosses or min(own.ndim, other.ndim) < 3:
        return close(own, other)
    keras, channel_first = (own, other) if model.framework == "keras" else (other, own)
    return any(close(np.moveaxis(keras, axes, (0, 1)), channel_first) for axes in ((-1, -2), (-2, -1)))
