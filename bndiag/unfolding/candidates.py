"""The places in a model that may hold a batch norm of the source, each with the gain and the shift that it applies."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np

from bndiag.formats.onnx.affine import Run, layout_of, spans
from bndiag.formats.onnx.products import Arithmetic, Product, line_of
from bndiag.graph.folds import weight_key
from bndiag.graph.model import Layer, Model
from bndiag.numerics.batch_norm import PARAMETER_NAMES, Parameters
from bndiag.numerics.formats import FP16, FP32, Array, FloatFormat, stored_as
from bndiag.unfolding.filters import Bank, FilterIndex, Pairing, WeightIndex, dots

_ROUNDINGS = 8
"""A fold rounds the statistics, a sum, a root, a quotient and a product, perhaps all in the narrow format."""
_FP16_FLOOR = 2 * FP16.smallest_subnormal
"""Converters to fp16 move smaller numbers up to 1e-7."""
_BLOCK_ELEMENTS = 2**20
"""This many weights are widened to float64 at a time."""
_MOST_LOST = 1 / 4
"""A filter that loses more than this fraction to underflow does not show its gain."""


@dataclass(frozen=True)
class Rounding:
    """The errors that folding and storing in this format can cause."""

    stored: FloatFormat

    @classmethod
    def of(cls, *arrays: Array) -> "Rounding":
        """The narrowest format that any array has been through decides. A float64 file may have been float32."""
        return cls(min((FP32, *map(stored_as, arrays)), key=lambda stored: stored.fraction_bits))

    def __or__(self, other: "Rounding") -> "Rounding":
        return min(self, other, key=lambda rounding: rounding.stored.fraction_bits)

    @property
    def unit(self) -> float:
        return self.stored.unit_roundoff

    @property
    def relative(self) -> float:
        return _ROUNDINGS * self.unit

    @property
    def floor(self) -> float:
        """The absolute error that even the smallest number can have, since an exporter may flush subnormals."""
        return _FP16_FLOOR if self.stored is FP16 else FP32.smallest_normal


@dataclass(frozen=True, eq=False, kw_only=True)
class Candidate:
    """Steps that compute x * gain + offset, where the source computes x + bias_before.

    They are a `product` whose filters pair with the `bank`, a `span` of arithmetic, a `kept` batch norm, or a product
    and one of the other two. The errors bound the effect of rounding. In the `bent` channels, the filter is no multiple
    of the source's. `peaks` has the largest weight of each of the source's filters.
    """

    gain: Array
    offset: Array
    gain_error: Array
    offset_error: Array
    rounding: Rounding
    bias_before: Array
    bent: Array
    tensors: frozenset[tuple[int, float]] = frozenset()
    later_axes: int = 0
    product: Product | None = None
    bank: Bank | None = None
    peaks: Array | None = None
    span: Run = ()
    kept: Layer | None = None
    reordered: bool = False
    holds_more: bool = False
    """Whether another factor or layer is folded in too, and has been divided out of the gain and the offset."""

    @property
    def size(self) -> int:
        return len(self.gain)

    @cached_property
    def steps(self) -> tuple[str, ...]:
        first = (self.product.node.name,) if self.product else ()
        return (*first, *(step.node.name for step in self.span), *((self.kept.id,) if self.kept else ()))

    @cached_property
    def is_unchanged(self) -> bool:
        """Whether the steps equal the source's, with no batch norm folded in."""
        same_gain = np.abs(self.gain - 1) <= self.gain_error
        same_bias = np.abs(self.offset - self.bias_before) <= self.offset_error
        return not (self.kept or self.bent.any()) and bool((same_gain & same_bias).all())

    def then(self, other: "Candidate") -> "Candidate":
        factor = np.abs(other.gain)
        with np.errstate(invalid="ignore"):
            gain_error = self.gain_error * factor + np.abs(self.gain) * other.gain_error
        return replace(
            self,
            gain=self.gain * other.gain,
            offset=self.offset * other.gain + other.offset,
            gain_error=np.where(np.isnan(gain_error), np.inf, gain_error),
            offset_error=self.offset_error * factor + np.abs(self.offset) * other.gain_error + other.offset_error,
            rounding=self.rounding | other.rounding,
            tensors=self.tensors | other.tensors,
            span=other.span,
            kept=other.kept,
        )


