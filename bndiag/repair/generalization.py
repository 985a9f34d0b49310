"""Proving a copy beyond the inputs that its repairs were fitted to.

Nearer outputs are no proof: a wrong change can bring them nearer too, and a number that fits one size can ruin another.
So each corrected step must give the reference's own tensor, to rounding, also on other values and at other sizes.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from bndiag.cases.batches import Batch, batches, start_model
from bndiag.cases.variations import Variation
from bndiag.errors import BndiagError
from bndiag.exact.edits import LayerEdit
from bndiag.explain.correspondence import Correspondence
from bndiag.explain.examination import Examination
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import Model
from bndiag.numerics.formats import Array
from bndiag.options.settings import rounding_level
from bndiag.records import Drift
from bndiag.repair.diagnosed import Diagnosed
from bndiag.repair.draft import Draft
from bndiag.repair.request import Disproved, Proof, check_no_worse
from bndiag.repair.unseen import FEWEST_TO_HOLD_BACK, as_case, peaks_in
from bndiag.runtimes.program import arrays_of
from bndiag.support.wording import some

_EXPLODES = 100
"""Doubled values, or twice the size, make no sound output grow this many times more than the original's does."""
_Peaks = tuple[Mapping[str, float], Mapping[str, float]]
"""Those of the original's outputs, and of the copy's."""


def check_beyond_the_fit(diagnosed: Diagnosed, proof: Proof, draft: Draft, after: Examination) -> None:
    """`after` is the copy's examination on the given inputs. Raises `Disproved`."""
    paired, settings = after.correspondence, diagnosed.settings
    if paired is None or not (draft.corrected or draft.grafts):
        return
    assert after.report.run is not None
    slack, regions = rounding_level(after.report.run.precision), _Regions(diagnosed, draft, after, paired)
    if not _is_rounding(after.report.drift, slack):
        for batch in batches(start_model(after.model, after.inputs, settings)[0]):
            regions.check(batch, "")
    given = diagnosed.first_batch
    is_blind = any(case.drift is None for case in diagnosed.cases)
    usual = (peaks_in(given), peaks_in(diagnosed.first_batch_of(after.model))) if given and is_blind else ({}, {})
    for case in diagnosed.cases:
        where = f" on other inputs ({case.label})"
        try:
            batch = case.run(after.model, settings)
        except BndiagError as error:
            raise Disproved(f"the copy would not run{where}, as the original does") from error
        if case.drift is None:
            _check_stays_in_range(usual, (case.peaks, peaks_in(batch)), where)
        elif not _is_rounding(drift := paired.drift(batch), slack):
            regions.check(batch, where)
            if not (drift and drift.relative_error > slack and paired.is_ill_conditioned(batch, drift, slack)):
                check_no_worse(case.drift, drift, slack, where)
    _check_inputs_count(diagnosed, after.model)
    _state_coverage(diagnosed, proof, paired)


def _check_stays_in_range(given: _Peaks, other: _Peaks, where: str) -> None:
    """Without a reference for the other inputs, an output that explodes still shows harm, as from a mask's fill."""
    for label in set(given[0]).intersection(given[1], *other):
        before, after = (other[side][label] / (given[side][label] or 1) for side in (0, 1))
        if math.isfinite(before) and math.isfinite(given[1][label]) and not after <= _EXPLODES * max(before, 1):
            raise Disproved(f"the output {label} would reach {other[1][label]:.3g}{where}, unlike the original's")


def _check_inputs_count(diagnosed: Diagnosed, copy: Model) -> None:
    """A reference that ran without a mask agrees with any change that cuts the mask off. That is no repair."""
    given, settings = diagnosed.first_batch, diagnosed.settings
    if given is None or len(given.program.inputs) < 2:
        return
    arrays = [to_array(tensor) for tensor in given.program.inputs.values()]

    def outputs(model: Model, arrays: list[Array]) -> dict[str, Array]:
        batch = as_case(Variation(arrays), given).run(model, settings)
        return arrays_of(batch.program.outputs, [batch.actual])

    as_given = {id(model): outputs(model, arrays) for model in (copy, diagnosed.model)}

    def responds(model: Model, arrays: list[Array]) -> bool:
        old, new = as_given[id(model)], outputs(model, arrays)
        return not all(np.array_equal(old[name], new[name], equal_nan=True) for name in old)

    for place, name in enumerate(given.program.named_inputs):
        shuffled = np.random.default_rng(settings.seed).permuted(arrays[place]) if arrays[place].ndim else arrays[place]
        if shuffled.ndim and shuffled.size and shuffled.min() == shuffled.max():  # A mask of ones gets some padding.
            shuffled[..., -1] = not shuffled.flat[0]
        changed = [*arrays[:place], shuffled, *arrays[place + 1 :]]
        with suppress(BndiagError):  # Shuffled lengths or indices need not be valid.
            if not responds(copy, changed) and responds(diagnosed.model, changed):
                raise Disproved(f"the copy would ignore its input {name}; check that the reference was given it")


def _is_rounding(drift: Drift | None, level: float) -> bool:
    """Of real numbers. Equal labels say too little of the steps before them."""
    return drift is not None and not drift.differs(level) and all(output.cosine_similarity for output in drift.outputs)


class _Regions:
    """The steps of the copy that were changed or added, each up to the next tensor of the reference."""

    def __init__(self, diagnosed: Diagnosed, draft: Draft, after: Examination, paired: Correspondence) -> None:
        self._draft, self._paired, self._is_quantized = draft, paired, after.model.is_quantized
        self._old_steps = diagnosed.first_batch.program.graph.order if diagnosed.first_batch else None

    def check(self, batch: Batch, where: str) -> None:
        draft, program = self._draft, batch.program
        if self._is_quantized or self._old_steps is None:  # Quantisation blurs every tensor.
            return
        adds = draft.rewrites or draft.grafts
        added = {step.name for step in program.steps if adds and step.name not in self._old_steps}
        edits = {
            layer.id: LayerEdit(
                replace(layer.parameters, epsilon=draft.epsilons[layer.id]), layer.mode != "inference", layer.norm
            )
            for layer in program.layers
            if layer.id in draft.epsilons
        }
        if unsettled := self._paired.unsettled(batch, draft.corrected | added, edits, draft.source_rewrites):
            part, error = next(iter(unsettled.items()))
            left = f"still differ from the reference's by {error:.1e}" if error < float("inf") else "not be confirmed"
            raise Disproved(f"the result of {part} would {left}{where}", unsettled)


def _state_coverage(diagnosed: Diagnosed, proof: Proof, paired: Correspondence) -> None:
    if compared := [case.label for case in diagnosed.cases if case.drift]:
        proof.proved.append(f"it holds on other inputs ({some(compared)})")
    elif diagnosed.has_unseen_samples:
        proof.proved.append("it holds on samples that it was not fitted to")
    elif paired.reference.is_saved:
        reason = f"the dump has too few samples to hold any back; that takes {FEWEST_TO_HOLD_BACK} or more"
        if diagnosed.first_batch and diagnosed.first_batch.total >= FEWEST_TO_HOLD_BACK:
            reason = "the dump's samples cannot be run apart, so none was held back"
        proof.not_proved.append(f"that it holds on other inputs ({reason})")
    else:
        proof.not_proved.append("that it holds on other inputs (none could be derived for both sides)")
    if any(case.is_resized for case in diagnosed.cases) and not any(
        case.is_resized and case.drift for case in diagnosed.cases
    ):
        proof.not_proved.append("that it holds at other sizes (the reference shows only one)")
