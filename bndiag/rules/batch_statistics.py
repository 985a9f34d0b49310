"""The layer normalises with each batch's own statistics: it is in training mode, or stores none.

Why: A sample's output then depends on the others in its batch. It is a warning, since a few models mean to do this,
and an error when only one side of a comparison does it.

Example: A model is exported, or pickled, without `model.eval()`.

Remedy: Call `eval()` before saving or exporting; in Keras, pass `training=False`.
A layer built with `track_running_stats=False`
needs running statistics estimated on training data first.
"""

from collections.abc import Iterator

from bndiag.records import Finding
from bndiag.rules.evidence import Difference, Evidence
from bndiag.rules.wording import mismatch, other_side, where

NAME = "batch-statistics"


def _to_inference_mode(evidence: Evidence) -> str:
    if evidence.measured.origin.exported_from == "tensorflow":
        return "call the model with training=False when you export it"
    return "call eval() before running, saving or exporting the model"


def check(evidence: Evidence) -> Iterator[Finding]:
    for difference in (difference for difference in evidence.measured.beyond if difference.rule == NAME):
        remedy = f"if this is a norm that was left in training mode, {_to_inference_mode(evidence)}"
        yield mismatch(difference, evidence, difference.how, remedy, severity="warning")
    for layer in evidence.layers:
        if layer.mode == "inference" or not layer.norm.stores_statistics:
            continue
        training = layer.mode == "training"
        channels = f"all {layer.channel_count} channels" if layer.channel_count else "all channels"
        yield Finding(
            rule=NAME,
            severity="warning",
            layer=layer.id,
            message=f"it {'is in training mode' if training else 'has no running statistics'}, so {channels} "
            "use each batch's own mean and variance",
            remedy=_to_inference_mode(evidence)
            if training
            else "if that is not meant, let the layer track running statistics (track_running_stats=True in PyTorch)",
            cause=layer.mode,
        )


def report(difference: Difference, evidence: Evidence) -> Finding:
    if difference.cause == "model-training":
        message = (
            f"in {where(difference)}, the model uses each batch's statistics and {other_side(difference)} stored ones"
        )
        remedy = _to_inference_mode(evidence)
    else:
        message = (
            f"in {where(difference)}, {other_side(difference)} used the batch's own statistics, not the stored ones"
        )
        if difference.how:
            message = (
                f"in {len(difference.parts)} folded layers, {other_side(difference)} normalises with other means and "
                f"variances than the model, as in training mode ({difference.how})"
            )
        remedy = "make the dump again in inference mode: training=False in Keras, eval() in PyTorch"
    return mismatch(difference, evidence, message, remedy)
