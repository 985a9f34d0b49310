"""Variance plus epsilon is zero, as stored or once both are rounded to the precision.

Why: The layer divides by zero, and gives Inf or NaN. It is an error in the chosen precision, and a note if only a
conversion to fp16 would bring it about. Some kernels keep epsilon in fp32 and escape; those that hold it in the layer's
type do not.

Example: A converter writes epsilon 0, and a pruned channel has variance 0. Or BERT's 1e-12 is 0 in fp16, and a row is
constant.

Remedy: Use the epsilon that the model was trained with. For fp16 it must be at least 6e-8, or the layer must stay in
fp32.
"""

from collections.abc import Iterator

import numpy as np

from bndiag.numerics.formats import FP16, FP64
from bndiag.records import Finding
from bndiag.rules.evidence import Evidence
from bndiag.rules.wording import epsilon_of, if_used, indices, of_channels, smallest

NAME = "zero-denominator"


def check(evidence: Evidence) -> Iterator[Finding]:
    yield from _stored(evidence)
    yield from _constant_groups(evidence)


def _constant_groups(evidence: Evidence) -> Iterator[Finding]:
    """A kernel keeps epsilon in float32, so only a norm that is written out is at risk. A module may too."""
    measured = evidence.measured
    for layer, seen in evidence.other_norms():
        guard = layer.epsilon if layer.norm.formula.epsilon_place != "outside" else 0
        vanishes = FP16.round(np.array([seen.least_variance + guard, layer.epsilon])).max() == 0
        has_broken = measured.non_finite is not None and measured.non_finite.part == layer.id
        overflows = seen.largest_square > FP16.largest
        would_break = layer.frozen and measured.run.input_source == "given" and measured.run.precision != "fp16"
        if vanishes and ((has_broken and not overflows) or would_break):
            rounded = " once rounded to fp16" if layer.epsilon + seen.least_variance else ""
            yield Finding(
                rule=NAME,
                severity="error" if has_broken else "note",
                layer=layer.id,
                message=f"it {'divides' if has_broken else 'would divide'} by zero{rounded}: a row of its input has "
                f"variance {seen.least_variance:.1e}, with {epsilon_of(layer)}",
                remedy="keep this layer in fp32, or use an epsilon that fp16 can hold",
                cause="constant-row",
            )


def _stored(evidence: Evidence) -> Iterator[Finding]:
    for layer, parameters in evidence.stored():
        chosen = evidence.format_of(layer)
        for fmt in (FP64,) if layer.fold else (FP64, chosen, FP16):
            with np.errstate(invalid="ignore"):
                mask = fmt.round(parameters.variance) + fmt.round(np.array(layer.epsilon)) == 0
            if mask.any():
                rounded = "" if fmt is FP64 else f" once rounded to {fmt.name}"
                yield Finding(
                    rule=NAME,
                    severity=if_used(layer) if fmt in (FP64, chosen) else "note",
                    layer=layer.id,
                    channels=indices(mask),
                    message=f"{of_channels(mask)} divide by zero{rounded}: variance "
                    f"{smallest(parameters.variance, mask)}, with {epsilon_of(layer)}",
                    remedy="use the epsilon that the model was trained with"
                    if fmt is FP64
                    else f"keep this layer in fp32, or use an epsilon that {fmt.name} can hold",
                )
                break
