"""A parameter or an activation leaves the precision's range, or a converter has clamped it.

Why: fp16 ends at 65504. A larger variance becomes Inf, which makes its channel a constant, or is clamped, which
makes its gain too large; neither gives a NaN. A layer or RMS norm that is written out squares its input, which
overflows from 256 on. It is an error in the chosen precision, a warning for an activation that leaves the drift
within tolerance, and a note if only fp16 would overflow.

Example: A variance of 1e6, clamped to 1e4 by onnxconverter-common, makes the gain ten times too
large.

Remedy: Before converting, divide variance + epsilon by k and the scale by sqrt(k), which keeps
the function. Or keep the layer in fp32, or use bf16.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bndiag.graph.folds import FoldedWeights
from bndiag.graph.model import Layer
from bndiag.numerics.formats import CLAMPS, FORMATS, FP16, FP32, format_of
from bndiag.records import Finding, Severity
from bndiag.rules.evidence import Evidence
from bndiag.rules.wording import if_used, indices, largest, of_channels
from bndiag.support.wording import count

NAME = "precision-overflow"
_MASK_FILL = FP32.largest / 2
"""Attention masks are filled with the most negative float, which does no harm as -Inf."""
_ROUNDS_TO_INF = 65520
"""In fp16. Below it lies fp16's own mask fill with a small score added."""
_RESCALE = "divide variance + epsilon by k and scale by sqrt(k) before converting, or keep this layer in fp32"
_NORM_IN_FP32 = "compute this norm in fp32, as bndiag fix --precision fp16 --convert does, or use bf16"
_KEEP_WIDE = "keep this step and those that read it in fp32, or use bf16"


def check(evidence: Evidence) -> Iterator[Finding]:
    for layer in evidence.layers:
        yield from _folded(evidence, _weights_of(layer), is_layer=True) if layer.fold else _parameters(evidence, layer)
    for weights in evidence.measured.folded_weights:
        yield from _folded(evidence, weights, is_layer=False)
    yield from _clamped(evidence)
    squares = list(_squares(evidence))
    yield from squares
    yield from (finding for finding in _activations(evidence) if all(finding.layer != one.layer for one in squares))


def _squares(evidence: Evidence) -> Iterator[Finding]:
    """Of the norms that are written out. A kernel squares in float32, and a module may too."""
    measured, at_risk = evidence.measured, []
    for layer, seen in evidence.other_norms():
        if not (layer.frozen and FP16.largest < seen.largest_square < math.inf):
            continue
        size = f"the largest is {seen.largest_square:.1e}, and fp16 ends at {FP16.largest:.5g}"
        found = Finding(rule=NAME, severity="note", layer=layer.id, message=size, remedy=_NORM_IN_FP32, cause="square")
        if layer.id in measured.overflowed:
            severity: Severity = "error" if evidence.over_tolerance else "warning"
            yield replace(found, severity=severity, message=f"the squares of this norm's input overflow: {size}")
        elif measured.run.precision != "fp16":
            at_risk.append(found)
    if at_risk:
        later = f"; so would those of {count(len(at_risk) - 1, 'later norm')}" if len(at_risk) > 1 else ""
        message = f"the squares of this norm's input would overflow fp16: {at_risk[0].message}{later}"
        yield replace(at_risk[0], message=message)


def _weights_of(layer: Layer) -> FoldedWeights:
    assert layer.fold is not None
    with np.errstate(invalid="ignore"):
        peaks = np.abs(layer.fold.gain) * (layer.producer.peaks if layer.producer else 1)
        return FoldedWeights(layer.id, peaks, peaks, layer.fold.shift + layer.fold.bias_before * layer.fold.gain)


