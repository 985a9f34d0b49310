"""The repairs, layer by layer. docs/fix.md gives the method."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from bndiag.comparison.edits import AffineEdit, LayerEdit
from bndiag.evidence import Difference
from bndiag.model import Layer
from bndiag.numerics.batch_norm import PARAMETER_NAMES, Parameters
from bndiag.numerics.formats import CLAMPS, FP16, FP32, Array, format_of, subnormal_mask
from bndiag.records import Change, Skipped
from bndiag.repair.editor import Editor

FP16_VARIANCE_LIMIT = min(CLAMPS)
_NO_EFFECT = 1e-30


class Plan:
    """`layers` holds each layer as the written file should have it.

    `intended` holds what the changes that alter the function make of a layer; all other changes
    must leave the function as it is.
    """

    def __init__(self, layers: Sequence[Layer], editor: Editor) -> None:
        self.layers, self._editor = {each.id: each for each in layers}, editor
        self.changes: list[Change] = []
        self.source_changes: list[str] = []
        self.skipped: list[Skipped] = []
        self.intended: dict[str, LayerEdit] = {}

    def _stored(self) -> list[Layer]:
        return [each for each in self.layers.values() if not each.missing]

    def _note(self, layer: Layer, kind: str, description: str, mask: Array | None = None) -> None:
        channels = () if mask is None else tuple(np.flatnonzero(mask).tolist())
        self.changes.append(Change(layer=layer.id, kind=kind, channels=channels, description=description))

    def _set(self, layer: Layer, **vectors: Array) -> Array | None:
        """Stores these parameters, in their own dtypes. Gives the channels that changed; None if the file cannot."""
        with np.errstate(over="ignore"):
            rounded = {name: each.astype(getattr(layer, name).dtype) for name, each in vectors.items()}
        differs = {name: each.astype(float) != getattr(layer.parameters, name) for name, each in rounded.items()}
        changed = {name: each for name, each in rounded.items() if differs[name].any()}
        if not all(self._editor.can_hold(layer, name) for name in changed):
            return None
        for name, each in changed.items():
            self._editor.set_parameter(layer, name, each)
        self.layers[layer.id] = replace(self.layers[layer.id], **changed)  # type: ignore[arg-type]
        return np.logical_or.reduce(list(differs.values()))

    def _intend(self, layer_id: str) -> None:
        layer = self.layers[layer_id]
        self.intended[layer_id] = LayerEdit(layer.parameters, layer.mode != "inference")

    def _in_source(self, layer: Layer, statement: str) -> None:
        self.source_changes.append(f"model.get_submodule({layer.id!r}){statement}")

    def follow(self, difference: Difference) -> None:
        """Makes the model behave as the reference in this respect."""
        for part, edit in difference.edits.items():
            layer = self.layers.get(part)
            if layer is None or difference.rule == "cancellation" or difference.cause == "other-side-training":
                continue
            if difference.rule == "epsilon-mismatch" and isinstance(edit, LayerEdit):
                self._set_epsilon(layer, edit.parameters.epsilon)
            elif difference.rule == "batch-statistics":
                self._set_inference(layer)
            elif not layer.missing and isinstance(edit, LayerEdit | AffineEdit):
                changed = self._set(layer, **_storable(layer.parameters, edit))
                if changed is None:
                    self.skipped.append(
                        Skipped(f"the repair of {layer.id}", "the layer lacks a parameter that it needs")
                    )
                    continue
                self._note(layer, difference.rule, f"corrected the parameters ({difference.cause})", changed)
            if not layer.missing:
                self._intend(part)

    def _set_epsilon(self, layer: Layer, epsilon: float) -> None:
        if self._editor.set_epsilon(layer, epsilon):
            self.layers[layer.id] = replace(layer, epsilon=epsilon)
            self._note(layer, "epsilon", f"epsilon {layer.epsilon:.4g} is now {epsilon:.4g}")
        else:
            self._in_source(layer, f".eps = {epsilon:.6g}")

    def _set_inference(self, layer: Layer) -> None:
        if self._editor.set_inference(layer):
            self.layers[layer.id] = replace(layer, mode="inference")
            self._note(layer, "mode", "now uses its stored statistics")
        else:
            self._in_source(layer, ".eval()")

    def recalibrate(self, statistics: Mapping[str, Parameters]) -> None:
        for layer_id, new in statistics.items():
            layer = self.layers[layer_id]
            changed = self._set(layer, mean=new.mean, variance=new.variance)
            if changed is not None and changed.any():
                self._note(
                    layer, "recalibration", "re-estimated mean and variance, which changes the function", changed
                )
                self._intend(layer_id)

    def centre(self, ranks: Mapping[str, int]) -> None:
        """Takes the mean of each cancelling channel out of the layer, into the step before it or a Sub."""
        for layer in self._stored():
            channels, mean = layer.parameters.cancelling, layer.parameters.mean
            if not channels.size or layer.mode != "inference":
                continue
            mask = np.isin(np.arange(layer.channel_count), channels)
            moved, rank = np.where(mask, mean, 0), ranks.get(layer.id, layer.rank)
            if (bias := self._editor.producer_bias(layer)) is not None and layer.producer:
                lowered = (bias.astype(float) - moved).astype(bias.dtype)
                self._editor.set_producer_bias(layer, lowered)
                moved, where = bias.astype(float) - lowered.astype(float), f"the bias of {layer.producer.name}"
            elif rank and self._editor.subtract_before(layer, moved.astype(layer.mean.dtype), rank):
                where = "a new Sub before the layer"
            else:
                reason = (
                    "no bias is known to feed it; subtract the mean in the source, or for a state dict pass --factory"
                )
                self.skipped.append(Skipped(f"the cancellation in {layer.id}", reason))
                continue
            self._set(layer, mean=mean - moved)
            self._note(layer, "cancellation", f"moved the mean into {where}", mask)

    def rescale_for_fp16(self) -> None:
        for layer in self._stored():
            old = layer.parameters
            large = np.isfinite(old.variance) & (old.variance > FP16_VARIANCE_LIMIT)
            if not large.any():
                continue
            if layer.mode != "inference":
                reason = "it is in training mode, where the scale does not depend on the stored variance"
                self.skipped.append(Skipped(f"the rescaling of {layer.id}", reason))
                continue
            factors = _factors(old, large)
            changed = self._set(layer, scale=old.scale / np.sqrt(factors), variance=_divided(layer, factors))
            if changed is None:
                self.skipped.append(Skipped(f"the rescaling of {layer.id}", "it has no scale to take up the factor"))
            elif changed.any():
                description = f"divided variances up to {old.variance[changed].max():.1e} by up to {factors.max():,.0f}"
                self._note(layer, "rescaling", f"{description}, and the scales by the root", changed)

    def flush_subnormals(self) -> None:
        for layer in self._stored():
            old = layer.parameters
            if format_of(layer.scale.dtype) is FP16:
                continue
            with np.errstate(all="ignore"):
                effect = np.abs(old.gain) * (np.abs(old.mean) + 1e3 * np.sqrt(np.abs(old.variance) + old.epsilon))
            scale = np.where(subnormal_mask(layer.scale) & (effect < _NO_EFFECT), 0, old.scale)
            changed = self._set(layer, scale=scale, bias=np.where(subnormal_mask(layer.bias), 0, old.bias))
            if changed is not None and changed.any():
                self._note(layer, "flush", "set subnormal scales and biases to 0", changed)


def _storable(old: Parameters, edit: LayerEdit | AffineEdit) -> dict[str, Array]:
    """Parameters that behave as the edit with the file's own epsilon."""
    if isinstance(edit, AffineEdit):
        gain, shift = edit.gain.cpu().numpy(), edit.shift.cpu().numpy()
        return {"scale": old.scale * gain, "bias": old.bias * gain + shift}
    new = edit.parameters
    vectors = {name: getattr(new, name) for name in PARAMETER_NAMES}
    if np.isclose(new.epsilon, old.epsilon, rtol=1e-6, atol=0):
        return vectors
    variance = new.variance + new.epsilon - old.epsilon
    fits = np.isfinite(variance) & (variance >= 0)  # elsewhere the scale makes up for the old variance
    vectors["variance"] = np.where(fits, variance, old.variance)
    vectors["scale"] = np.where(fits, new.scale, new.gain * np.sqrt(old.variance + old.epsilon))
    return vectors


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
