"""What a drift means for the task, in words: the predictions that changed, the score, and the measure that decided."""

from bndiag.records import Drift, OtherStatistics, OutputDrift, Score

_NOUNS = {"classes": "prediction", "tokens": "predicted token", "labels": "label", "detections": "detection"}
_STATISTICS = {"fresh": "fresh statistics", "batch": "each batch's statistics", "own": "each sample's own statistics"}
_OF_PREDICTIONS = ("clear-predictions", "predictions", "total-variation")


def changes(output: OutputDrift | OtherStatistics) -> str | None:
    """For example "28 of 64 predictions changed"."""
    found = output.predictions
    if found is None or not found.total:
        return None
    noun = _NOUNS[found.kind] + "s" * (found.total > 1)
    words = f"{found.changed:,} of {found.total:,} {noun} changed"
    return words + ", the same up to NMS" * found.same_up_to_nms


def spell_score(score: Score, value: float) -> str:
    return f"{value:.1%}" if score.name == "accuracy" else f"{value:.4g}"


def scores(score: Score) -> str:
    own, theirs = spell_score(score, score.model), spell_score(score, score.reference)
    words = f"{score.name} {own} against {theirs} on {score.samples:,} samples"
    is_open = score.least_drop <= score.max_drop < score.reference - score.model
    return words + f", too few to prove a drop of over {score.max_drop:g}" * is_open


def on_other_statistics(other: OtherStatistics) -> str:
    """The score each way if there is one, and else what changes."""
    source, score = _STATISTICS[other.source], other.score
    if score is None:
        return f"on {source}, {changes(other) or 'the outputs changed'}"
    stored, better = spell_score(score, score.model), spell_score(score, score.reference)
    return f"{score.name} {stored} as stored, and {better} on {source}"


def in_task_terms(drift: Drift, says_unchanged: bool) -> list[str]:
    """The score, the predictions of the output in which most of them changed, and the sample to look at."""
    words = [scores(drift.score)] if drift.score else []
    counted = {
        output.name: output.predictions for output in drift.outputs if output.predictions and not output.mismatch
    }
    shares = {name: found.changed / found.total for name, found in counted.items() if found.total}
    for output in (
        output for output in drift.outputs if output.name == max(shares, key=shares.__getitem__, default=None)
    ):
        words += [changes(output) or ""] * bool(shares[output.name] or says_unchanged)
    failing = (output.worst_sample for output in drift.outputs if output.exceeded and output.exceeded.name != "sample")
    return words + [f"worst in {sample.name}" for sample in failing if sample][:1]


def deciding_measure(drift: Drift, tolerance: float) -> str | None:
    """Why an output differs although its drift is within tolerance, if one does."""
    for output in drift.outputs:
        if output.relative_error <= tolerance and not output.mismatch and (measure := output.exceeded):
            subject = scores(drift.score) if measure.name == "score" and drift.score else None
            subject = changes(output) if measure.name in _OF_PREDICTIONS else subject
            words = f"in {output.name}, " * (len(drift.outputs) > 1) + (f"{subject}, and " if subject else "")
            return (
                f"{words}{measure.message} ({measure.name} {measure.value:.2g}, over the limit of {measure.limit:.2g})"
            )
    return None


def why_different(drift: Drift, tolerance: float) -> str:
    if unequal := next((output for output in drift.outputs if output.mismatch), None):
        return f"the output {unequal.name} differs: {unequal.mismatch}"
    if drift.relative_error <= tolerance and (deciding := deciding_measure(drift, tolerance)):
        return f"against {drift.against}, {deciding}"
    return f"the drift of {drift.relative_error:.1e} from {drift.against} is over the tolerance of {tolerance:.2g}"
