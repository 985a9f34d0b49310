"""Folding a batch norm again, as its source or the reference has it."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from bndiag.errors import Unsupported
from bndiag.exact.edits import AffineEdit, LayerEdit
from bndiag.graph.model import Layer
from bndiag.graph.nodes import REFOLDING, Rewrite, link
from bndiag.layers.batch_norm import BatchNorm
from bndiag.numerics.formats import Array, numpy_dtype
from bndiag.repair.diagnosed import Diagnosed
from bndiag.repair.draft import Draft, Patch
from bndiag.repair.repairs.reference import corrections

KINDS = ()
"""Its patches go by the kind of fault, as those of kept layers do."""


def patches(diagnosed: Diagnosed, draft: Draft) -> Iterator[Patch]:
    """A layer's last correction holds those before it."""
    latest = {
        correction.layer: correction
        for correction in corrections(diagnosed, draft)
        if draft.layers[correction.layer].fold
    }
    dtype = numpy_dtype(diagnosed.model.stored_format.dtype)
    for layer, correction in latest.items():
        is_quantised = any(node.op_type == "QuantizeLinear" for node in diagnosed.model.source.proto.graph.node)
        yield Patch(
            correction.kind,
            layer,
            _refuse if is_quantised else partial(_refold, correction.kind, correction.cause, correction.edit, dtype),
        )


def _refuse(draft: Draft, layer: Layer) -> None:
    reason = "the activations' ranges were calibrated with the fault; repair the float model, and quantise it again"
    draft.skip(f"the repair of {layer.id}", reason)


def _gain_and_shift(layer: Layer, edit: LayerEdit | AffineEdit) -> tuple[Array, Array]:
    """What the folded layer's output needs."""
    if isinstance(edit, AffineEdit):
        return edit.gain.cpu().numpy(), edit.shift.cpu().numpy()
    assert layer.fold is not None
    wanted = edit.parameters
    with np.errstate(all="ignore"):
        gain = np.where(wanted.gain == layer.fold.gain, 1, wanted.gain / layer.fold.gain)
        usual_output = layer.fold.shift + layer.fold.gain * layer.mean.astype(float)
        return gain, wanted.bias + (layer.mean.astype(float) - wanted.mean) * wanted.gain - gain * usual_output


def _refold(kind: str, cause: str, edit: LayerEdit | AffineEdit, dtype: np.dtype, draft: Draft, layer: Layer) -> None:
    gain, shift = _gain_and_shift(layer, edit)
    if layer.site is None or not np.isfinite([gain, shift]).all():
        reason = "some of its weights are 0, NaN or Inf" if layer.site else "something else is fused into its step"
        draft.skip(f"the repair of {layer.id}", f"{reason}; export the model again")
        return
    assert isinstance(layer.norm, BatchNorm)
    step, later_axes = layer.site.steps[-1], layer.norm.later_axes or 0
    gains, shifts = (array.reshape(-1, *[1] * later_axes) for array in (gain, shift))
    if not draft.editor.refold(step, gain, shift, later_axes):
        try:
            draft.editor.rewrite([_after(step, gains.astype(dtype), shifts.astype(dtype))])
        except Unsupported as reason:
            draft.skip(f"the repair of {layer.id}", str(reason))
            return
    draft.rewrites.append(_after(step, gains, shifts))
    how = f"with epsilon {edit.parameters.epsilon:.4g}" if cause == "epsilon" and isinstance(edit, LayerEdit) else ""
    draft.note(layer, kind, f"folded {layer.name} again, {how or f'correctly ({cause})'}")


def _after(step: str, gain: Array, shift: Array) -> Rewrite:
    return Rewrite(step, after=(link("Mul", gain), link("Add", shift)), stage=REFOLDING)