def _of_affine(gain: Array, offset: Array, terms: Array, rounding: Rounding) -> Candidate:
    return Candidate(
        gain=gain,
        offset=offset,
        gain_error=rounding.relative * np.abs(gain) + rounding.floor,
        offset_error=rounding.relative * terms + rounding.floor,
        rounding=rounding,
        bias_before=np.zeros(len(gain)),
        bent=np.zeros(len(gain), bool),
    )


def _of_span(span: Run, size: int, later_axes: int, rounding: Rounding) -> Candidate:
    constants = [step.constant for step in span if step.constant is not None]
    found = _of_affine(*line_of(span, size), rounding | Rounding.of(*constants))
    return replace(found, span=span, later_axes=later_axes, tensors=frozenset(map(weight_key, constants)))


def _without_repeats(own: Parameters) -> Parameters:
    """An exported InstanceNorm with running statistics has its vectors once for each sample of the batch."""
    table = np.stack([getattr(own, name) for name in PARAMETER_NAMES], axis=1)
    period = next((int(at) for at in np.flatnonzero((table == table[0]).all(1))[1:]), 1)
    if period == 1 or len(table) % period or not (table.reshape(-1, period, table.shape[1]) == table[:period]).all():
        return own
    return replace(own, **dict(zip(PARAMETER_NAMES, table[:period].T, strict=True)))


def _of_layer(layer: Layer, rounding: Rounding) -> Candidate:
    own = _without_repeats(layer.parameters)
    moved = own.mean * own.gain
    rounding |= Rounding.of(layer.variance, layer.scale)
    return replace(_of_affine(own.gain, own.bias - moved, np.abs(own.bias) + np.abs(moved), rounding), kept=layer)


def _projected(ours: Array, theirs: Array, rounding: Rounding, level: float) -> tuple[Array, Array, Array, Array]:
    """Each filter's least-squares gain and its error, whether it is bent, and the peak of the source's filter."""
    squares, lengths = dots(theirs, theirs), np.sqrt(dots(ours, ours))
    gain = np.where(squares > 0, dots(ours, theirs) / squares, 0)
    weight_error = rounding.floor * (1 + 2 * np.abs(gain)) + level / 2  # The source may be rounded too.
    magnified = np.abs(theirs).sum(1) / squares
    survives = rounding.floor * magnified < _MOST_LOST
    allowed = rounding.relative * lengths + weight_error * np.sqrt(ours.shape[1])
    bent = (np.linalg.norm(ours - theirs * gain[:, None], axis=1) > allowed) & (survives | (squares == 0))
    bent |= np.isfinite(squares) & ~np.isfinite(lengths)
    return gain, np.where(survives, weight_error * magnified, np.inf), bent, np.abs(theirs).max(1)


