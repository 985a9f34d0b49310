"""Folding a further gain and shift into the constants of a step and of those just before it."""

from typing import NamedTuple

import numpy as np

from bndiag.formats.onnx.affine import Run
from bndiag.formats.onnx.products import Arithmetic, Product
from bndiag.numerics.formats import Array


class NewOperand(NamedTuple):
    node: str
    place: int
    values: Array


def refolded(arithmetic: Arithmetic, last: str, gain: Array, shift: Array, later_axes: int) -> list[NewOperand] | None:
    """The operands with which the step `last` gives y * gain + shift. None if its constants cannot do that."""
    product = next((each for each in arithmetic.products if each.node.name == last), None)
    span: Run = ()
    for run in arithmetic.runs:
        if last in (names := [step.node.name for step in run]):
            span = run[: names.index(last) + 1]
            product = next((each for each in arithmetic.products if each.following is run), None)
    found, shape = [], (-1, *[1] * later_axes)
    for step in (step for step in reversed(span) if step.constant is not None):
        assert step.constant is not None
        if step.layout not in (None, (len(gain), later_axes)) or (step.scales and shift.any()):
            return None
        values = step.constant.astype(np.float64).ravel()
        if step.scales:
            values = values * gain if step.node.op_type == "Mul" else values / gain
        else:
            values = values * gain + (-shift if step.node.op_type == "Sub" and step.place else shift)
        new = values.reshape(step.constant.shape if step.layout else shape).astype(step.constant.dtype)
        found.append(NewOperand(step.node.name, step.place, new))
        if step.scales:
            return found
        shift = np.zeros_like(shift)
    own = _of_product(product, gain, shift, later_axes) if product else None
    return own and [*found, *own]


def _of_product(product: Product, gain: Array, shift: Array, later_axes: int) -> list[NewOperand] | None:
    weight, bias, name = product.weight(), product.bias(len(gain)), product.node.name
    if weight is None or bias is None or product.does_more or product.level(1):
        return None
    if (len(product.filters(weight)), weight.ndim - 2) != (len(gain), later_axes):
        return None
    found = [NewOperand(name, 1, product.scaled(weight.astype(np.float64), gain).astype(weight.dtype))]
    if not (product.has_bias or shift.any()):
        return found
    if product.op == "MatMul" or not (beta := product.options.get("beta", 1.0)):
        return None
    return [*found, NewOperand(name, 2, ((bias * gain + shift) / beta).astype(weight.dtype))]
