"""Recording a model's inputs and activations for a later comparison."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from bndiag.cases.batches import BATCH_ELEMENTS, followed_batches, start_model
from bndiag.cases.candidates import candidate_feeds
from bndiag.errors import BndiagError, CannotRun
from bndiag.formats.dumps.dump import METADATA_KEY
from bndiag.formats.dumps.writing import Recording
from bndiag.formats.originals.files import load_original, preparing
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import Model, batch_norms
from bndiag.job import Inputs
from bndiag.numerics.formats import Array
from bndiag.options.settings import Settings
from bndiag.runtimes.program import Program, Value, is_float
from bndiag.runtimes.runtime import runtime_for
from bndiag.support.wording import UniqueNames, some

SELECTIONS = ("all", "batch-norms", "outputs")


def check_selection(selection: str) -> None:
    if selection not in SELECTIONS:
        raise BndiagError(f"unknown selection {selection!r}; --tensors can be {', '.join(SELECTIONS)}")


def joined_batches(parts: Mapping[str, list[Array]]) -> dict[str, Array]:
    try:
        return {key: np.concatenate(rows) if len(rows) > 1 else rows[0] for key, rows in parts.items()}
    except ValueError:
        raise BndiagError("the samples differ in size, so they do not fit one dump; dump each on its own") from None


def record(model: Model, inputs: Inputs, selection: str, settings: Settings) -> Recording:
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
        return {name: value for name, value in program.deployed(outputs).items() if name in outputs}
    except CannotRun as error:
        notes[f"the outputs are those of a run step by step, since it does not run as deployed ({error})"] = None
        return {}


def _selected(program: Program, selection: str) -> list[str]:
    if selection == "all":
        return [name for step in program.steps for name in step.outputs]
    stored = {layer.id for layer in batch_norms(program.layers)}
    around_layers = [name for site in program.sites if site.layer in stored for name in (site.input, site.output)]
    return [*program.outputs.values(), *(around_layers if selection == "batch-norms" else ())]


def record_original(path: Path, library: str, inputs: Inputs, selection: str, settings: Settings) -> Recording:
    check_selection(selection)
    with preparing(path):
        model = load_original(path, library, settings)
        original, description = model.source, model.source.description
        feed = candidate_feeds(model, inputs, settings)[0]
        if feed.left_out:
            raise BndiagError(f"no input is given for {some(feed.left_out)}; pass it with --input")
        parts: dict[str, list[Array]] = defaultdict(list)
        done = 0
        for given, samples in feed.batches(BATCH_ELEMENTS):
            settings.progress("samples", done, feed.samples)
            found = original.run(list(given.values()))
            if len(given) == 1:  # under the name that is taken for an input whatever the port calls its own
                given = {"input": next(iter(given.values()))}
            chosen = {"all": found.inner, "batch-norms": found.around_norms, "outputs": ()}[selection]
            unique = UniqueNames([*given, METADATA_KEY])
            outputs = {unique.claim(name): array for name, array in found.outputs.items()}
            inner = {unique.claim(name): array for name, array in found.inner.items() if name in chosen}
            size = next(iter(given.values())).shape[:1]
            for name, array in (given | inner | outputs).items():
                is_padded = feed.source == "given" and array.ndim > 0 and array.shape[:1] == size
                parts[name].append(array[:samples] if is_padded else array)
            done += samples
    run = {
        "backend": description.runtime,
        "device": "cpu",
        "precision": description.weights or description.precision,
        "inputs": feed.description,
        "assumptions": (*description.assumptions, *feed.assumptions),
    }
    return Recording(joined_batches(parts), list(given), list(outputs), run, found.ordered)
