"""Whether a recalibration helps, judged on samples that its statistics were not estimated from."""

from collections.abc import Collection
from dataclasses import replace

from bndiag.cases.batches import batches, start_model
from bndiag.explain.statistics.gap import FEWEST_SAMPLES, Gap
from bndiag.measures.criteria import Criteria
from bndiag.outcomes import changes, spell_score
from bndiag.records import Finding, OtherStatistics, Recalibration
from bndiag.repair.diagnosed import Diagnosed
from bndiag.repair.repairs.recalibration import ALL_LAYERS
from bndiag.repair.request import Disproved
from bndiag.rules.stale_causes import SMALL_BATCHES

_OF_STATISTICS = ("stale-statistics", "untrained-statistics", "negative-variance", "non-finite-statistics")
_MOST_DOUBT = 0.1
_MOST_CHANGED, _MOST_MOVED = 0.05, 0.5
"""The fraction of the predictions, or of other outputs, that may change on no evidence that they were wrong."""


def on_held_back_samples(diagnosed: Diagnosed, layers: Collection[str]) -> Recalibration | None:
    """Raises `Disproved` if re-estimating these layers does harm. None if the samples are too few to tell."""
    settings, findings = replace(diagnosed.settings, precision=None), diagnosed.before.report.findings
    started = start_model(diagnosed.model, diagnosed.inputs, settings)[0]
    if started.feed.samples < FEWEST_SAMPLES:
        return None
    if any(finding.cause == SMALL_BATCHES for finding in findings):
        raise Disproved("the model would still lack each sample's own statistics, on which it relies", [ALL_LAYERS])
    precision = started.runner.target.precision
    criteria = Criteria.of(precision, settings.tolerance_for(precision), settings, started.feed)
    found = Gap(diagnosed.model, started, next(batches(started)), criteria, settings).recalibrated(layers)
    if reason := _harm(found, is_called_for=any(_calls_for_it(finding, found.before) for finding in findings)):
        raise Disproved(reason, [ALL_LAYERS])
    return found


def _calls_for_it(finding: Finding, fresh: OtherStatistics) -> bool:
    """Samples from a part of the inputs' range look like other data. But then the model grows less sure of them."""
    stays_sure = fresh.confidence is not None and fresh.confidence > (fresh.confidence_before or 0) - _MOST_DOUBT
    return finding.rule in _OF_STATISTICS and (finding.cause != "other-data" or stays_sure)


def _harm(found: Recalibration, is_called_for: bool) -> str | None:
    before, after, score = found.before, found.after, found.score
    if score and score.reference < score.model:
        scores = f"{spell_score(score, score.model)} to {spell_score(score, score.reference)}"
        return f"the {score.name} on held-back samples would fall from {scores}"
    if score and score.reference > score.model:
        return None
    if after.relative_error > before.relative_error:
        gaps = f"{before.relative_error:.2g} to {after.relative_error:.2g}"
        return f"the gap on held-back samples would grow from {gaps}; pass more samples"
    predictions = before.predictions
    is_large = (
        predictions.changed > _MOST_CHANGED * predictions.total if predictions else before.relative_error > _MOST_MOVED
    )
    if is_large and not (score or is_called_for):
        effect = changes(before) or f"the outputs would move by {before.relative_error:.2g}"
        return f"{effect}, as when the samples hold only some classes or values; pass --labels to show that it helps"
    return None
