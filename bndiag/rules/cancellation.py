"""In some channel, mean * gain is at least 32 times the larger of scale and bias.

Why: Many kernels compute x * gain + (bias - mean * gain), with gain = scale / sqrt(variance + epsilon), whose two large
terms cancel and leave their rounding error. Kernels that subtract the mean first do not, so two runtimes disagree. It
is a warning, and an error once the drift is over tolerance and computing this layer exactly halves it. A layer, group
or instance norm is named if its input's mean is 32 standard deviations and it was measured to lose digits.

Example: A channel is constant at 5, with variance 1.2e-37. Its gain is 316, the terms are near 1,580, and float32 gets
its output wrong by about 1e-4.

Remedy: Subtract the mean before the layer: take it out of the bias of the convolution that feeds it, or add a Sub, and
store a mean of 0.
"""

import math
from collections.abc import Iterator

import numpy as np

from bndiag.numerics.batch_norm import CANCELLATION_LIMIT
from bndiag.numerics.formats import Array
from bndiag.options.settings import rounding_level
from bndiag.records import Finding, Severity
from bndiag.rules.evidence import FAR_WORSE, Difference, Evidence, Recomputed
from bndiag.rules.wording import GIVE_THE_SOURCE, indices, mismatch, of_channels, other_side
from bndiag.support.wording import count

NAME = "cancellation"
_FOLDED_REMEDY = "keep these steps in fp32, or prune the channels; folded, the mean cannot be subtracted first"
_USUAL = 0.75
"""The quantile of a step's channels that stands for its usual size."""


def check(evidence: Evidence) -> Iterator[Finding]:
    for layer, parameters in evidence.stored():
        ratios = layer.cancellation
        mask = ratios >= CANCELLATION_LIMIT
        if not mask.any():
            continue
        worst = ratios.argmax()
        message = (
            f"{of_channels(mask)} lose digits: at channel {worst}, mean * gain is {ratios[worst]:,.0f} times the "
            f"output's size (mean {parameters.mean[worst]:.3g}, variance {parameters.variance[worst]:.2g})"
        )
        guilty = evidence.over_tolerance and _confirmed(evidence, layer.id, mask)
        if guilty:
            message += "; this takes the drift over tolerance"
        elif recomputed := evidence.measured.recomputed.get(layer.id):
            message += _spared_by_layout(recomputed) + _drift_in_other_layout(evidence, layer.id)
        yield Finding(
            rule=NAME,
            severity="error" if guilty else "warning",
            layer=layer.id,
            channels=indices(mask),
            message=message,
            remedy="subtract the mean before this layer (in the bias of the step that feeds it) and store mean 0"
            if not layer.fold
            else _FOLDED_REMEDY,
        )
    yield from _large_biases(evidence)
    yield from _large_means(evidence)


def _large_means(evidence: Evidence) -> Iterator[Finding]:
    """Of the norms without stored statistics, only those that were measured to lose digits."""
    measured = evidence.measured
    for layer, seen in evidence.other_norms():
        error = measured.recomputed[layer.id].residuals.relative_error
        is_broken = layer.one_pass and measured.non_finite is not None and measured.non_finite.part == layer.id
        if seen.mean_ratio < CANCELLATION_LIMIT or error <= rounding_level(measured.run.precision):
            continue
        if evidence.has_error(layer.id) or (math.isnan(error) and not is_broken):
            continue
        how = "its variance is E[x^2] - E[x]^2, and " if layer.one_pass else ""
        effect = "that can come out negative, and gives NaN" if is_broken else f"its own relative error is {error:.1e}"
        guilty = evidence.over_tolerance and (is_broken or evidence.confirmation(layer.id) is not None)
        yield Finding(
            rule=NAME,
            severity="error" if guilty else "warning",
            layer=layer.id,
            message=f"{how}the mean of its input is up to {seen.mean_ratio:,.0f} standard deviations; {effect}",
            remedy="subtract the mean before squaring" if layer.one_pass else "remove the offset before this layer",
            cause="one-pass" if layer.one_pass else "large-mean",
        )


def _large_biases(evidence: Evidence) -> Iterator[Finding]:
    """Without a source, only a run can show that a bias cancels and does not switch its channel off."""
    for weight in evidence.measured.folded_weights:
        with np.errstate(all="ignore"):
            ratios = np.abs(weight.bias) / np.quantile(np.maximum(np.abs(weight.bias), weight.lengths), _USUAL)
        mask = np.isfinite(ratios) & (ratios >= CANCELLATION_LIMIT) & (weight.lengths > np.median(weight.lengths))
        if not mask.any():
            continue
        worst = np.where(mask, ratios, 0).argmax()
        yield Finding(
            rule=NAME,
            severity="note",
            layer=weight.step,
            channels=indices(mask),
            message=f"{of_channels(mask)} have a bias far above the others', up to {weight.bias[worst]:.3g} at channel "
            f"{worst}; if it cancels the rest of the sum, as a folded mean does, that costs digits",
            remedy=GIVE_THE_SOURCE,
            cause="folded",
        )


def _confirmed(evidence: Evidence, layer: str, mask: Array) -> bool:
    """Whether substitution blames the layer, and these channels hold most of its error."""
    confirmation = evidence.confirmation(layer)
    if confirmation is None or confirmation.channels:
        return confirmation is not None
    if layer not in evidence.measured.recomputed:  # a folded one, whose error is not known by channel
        return False
    errors = evidence.measured.recomputed[layer].residuals.squared_error
    return bool(errors[mask].sum() > errors.sum() / 2)


def _spared_by_layout(recomputed: Recomputed) -> str:
    """Says so where one memory layout's kernel cancels and the other's does not, as with cuDNN."""
    errors = sorted((residuals.max_abs_error.max(), layout) for layout, (_, residuals) in recomputed.layouts.items())
    if len(errors) < 2 or not errors[1][0] > FAR_WORSE * errors[0][0]:
        return ""
    return "; the error is " + " but ".join(f"{error:.1e} in {layout}" for error, layout in errors)


def _drift_in_other_layout(evidence: Evidence, layer: str) -> str:
    drift, tolerance = evidence.measured.drift, evidence.measured.run.tolerance
    for rerun in drift.reruns if drift else ():
        if rerun.change == "layout" and rerun.steps == (layer,):
            side, flag = "within" if rerun.drift_after <= tolerance else "over", rerun.setting.replace("_", "-")
            return f"; with --layout {flag} the drift would be {rerun.drift_after:.1e}, {side} the tolerance"
    return ""


def report(difference: Difference, evidence: Evidence) -> Finding:
    severity: Severity = "error" if evidence.over_tolerance else "warning"
    if difference.cause == "one-pass":
        message = (
            f"in {other_side(difference)}, each group of this layer is off by a gain that E[x^2] - E[x]^2 in float32 "
            f"would give, since {difference.how}; its relative error is {difference.residual:.1e}"
        )
        return mismatch(difference, evidence, message, "have that kernel subtract the mean first", severity=severity)
    message = (
        f"{other_side(difference)}'s kernel loses digits in {count(len(difference.channels), 'channel')} with a large "
        f"mean * gain, which gives this layer a relative error of {difference.residual:.1e}"
    )
    remedy = "have that kernel subtract the mean before it scales, or move the mean into the step before this layer"
    return mismatch(difference, evidence, message, remedy, severity=severity)
