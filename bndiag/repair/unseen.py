"""Inputs that no repair was fitted to, on which the copy is proved."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from bndiag.cases.batches import BATCH_ELEMENTS, Batch, batches, start_model
from bndiag.cases.candidates import candidate_feeds
from bndiag.cases.feed import InputArrays
from bndiag.cases.variations import Variation, variations
from bndiag.errors import BndiagError
from bndiag.explain.correspondence import Correspondence
from bndiag.formats import is_model_file
from bndiag.formats.dumps.dump import Dump
from bndiag.formats.originals.files import library_for
from bndiag.formats.pytorch.module import to_tensor
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import Model, batch_norms
from bndiag.options.settings import Settings
from bndiag.records import Drift
from bndiag.sides.dump_inputs import dumped_inputs
from bndiag.sides.readers import read_side
from bndiag.support.wording import some, spell_shape

FEWEST_TO_HOLD_BACK = 4
"""Of a dump's samples. The search needs two to tell a gain from a shift."""
_ALL_SAMPLES = 2**31


@dataclass(frozen=True)
class Case:
    """`drift` is the original's from the reference, or None where that gives no outputs for these inputs."""

    label: str
    inputs: object
    is_resized: bool
    drift: Drift | None

    def run(self, model: Model, settings: Settings) -> Batch:
        """Raises `BndiagError`."""
        return next(batches(start_model(model, self.inputs, replace(settings, batch_size=_ALL_SAMPLES))[0]))


def unseen_cases(model: Model, given: Batch, paired: Correspondence | None, settings: Settings) -> Iterator[Case]:
    """Variations of the `given` batch on which the original runs; where there is a choice, the reference too."""
    arrays = [to_array(tensor) for tensor in given.program.inputs.values()]
    for substitutes in variations(arrays, model.inputs, settings.seed) if arrays else ():
        without_reference = []
        for variation in substitutes:
            case = _as_case(variation, given)
            try:
                batch = case.run(model, settings)
            except BndiagError:
                continue
            if paired is None or paired.reference.is_saved:
                yield case
                break
            without_reference.append(case)
            if drift := _drift(paired, batch):
                yield replace(case, drift=drift)
                break
        else:
            yield from without_reference[:1]


def _as_case(variation: Variation, given: Batch) -> Case:
    program, tensors = given.program, map(to_tensor, variation.arrays)
    if program.call:
        inputs = program.call.map(lambda _: next(tensors))
    else:
        inputs = InputArrays("derived inputs", [dict(zip(program.named_inputs, variation.arrays, strict=True))])
    return Case(
        some(dict.fromkeys(spell_shape(each.shape) for each in variation.arrays), 2), inputs, variation.is_resized, None
    )


def _drift(paired: Correspondence, batch: Batch) -> Drift | None:
    try:
        return paired.drift(batch)
    except BndiagError:
        return None


def _dump_of(model: Model, reference: object, settings: Settings) -> Dump | None:
    is_path = isinstance(reference, str | os.PathLike)
    if is_path and (library_for(reference) or is_model_file(Path(reference))):  # type: ignore[arg-type]
        return None
    return (
        read_side(reference, "reference", model, settings).dump if is_path or isinstance(reference, Mapping) else None
    )


def real_inputs(model: Model, inputs: object, reference: object, settings: Settings) -> object:
    """The user's, or else those of a dump that is the reference. None stands for random ones."""
    dump = _dump_of(model, reference, settings) if inputs is None else None
    return next(dumped_inputs(model, [dump]), None) if dump else inputs


def holding_samples_back(model: Model, inputs: object, reference: object, settings: Settings) -> Settings:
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
    arrays = dump.runs[0].values()
    is_by_sample = all(
        each.shape[:1] == (feed.samples,) or (each.ndim == 1 and not each.size % feed.samples) for each in arrays
    )
    is_coupled = any(layer.mode != "inference" for layer in batch_norms(model.layers))
    if feed.samples < FEWEST_TO_HOLD_BACK or len(dump.runs) > 1 or is_coupled or not is_by_sample:
        return settings
    return replace(
        settings, batch_size=min(math.ceil(feed.samples / 2), max(1, BATCH_ELEMENTS // feed.sample_elements))
    )
