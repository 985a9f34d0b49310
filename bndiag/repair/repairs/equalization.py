"""Before quantisation: evening out the ranges of the channels, by cross-layer equalisation.

A channel is divided by a factor where it is given, and multiplied by the same where it is read. The factors are powers
of two, so the model computes the same bits.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import onnx

from bndiag.formats.onnx.channel_groups import ChannelGroups, Group
from bndiag.formats.onnx.editor import OnnxEditor
from bndiag.formats.onnx.products import Arithmetic, Product
from bndiag.numerics.formats import Array
from bndiag.records import Change
from bndiag.repair.diagnosed import Diagnosed
from bndiag.repair.draft import Draft, StepPatch
from bndiag.runtimes.program import is_float
from bndiag.support.wording import some

KIND = "equalization"
KINDS = (KIND,)
_SWEEPS = 16
"""A step belongs to the group before it and to the one after it, so each changes the other's ranges."""
_UNEVEN = 2
"""A group is left alone unless, somewhere in it, the widest channel is this many times the typical one."""
_MOST_DOUBLINGS = 14


def patches(diagnosed: Diagnosed, draft: Draft) -> Iterator[StepPatch]:
    if not (diagnosed.for_int8 and (batch := diagnosed.first_batch)) or draft.rewrites:
        return
    arithmetic, values = Arithmetic(diagnosed.model), {n: x for n, x in batch.actual.items() if is_float(x)}
    if not arithmetic.products:
        return
    written_out = {
        step for layer in draft.layers.values() if layer.site and not layer.fold for step in layer.site.steps
    }
    shapes, scope = {name: x.shape for name, x in values.items()}, arithmetic.products[0].scope
    groups = ChannelGroups(arithmetic.graph, scope, arithmetic.products, shapes, written_out).found
    peaks = {}
    for group in groups:
        rows = (values[name].movedim(group.axis, 0).flatten(1) for name in group.shapes)
        peaks[group] = np.max([_normalized(row.abs().amax(1).double().cpu().numpy()) for row in rows], axis=0)
    if groups:
        yield StepPatch(KIND, groups[0].givers[0].name, partial(_equalize, arithmetic.products, peaks))


def _normalized(sizes: Array) -> Array:
    return sizes / sizes.max() if 0 < sizes.max() < np.inf else np.zeros_like(sizes)


def _unevenness(sizes: Array) -> float:
    return float(sizes.max() / np.median(sizes[sizes > 0])) if sizes.any() else 1.0


class _Peaks:
    """The largest weight between each of a product's input channels and each of its filters, in each of its groups.

    It includes the gain of a batch norm that will be folded into it.
    """

    def __init__(self, product: Product, weight: Array, gain: Array | float) -> None:
        filters = np.abs(product.filters(weight)).astype(float)
        peaks = filters.reshape(*filters.shape[:2], -1).max(2) * np.abs(np.reshape(gain, (-1, 1)))
        self._peaks = peaks.reshape(product.options.get("group", 1), -1, peaks.shape[1])

    def given(self) -> Array:
        return self._peaks.max(2).ravel()

    def read(self) -> Array:
        return self._peaks.max(1).ravel()

    def scale_given(self, factors: Array) -> None:
        self._peaks *= factors.reshape(len(self._peaks), -1, 1)

    def scale_read(self, factors: Array) -> None:
        self._peaks *= factors.reshape(len(self._peaks), 1, -1)


