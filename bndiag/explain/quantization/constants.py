"""Finding the float values of quantised weights and biases in another model.

They are paired by value, so that names do not matter, and a weight that is no rounding of the other's is not taken for
one.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import torch

from bndiag.explain.quantization.grids import Grid, in_torch
from bndiag.formats.onnx.affine import affine_runs
from bndiag.formats.onnx.constants import Scope
from bndiag.formats.onnx.graphs import count_uses, is_op, reads
from bndiag.formats.onnx.products import Product
from bndiag.formats.onnx.quantized.inventory import PRODUCTS, Inventory, Quantized
from bndiag.graph.model import Layer, Model
from bndiag.numerics.formats import Array, is_float
from bndiag.runtimes.devices import CPU
from bndiag.unfolding.filters import Bank, WeightIndex, fits_shape

_MOST_STEPS = 1.0
"""Rounding to nearest moves a value by half a step, and rounding that is tuned on data by up to one."""
_FOLDING_ERROR = 1e-5
"""This is relative to a tensor's largest value. A bias has finer steps than the float32 in which it was folded."""
_MOST_CLIPPED = 1 / 4
_SAMPLED = 64
_UNRELATED, _SHORTEST_ROW = 0.9, 8
"""A row that is only scaled, or trained further, keeps a cosine above the first. A short one rounds by chance."""


@dataclass(frozen=True, eq=False)
class Stored:
    """A quantised constant: the real numbers that it stands for, and its grid."""

    values: Array
    levels: Array
    grid: Grid

    @classmethod
    def of(cls, tensor: Quantized, node: onnx.NodeProto, scope: Scope) -> "Stored":
        """Decodes the tensor as the dequantiser `node` does."""
        saved = scope.value(tensor.real)
        assert saved is not None
        levels, dtype = in_torch(saved, CPU), saved.dtype
        if tensor.quantizer:
            own = Grid.of(tensor.quantizer, scope, None, CPU)
            levels, dtype = own.unclipped(levels).clamp(*own.limits), own.dtype
        grid = Grid.of(node, scope, dtype, CPU)
        return cls(grid.real(levels).numpy(), levels.numpy(), grid)

    @property
    def steps(self) -> Array:
        return np.broadcast_to(self.grid.step(torch.from_numpy(self.values)).abs().numpy(), self.values.shape)


@dataclass(frozen=True, eq=False)
class _Affine:
    """Steps after a product that can be folded into it as x * gain + shift. `layer` is a batch norm among them."""

    gain: Array = field(default_factory=lambda: np.ones(1))
    shift: Array = field(default_factory=lambda: np.zeros(1))
    layer: Layer | None = None

    def then(self, gain: Array, shift: Array, layer: Layer | None = None) -> "_Affine":
        return _Affine(self.gain * gain, self.shift * gain + shift, layer or self.layer)

    def then_layer(self, layer: Layer) -> "_Affine":
        own = layer.parameters
        return self.then(own.gain, own.bias - own.mean * own.gain, layer)


@dataclass(frozen=True, eq=False)
class FloatOriginal:
    """The float values of a constant, or a candidate for them: `unscaled` times `gains`.

    `owner` is the other model's step or module that has them, and `layer` the batch norm that is folded into them.
    `biases` are the float biases that can go with such a weight.
    """

    name: str
    unscaled: Array
    gains: Array | float = 1.0
    owner: str | None = None
    layer: Layer | None = None
    biases: Sequence[Array] = ()
    has_other_rows: bool = False
    """Some rows are no rounding of the other model's, and have their stored values here."""

    def values(self, places: tuple[Array, ...] = ()) -> Array:
        return self.unscaled[places] * np.broadcast_to(self.gains, self.unscaled.shape)[places]


