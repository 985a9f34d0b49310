"""What the rules' findings have in common."""

from dataclasses import replace
from typing import Any

import numpy as np

from bndiag.graph.model import Layer
from bndiag.numerics.formats import FP32, Array
from bndiag.records import Finding, Severity
from bndiag.rules.evidence import Difference, Evidence
from bndiag.support.wording import some

CALLED = {"reference": "the reference", "actual": "the suspect"}
"""The other side, by its role."""
GIVE_THE_SOURCE = "pass the checkpoint that it was exported from as --source, to check the batch norm itself"


def kind_of_step(key: str) -> str:
    """The words for a key of `Drift.shares` or `Comparison.coverage`. The keys themselves are part of the JSON."""
    words = {
        "matrix products": "matrix multiplications",
        "products": "convolutions and matrix multiplications",
        "flipped indices or levels": "indices or quantisation levels that rounding has changed",
    }
    return words.get(key, key)


def indices(mask: Array) -> tuple[int, ...]:
    return tuple(np.flatnonzero(mask).tolist())


def of_channels(mask: Array) -> str:
    """For example "3 of 64 channels"."""
    return f"{np.count_nonzero(mask)} of {mask.size} channels"


def smallest(values: Array, mask: Array) -> str:
    """For example "-2.1e-03 at channel 17"."""
    channel = np.flatnonzero(mask)[values[mask].argmin()]
    return f"{values[channel]:.1e} at channel {channel}"


def largest(values: Array, mask: Array) -> str:
    channel = np.flatnonzero(mask)[np.abs(values[mask]).argmax()]
    return f"{values[channel]:.1e} at channel {channel}"


def epsilon_of(layer: Layer) -> str:
    """For example "epsilon 1e-05 (assumed)"."""
    return f"epsilon {layer.epsilon:.4g}" + (" (assumed)" if not layer.has_epsilon else "")


def if_used(layer: Layer) -> Severity:
    """For a fault in the stored statistics, which a layer in training mode does not use yet."""
    return "error" if layer.mode == "inference" else "warning"


def other_side(difference: Difference) -> str:
    return CALLED[difference.side]


def to_change(difference: Difference) -> str:
    """A reference is trusted, and another runtime's dump is not."""
    return "the model" if difference.side == "reference" else "the port"


def or_by_fix(difference: Difference, evidence: Evidence) -> str:
    """The end of a remedy, if `fix` can copy the cure from the reference. A checkpoint holds no steps."""
    can = difference.rewrites or (difference.grafts and evidence.framework == "onnx")
    return "; or let bndiag fix transplant the reference's" if can and difference.side == "reference" else ""


def where(difference: Difference) -> str:
    """For example "this layer" or "all 45 layers"."""
    if len(difference.parts) == 1:
        return "this layer"
    return (
        f"all {len(difference.parts)} layers"
        if difference.everywhere
        else f"the layers {some(difference.parts, 2)} alike"
    )


def is_harmless(difference: Difference) -> bool:
    """Whether correcting it was seen to move the outputs by less than float32 can show."""
    return difference.effect is not None and difference.effect < FP32.unit_roundoff


def confirmation(difference: Difference, evidence: Evidence) -> str:
    """What running the model with the difference corrected has shown."""
    drift, left, effect = evidence.measured.drift, evidence.corrected_drift, difference.effect
    if effect is None:
        return ""
    if is_harmless(difference):
        return "; on these inputs that does not reach the outputs"
    if drift is not None and left is not None and np.isfinite(left) and not left >= drift.relative_error / 4:
        whole = effect > 4 * left and abs((difference.share or 0) - 1) < 0.01
        if difference.alone and (whole or not np.isfinite(effect)):
            if np.isinf(drift.relative_error):
                return f"; with that change the drift is {left:.1e}"
            return f"; with that change the drift falls from {drift.relative_error:.1e} to {left:.1e}"
    return f"; that alone causes a drift of {effect:.1e}" if np.isfinite(effect) else ""


def mismatch(difference: Difference, evidence: Evidence, message: str, remedy: str, **changes: Any) -> Finding:
    """The error for a difference that was fitted and confirmed; a warning if it does not reach the outputs."""
    finding = Finding(
        rule=difference.rule,
        severity="error",
        layer=difference.parts[0] if len(difference.parts) == 1 else None,
        channels=difference.channels,
        message=message + confirmation(difference, evidence),
        remedy=remedy,
        cause=difference.cause,
        steps=difference.parts,
    )
    finding = replace(finding, **changes)
    return replace(finding, severity="warning") if is_harmless(difference) else finding


def matters(difference: Difference, evidence: Evidence) -> Severity:
    """For a difference that could be another way to write the same function: an error if the drift shows it."""
    drift, left = evidence.measured.drift, evidence.corrected_drift
    if drift is None or left is None or evidence.over_tolerance or left < drift.relative_error / 4:
        return "error"
    return "warning"
