"""The exact results of a case, from mpmath."""

from dataclasses import dataclass

import mpmath
import numpy as np

from bndiag.numerics.formats import Array
from bndiag.numerics.oracle import BITS
from bndiag.probing.cases import Case


@dataclass(frozen=True, eq=False)
class Answer:
    """`size` is that of the largest term on the way to a value, against which a sound kernel rounds."""

    value: Array
    size: float


def answers(case: Case) -> dict[str, Answer]:
    """y; with batch statistics, batch_mean, batch_variance (biased) and inverse_std; with a gradient, the grad_*."""
    with mpmath.workprec(BITS):
        exact = np.frompyfunc(mpmath.mpf, 1, 1)

        def rows(array: Array) -> Array:
            return exact(np.moveaxis(array, 1, 0).reshape(array.shape[1], -1))

        x = rows(case.x)
        scale, bias, mean, variance = (
            exact(each)[:, None] for each in (case.scale, case.bias, case.mean, case.variance)
        )
        count, found = x.shape[1], {}
        if case.mode != "inference":
            mean = x.sum(1, keepdims=True) / count
            variance = ((x - mean) ** 2).sum(1, keepdims=True) / count
        inverse = 1 / np.frompyfunc(mpmath.sqrt, 1, 1)(variance + case.epsilon)
        normal, gain = (x - mean) * inverse, scale * inverse
        found["y"] = _tensor(case, normal * scale + bias, x * gain, mean * gain)
        if case.mode != "inference":
            found |= {
                "batch_mean": _vector(mean, x),
                "batch_variance": _vector(variance),
                "inverse_std": _vector(inverse),
            }
        if case.gradient is not None:
            gradient = through = rows(case.gradient)
            total, along = gradient.sum(1, keepdims=True), (gradient * normal).sum(1, keepdims=True)
            if case.mode != "inference":  # the statistics depend on x too
                through = gradient - (total + normal * along) / count
            found["grad_x"] = _tensor(case, through * gain, gradient * gain)
            found["grad_scale"] = _vector(along, np.abs(gradient * normal).sum(1))
            found["grad_bias"] = _vector(total, np.abs(gradient).sum(1))
        return found


def _vector(value: Array, *terms: Array) -> Answer:
    return Answer(value.astype(float).ravel(), max(float(np.abs(each).max()) for each in (value, *terms)))


def _tensor(case: Case, rows: Array, *terms: Array) -> Answer:
    flat = _vector(rows, *terms)
    return Answer(np.moveaxis(flat.value.reshape(np.moveaxis(case.x, 1, 0).shape), 0, 1), flat.size)
