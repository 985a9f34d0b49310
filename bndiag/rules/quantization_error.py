"""Rounding or clipping in a quantised tensor takes the drift over tolerance.

Why: Each weight and activation has a share of the output's error. One with a large share is an error once a run with it
in float has lowered the drift.

Example: A channel has variance 0, so folding multiplies its filter by 316. Quantised per tensor, all the other filters
round to 0.

Remedy: Quantise weights per channel, calibrate on real data, or let `bndiag fix` even out the channels or put tensors
back in float.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bndiag.graph.model import Layer
from bndiag.graph.quantized import Culprit, Effect
from bndiag.numerics.formats import Array
from bndiag.records import Finding, TensorResult
from bndiag.rules.evidence import Evidence
from bndiag.rules.wording import indices
from bndiag.support.wording import count, some

NAME = "quantization-error"
_MOST_OF_IT = 1 / 2
_UNUSED = 8
"""A range this many times the data's wastes three bits."""
_OUTLIER = 6
"""A channel this many times the typical one sets the range. In sound layers the largest is two to four times that."""
_KEEP = "keep it in float with bndiag fix"
_GROUPS = {
    "mask": (
        "a mask's fill values are quantised, and no range holds both them and the scores",
        "exclude the steps from the mask to the Softmax from quantisation",
    ),
    "invalid-scale": (
        "an activation's scale is 0, Inf or NaN",
        "exclude the steps that gave Inf or NaN in calibration, as an attention mask does",
    ),
}


class _Why(NamedTuple):
    cause: str
    words: str
    remedy: str
    channels: tuple[int, ...] = ()


def check(evidence: Evidence) -> Iterator[Finding]:
    found = evidence.measured.quantization
    if found is None:
        yield from _fake_quantizers(evidence)
        return
    if found.unsigned:
        yield Finding(
            rule=NAME,
            severity="error" if evidence.over_tolerance else "note",
            message="the runtime's kernel for int8 weights loses more than rounding does, as on x86 CPUs without VNNI, "
            f"where its sums saturate; with the same weights stored as uint8, {_falls(found.unsigned)}",
            remedy="quantise with reduce_range=True or weight_type=QUInt8, or let bndiag fix store them as uint8",
            cause="saturation",
        )
    yield from (_group(cause, *group) for cause, group in found.groups.items())
    has_other_fault = (found.elsewhere or 0) > evidence.allowed_drift
    for culprit in found.culprits:
        why, tensor = _why(culprit), culprit.tensor
        is_unsure = has_other_fault and (why.cause, tensor.kind) == ("clipping", "activation")
        if is_unsure:
            words = f"is clipped to {_spell(culprit.covered)}, which may follow from the model's other difference"
            why = _Why("clipping", words, "correct that first; if it still clips, calibrate on samples like these")
        others = " too" if len(found.culprits) > 1 or found.groups else ""
        yield Finding(
            rule=NAME,
            severity="warning" if is_unsure else "error",
            layer=tensor.step,
            channels=why.channels,
            message=f"{_called(tensor)} {why.words}; with it in float{others}, {_falls(culprit.effect)}",
            remedy=why.remedy,
            cause=why.cause,
            steps=(tensor.step,),
        )
    if found.spread:
        yield _spread(*found.spread, is_the_rest=bool(found.culprits or found.groups))


def _fake_quantizers(evidence: Evidence) -> Iterator[Finding]:
    measured, remedy = evidence.measured, "calibrate on samples like these, use more bits, or leave it in float"
    if not (measured.fake_quantized and evidence.over_tolerance):
        return
    confirmed = {suspect: found for suspect in measured.suspects if (found := evidence.confirmation(suspect))}
    named = {part: found for part, found in confirmed.items() if part in measured.fake_quantized}
    # Behind a coarse quantiser the others clip, so they are named together only if none does it alone.
    named = {part: found for part, found in named.items() if len(found.layers) == 1} or named
    for name, found in named.items():
        others, effect = " and others" * (len(found.layers) > 1), Effect(found.drift_before, found.drift_after)
        yield Finding(
            rule=NAME,
            severity="error",
            layer=name,
            message=f"fake quantisation gives this step a relative error of {measured.parts[name].local_error:.1e}; "
            f"with it{others} in float, {_falls(effect)}",
            remedy=remedy,
            cause="fake-quantizer",
        )
    shares = {part: measured.parts[part].share or 0 for part in measured.fake_quantized}
    if not named and sum(shares.values()) > _MOST_OF_IT:
        steps = tuple(sorted(shares, key=lambda part: -shares[part]))
        message = f"fake quantisation causes {sum(shares.values()):.0%} of the drift, most of it at {some(steps, 3)}"
        yield Finding(rule=NAME, severity="error", message=message, remedy=remedy, cause="spread", steps=steps)


def _falls(effect: Effect) -> str:
    return f"the drift falls from {effect.before:.1e} to {effect.after:.1e}"


def _called(tensor: TensorResult) -> str:
    return f"the {tensor.dtype} {tensor.kind} {tensor.name}"


def _spell(extent: tuple[float, float]) -> str:
    return "{:.3g} to {:.3g}".format(*extent)


