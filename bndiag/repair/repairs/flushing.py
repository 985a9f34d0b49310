"""Setting subnormal scales and biases to 0, where that has no effect."""

from collections.abc import Iterator

import numpy as np

from bndiag.graph.model import Layer
from bndiag.numerics.formats import FP16, format_of, subnormal_mask
from bndiag.repair.diagnosed import Diagnosed
from bndiag.repair.draft import Draft, Patch

KIND = "flush"
KINDS = (KIND,)
_NO_EFFECT = 1e-30
"""Far below what any output shows."""
_FARTHEST_INPUT = 1e3
"""In standard deviations."""


def patches(diagnosed: Diagnosed, draft: Draft) -> Iterator[Patch]:
    stored = (layer for layer in draft.stored_layers() if format_of(layer.scale.dtype) is not FP16)
    return (Patch(KIND, layer.id, _flush) for layer in stored)


def _flush(draft: Draft, layer: Layer) -> None:
    old = layer.parameters
    with np.errstate(all="ignore"):
        effect = np.abs(old.gain) * (np.abs(old.mean) + _FARTHEST_INPUT * np.sqrt(np.abs(old.variance) + old.epsilon))
    scale = np.where(subnormal_mask(layer.scale) & (effect < _NO_EFFECT), 0, old.scale)
    bias = np.where(subnormal_mask(layer.bias), 0, old.bias)
    if (scale != old.scale)[np.isfinite(scale)].any() or (bias != old.bias)[np.isfinite(bias)].any():
        changed = draft.store(layer, scale=scale, bias=bias)
        if changed is not None:
            draft.note(layer, KIND, "set subnormal scales and biases to 0", changed)
