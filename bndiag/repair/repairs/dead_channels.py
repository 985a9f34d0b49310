"""Before quantisation: a channel that is constant needs no filter, however large folding has made that."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch

from bndiag.explain.rounding.moments import without_repeats
from bndiag.formats.onnx.editor import OnnxEditor
from bndiag.formats.onnx.products import Arithmetic, Product
from bndiag.graph.model import Layer
from bndiag.numerics.formats import Array
from bndiag.records import Change
from bndiag.repair.diagnosed import Diagnosed
from bndiag.repair.draft import Draft, StepPatch

KIND = "dead-channel"
KINDS = (KIND,)
_CONSTANT = 1e-6
"""The most by which such a channel varies, as a part of the widest span in its tensor."""
_FEWEST_VALUES = 16
"""A channel that is seen fewer times may be constant by chance."""
_SETS_THE_RANGE, _LOOKS_DEAD = 2, 16
"""A filter is removed only if it is this many times the largest of the live ones. The second holds where no stored
variance says that its channel is dead, and the gain that folding gives a dead channel is the only other sign.
"""


def patches(diagnosed: Diagnosed, draft: Draft) -> Iterator[StepPatch]:
    if not (diagnosed.for_int8 and diagnosed.first_batch) or draft.rewrites:
        return
    products = Arithmetic(diagnosed.model).products
    layers = {layer.producer.name: layer for layer in draft.layers.values() if layer.producer and not layer.missing}
    sites = {site.layer: site for site in diagnosed.first_batch.program.sites}
    results: dict[Product, str] = {}
    for product in products:
        layer = layers.get(product.node.name)
        results[product] = (
            sites[layer.id].output if layer and not layer.fold and layer.id in sites else product.node.output[0]
        )
    for product, (least, largest) in _extents(diagnosed, results).items():
        layer, spans, sizes = layers.get(product.node.name), largest - least, product.filter_sizes()
        if sizes is None or len(sizes[0]) != len(spans):
            continue
        is_kept = results[product] != product.node.output[0]
        peaks = sizes[0] * np.abs(layer.parameters.gain) if layer and is_kept else sizes[0]
        dead = (spans <= _CONSTANT * spans.max()) & (layer.parameters.dead if layer else True)
        least_ratio = _SETS_THE_RANGE if layer else _LOOKS_DEAD
        if not dead.all() and (mask := dead & (peaks >= least_ratio * peaks[~dead].max())).any():
            change = partial(_in_layer, layer.id) if layer and is_kept else partial(_in_filters, product)
            yield StepPatch(KIND, layer.id if layer else product.node.name, partial(change, mask, least))


def _extents(diagnosed: Diagnosed, results: Mapping[Product, str]) -> dict[Product, Array]:
    """The least and the largest value of each channel, on all samples."""
    ends: dict[Product, list[torch.Tensor]] = {product: [] for product in results}
    counts = dict.fromkeys(results, 0)
    for batch in diagnosed.given_batches():
        for product, name in results.items():
            if (x := batch.actual.get(name)) is not None and x.ndim > 1 and x.numel():
                x = without_repeats(x, batch.program, batch.samples)
                rows = x.movedim(1 if product.is_convolution else -1, 0).flatten(1).double()
                ends[product].append(torch.stack(torch.aminmax(rows, dim=1)).cpu())
                counts[product] += rows.shape[1]
    stacked = {name: torch.stack(found).numpy() for name, found in ends.items() if counts[name] >= _FEWEST_VALUES}
    return {product: np.stack([found[:, 0].min(0), found[:, 1].max(0)]) for product, found in stacked.items()}


_DESCRIPTION = "removed the gain of channels that are constant on these inputs, and put their value into the bias"


def _in_layer(layer_id: str, mask: Array, values: Array, draft: Draft) -> None:
    layer: Layer = draft.layers[layer_id]
    own = layer.parameters
    if draft.store(layer, scale=np.where(mask, 0, own.scale), bias=np.where(mask, values, own.bias)) is not None:
        draft.note(layer, KIND, _DESCRIPTION, mask)


def _in_filters(product: Product, mask: Array, values: Array, draft: Draft) -> None:
    editor, step = draft.editor, product.node.name
    assert isinstance(editor, OnnxEditor)
    weight, bias = editor.operand(step, 1), editor.operand(step, 2)
    takes_a_bias = product.op != "MatMul" and product.options.get("beta", 1.0) == 1
    if weight is None or (values[mask].any() and not takes_a_bias):
        return
    editor.set_operand(step, 1, product.scaled(weight, ~mask))
    if takes_a_bias and (bias is not None or values[mask].any()):
        editor.set_operand(step, 2, np.where(mask, values, 0 if bias is None else bias).astype(weight.dtype))
    channels: Sequence[int] = np.flatnonzero(mask).tolist()
    draft.changes.append(Change(layer=step, kind=KIND, channels=tuple(channels), description=_DESCRIPTION))
