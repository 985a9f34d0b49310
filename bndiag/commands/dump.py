"""Recording a model's inputs and activations for a later comparison."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from bndiag.cases.batches import followed_batches, start_model
from bndiag.errors import BndiagError, CannotRun
from bndiag.formats.dumps.dump import METADATA_KEY
from bndiag.formats.dumps.writing import Recording
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import Model, batch_norms
from bndiag.numerics.formats import Array
from bndiag.options.settings import Settings
from bndiag.runtimes.program import Program, Value, is_float
from bndiag.runtimes.runtime import runtime_for
from bndiag.support.wording import UniqueNames

SELECTIONS = ("all", "batch-norms", "outputs")


def check_selection(selection: str) -> None:
    if selection not in SELECTIONS:
        raise BndiagError(f"unknown selection {selection!r}; --tensors can be {', '.join(SELECTIONS)}")


def joined_batches(parts: Mapping[str, list[Array]]) -> dict[str, Array]:
    try:
        return {key: np.concatenate(each) if len(each) > 1 else each[0] for key, each in parts.items()}
    except ValueError:
        raise BndiagError("the samples differ in size, so they do not fit one dump; dump each on its own") from None


def record(model: Model, inputs: object, selection: str, settings: Settings) -> Recording:
    check_selection(selection)
    started, settings = start_model(model, inputs, settings)
    parts: dict[str, list[Array]] = defaultdict(list)
    uneven: dict[str, list[Array]] = defaultdict(list)
    notes = dict.fromkeys(started.assumptions)
    for batch in followed_batches(started):
        settings.progress("samples", batch.first, batch.total)
        program = batch.program
        given = program.named_inputs
        unique = UniqueNames([*given, METADATA_KEY])
        saved = {value for value in _selected(program, selection) if is_float(batch.actual.get(value))}
        saved |= {value for value in program.outputs.values() if isinstance(batch.actual.get(value), Tensor)}
        names = {unique.claim(key): value for key, value in program.tensor_names(saved).items()}
        values = {**batch.actual, **_deployed_outputs(program, notes)}
        tensors = given | {key: values[value] for key, value in names.items()}
        keys = {value: key for key, value in names.items()}
        outputs = [keys.get(value, label) for label, value in program.outputs.items()]
        size = len(first) if (first := next(iter(given.values()))).ndim > 1 else None
        for key, tensor in tensors.items():
            array = to_array(tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor)
            if array.ndim and len(array) == size:
                parts[key].append(array[: batch.samples])
            elif key in given or batch.samples == batch.total:
                parts[key] = [array]
            elif key in outputs and array.ndim and batch.samples == size:
                uneven[key].append(array)
    # Detections follow each other. An output that is the same for every batch belongs to no sample.
    parts |= {key: rows for key, rows in uneven.items() if any(not np.array_equal(row, rows[0]) for row in rows)}
    arrays = joined_batches(parts)
    target = started.runner.target
    run = {"backend": target.backend, "device": runtime_for(target).place(), "precision": target.precision}
    return Recording(
        arrays, list(given), outputs, run | {"inputs": started.feed.description, "assumptions": tuple(notes)}
    )


def _deployed_outputs(program: Program, notes: dict[str, None]) -> dict[str, Value]:
    """A run step by step would hide a faulty fusion."""
    outputs = list(program.outputs.values())
    try:
        return {name: each for name, each in program.deployed(outputs).items() if name in outputs}
    except CannotRun as error:
        notes[f"the outputs are those of a run step by step, since it does not run as deployed ({error})"] = None
        return {}


def _selected(program: Program, selection: str) -> list[str]:
    if selection == "all":
        return [name for step in program.steps for name in step.outputs]
    stored = {each.id for each in batch_norms(program.layers)}
    around_layers = [name for site in program.sites if site.layer in stored for name in (site.input, site.output)]
    return [*program.outputs.values(), *(around_layers if selection == "batch-norms" else ())]
