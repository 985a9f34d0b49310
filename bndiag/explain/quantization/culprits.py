"""Confirming by real runs which tensors cause the drift, and collecting the facts that say why."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bndiag.errors import BndiagError
from bndiag.explain.quantization.constants import Originals, product_of
from bndiag.explain.quantization.grids import Grid
from bndiag.explain.quantization.scan import QuantizationScan
from bndiag.explain.quantization.shares import CLIPPING, KERNEL, Blame, TensorShares
from bndiag.explain.quantization.trials import FloatTrials
from bndiag.formats import load_model
from bndiag.formats.onnx.graphs import is_op
from bndiag.formats.onnx.quantized.inventory import Quantized
from bndiag.graph.model import Layer, Model
from bndiag.graph.quantized import Culprit, Effect
from bndiag.numerics.filled_values import masked_entries
from bndiag.numerics.formats import Array
from bndiag.records import TensorResult
from bndiag.runtimes.devices import CPU
from bndiag.unfolding.source import with_source

_LARGE_SHARE = 0.1
_MOST_ROUNDS, _MOST_IN_A_ROUND = 4, 4
"""A large fault hides the others, so the tensors are ranked again once it is out of the way."""
_MATTERS = 0.9
"""With a culprit in float, at most this much of the drift is left."""
_SPREAD_OVER = (5, 10, 25, 50)


def masks(scan: QuantizationScan) -> set[Quantized]:
    """Finds the activations that hold an attention mask's fill values."""
    assert scan.twin is not None
    found = set[Quantized]()

    def observe(tensor: Quantized, value: str, x: Tensor) -> Tensor:
        if not tensor.is_constant and tensor not in found and masked_entries(x, x) is not None:
            found.add(tensor)
        return x

    with torch.no_grad():
        for sample in scan.samples:
            scan.twin.run(sample.inputs, observe)
    return found


def with_invalid_scales(scan: QuantizationScan) -> set[Quantized]:
    """Finds the activations with a scale of 0, Inf or NaN."""
    static = (tensor for tensor in scan.quantized.tensors if not (tensor.is_constant or tensor.is_dynamic))
    scales = {tensor: scan.quantized.grids(tensor, CPU)[0].scale for tensor in static}
    return {tensor for tensor, scale in scales.items() if not (scale.isfinite() & (scale != 0)).all()}


def together(
    trials: FloatTrials, suspects: Collection[Quantized], goal: float
) -> tuple[list[Quantized], Effect] | None:
    """The suspects are tried in float as a group, since each may do the whole harm and one alone changes nothing."""
    found = [candidate for candidate in trials.candidates if candidate in suspects and candidate not in trials.settled]
    if not found or trials.drift(()) <= goal:
        return None
    effect = Effect(trials.drift(()), trials.drift(found))
    return (found, effect) if effect.after < _MATTERS * effect.before or effect.after <= goal else None


def confirmed(
    trials: FloatTrials, blame: Blame, first: TensorShares, goal: float
) -> tuple[dict[Quantized, tuple[Effect, TensorShares]], TensorShares]:
    """Finds the tensors with large shares that keep the drift over `goal`.

    Each comes with its effect and the ranking in which it stood out. The latest ranking is returned too.
    """
    found: dict[Quantized, TensorShares] = {}
    shares = first
    for _ in range(_MOST_ROUNDS):
        ranked = _ranked(trials, shares, found)[:_MOST_IN_A_ROUND]
        large = [tensor for tensor in ranked if shares.of_all(trials.with_copies([tensor])) >= _LARGE_SHARE]
        for tensor in large:
            if trials.drift(found) > goal:
                found[tensor] = shares
        if not large or trials.drift(found) <= goal:
            break
        shares = blame.simulated(trials.with_copies([*trials.settled, *found]))
    for tensor in reversed(list(found)):
        without = trials.drift(found.keys() - {tensor})
        if without <= goal or not trials.drift(found) < _MATTERS * without:
            del found[tensor]
    effects = {tensor: Effect(trials.drift(found.keys() - {tensor}), trials.drift(found)) for tensor in found}
    return {tensor: (effects[tensor], own) for tensor, own in found.items()}, shares


def _ranked(trials: FloatTrials, shares: TensorShares, left_out: Collection[Quantized]) -> list[Quantized]:
    left = (tensor for tensor in trials.candidates if tensor not in left_out and tensor not in trials.settled)
    return sorted(left, key=lambda tensor: -shares.of_all(trials.with_copies([tensor])))


def spread(
    trials: FloatTrials, shares: TensorShares, culprits: Collection[Quantized], goal: float
) -> tuple[list[Quantized], Effect] | None:
    """Tries ever more of the remaining tensors in float, by share, until the drift reaches `goal`. The best wins."""
    ranked, before, tried = _ranked(trials, shares, culprits), trials.drift(culprits), []
    for number in _SPREAD_OVER if before > goal else ():
        tried.append((ranked[:number], Effect(before, trials.drift([*culprits, *ranked[:number]]))))
        if tried[-1][1].after <= goal or number >= len(ranked):
            break
    best = min(tried, key=lambda trial: trial[1].after, default=None)
    return best if best and best[0] and (best[1].after < _MATTERS * before or best[1].after <= goal) else None


