"""The two sides use a layer's parameters differently: swapped, ignored, scaled or transformed.

Why: Formats store the four vectors in different orders and forms, and a loader that assumes the wrong one still runs.
Where no known form fits, the finding names the channels that differ.

Example: Caffe stores sums, with a factor to divide them by. Darknet stores the bias before the scale. Gemma stores w
and multiplies by 1 + w.

Remedy: Convert the parameters as the finding says, where the weights are copied.
"""

from collections.abc import Iterator

from bndiag.records import Finding
from bndiag.rules.evidence import Difference, Evidence
from bndiag.rules.wording import matters, mismatch, other_side, to_change, where
from bndiag.support.wording import count

NAME = "parameter-mismatch"


_FREE_FORM = ("gain", "shift", "gain-and-shift")


def check(evidence: Evidence) -> Iterator[Finding]:
    origin = evidence.measured.origin
    for name in origin.absent:
        yield Finding(
            rule=NAME,
            severity="error",
            layer=name,
            message=f"{origin.source} has this batch norm, and the model has the filters around it but no trace of it",
            remedy="check that the port applies this layer; if it is meant to be left out, ignore this finding",
            cause="absent",
        )


def report(difference: Difference, evidence: Evidence) -> Finding:
    channels = f"{count(len(difference.channels), 'channel')} of " if difference.channels else ""
    place = f"in {channels}{where(difference)}, {other_side(difference)}"
    if difference.cause in _FREE_FORM:
        message = f"{place} differs, for no known reason, by {difference.how}"
        remedy = "compare this layer's parameters on both sides, and the bias and scale of the step before it"
        return mismatch(difference, evidence, message, remedy, severity=matters(difference, evidence))
    if difference.cause == "statistics":
        layers = "this layer" if len(difference.parts) == 1 else f"{count(len(difference.parts), 'layer')}"
        message = f"in {layers}, the running statistics are not {other_side(difference)}'s, and the scale and bias are"
        remedy = (
            "a forward pass in training mode moves them, even under no_grad; call eval() first, and load them again"
        )
        return mismatch(difference, evidence, message, remedy, layer=difference.parts[0])
    remedy = f"correct that where the parameters are copied into {to_change(difference)}"
    if difference.cause in ("clamped", "overflowed"):
        remedy = "run bndiag fix --precision fp16 on the fp32 model before converting it, or keep this layer in fp32"
    return mismatch(difference, evidence, f"{place} {difference.how}", remedy)