def _folded(evidence: Evidence, weights: FoldedWeights, is_layer: bool) -> Iterator[Finding]:
    sizes = np.maximum(weights.peaks, np.abs(weights.bias))
    mask = np.isfinite(sizes) & (sizes > FP16.largest)
    if mask.any():
        is_chosen = evidence.converted_to is FP16
        shows = evidence.measured.drift is None or evidence.over_tolerance
        otherwise: Severity = "warning" if is_layer and is_chosen else "note"  # With no source, it may be a mask.
        yield Finding(
            rule=NAME,
            severity="error" if is_chosen and shows else otherwise,
            layer=weights.step,
            channels=indices(mask),
            message=f"the weights or the bias of {of_channels(mask)} {'' if is_chosen else 'would '}overflow fp16, "
            f"which ends at {FP16.largest:.5g}: {largest(sizes, mask)}",
            remedy="keep this step in fp32, or use bf16",
            cause="folded",
        )


def _parameters(evidence: Evidence, layer: Layer) -> Iterator[Finding]:
    chosen = evidence.format_of(layer)
    values = {name: getattr(layer.parameters, name) for name in layer.stored}
    for fmt in (chosen, FP16):
        with np.errstate(invalid="ignore"):
            beyond = {name: np.isfinite(v) & np.isinf(fmt.round(v)) for name, v in values.items()}
        names = [name for name, mask in beyond.items() if mask.any()]
        if names:
            mask = np.logical_or.reduce([beyond[name] for name in names])
            worst = ", ".join(f"{name} {largest(values[name], beyond[name])}" for name in names)
            yield Finding(
                rule=NAME,
                severity=("error" if not layer.norm.stores_statistics else if_used(layer)) if fmt is chosen else "note",
                layer=layer.id,
                channels=indices(mask),
                message=f"{of_channels(mask)} {'overflow' if fmt is chosen else 'would overflow'} {fmt.name}, "
                f"which ends at {fmt.largest:.5g}: {worst}",
                remedy=_RESCALE if names == ["variance"] else "keep this layer in fp32, or use bf16",
            )
            return


def _clamped(evidence: Evidence) -> Iterator[Finding]:
    """A converter's limit is the model's largest variance. One channel could be there by chance."""
    variances = [(layer, parameters.variance) for layer, parameters in evidence.stored() if not layer.fold]
    half = [(layer, variance) for layer, variance in variances if format_of(layer.variance.dtype) is FP16]
    candidates = half or variances
    top = max((float(variance[np.isfinite(variance)].max(initial=0)) for _, variance in candidates), default=0)
    hits = sum(np.count_nonzero(variance == top) for _, variance in candidates)
    if top not in CLAMPS or not (half or hits > 1):
        return
    certain = hits > 1 or top == FP16.largest
    for layer, array in candidates:
        if (mask := array == top).any():
            yield Finding(
                rule=NAME,
                severity=if_used(layer) if half and certain else "warning",
                layer=layer.id,
                channels=indices(mask),
                message=f"{of_channels(mask)} have a variance of exactly {top:.0f}, the model's largest, "
                f"which is where {CLAMPS[top]} clamps for fp16",
                remedy=f"go back to the fp32 model; {_RESCALE}",
                cause="clamped",
            )


def _activations(evidence: Evidence) -> Iterator[Finding]:
    measured = evidence.measured
    found, precision = measured.non_finite, FORMATS.get(measured.run.precision, FP32)
    if found and found.overflow and found.exact_peak > precision.largest:
        yield Finding(
            rule=NAME,
            severity="error" if evidence.over_tolerance else "warning",
            layer=found.part,
            message=f"{count(found.count, 'output')} of this {found.op} overflow {precision.name}, which ends at "
            f"{precision.largest:.5g}: the largest is {found.exact_peak:.1e}",
            remedy=_KEEP_WIDE,
        )
    elif beyond := [part for part, peak in measured.peaks.items() if _ROUNDS_TO_INF <= peak < _MASK_FILL]:
        later = f"; so would {count(len(beyond) - 1, 'later step')}" if len(beyond) > 1 else ""
        yield Finding(
            rule=NAME,
            severity="warning" if measured.run.input_source == "given" and measured.run.precision == "fp16" else "note",
            layer=beyond[0],
            message=f"its output reaches {measured.peaks[beyond[0]]:.1e} and would overflow fp16{later}",
            remedy=_KEEP_WIDE,
        )
