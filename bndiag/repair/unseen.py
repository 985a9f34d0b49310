"""Inputs that no repair was fitted to, on which the copy is proved."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from torch import Tensor

from bndiag.cases.batches import BATCH_ELEMENTS, Batch, batches, start_model
from bndiag.cases.candidates import candidate_feeds
from bndiag.cases.variations import Variation, Variations
from bndiag.errors import BndiagError
from bndiag.explain.correspondence import Correspondence
from bndiag.formats import is_model_file
from bndiag.formats.dumps.dump import Dump
from bndiag.formats.hugging_face.pretrained import Pretrained
from bndiag.formats.originals.files import library_for
from bndiag.graph.model import Model
from bndiag.job import Inputs, SideSource
from bndiag.measures.error_sums import peak
from bndiag.measures.metric import distance
from bndiag.numerics.formats import Array
from bndiag.options.settings import DEFAULT_TOLERANCES, Settings
from bndiag.records import Drift
from bndiag.runtimes.program import arrays_of
from bndiag.sides.dump import dumped_inputs
from bndiag.sides.readers import read_side
from bndiag.sides.side import joined

FEWEST_TO_HOLD_BACK = 4
"""Of a dump's samples. The search needs two to tell a gain from a shift."""
_ALL_SAMPLES = 2**31


@dataclass(frozen=True)
class UnseenCase:
    """`drift` is the original's from the reference, or None where that gives no outputs for these inputs.

    `shapes` are those of the original's values, and `peaks` the largest of each of its outputs.
    """

    label: str
    inputs: Inputs
    is_resized: bool
    drift: Drift | None = None
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    peaks: Mapping[str, float] = field(default_factory=dict)

    def run(self, model: Model, settings: Settings) -> Batch:
        """Raises `BndiagError`."""
        return next(batches(start_model(model, self.inputs, replace(settings, batch_size=_ALL_SAMPLES))[0]))


def unseen_cases(model: Model, given: Batch, paired: Correspondence | None, settings: Settings) -> Iterator[UnseenCase]:
    """Variations of the `given` batch on which the original runs; where there is a choice, the reference too."""
    can_run = paired is not None and not paired.reference.is_saved
    for substitutes in Variations(given.program, model.inputs).groups():
        without_reference = []
        # A right repair can limit the length, so a long sequence counts only where the reference takes it.
        for variation in (variation for variation in substitutes if can_run or not variation.is_long):
            case = as_case(variation, given)
            try:
                batch = case.run(model, settings)
            except BndiagError:
                continue
            case = replace(case, shapes=shapes_in(batch), peaks=peaks_in(batch))
            if paired is None or paired.reference.is_saved:
                yield case
                break
            without_reference += [] if variation.is_long else [case]
            if drift := _drift(paired, batch):
                yield replace(case, drift=drift)
                break
        else:
            yield from without_reference[:1]


def shapes_in(batch: Batch) -> dict[str, tuple[int, ...]]:
    values = {**batch.program.inputs, **batch.actual}
    return {name: tuple(value.shape) for name, value in values.items() if isinstance(value, Tensor)}


def peaks_in(batch: Batch) -> dict[str, float]:
    outputs = {label: batch.actual.get(value) for label, value in batch.program.outputs.items()}
    return {label: peak(y) for label, y in outputs.items() if isinstance(y, Tensor) and y.is_floating_point()}


def as_case(variation: Variation, given: Batch) -> UnseenCase:
    return UnseenCase(variation.label, variation.as_inputs(given.program), variation.is_resized)


def _drift(paired: Correspondence, batch: Batch) -> Drift | None:
    try:
        return paired.drift(batch)
    except BndiagError:
        return None


def _dump_of(model: Model, reference: SideSource, settings: Settings) -> Dump | None:
    is_path = isinstance(reference, str | os.PathLike)
    if is_path and (Pretrained.of(reference) or library_for(reference) or is_model_file(Path(reference))):  # type: ignore[arg-type]
        return None
    return (
        read_side(reference, "reference", model, settings).dump if is_path or isinstance(reference, Mapping) else None
    )


def real_inputs(model: Model, inputs: Inputs, reference: SideSource, settings: Settings) -> Inputs:
    """The user's, or else those of a dump that is the reference. None stands for random ones."""
    dump = _dump_of(model, reference, settings) if inputs is None else None
    return next(dumped_inputs(model, [dump]), None) if dump else inputs


def holding_samples_back(model: Model, inputs: Inputs, reference: SideSource, settings: Settings) -> Settings:
    """Settings that split a dump's samples in two batches. Causes are fitted to one, so the other is unseen.

    The settings are unchanged where the samples cannot be told apart, or depend on each other.
    """
    if model.source is None or settings.batch_size or not (dump := _dump_of(model, reference, settings)):
        return settings
    inputs = next(dumped_inputs(model, [dump]), None) if inputs is None else inputs
    try:
        feed = candidate_feeds(model, inputs, settings)[0]
    except BndiagError:  # The comparison says why.
        return settings
    shapes = (array.shape for array in dump.runs[0].values())
    is_by_sample = all(
        shape[:1] in ((1,), (feed.samples,)) or (len(shape) == 1 and not shape[0] % feed.samples) for shape in shapes
    )
    if feed.samples < FEWEST_TO_HOLD_BACK or len(dump.runs) > 1 or not is_by_sample:
        return settings
    most = max(1, BATCH_ELEMENTS // feed.sample_elements)
    halved = replace(settings, batch_size=min(math.ceil(feed.samples / 2), most))
    return halved if halved.batch_size == most or _are_independent(model, inputs, settings, halved) else settings


def _are_independent(model: Model, inputs: Inputs, whole: Settings, halved: Settings) -> bool:
    """Whether the halves give the outputs of the whole. They do not in training mode, or where axis 0 is time."""

    def outputs(settings: Settings) -> dict[str, Array]:
        runs = batches(start_model(model, inputs, replace(settings, precision=None))[0])
        return joined([(replace(run, actual={}), arrays_of(run.program.outputs, [run.actual])) for run in runs])

    try:
        together, apart = outputs(whole), outputs(halved)
    except (BndiagError, ValueError):  # The halves do not run, or their outputs cannot be joined.
        return False
    limit = DEFAULT_TOLERANCES[model.stored_format.name]
    return all(
        array.shape == apart[name].shape and distance(np.nan_to_num(apart[name]), np.nan_to_num(array)) <= limit
        for name, array in together.items()
    )