class Facts:
    """Collects the float ranges of some `tensors`, and the batch norms that they belong to."""

    def __init__(self, scan: QuantizationScan, tensors: Sequence[Quantized]) -> None:
        assert scan.twin is not None
        self._quantized, self._settings = scan.quantized, scan.settings
        self._ends: dict[Quantized, list[Tensor]] = {tensor: [] for tensor in tensors if not tensor.is_constant}
        self._has_convolutions = any(is_op(node, "Conv") for node in scan.quantized.inventory.graph.node)
        with torch.no_grad():
            for sample in scan.samples if self._ends else ():
                scan.twin.run(sample.inputs, self._observe)

    def _observe(self, tensor: Quantized, value: str, x: Tensor) -> Tensor:
        if tensor in self._ends and x.numel():
            axis = 1 if x.ndim > 3 or (x.ndim == 3 and self._has_convolutions) else -1
            rows = x.movedim(axis, 0).flatten(1) if x.ndim > 1 else x.reshape(1, -1)
            self._ends[tensor].append(torch.stack(torch.aminmax(rows, dim=1)).cpu())
        return x

    def culprit(self, tensor: Quantized, result: TensorResult, effect: Effect, shares: TensorShares) -> Culprit:
        """The `shares` are those in which it stood out."""
        quantized, scale_ratio = self._quantized, None
        if tensor.is_constant:
            values, grid = quantized.floats.constants[tensor], quantized.stored[tensor].grid
            seen = float(values.min()), float(values.max())
            filters = product.filters(values) if (product := product_of(tensor, quantized.inventory)) else None
            peaks = None if filters is None else np.abs(filters).reshape(len(filters), -1).max(1)
        else:
            seen, peaks = _extent(self._ends[tensor])
            grid, *readings = [Grid.dynamic(torch.tensor(seen))] if tensor.is_dynamic else quantized.grids(tensor, CPU)
            if other := next((reading for reading in readings if not reading.equals(grid)), None):
                scale_ratio = (other.scale.abs().max() / grid.scale.abs().max()).item()
        whole = shares.of(tensor) or 1
        return Culprit(
            tensor=result,
            effect=effect,
            levels=grid.limits[1] - grid.limits[0] + 1,
            covered=grid.covered,
            seen=seen,
            peaks=np.zeros(0) if peaks is None else peaks,
            layer=self._layer(tensor),
            scale_ratio=scale_ratio,
            by_clipping=shares.of(tensor, CLIPPING) / whole,
            by_kernel=shares.of(tensor, KERNEL) / whole,
            is_dynamic=tensor.is_dynamic,
        )

    def _layer(self, tensor: Quantized) -> Layer | None:
        """Returns the batch norm that is the tensor's node, or that is folded into that node."""
        quantized, node = self._quantized, tensor.node
        if node is None:
            return None
        weight = quantized.inventory.by_value.get(node.input[1]) if len(node.input) > 1 else None
        if found := _layer_of(quantized.model, node.name):
            return found
        if (original := quantized.originals.get(weight) if weight else None) and original.layer:
            return original.layer
        if self._settings.source is None or weight is None or not weight.is_constant:
            return None
        source = load_model(self._settings.source, self._settings)
        for other in (model for model in quantized.others[:1] if model.framework == "onnx"):
            with suppress(BndiagError):  # coarse levels can hide a fold that the float model shows
                return _layer_of(with_source(other, source), quantized.step(tensor))
        original = Originals(source).paired(quantized.inventory, {weight: quantized.stored[weight]}).get(weight)
        return original.layer if original else None


def _layer_of(model: Model, node: str) -> Layer | None:
    held = (layer for layer in model.layers if node in (layer.fold.steps if layer.fold else (layer.id,)))
    return next((layer for layer in held if not layer.missing), None)


def _extent(ends: Sequence[Tensor]) -> tuple[tuple[float, float], Array | None]:
    """`ends` holds each batch's minima and maxima by channel. Returns the whole range and each channel's peak."""
    seen = min(end.min().item() for end in ends), max(tensor.max().item() for tensor in ends)
    has_channels = len({end.shape for end in ends}) == 1
    return seen, torch.stack(list(ends)).abs().amax((0, 1)).numpy() if has_channels else None


def results(scan: QuantizationScan, shares: TensorShares | None) -> Mapping[Quantized, TensorResult]:
    """The largest share comes first. Shares are of the drift from the reference, if there is one."""
    found, factor = {}, scan.explained
    for tensor in scan.quantized.tensors:
        found[tensor] = scan.quantized.described(tensor)
        if shares and scan.quantized.floats.has(tensor) and (local := shares.local.get(tensor)):
            found[tensor] = replace(
                found[tensor],
                local_error=local.relative_error,
                share=factor * shares.of(tensor),
                clipping_share=factor * shares.of(tensor, CLIPPING),
                clipped=shares.clipped[tensor] / max(local.count, 1),
            )
    return dict(sorted(found.items(), key=lambda pair: (pair[1].share is None, -(pair[1].share or 0))))
