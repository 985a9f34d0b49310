"""From explanations to what the rules report: each one's effect on the drift, by running with it corrected."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from torch import Tensor

from bndiag.analysis.error_sums import dot, worst
from bndiag.comparison.anchors import Anchor
from bndiag.comparison.diagnosis import all_edits
from bndiag.comparison.fitting import Explanation
from bndiag.comparison.replay import Replay
from bndiag.comparison.variants import OTHER_MODE, VARIANCE_SCALED
from bndiag.evidence import Difference, Measurements
from bndiag.records import Comparison, Drift, Skipped

Side = Literal["reference", "actual"]
_MOST_RUNS = 8


@dataclass
class Outcome:
    """The comparison of a model with one other side.

    `exact_drift` is that of the model's exact run against the other side, and `corrected_drift`
    what is left of it with every difference corrected. `residuals` goes by part. `unscanned`
    stands in for the model's own scan where another runtime is the suspect. The default tolerance
    rises to `least_tolerance`, which the dump's digits allow.
    """

    comparison: Comparison
    differences: list[Difference] = field(default_factory=list)
    drift: Drift | None = None
    exact_drift: float | None = None
    corrected_drift: float | None = None
    residuals: dict[str, float] = field(default_factory=dict)
    skipped: list[Skipped] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    least_tolerance: float = 0.0
    unscanned: Measurements | None = None


def judge(ends: Sequence[Anchor], values: Mapping[str, Tensor]) -> float:
    return worst(*(each.drift(values[each.value]) for each in ends))


def weigh(
    replay: Replay, ends: Sequence[Anchor], explanations: Sequence[Explanation], side: Side
) -> tuple[list[Difference], float, float]:
    """The differences, largest effect first; then the exact run's drift as it is, and with all corrected.

    Of several differences, each is measured by the drift that it leaves when the others are corrected.
    """
    keep = [each.value for each in ends]

    def run(chosen: Sequence[Explanation]) -> dict[str, Tensor]:
        return replay.run(keep, edits=all_edits(chosen))

    mending = [each for each in explanations if each.edits]
    plain = replay.plain(keep)
    corrected = run(mending) if mending else plain
    errors = [each.error(plain[each.value]) for each in ends]
    total = sum(dot(each, each).item() for each in errors)
    largest = sorted(mending, key=lambda each: -(each.residual or 0))[:_MOST_RUNS]
    differences = []
    for each in explanations:
        difference = describe(each, side, replay)
        if each in largest:
            alone = run([other for other in mending if other is not each]) if len(mending) > 1 else plain
            effects = (end.error(alone[end.value], corrected[end.value]) for end in ends)
            along = sum(dot(effect, error).item() for effect, error in zip(effects, errors, strict=True))
            effect = worst(*(end.drift(alone[end.value], corrected[end.value]) for end in ends))
            share = along / total if total and math.isfinite(effect) else None
            difference = replace(difference, effect=effect, share=share)
        differences.append(difference)
    differences.sort(key=lambda each: -math.inf if math.isnan(each.effect or 0) else -(each.effect or 0))
    return differences, judge(ends, plain), judge(ends, corrected)


def describe(explanation: Explanation, side: Side, replay: Replay | None) -> Difference:
    cause, how, source = explanation.cause, explanation.how, explanation.source
    if source and source.variant is OTHER_MODE:
        training = any(getattr(each, "training", False) for each in explanation.edits.values())
        cause = "other-side-training" if training else "model-training"
    if source and source.variant is VARIANCE_SCALED:
        # n / (n - 1) or its inverse, for a whole number of values n
        values = max(source.value, 1) / abs(source.value - 1) if source.value != 1 else math.inf
        if values > 50 or (values > 1.9 and abs(values - round(values)) < 0.02):
            kind = "unbiased" if source.value > 1 else "biased"
            cause, how = "biased-variance", f"{how}, as the {kind} estimate from about {values:,.0f} values would"
    layers = {site.layer for site in replay.sites.values()} if replay else set()
    return Difference(
        rule=explanation.rule,
        cause=cause,
        side=side,
        parts=explanation.parts,
        everywhere=len(layers) > 1 and layers == set(explanation.parts),
        how=how,
        value=explanation.value,
        rival=source.rival if source else None,
        channels=explanation.channels,
        residual=explanation.residual,
        leftover=explanation.leftover,
        edits=explanation.edits,
    )
