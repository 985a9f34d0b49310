"""Biases that a quantiser has moved on purpose, to make up for the mean error of a rounded weight."""

from collections.abc import Mapping

import numpy as np

from bndiag.explain.quantization.constants import Original, Stored, product_of
from bndiag.explain.quantization.grids import Grid
from bndiag.formats.onnx.graphs import is_op
from bndiag.formats.onnx.quantized.inventory import Inventory, Quantized
from bndiag.formats.onnx.quantized.restoring import Bias
from bndiag.runtimes.devices import CPU

_OF_THE_INPUT = 1 / 200
"""The mean error of a quantised input, as a part of its range, is less than this."""
_USUAL_RANGE = (-8.0, 8.0)
"""Of a normalised input that is in float."""
_IN_ONE_CHANNEL = 2
"""The rounding errors of one filter can lean to one side. NNCF's corrections of ResNet-18 reach 1.14."""
_SAME = 1e-5
_KEEPING_THE_RANGE = ("MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Identity")
"""NNCF puts no quantiser after these, since their results stay on their input's levels."""


def _quantized_input(inventory: Inventory, name: str) -> Quantized | None:
    while (node := inventory.scope.producer(name)) and is_op(node, *_KEEPING_THE_RANGE):
        name = node.input[0]
    return inventory.by_value.get(name)


def corrected_bias(
    inventory: Inventory, weight: Quantized, stored: Mapping[Quantized, Stored], original: Original
) -> Bias | None:
    """The bias that goes with this weight, if it is off the original's by no more than rounding can call for."""
    product = product_of(weight, inventory)
    x = _quantized_input(inventory, product.node.input[0]) if product else None
    if product is None or (x and x.is_dynamic):
        return None
    node, place, readers = product.node, 2, inventory.readers[product.node.output[0]]
    if not product.has_bias and len(readers) == 1 and is_op(readers[0], "Add"):
        node, place = readers[0], 1 - list(readers[0].input).index(product.node.output[0])
    name = node.input[place] if place < len(node.input) else ""
    tensor = inventory.by_value.get(name)
    own = stored[tensor].values if tensor and tensor in stored else inventory.scope.value(name) if name else None
    fitting = [each for each in original.biases if own is not None and each.size == own.size]
    if own is None or not fitting:
        return None
    nearest = min(fitting, key=lambda each: np.abs(each - own.ravel()).max())
    low, high = Grid.of(x.quantizer, inventory.scope, None, CPU).covered if x and x.quantizer else _USUAL_RANGE
    values = original.values()
    filters, errors = (product.filters(each).reshape(own.size, -1) for each in (values, stored[weight].values - values))
    most = (high - low) * (_OF_THE_INPUT * np.linalg.norm(filters, axis=1) + np.linalg.norm(errors, axis=1))
    gaps, same = np.abs(nearest - own.ravel()), _SAME * np.abs(nearest).max()
    is_beyond = (gaps > _IN_ONE_CHANNEL * most + same).any() or np.linalg.norm(gaps) > np.linalg.norm(most + same)
    if gaps.max() <= same or is_beyond:
        return None
    return Bias(node.name, place, name, nearest.reshape(own.shape).astype(own.dtype))
