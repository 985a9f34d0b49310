"""What the rules' findings have in common."""

import numpy as np

from bndiag.model import Layer
from bndiag.numerics.formats import Array
from bndiag.records import Severity


def indices(mask: Array) -> tuple[int, ...]:
    return tuple(np.flatnonzero(mask).tolist())


def of_channels(mask: Array) -> str:
    """For example "3 of 64 channels"."""
    return f"{np.count_nonzero(mask)} of {mask.size} channels"


def smallest(values: Array, mask: Array) -> str:
    """For example "-2.1e-03 at channel 17"."""
    channel = np.flatnonzero(mask)[values[mask].argmin()]
    return f"{values[channel]:.1e} at channel {channel}"


def largest(values: Array, mask: Array) -> str:
    channel = np.flatnonzero(mask)[np.abs(values[mask]).argmax()]
    return f"{values[channel]:.1e} at channel {channel}"


def epsilon_of(layer: Layer) -> str:
    """For example "epsilon 1e-05 (assumed)"."""
    return f"epsilon {layer.epsilon:.4g}" + (" (assumed)" if layer.epsilon_source == "assumed" else "")


def if_used(layer: Layer) -> Severity:
    """For a fault in the stored statistics, which a layer in training mode does not use yet."""
    return "error" if layer.mode == "inference" else "warning"
