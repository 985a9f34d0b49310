"""Dividing large variances by a power of four, and the scales by its root, so that fp16 can hold them."""

from collections.abc import Iterator

import numpy as np

from bndiag.graph.model import Layer
from bndiag.numerics.batch_norm import Parameters
from bndiag.numerics.formats import CLAMPS, FP16, FP32, Array, format_of
from bndiag.repair.diagnosed import Diagnosed
from bndiag.repair.draft import Draft, Patch

KIND = "rescaling"
KINDS = (KIND,)
FP16_VARIANCE_LIMIT = min(CLAMPS)


def patches(diagnosed: Diagnosed, draft: Draft) -> Iterator[Patch]:
    layers = draft.stored_layers() if diagnosed.settings.precision == "fp16" else []
    return (Patch(KIND, layer.id, _rescale) for layer in layers)


def _rescale(draft: Draft, layer: Layer) -> None:
    old = layer.parameters
    large = np.isfinite(old.variance) & (old.variance > FP16_VARIANCE_LIMIT)
    if not large.any():
        return
    if layer.mode != "inference":
        reason = "it is in training mode, where the scale does not depend on the stored variance"
        draft.skip(f"the rescaling of {layer.id}", reason)
        return
    factors = _factors(old, large)
    changed = draft.store(layer, scale=old.scale / np.sqrt(factors), variance=_divided(layer, factors))
    if changed is None:
        draft.skip(f"the rescaling of {layer.id}", "it has no scale to take up the factor")
    elif changed.any():
        description = f"divided variances up to {old.variance[changed].max():.1e} by up to {factors.max():,.0f}"
        draft.note(layer, KIND, f"{description}, and the scales by the root", changed)


def within_fp16(new: Parameters) -> dict[str, Array]:
    """The scale and the variance of the same function, for a layer that is stored in fp16."""
    factors = _factors(new, np.isfinite(new.variance) & (new.variance > FP16_VARIANCE_LIMIT))
    variance = np.where(factors > 1, (new.variance + new.epsilon) / factors - new.epsilon, new.variance)
    return {"scale": new.scale / np.sqrt(factors), "variance": variance}


def _factors(old: Parameters, large: Array) -> Array:
    """The least power of four that brings each variance to the limit, or else at least into fp16's range.

    It stays 1 where the scale would underflow in fp16.
    """
    factors = np.ones_like(old.variance)
    for limit in (FP16.largest, FP16_VARIANCE_LIMIT):
        needed = 4 ** np.ceil(np.log2(np.where(large, old.variance / limit, 1).clip(min=1)) / 2)
        survives = (old.scale == 0) | (np.abs(old.scale) / np.sqrt(needed) >= FP16.smallest_normal)
        factors = np.where(survives, needed, factors)
    return factors


def _divided(layer: Layer, factors: Array) -> Array:
    """(variance + epsilon) / factor - epsilon, picked so that a float32 kernel gets the same bits as before."""
    variance, epsilon = layer.parameters.variance, FP32.round(np.array(layer.epsilon))
    with np.errstate(invalid="ignore"):
        wanted, exact = FP32.round(variance + epsilon) / factors, (variance + epsilon) / factors - epsilon
        best = FP32.round(exact)
        for neighbour in (best - FP32.ulp(best), best + FP32.ulp(best)):
            best = np.where(
                (FP32.round(best + epsilon) != wanted) & (FP32.round(neighbour + epsilon) == wanted), neighbour, best
            )
    return np.where(factors > 1, best if format_of(layer.variance.dtype) is FP32 else exact, variance)
