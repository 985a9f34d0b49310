"""The other side ran in training mode, and the model's layers are folded with no source to show their statistics.

Each folded step is then off by a gain and a shift. So it is after a wrong fold, but a wrong gain moves a channel's
mean in proportion to its own error, and a wrong bias leaves the gain alone. Other statistics move the two apart.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from bndiag.exact.edits import AffineEdit, Edits
from bndiag.exact.replay import Replay
from bndiag.explain.search.explanation import Explanation, all_edits, all_rewrites
from bndiag.graph.steps import Step
from bndiag.numerics.formats import Array
from bndiag.runtimes.program import Value

RULE, CAUSE = "batch-statistics", "other-side-training"
_FEWEST_STEPS, _FEWEST_CHANNELS = 2, 12
_MAJORITY = 0.75
"""This fraction of the model's convolutions must differ, and most of those in this fraction of their channels."""
_NOTICEABLE = 1e-3
_INDEPENDENT = 0.4
"""The channels with the least gain error must move their mean by this fraction of what those with the most do."""


def joined(explanations: Sequence[Explanation], replay: Replay) -> list[Explanation]:
    """Joins the gains and shifts of the folded steps into one cause, if they are those of training mode."""
    folds = [found for found in explanations if found.rule == "fold-mismatch" and not found.is_departure]
    kept = [explanation for explanation in explanations if (explanation.rule, explanation.cause) == (RULE, CAUSE)]
    shapes = (replay.shapes.get(step.outputs[0], ()) for step in replay.steps if step.role == "convolution")
    convolutions = sum(math.prod(shape[2:]) > 1 for shape in shapes)  # Those of a squeeze-excite block have no norm.
    if not folds or not (kept or len(folds) >= max(_FEWEST_STEPS, _MAJORITY * convolutions)):
        return list(explanations)
    moves = _moves(replay, explanations, all_edits(folds))
    if not _are_of_other_statistics(moves, is_likely=bool(kept)):
        return list(explanations)
    how = "" if kept else "other stored statistics would look the same, which --source can tell"
    whole = replace(folds[0], rule=RULE, cause=CAUSE, how=how, edits=all_edits([*kept, *folds]), channels=())
    return [whole, *(explanation for explanation in explanations if explanation not in (*kept, *folds))]


def _moves(replay: Replay, explanations: Sequence[Explanation], edits: Edits) -> list[Array]:
    """Returns two rows for each step: each channel's log gain, and how many deviations its mean moves."""
    found = []

    def measure(step: Step, values: Mapping[str, Value], results: dict[str, Value]) -> None:
        if isinstance(edit := edits.get(step.name), AffineEdit):
            y = results[step.outputs[0]].movedim(edit.axis, 0).flatten(1)
            moved = (y.mean(1) - (y.mean(1) - edit.shift) / edit.gain) / y.std(1, correction=0)
            rows = np.abs([edit.gain.log().cpu().numpy(), moved.cpu().numpy()])
            found.append(rows[:, np.isfinite(rows).all(0)])

    replay.changed(all_rewrites(explanations)).run(edits=all_edits(explanations), also=measure)
    return [array for array in found if array.size]


def _are_of_other_statistics(moves: Sequence[Array], is_likely: bool) -> bool:
    """`is_likely` says that the model's unfolded layers have already shown training mode."""
    if not moves or np.mean([(move > _NOTICEABLE).mean(1).min() >= _MAJORITY for move in moves]) < _MAJORITY:
        return False
    if is_likely:
        return True
    gains, means = np.hstack([move / np.maximum(np.median(move, axis=1, keepdims=True), _NOTICEABLE) for move in moves])
    if gains.size < _FEWEST_CHANNELS:
        return False
    least_off, _, most_off = np.array_split(means[np.argsort(gains)], 3)
    return bool(np.median(least_off) >= _INDEPENDENT * np.median(most_off))
