"""Proving a written file, by loading and running it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from bndiag.analysis.drift import judged_terms, wanted_outputs
from bndiag.analysis.error_sums import worst
from bndiag.comparison.batches import Batch, batches, start_model
from bndiag.comparison.edits import LayerEdit
from bndiag.comparison.replay import Replay
from bndiag.errors import BndiagError
from bndiag.model import Model
from bndiag.numerics.batch_norm import PARAMETER_NAMES
from bndiag.records import ModelReport
from bndiag.repair.plan import Plan
from bndiag.settings import Settings, rounding_level


def failure(reason: str) -> BndiagError:
    return BndiagError(f"the repair failed its verification, so nothing was written: {reason}")


def check_layers(plan: Plan, written: Model) -> None:
    """Each layer must be as planned, which a tensor that two layers share in a checkpoint could prevent."""
    for layer in written.layers:
        planned = plan.layers.get(layer.id)
        for name in PARAMETER_NAMES if planned else ():
            assert planned is not None
            if not np.array_equal(getattr(layer.parameters, name), getattr(planned.parameters, name), equal_nan=True):
                raise failure(
                    f"the {name} of {layer.id} is not as planned; it may share its memory with another tensor"
                )


def function_change(original: Model, written: Model, plan: Plan, inputs: Any, settings: Settings) -> float | None:
    """The drift between the exact runs of the written file and of the original with the intended changes.

    It is None where the original gives NaN or Inf, so that there is nothing to keep.
    """
    before, after = (next(batches(start_model(each, inputs, settings)[0])) for each in (original, written))
    old, new = _exact_outputs(before, plan.intended, settings), _exact_outputs(after, {}, settings)
    if old.keys() != new.keys():
        raise failure("the written file has other outputs")
    if not old or not all(value.isfinite().all() for _, value in old.values()):
        return None
    changes = [
        term.drift(term.difference({term.value: new[key][1]}, {term.value: value})[1])
        for key, (term, value) in old.items()
    ]
    if not (change := worst(*changes)) <= rounding_level(original.stored_format.name):
        raise failure(f"it would change the exact output by {change:.1e}")
    return change


def _exact_outputs(batch: Batch, edits: Mapping[str, LayerEdit], settings: Settings) -> dict[Any, Any]:
    replay, program = Replay(batch.program, batch.actual), batch.program
    terms = judged_terms(program, wanted_outputs(program, settings.outputs), replay.producers, batch.actual)
    values = replay.run([term.value for term in terms], edits=edits)
    return {term.key: (term, values[term.value]) for term in terms}


def check_drift(before: ModelReport, after: ModelReport) -> None:
    if before.drift and after.run and math.isfinite(old := before.drift.relative_error):
        new = after.drift.relative_error if after.drift else math.nan
        if not new <= max(2 * old, rounding_level(after.run.precision)):
            raise failure(f"the drift would go from {old:.1e} to {new:.1e}")
