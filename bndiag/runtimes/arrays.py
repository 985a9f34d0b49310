"""A run's values as NumPy arrays."""

from collections.abc import Iterable, Mapping

import numpy as np
from torch import Tensor

from bndiag.formats.pytorch.weights import to_array
from bndiag.numerics.formats import Array
from bndiag.runtimes.program import Value


def as_array(value: Value) -> Array | None:
    """A complex tensor becomes its two parts, and a sequence one array. None for anything but numbers."""
    if isinstance(value, list):
        parts = [array for each in value if (array := as_array(each)) is not None]
        if not parts or len(parts) < len(value):
            return None
        return np.stack(parts) if len({each.shape for each in parts}) == 1 else np.concatenate(parts, axis=None)
    if not isinstance(value, Tensor) or value.is_quantized or value.is_sparse:
        return None
    array = to_array(value.resolve_conj())
    return np.stack([array.real, array.imag], -1) if value.is_complex() else array


def arrays_of(wanted: Mapping[str, str], runs: Iterable[Mapping[str, Value]]) -> dict[str, Array]:
    """Each of the `wanted` values by its label, from the last of these runs that has it."""
    found = {label: as_array(run[value]) for run in runs for label, value in wanted.items() if value in run}
    return {label: array for label in wanted if (array := found.get(label)) is not None}
