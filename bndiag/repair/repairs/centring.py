"""Taking the mean of each cancelling channel out of the layer, into the step before it or a Sub."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from bndiag.cases.batches import Batch
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import Layer
from bndiag.numerics.formats import Array
from bndiag.repair.diagnosed import Diagnosed
from bndiag.repair.draft import Draft, Patch

KIND = "cancellation"
KINDS = (KIND,)


def patches(diagnosed: Diagnosed, draft: Draft) -> Iterator[Patch]:
    inputs = _input_types(diagnosed.first_batch)
    return (Patch(KIND, layer.id, partial(_centre, inputs.get(layer.id))) for layer in draft.stored_layers())


def _input_types(batch: Batch | None) -> dict[str, Array]:
    """For each layer that has run, an empty array with the type and the rank of its input."""
    if batch is None:
        return {}
    inputs = {site.layer: batch.actual.get(site.input) for site in batch.program.sites}
    return {layer: to_array(x.new_empty((0,) * x.ndim)) for layer, x in inputs.items() if x is not None}


def _centre(like: Array | None, draft: Draft, layer: Layer) -> None:
    channels, mean = layer.cancelling, layer.parameters.mean
    if not channels.size or layer.mode != "inference":
        return
    mask = np.isin(np.arange(layer.channel_count), channels)
    moved = np.where(mask, mean, 0)
    if (bias := draft.editor.producer_bias(layer)) is not None and layer.producer:
        lowered = (bias.astype(float) - moved).astype(bias.dtype)
        draft.editor.set_producer_bias(layer, lowered)
        moved, where = bias.astype(float) - lowered.astype(float), f"the bias of {layer.producer.name}"
    elif like is not None and draft.editor.subtract_before(layer, moved.astype(like.dtype), like.ndim):
        moved, where = moved.astype(like.dtype).astype(float), "a new Sub before the layer"
    else:
        reason = (
            "no bias is known to feed it alone; subtract the mean in the source, or for a state dict pass --factory"
        )
        draft.skip(f"the cancellation in {layer.id}", reason)
        return
    draft.store(layer, mean=mean - moved)  # what the narrower type could not take stays
    draft.note(layer, KIND, f"moved the mean into {where}", mask)