class Originals:
    """The constants of a float model, as they are and with what can be folded into them."""

    @np.errstate(all="ignore")
    def __init__(self, other: Model) -> None:
        self._index, self._plain = WeightIndex(other), defaultdict[int, list[tuple[str, Array]]](list)
        for name, array in _graph_constants(other) if other.framework == "onnx" else other.weights():
            self._plain[array.size].append((name, array))
        self._layers = [layer for layer in other.layers if not (layer.missing or layer.fold)]
        self._chains = _chains(other, self._layers) if other.framework == "onnx" else None

    @np.errstate(all="ignore")
    def paired(self, inventory: Inventory, stored: dict[Quantized, Stored]) -> dict[Quantized, FloatOriginal]:
        found: dict[Quantized, FloatOriginal] = {}
        for tensor in sorted(stored, key=lambda tensor: tensor.kind == "bias"):
            own, node = stored[tensor], tensor.node
            groups: list[Iterable[FloatOriginal]] = [list(self._as_they_are(own.values.shape))]
            if tensor.kind == "bias" and node and (weight := inventory.by_value.get(node.input[1])) in found:
                biases = (bias for bias in found[weight].biases if bias.size == own.values.size)
                groups.insert(0, (FloatOriginal(tensor.name, bias.reshape(own.values.shape)) for bias in biases))
            elif product := product_of(tensor, inventory):
                groups = [[*self._folded(product, own.values.shape), *groups[0]]]
            if (best := next(filter(None, (_best(own, group, tensor.name) for group in groups)), None)) or (
                tensor.kind == "weight" and (best := _with_other_rows(own, groups[0]))
            ):
                found[tensor] = best
        return found

    def _as_they_are(self, shape: tuple[int, ...]) -> Iterator[FloatOriginal]:
        for name, array in self._plain[math.prod(shape)]:
            if fits_shape(array, shape):
                yield FloatOriginal(name, array.reshape(shape))
            if array.ndim == 2 and array.T.shape == shape:
                yield FloatOriginal(name, array.T)

    def _folded(self, product: Product, shape: tuple[int, ...]) -> Iterator[FloatOriginal]:
        for bank, weight in self._index.in_shape(shape):
            count = len(product.filters(weight))
            following = self._affines_after(bank)
            affines = [affine for affine in following if {affine.gain.size, affine.shift.size} <= {1, count}]
            own_biases = [0, *([bank.bias] if bank.bias is not None and bank.bias.size == count else ())]
            ones = np.ones(shape if product.op == "ConvTranspose" else [1] * len(shape))
            for affine in affines:
                alike = (other for other in affines if (other.gain == affine.gain).all())
                biases = [np.broadcast_to(b * other.gain + other.shift, count) for other in alike for b in own_biases]
                gains = product.scaled(ones, np.broadcast_to(affine.gain, count))
                yield FloatOriginal("", weight, gains, bank.name, affine.layer, biases)

    def _affines_after(self, bank: Bank) -> list[_Affine]:
        """Without a graph, any batch norm of the right width may follow the bank."""
        if self._chains is not None:
            return self._chains[bank.name]
        layers = (layer for layer in self._layers if layer.channel_count in bank.weight.shape)
        return [_Affine(), *map(_Affine().then_layer, layers)]


def product_of(tensor: Quantized, inventory: Inventory) -> Product | None:
    """The convolution or matrix multiplication that has this tensor as its weight."""
    node = tensor.node
    if node is None or not is_op(node, *PRODUCTS) or inventory.by_value.get(node.input[1]) is not tensor:
        return None
    saved = inventory.scope.value(tensor.real)
    fits = saved is not None and (saved.ndim > 2 if node.op_type.startswith("Conv") else saved.ndim == 2)
    return Product(node, inventory.scope) if fits and tensor.is_constant else None


def _graph_constants(model: Model) -> Iterator[tuple[str, Array]]:
    """The float constants that the graph's nodes read, whether stored or computed."""
    source = model.source
    scope = Scope(source.proto.graph, source.opset, source.folder)
    for name in dict.fromkeys(name for node in source.proto.graph.node for name in reads(node)):
        if (value := scope.value(name)) is not None and is_float(value):
            yield name, value


