"""On the user's inputs, the model does worse on its stored statistics than on those of the samples.

Why: It then works in training mode and fails in eval mode, although every runtime agrees. With labels, a proved loss of
more than --max-drop is an error. Without them, a gap far beyond the noise is a warning. So is a layer whose inputs lie
many stored deviations from its mean, which one sample can show.

Example: A momentum of 0.002 leaves the averages two thirds at their initial values after 200 steps.

Remedy: Check the preprocessing first. If it is right, estimate the running statistics again with fix --recalibrate.
That cannot help a model that was trained on batches of one.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import median

from bndiag.graph.model import Layer
from bndiag.outcomes import on_other_statistics
from bndiag.records import Finding, OtherStatistics, StatisticsGap
from bndiag.rules.evidence import Evidence, Moments
from bndiag.rules.misfit import NARROWEST, SPREAD_SAMPLES, distance, distance_limit, spread
from bndiag.rules.stale_causes import CHECK_INPUTS, RECALIBRATE, RELIES_ON_SMALL_BATCHES, cause_of, live_layers
from bndiag.support.wording import count

NAME = "stale-statistics"
_LEAST_GAP, _OVER_THE_NOISE = 0.1, 2
_WIDEST_BY_CLASSES = 3
"""Samples of one class give a gap of up to 2, since fresh statistics remove all that they have in common."""
_MOST_MISFIT = 0.5
"""In deviations. The choice of classes moves the first layer, and the median one, by less."""
_TOO_NARROW = -0.5
"""The logarithm of the stored deviation over the seen one. Some classes spread less than all, and hardly more."""
_LESS_DOUBT, _LEAST_GAIN = 3 / 4, 0.015
"""Statistics make a model surer if they leave this part of its doubt, and add so much to its confidence."""


@dataclass(frozen=True)
class Suspicion:
    """`best` is the way that serves the model better than its stored statistics."""

    best: OtherStatistics
    is_proved: bool


def _is_surer(confidence: float | None, before: float | None) -> bool:
    if confidence is None or before is None:
        return False
    return 1 - confidence < _LESS_DOUBT * (1 - before) and confidence > before + _LEAST_GAIN


def _best(gap: StatisticsGap) -> OtherStatistics:
    """Normalised alone, samples can all fall into one class, which may be the right one. But then no answer is sure."""
    fresh, own = gap.on("fresh"), next((other for other in gap.others if other.source == "own"), None)
    if own is None:
        return fresh
    if not (own.score and fresh.score):
        return own if _is_surer(own.confidence, fresh.confidence) else fresh
    gain, fresh_gain = (way.score.reference - way.score.model for way in (own, fresh) if way.score)
    if own.confidence is not None and own.confidence < (fresh.confidence or 0):
        return fresh
    is_better = gain >= fresh_gain and _is_surer(own.confidence, fresh.confidence)
    return own if is_better or gain > 2 * max(fresh_gain, 0) else fresh


def _is_proved(way: OtherStatistics) -> bool:
    return way.score is not None and way.score.least_drop > way.score.max_drop


def _is_harmless(gap: StatisticsGap) -> bool:
    score = _best(gap).score
    return score is not None and score.reference - score.model <= score.max_drop


def needs_the_noise(gap: StatisticsGap, layers: Mapping[str, Layer], seen: Mapping[str, Moments]) -> bool:
    """Whether the gap is neither settled by labels, nor one that samples of only some classes would cause."""
    best = _best(gap)
    if _is_proved(best) or _is_harmless(gap) or not best.relative_error > _LEAST_GAP:
        return False
    live = list(live_layers(layers, seen).values())
    return (
        _is_surer(best.confidence, best.confidence_before)
        or best.relative_error > _WIDEST_BY_CLASSES
        or (bool(live) and max(live[0].misfit(), median(layer.misfit() for layer in live)) > _MOST_MISFIT)
        or any(layer.widening < _TOO_NARROW for layer in live)
        or cause_of(layers, seen).name in ("lag", "never-moved")
    )


def suspicion(gap: StatisticsGap) -> Suspicion | None:
    """The noise has been measured if it is needed."""
    best = _best(gap)
    if _is_proved(best) or (gap.noise and best.relative_error > _OVER_THE_NOISE * gap.noise.relative_error):
        return Suspicion(best, _is_proved(best))
    return None


def check(evidence: Evidence) -> Iterator[Finding]:
    gap, layers = evidence.measured.statistics, {layer.id: layer for layer in evidence.layers}
    if gap and (found := suspicion(gap)):
        yield _from_the_gap(gap, found, layers, evidence.measured.seen_fresh)
    elif finding := _first_far(evidence, layers):
        yield finding


def _from_the_gap(
    gap: StatisticsGap, found: Suspicion, layers: Mapping[str, Layer], seen: Mapping[str, Moments]
) -> Finding:
    cause = RELIES_ON_SMALL_BATCHES if found.best.source == "own" else cause_of(layers, seen)
    effect, remedy = on_other_statistics(found.best), cause.remedy
    if gap.noise and not found.is_proved:
        effect += f" (a gap of {found.best.relative_error:.2g}, where the noise is {gap.noise.relative_error:.2g})"
        wanted = "more samples" if found.best.score else "--labels or --metric"
        remedy = f"pass {wanted} to see whether it matters; if it does, {remedy}"
    return Finding(
        rule=NAME,
        severity="error" if found.is_proved else "warning",
        layer=gap.layers[0].id if gap.layers else None,
        message="; ".join(filter(None, (effect, cause.evidence))),
        remedy=remedy,
        cause=cause.name,
    )


def _first_far(evidence: Evidence, layers: Mapping[str, Layer]) -> Finding | None:
    """Only the first layer is named, since the later ones inherit from it."""
    seen, samples = evidence.measured.seen, evidence.measured.run.samples or 1
    reasons, narrowest, limit = {}, 1.0, distance_limit(samples)
    for name, moments in seen.items():
        far, width = distance(layers[name], moments), spread(layers[name], moments)
        if far > limit:
            reasons[name] = f"its inputs lie {far:.3g} stored deviations from the stored mean (limit {limit:.2g})"
        # Samples that are all alike narrow the spread too, but little by little.
        elif samples >= SPREAD_SAMPLES and width < NARROWEST * narrowest:
            reasons[name] = f"its inputs spread only {width:.2g} times as widely as stored"
        narrowest = min(narrowest, width)
    if not reasons:
        return None
    first, reason = next(iter(reasons.items()))
    later = f"; {count(len(reasons) - 1, 'later layer')} too" if len(reasons) > 1 else ""
    return Finding(
        rule=NAME,
        severity="warning",
        layer=first,
        message=f"on {count(samples, 'sample')}, in the median channel, {reason}{later}",
        remedy=CHECK_INPUTS if first == next(iter(seen)) or samples < SPREAD_SAMPLES else RECALIBRATE,
    )