def _group(cause: str, tensors: Sequence[TensorResult], effect: Effect) -> Finding:
    steps, (words, remedy) = tuple(dict.fromkeys(result.step for result in tensors)), _GROUPS[cause]
    return Finding(
        rule=NAME,
        severity="error",
        layer=steps[0],
        message=f"{words} (at {some(steps, 3)}); with {count(len(tensors), 'such activation')} in float, "
        f"{_falls(effect)}",
        remedy=f"{remedy}, or {_KEEP}",
        cause=cause,
        steps=steps,
    )


def _spread(tensors: Sequence[TensorResult], effect: Effect, is_the_rest: bool) -> Finding:
    steps = tuple(dict.fromkeys(result.step for result in tensors))
    by_tensor = sum(result.kind == "weight" and result.granularity == "tensor" for result in tensors)
    per_channel = "quantise weights per channel, or " if by_tensor >= _MOST_OF_IT * len(tensors) else ""
    return Finding(
        rule=NAME,
        severity="error",
        layer=None if is_the_rest else steps[0],
        message=f"{'the rest' if is_the_rest else 'the error'} is spread over many tensors; with the "
        f"{len(tensors)} largest in float (at {some(steps, 3)}), {_falls(effect)}",
        remedy=f"{per_channel}let bndiag fix keep the fewest in float",
        cause="spread",
        steps=steps,
    )


def _why(culprit: Culprit) -> _Why:
    tensor, (low, high), (least, largest) = culprit.tensor, culprit.covered, culprit.seen
    is_calibrated = tensor.kind == "activation" and not culprit.is_dynamic
    if culprit.scale_ratio is not None:
        other = "another zero point than" if culprit.scale_ratio == 1 else f"{culprit.scale_ratio:.3g} times the scale"
        words = f"is read with {other} that it is written with"
        return _Why("scales-differ", words, "give its quantiser and its dequantiser the same scale and zero point")
    if culprit.by_kernel > _MOST_OF_IT:
        words = "is no rounding of this step's float result, so the runtime's integer kernel is at fault"
        return _Why("kernel", words, f"try another --device or version of the runtime, or {_KEEP}")
    if culprit.by_clipping > _MOST_OF_IT:
        words = f"is clipped: its range is {_spell(culprit.covered)}, but its values span {_spell(culprit.seen)}"
        if is_calibrated:
            remedy = "calibrate on samples like these, with the same preprocessing"
            return _Why("clipping", f"{words}, so the calibration does not cover these inputs", remedy)
        return _Why("clipping", words, f"quantise it with its whole range, or {_KEEP}")
    if tensor.kind == "bias":
        words = (
            f"is rounded to steps of {(high - low) / (culprit.levels - 1):.3g}, the input's scale times the weight's"
        )
        return _Why("rounding", words, f"narrow those two ranges, or {_KEEP}")
    if tensor.granularity == "tensor" and high - low > _UNUSED * (max(largest, 0) - min(least, 0)) > 0:
        used = int((largest - least) / (high - low) * (culprit.levels - 1)) + 1
        words = (
            f"uses about {used} of its {culprit.levels:,} levels: its range is {_spell(culprit.covered)}, "
            f"but its values span only {_spell(culprit.seen)}"
        )
        remedy = "calibrate again, on samples like these and without outliers" if is_calibrated else "check its scale"
        return _Why("unused-range", words, remedy)
    if tensor.granularity == "tensor" and (why := _set_by_few_channels(culprit)):
        return why
    words = f"is rounded to {culprit.levels:,} levels, and the outputs are sensitive to that"
    finer = "quantise it per channel" if (tensor.kind, tensor.granularity) == ("weight", "tensor") else "use more bits"
    return _Why("rounding", words, f"{finer}, or {_KEEP}")


def _set_by_few_channels(culprit: Culprit) -> _Why | None:
    peaks, is_weight = culprit.peaks, culprit.tensor.kind == "weight"
    live = peaks[peaks > 0]
    typical = float(np.sort(live)[(len(live) - 1) // 2]) if live.size else np.inf
    if not (mask := peaks >= _OUTLIER * typical).any():
        return None
    top, step = int(peaks.argmax()), (culprit.covered[1] - culprit.covered[0]) / (culprit.levels - 1)
    levels = round(typical / step)
    words = f"has its range set by channel {top}, which is {peaks[top] / typical:,.0f} times the typical one; "
    words += f"that one reaches only level {levels}" if levels else "that one rounds to 0"
    words += _by_batch_norm(culprit.layer, peaks, top) if culprit.layer else ""
    evening = "even out the float model's channels with bndiag fix --precision int8"
    remedy = f"quantise weights per channel, or {evening}" if is_weight else f"{evening}, or {_KEEP}"
    return _Why("channel-range", words, remedy, indices(mask))


def _by_batch_norm(layer: Layer, peaks: Array, channel: int) -> str:
    """Only if that channel's gain stands out too."""
    own = layer.parameters
    gains = np.abs(own.gain)
    if gains.size != peaks.size or not gains[channel] >= _OUTLIER / 2 * np.median(gains):
        return ""
    return (
        f"; the batch norm {layer.name} has variance {own.variance[channel]:.2g} and scale {own.scale[channel]:.3g} "
        f"there, and so multiplies it by {gains[channel]:,.3g}"
    )