def _equalize(products: Sequence[Product], activations: Mapping[Group, Array], draft: Draft) -> None:
    editor = draft.editor
    assert isinstance(editor, OnnxEditor)
    kept = {layer.producer.name: layer for layer in draft.stored_layers() if layer.producer and not layer.site}
    peaks = {}
    for product in products:
        if (weight := editor.operand(product.node.name, 1)) is not None and product.weight() is not None:
            layer = kept.get(product.node.name)
            peaks[product.node.name] = _Peaks(product, weight, layer.parameters.gain if layer else 1.0)
            peaks |= {layer.id: peaks[product.node.name]} if layer else {}
    changeable = {group: found for group, found in activations.items() if _can_change(group, draft, editor)}
    by_name = {product.node.name: product for product in products}
    for group, factors in _factors(changeable, peaks).items():
        for node in group.givers:
            _divide_given(node, by_name.get(node.name), factors, draft, editor)
        for node, place in group.terms:
            rank = len(group.shapes[node.output[0]])
            editor.scale_operand(node.name, place, 1 / factors.reshape(-1, *[1] * (rank - 1 - group.axis)))
        for product in group.takers:
            editor.scale_operand(product.node.name, 1, _by_input_channel(product, factors))
        readers = some((product.node.name for product in group.takers), 2)
        most = max(factors.max(), 1 / factors.min())
        description = f"evened out its channels against {readers}, by factors of up to {most:,.0f}"
        channels = tuple(np.flatnonzero(factors != 1).tolist())
        draft.changes.append(Change(layer=group.givers[0].name, kind=KIND, channels=channels, description=description))


def _can_change(group: Group, draft: Draft, editor: OnnxEditor) -> bool:
    operands = [*((node, 1) for node in (*group.givers, *(product.node for product in group.takers))), *group.terms]
    norms = (draft.layers.get(node.name) for node in group.givers if node.op_type == "BatchNormalization")
    return all(editor.operand(node.name, at) is not None for node, at in operands) and all(
        layer and not layer.missing for layer in norms
    )


def _factors(activations: Mapping[Group, Array], peaks: Mapping[str, _Peaks]) -> dict[Group, Array]:
    """What each channel is divided by. Its activations count too, or a large bias would become the range."""
    found = {group: np.ones_like(sizes) for group, sizes in activations.items()}
    for _ in range(_SWEEPS):
        for group, sizes in activations.items():
            givers = [peaks[node.name] for node in group.givers if node.name in peaks]
            takers = [peaks[product.node.name] for product in group.takers]
            given = [sizes / found[group], *(giver.given() for giver in givers)]
            read = [taker.read() for taker in takers]
            if (found[group] == 1).all() and max(map(_unevenness, (*given, *read))) < _UNEVEN:
                continue
            ours, theirs = (np.max(list(map(_normalized, ranges)), axis=0) for ranges in (given, read))
            if not (live := (ours > 0) & (theirs > 0)).any():
                continue
            doublings = np.log2(np.where(live, ours, 1) / np.where(live, theirs, 1)) / 2
            doublings = np.where(live, doublings - np.median(doublings[live]), 0).round()
            total = 2 ** (np.log2(found[group]) + doublings).clip(-_MOST_DOUBLINGS, _MOST_DOUBLINGS)
            for giver in givers:
                giver.scale_given(found[group] / total)
            for taker in takers:
                taker.scale_read(total / found[group])
            found[group] = total
    return {group: factors for group, factors in found.items() if (factors != 1).any()}


def _divide_given(
    node: onnx.NodeProto, product: Product | None, factors: Array, draft: Draft, editor: OnnxEditor
) -> None:
    if product is None:
        layer = draft.layers[node.name]
        draft.store(layer, scale=layer.parameters.scale / factors, bias=layer.parameters.bias / factors)
        return
    weight = editor.operand(node.name, 1)
    assert weight is not None
    editor.set_operand(node.name, 1, product.scaled(weight, 1 / factors).astype(weight.dtype))
    editor.scale_operand(node.name, 2, 1 / factors)


def _by_input_channel(product: Product, factors: Array) -> Array:
    """The factors, shaped to multiply its weight."""
    weight = product.weight()
    assert weight is not None
    kernel = [1] * (weight.ndim - 2)
    if product.op == "Conv":
        groups = product.options.get("group", 1)
        return factors.reshape(groups, -1).repeat(len(weight) // groups, axis=0).reshape(len(weight), -1, *kernel)
    return factors if product.options.get("transB") else factors.reshape(-1, 1, *kernel)
