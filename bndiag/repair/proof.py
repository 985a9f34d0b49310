"""Proving a written file, by loading and running it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bndiag.cases.batches import Batch
from bndiag.engine import load, run
from bndiag.errors import BndiagError, CannotRun
from bndiag.exact.edits import LayerEdit
from bndiag.exact.replay import Replay
from bndiag.explain.examination import Examination
from bndiag.graph.model import Model
from bndiag.graph.nodes import Rewrite
from bndiag.job import Job
from bndiag.measures.drift import judged_terms, wanted_outputs
from bndiag.measures.error_sums import worst
from bndiag.numerics.batch_norm import PARAMETER_NAMES
from bndiag.options.settings import Settings, rounding_level
from bndiag.repair.diagnosed import Diagnosed
from bndiag.repair.draft import Draft
from bndiag.repair.file_check import check_file
from bndiag.repair.generalization import check_beyond_the_fit
from bndiag.repair.held_back import on_held_back_samples
from bndiag.repair.repairs import recalibration
from bndiag.repair.request import RANGE_ON_REAL_INPUTS, Disproved, Proof, check_no_worse
from bndiag.runtimes.grafted import Graft
from bndiag.support.wording import some

_WORSE_IN_INT8 = 1.25
"""Any change draws the rounding errors anew, so only this many times the drift in every batch counts as worse."""
_MISCOUNTS = ("not-folded", "twice")


def prove(diagnosed: Diagnosed, draft: Draft, path: Path) -> Proof:
    """Raises `Disproved`."""
    proof = Proof()
    if diagnosed.model.framework == "onnx":
        check_file(diagnosed.model, proof, path)
    # Evened out, its folded layers are no longer the source's.
    settings = replace(diagnosed.settings, source=None) if diagnosed.for_int8 else diagnosed.settings
    try:
        written = load(path, settings)
        _check_layers(draft, written)
        after = run(Job(written, diagnosed.inputs, settings, diagnosed.request.reference))
        proof.report = after.report
        _check_norms(diagnosed, proof, after.model)
        _check_function(diagnosed, proof, draft, written)
        if draft.recalibrated:
            _check_recalibration(diagnosed, proof, draft, after)
        if not draft.recalibrated or after.correspondence:  # Recalibration means to change the outputs.
            _check_drift(diagnosed, proof)
        if draft.changes:
            check_beyond_the_fit(diagnosed, proof, draft, after)
    except BndiagError as error:
        raise Disproved(f"the copy cannot be used: {error}") from error
    if diagnosed.for_int8 and draft.changes:
        _check_in_int8(diagnosed, proof, path)
    if any(change.kind == "dead-channel" for change in draft.changes):
        proof.not_proved.append("that the dead channels are constant on other inputs too")
    if draft.source_changes:
        proof.not_proved.append("the changes to the source")
    if diagnosed.settings.precision == "fp16" and diagnosed.before.inputs is None and diagnosed.first_batch:
        proof.not_proved.append(RANGE_ON_REAL_INPUTS)
    return proof


def _check_recalibration(diagnosed: Diagnosed, proof: Proof, draft: Draft, after: Examination) -> None:
    if reason := recalibration.objection(draft, diagnosed.given_batches(after.model)):
        raise Disproved(reason, [recalibration.ALL_LAYERS])
    proof.proved.append("in a fresh run, each re-estimated layer sees the statistics that it stores")
    if after.correspondence or diagnosed.first_batch is None:
        return
    differing = (part for difference in after.differences for part in difference.parts)
    if departed := [part for part in dict.fromkeys(differing) if part in draft.recalibrated]:
        raise Disproved(f"{some(departed, 2)} would not have the reference's statistics", [recalibration.ALL_LAYERS])
    proof.recalibration = on_held_back_samples(diagnosed, draft.recalibrated)
    if not (score := proof.recalibration and proof.recalibration.score) or score.least_drop <= 0:
        proof.not_proved.append(f"that it is more accurate ({'the samples are too few' if score else 'pass --labels'})")


def _check_norms(diagnosed: Diagnosed, proof: Proof, copy: Model) -> None:
    """Where a source or a reference shows which norms there are, the copy must apply each exactly once."""

    def miscounted(model: Model) -> set[str]:
        departing = (layer for layer in model.layers if layer.departure and layer.departure.cause in _MISCOUNTS)
        return {*model.origin.absent, *(layer.name for layer in departing)}

    if diagnosed.for_int8 or not (copy.origin.source or any(layer.fold for layer in copy.layers)):
        return
    if new := miscounted(copy) - miscounted(diagnosed.model):
        raise Disproved(f"{some(sorted(new), 2)} would not be applied exactly once")
    if not miscounted(copy):
        proof.proved.append("each norm is applied exactly once")


def _check_in_int8(diagnosed: Diagnosed, proof: Proof, path: Path) -> None:
    from bndiag.repair.int8_trial import in_int8  # imports onnxruntime's quantiser

    try:
        if diagnosed.inputs is None:
            raise CannotRun("that needs --input")
        before, after = (in_int8(file, diagnosed.calibration) for file in (Path(diagnosed.model.path), path))
    except CannotRun as reason:
        proof.not_proved.append(f"that it quantises better ({reason})")
        return
    effect = (
        f"quantised per tensor by onnxruntime, it drifts by {after.drift:.1e} and the original by {before.drift:.1e}"
    )
    if all(new > _WORSE_IN_INT8 * old for new, old in zip(after.by_batch, before.by_batch, strict=True)):
        raise Disproved(effect)
    if after.drift < before.drift:
        proof.proved.append(effect)
    else:
        proof.not_proved.append(f"that it quantises better ({effect})")


def _check_function(diagnosed: Diagnosed, proof: Proof, draft: Draft, written: Model) -> None:
    """The exact runs of the written file, and of the original with the intended changes, must agree."""
    if diagnosed.first_batch is None:
        proof.not_proved.append("its outputs (it was not run)")
        return
    old = _exact_outputs(diagnosed.first_batch, draft.intended, draft.rewrites, diagnosed.settings, list(draft.grafts))
    new = _exact_outputs(diagnosed.first_batch_of(written), {}, (), diagnosed.settings)
    if draft.rewrites or draft.grafts:  # another last step changes which tensors count beside the outputs
        old, new = ({key: run[key] for key in old.keys() & new.keys()} for run in (old, new))
    if old.keys() != new.keys() or any(value.shape != new[key][1].shape for key, (_, value) in old.items()):
        raise Disproved("the copy has other outputs")
    if not old or not all(value.isfinite().all() for _, value in old.values()):
        proof.not_proved.append("that nothing else changed (there is no finite float64 output)")
        return
    changes = [term.metric.between(new[key][1], value) for key, (term, value) in old.items()]
    proof.function_change = change = worst(*changes)
    if not change <= rounding_level(diagnosed.model.stored_format.name):
        raise Disproved(f"the exact output would change by {change:.1e}")
    proof.proved.append(f"any unintended change moves the exact output by {change:.1e}")


def _check_drift(diagnosed: Diagnosed, proof: Proof) -> None:
    before, after = diagnosed.before.report, proof.report
    assert before.run is not None
    assert after.coverage is not None
    if before.drift is None or after.coverage.not_compared or after.coverage.compared != "outputs":
        if diagnosed.first_batch or diagnosed.request.reference is not None:
            proof.not_proved.append(
                "that the outputs match the reference's"
                if diagnosed.request.reference is not None
                else "the outputs as deployed"
            )
        if before.drift is None:
            return
    check_no_worse(before.drift, after.drift, rounding_level(before.run.precision))
    proof.proved.append(f"it is no further from {before.drift.against}")


def _check_layers(draft: Draft, written: Model) -> None:
    """Each layer must be as planned, which a tensor that two layers share in a checkpoint could prevent.

    A guessed norm may use other values than it stores, so only the model's function can vouch for it. So it is
    with one that has got the reference's weights.
    """
    given = {rewrite.step for rewrite in draft.rewrites if rewrite.constants}
    unplanned = {
        layer.id for layer in draft.layers.values() if given & {layer.id, *(layer.site.steps if layer.site else ())}
    }
    is_checkpoint = written.framework == "pytorch"  # There, a module's steps do not have its name.
    unplanned |= {name for name in draft.layers if is_checkpoint and any(step.startswith(f"{name}:") for step in given)}
    planned_layers = (layer for layer in written.layers if layer.id in draft.layers and layer.id not in unplanned)
    for layer in (layer for layer in planned_layers if not (layer.fold or layer.is_guessed)):
        planned = draft.layers[layer.id].parameters
        for name in PARAMETER_NAMES:
            if not np.array_equal(getattr(layer.parameters, name), getattr(planned, name), equal_nan=True):
                raise Disproved(
                    f"the {name} of {layer.id} is not as planned; it may share its memory with another tensor"
                )


def _exact_outputs(
    batch: Batch,
    edits: Mapping[str, LayerEdit],
    rewrites: Sequence[Rewrite],
    settings: Settings,
    grafts: Sequence[Graft] = (),
) -> dict[Any, Any]:
    replay, program = Replay(batch.program, batch.actual), batch.program
    terms = judged_terms(program, wanted_outputs(program, settings.outputs), replay.producers, batch.actual)
    values = replay.changed(rewrites).grafted(grafts).run([term.value for term in terms], edits=edits)
    return {term.key: (term, values[term.value]) for term in terms}
