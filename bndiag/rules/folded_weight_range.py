"""Folding the layer into its convolution makes a few filters far larger than the rest.

Why: Per-tensor int8 has 127 levels for the largest weight. When that is 64 times the typical filter's largest, the
typical filter keeps two levels at most. It is a warning where the fold is shown to cause this, and else a note.

Example: A depthwise channel sees only zeros, so its variance is 0 and folding multiplies its
filter by 316.

Remedy: Quantise the weights per channel, or zero the filters of dead channels before folding.
"""

from collections.abc import Collection, Iterator

import numpy as np

from bndiag.graph.folds import FoldedWeights
from bndiag.numerics.formats import Array
from bndiag.records import Finding
from bndiag.rules.evidence import Evidence
from bndiag.rules.wording import indices, of_channels

NAME = "folded-weight-range"
_TOO_WIDE = 64
"""At this multiple of the typical filter, that one keeps two of int8's 127 levels."""
_FEWEST_LEVELS = 2
_OUTLIER = 16
"""A channel is named if it alone would cost the typical filter four bits."""
_WIDENING = 4
"""A range that the fold widens less was the convolution's own."""
_SWITCHED_OFF = 0.01
"""Of the largest scale. A filter that training has switched off has nothing to lose."""
_LARGER = 0.75
"""Without the scales, this quantile of the filters stands in for the largest, which may be an outlier."""


def typical_size(sizes: Array) -> float:
    """Of a folded step's filters, without those that training has switched off. Infinite if it has none."""
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.median(sizes[sizes > _SWITCHED_OFF * np.quantile(sizes, _LARGER)])) if sizes.size else np.inf


def check(evidence: Evidence) -> Iterator[Finding]:
    quantization = evidence.measured.quantization
    weights = [result for result in quantization.tensors if result.kind == "weight"] if quantization else []
    has_passed = quantization and quantization.elsewhere is not None and not evidence.over_tolerance
    settled = {
        weight.step for weight in weights if has_passed or weight.share is not None or weight.granularity != "tensor"
    }
    yield from _of_layers(evidence, settled)
    for fold in (
        weight for weight in evidence.measured.folded_weights if weight.has_filters and weight.step not in settled
    ):
        typical = typical_size(fold.peaks)
        if fold.scales is not None:
            yield from _quantized(fold, fold.scales)
        elif np.isfinite(fold.peaks).all() and fold.peaks.max() >= _TOO_WIDE * typical:
            mask = fold.peaks >= _OUTLIER * typical
            yield Finding(
                rule=NAME,
                severity="note",
                layer=fold.step,
                channels=indices(mask),
                message=f"{of_channels(mask)} have filters up to {fold.peaks.max() / typical:,.0f} times the typical "
                f"one (channel {fold.peaks.argmax()}); per-tensor int8 would lose the rest",
                remedy="quantise weights per channel",
                cause="folded",
            )


def _quantized(weights: FoldedWeights, scales: Array) -> Iterator[Finding]:
    if scales.size > 1 or not (step := abs(scales.item())) > 0:
        return
    levels = np.round(weights.peaks / step)
    if np.mean(lost := levels <= _FEWEST_LEVELS) > 1 / 2 and levels.max() >= _TOO_WIDE:
        yield Finding(
            rule=NAME,
            severity="warning",
            layer=weights.step,
            channels=indices(levels >= _OUTLIER * _FEWEST_LEVELS),
            message=f"channel {levels.argmax()} has set the weight's one scale, and the filters of {of_channels(lost)} "
            f"reach level {_FEWEST_LEVELS} at most",
            remedy="compare with the float model, to see what that costs; or quantise weights per channel",
            cause="quantized",
        )


def _of_layers(evidence: Evidence, settled: Collection[str]) -> Iterator[Finding]:
    """The weights of the steps that are `settled` are quantised per channel, or their effect has been measured."""
    for layer, parameters in evidence.stored():
        if layer.producer is None or layer.producer.name in settled:
            continue
        with np.errstate(all="ignore"):
            before, folded = layer.producer.peaks, layer.producer.peaks * np.abs(parameters.gain)
        scales = np.abs(parameters.scale)
        used = ~parameters.dead & (folded > 0) & (scales > _SWITCHED_OFF * scales.max())
        if not np.isfinite(folded).all() or not used.any():
            continue
        typical = np.median(folded[used])
        spread, mask = folded.max() / typical, folded >= _OUTLIER * typical
        if spread >= max(_TOO_WIDE, _WIDENING * before.max() / np.median(before[used])):
            paired = ", which is assumed to feed it" if layer.producer.assumed else ""
            yield Finding(
                rule=NAME,
                severity="warning",
                layer=layer.id,
                channels=indices(mask),
                message=f"folded into {layer.producer.name}{paired}, {of_channels(mask)} get filters up to "
                f"{spread:,.0f} times the typical one (channel {folded.argmax()}); per-tensor int8 would lose the rest",
                remedy="quantise weights per channel, or zero the filters of dead channels before folding",
            )