def _of_product(product: Product, weight: Array, bias: Array, pairing: Pairing, rounding: Rounding) -> Candidate:
    rounding |= Rounding.of(weight, pairing.bank.weight)
    own = product.filters(weight)
    count = max(1, _BLOCK_ELEMENTS // own[0].size)
    blocks = (pairing.rows(own, slice(first, first + count)) for first in range(0, len(own), count))
    parts = [_projected(*block, rounding, product.level(1)) for block in blocks]
    gain, gain_error, bent, peaks = map(np.concatenate, zip(*parts, strict=True))
    alpha, theirs_bias = product.options.get("alpha", 1.0), pairing.bank.bias
    return Candidate(
        gain=gain * alpha,
        offset=bias,
        gain_error=(gain_error + rounding.relative * np.abs(gain)) * abs(alpha),
        offset_error=rounding.relative * np.abs(bias) + rounding.floor + product.level(2),
        rounding=rounding,
        bias_before=theirs_bias if theirs_bias is not None and theirs_bias.size == bias.size else np.zeros(bias.size),
        bent=bent,
        tensors=pairing.bank.tensors | {weight_key(weight), weight_key(bias)},
        later_axes=weight.ndim - 2,
        product=product,
        bank=pairing.bank,
        peaks=peaks,
        reordered=pairing.reordered,
    )


class FoldCandidates:
    """`all` are in running order, and may overlap. No bank has the filters of the `unpaired_products`."""

    def __init__(self, model: Model, weights: WeightIndex, rounding: Rounding) -> None:
        self.arithmetic, self.weights, self._rounding = Arithmetic(model), weights, rounding
        self.unpaired_products: list[Product] = []
        kept = [_of_layer(layer, rounding) for layer in model.layers if layer.channel_count and not layer.missing]
        self._norm_after = {norm.kept.producer.name: norm for norm in kept if norm.kept and norm.kept.producer}
        found, index = list(kept), FilterIndex(weights)
        for product in self.arithmetic.products:
            if (weight := product.weight()) is not None:
                paired = index.pairings(product, weight)
                self.unpaired_products += [] if paired else [product]
                found += (
                    candidate for pairing in paired for candidate in self._starting_with(product, weight, pairing)
                )
        for span in (span for run in self.arithmetic.runs for span in spans(run)):
            if (layout := layout_of(span)) and any(step.scales and step.layout for step in span):
                found.append(_of_span(span, *layout, rounding))
        self.paired_banks = {candidate.bank for candidate in found if candidate.bank}
        self._banks_of: dict[str, set[Bank]] = defaultdict(set)
        for candidate in found:
            self._banks_of[candidate.steps[0]].update([candidate.bank] if candidate.bank else ())
        self._product_of_step = {
            step.node.name: product.node.name for product in self.arithmetic.products for step in product.following
        }
        self.node_order = order = {node.name: place for place, node in enumerate(self.arithmetic.graph.node)}
        self._order = order | {layer.id: order.get(layer.site.steps[0], 0) for layer in model.layers if layer.site}
        self.all = sorted(found, key=self.position)

    def adds_its_bias_later(self, candidate: Candidate) -> bool:
        """Whether the filters are the source's and their bias is in a separate Add, perhaps after a Transpose."""
        if candidate.offset.any() or not replace(candidate, offset=candidate.bias_before).is_unchanged:
            return False
        shifts = (step.line()[1] for run in self.arithmetic.runs for step in run)
        bias, rounding = candidate.bias_before, candidate.rounding
        of_its_size = (shift for shift in shifts if shift.size == candidate.size)
        return any(np.allclose(shift, bias, rounding.relative, rounding.floor) for shift in of_its_size)

    def product_before(self, candidate: Candidate) -> str | None:
        """The name of the product that the candidate starts with, or directly follows."""
        if candidate.kept and candidate.kept.producer:
            return candidate.kept.producer.name
        return candidate.product.node.name if candidate.product else self._product_of_step.get(candidate.steps[0])

    def bank_before(self, candidate: Candidate) -> Bank | None:
        """The bank that pairs with `product_before`, unless several do."""
        banks = self._banks_of.get(self.product_before(candidate) or "", set())
        return next(iter(banks)) if len(banks) == 1 else None

    def position(self, candidate: Candidate) -> int:
        return self._order.get(candidate.steps[-1], len(self._order))

    def _starting_with(self, product: Product, weight: Array, pairing: Pairing) -> Iterator[Candidate]:
        if (bias := product.bias(len(pairing.filters))) is None:
            return
        yield (alone := _of_product(product, weight, bias, pairing, self._rounding))
        after = product.steps_after(weight)
        for end in (at for at, step in enumerate(after, 1) if step.constant is not None):
            yield alone.then(_of_span(after[:end], alone.size, alone.later_axes, self._rounding))
        if (layer := self._norm_after.get(product.node.name)) and layer.size == alone.size and not after:
            yield alone.then(layer)

    def with_other_filters(self) -> Iterator[Candidate]:
        """Filters may have been altered, so each unpaired product is tried with the unpaired banks of its shape."""
        for product in self.unpaired_products:
            weight = product.weight()
            assert weight is not None
            for bank in (bank for bank in self.weights.banks if bank not in self.paired_banks):
                for arranged in islice(bank.in_shape(weight.shape), 1):
                    yield from self._starting_with(product, weight, Pairing(bank, product.filters(arranged)))