def _chains(model: Model, layers: Sequence[Layer]) -> dict[str, list[_Affine]]:
    """For each product, the steps that can be folded into it: none, the first, the first two, and so on."""
    source = model.source
    graph, of_node = source.proto.graph, {layer.id: layer for layer in layers}
    uses, scope = count_uses(graph), Scope(graph, source.opset, source.folder)
    of_last_step = {layer.site.steps[-1]: layer for layer in layers if layer.site}
    by_input = {step.input: step for run in affine_runs(graph, scope) for step in run}
    norms = {node.input[0]: node for node in graph.node if node.name in of_node and is_op(node, "BatchNormalization")}
    chains: dict[str, list[_Affine]] = defaultdict(lambda: [_Affine()])
    for node in (node for node in graph.node if is_op(node, *PRODUCTS)):
        affines, value = chains[node.name], node.output[0]
        while uses[value] == 1 and (value in by_input or value in norms):
            step = by_input[value].node if value in by_input else norms[value]
            try:
                if value in by_input:
                    affines.append(affines[-1].then(*by_input[value].line(), of_last_step.get(step.name)))
                else:
                    affines.append(affines[-1].then_layer(of_node[step.name]))
            except ValueError:  # The step scales along another axis.
                break
            value = step.output[0]
    return chains


def _best(stored: Stored, candidates: Iterable[FloatOriginal], name: str) -> FloatOriginal | None:
    """Among the candidates that round to the stored values, the one of this name wins, or else the nearest."""
    values, steps = stored.values, stored.steps
    if not values.size:
        return None
    at_an_end = np.isin(stored.levels, (stored.levels.min(), stored.levels.max())) & (values != 0)
    slack = _FOLDING_ERROR * np.abs(values).max()

    def miss(candidate: FloatOriginal, places: tuple[Array, ...]) -> float:
        """The mean squared error in steps. It is infinite if rounding and clipping cannot explain the values."""
        original = candidate.values(places)
        gaps = original - values[places]
        beyond = ~(np.abs(gaps) <= _MOST_STEPS * steps[places] + slack)
        clipped = at_an_end[places] & (gaps * values[places] > 0)
        if (beyond & ~clipped).any() or np.mean(beyond) > _MOST_CLIPPED:
            return math.inf
        return float(np.square(gaps / np.maximum(steps[places], slack or 1)).mean())

    picks = np.random.default_rng(0).integers(values.size, size=_SAMPLED)
    sampled = np.unravel_index(picks, values.shape) if values.size > _SAMPLED else ()
    misses = [(miss(original, ()), original) for original in candidates if miss(original, sampled) < math.inf]
    fitting = [(found, original) for found, original in misses if found < math.inf]
    if not fitting:
        return None
    nearest = min(fitting, key=lambda pair: pair[0])[1]
    named = next((original for _, original in fitting if original.name == name), nearest)
    return nearest if np.array_equal(named.values(), nearest.values()) else named


def _with_other_rows(stored: Stored, candidates: Iterable[FloatOriginal]) -> FloatOriginal | None:
    """The candidate of which each row either rounds to the stored one, or is unrelated to it as no quantiser leaves it.

    Those rows are a fault that the float twin must have too, so that the search for other causes finds it.
    """
    values, steps = stored.values, stored.steps

    def rounds(candidate: FloatOriginal, places: tuple[Array, ...] = ()) -> Array:
        return np.abs(candidate.values(places) - values[places]) <= _MOST_STEPS * steps[places]

    if values.ndim < 2 or not values.size:
        return None
    sampled = np.unravel_index(np.random.default_rng(0).integers(values.size, size=_SAMPLED), values.shape)
    if (nearest := max(candidates, key=lambda original: rounds(original, sampled).sum(), default=None)) is None:
        return None
    original, is_rounded = nearest.values(), rounds(nearest)
    for axis in (0, 1):
        own, theirs, fits = (np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in (values, original, is_rounded))
        is_same, lengths = fits.all(1), np.linalg.norm(own, axis=1) * np.linalg.norm(theirs, axis=1)
        is_unrelated = ~(np.abs((own * theirs).sum(1)) > _UNRELATED * lengths)
        if own.shape[1] >= _SHORTEST_ROW and (is_same | is_unrelated).all() and (is_same & ~is_unrelated).any():
            mask = np.expand_dims(is_same, tuple(other for other in range(values.ndim) if other != axis))
            return replace(nearest, unscaled=np.where(mask, original, values), gains=1.0, has_other_rows=True)
    return None
