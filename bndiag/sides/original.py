"""A Keras model, a SavedModel or a TFLite file as the other side. Its own library runs it."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from bndiag.cases.batches import Batch
from bndiag.cases.given import fixed_batch
from bndiag.formats import load_model
from bndiag.formats.dumps.dump import Dump
from bndiag.formats.originals.dump_script import Activations, is_keras_model
from bndiag.formats.originals.files import OriginalFile, library_for
from bndiag.formats.originals.live import LiveKeras
from bndiag.formats.originals.original import NotRunnable, Original
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import InputSpec, Model
from bndiag.numerics.formats import Array
from bndiag.options.settings import INT8, Settings
from bndiag.sides.model import ModelSide
from bndiag.sides.original_inputs import check_types, narrowed_inputs, route_inputs
from bndiag.sides.side import Role, Side, Tensors


def read(source: object, role: Role, model: Model, settings: Settings) -> Side | None:
    if is_keras_model(source):
        live = LiveKeras(source)
        return OriginalSide(live.label, live, live.weights(), model, settings)
    if not (library := library_for(source)):
        return None
    path = Path(source)  # type: ignore[arg-type]
    if library != "keras":
        return OriginalSide(str(path), OriginalFile(path, library, settings.trust), None, model, settings)
    weights = load_model(path, settings)  # This refuses a damaged file before Keras sees it.
    if model.source is None:
        return ModelSide(weights, Settings())
    try:
        original = OriginalFile(path, library, settings.trust, settings.ref_factory if role == "reference" else None)
    except NotRunnable as error:
        return ModelSide(weights, Settings(), error)
    return OriginalSide(str(path), original, weights, model, settings)


class OriginalSide(Side):
    """`weights` has its batch norms and filters, where they can be read."""

    is_original = True

    def __init__(self, path: str, original: Original, weights: Model | None, model: Model, settings: Settings) -> None:
        super().__init__(Dump(path, [{}]))
        self._original, self._model, self._settings = original, model, settings
        self.description, self.model = original.description, weights
        self._names = {spec.name for spec in self.description.inputs}
        self.assumptions = dict.fromkeys([f"{path} ran on {self.description.runtime}", *self.description.assumptions])

    def is_quantized(self, model: Model) -> bool:
        return self.description.precision == INT8

    def names(self) -> Collection[str]:
        return self._names

    def narrowed_inputs(self) -> list[tuple[InputSpec, ...]]:
        return narrowed_inputs(self._model.inputs, self.description.inputs)

    def tensors(self, batch: Batch) -> Tensors:
        program = batch.program
        names = list(program.named_inputs)
        routing = route_inputs(program, names, self.description.inputs, self._settings.pairs, self.dump.path)
        self.assumptions |= dict.fromkeys(routing.assumptions)
        inputs = routing.apply([to_array(each) for each in program.inputs.values()])
        check_types(inputs, self.description.inputs, self.dump.path)
        found = self._run(inputs, program.batch_size)
        self._names.update(found.inner, found.outputs)
        self.dump = replace(self.dump, ordered_outputs=found.ordered)
        shows_its_layout = any(each.ndim > 2 for each in inputs)
        any_layout = any(each.is_transposed for each in routing.routes) or not shows_its_layout
        return Tensors(found.inner | found.outputs, any_layout, list(found.outputs))

    def _run(self, inputs: Sequence[Array], samples: int) -> Activations:
        """In several runs, if it takes a fixed number of samples."""
        size = fixed_batch(self.description.inputs) if self.description.inputs else None
        if size in (None, samples):
            return self._original.run(inputs)
        runs = []
        for first in range(0, samples, size):
            rows = np.arange(first, first + size) % samples
            runs.append(self._original.run([each[rows] if each.shape[:1] == (samples,) else each for each in inputs]))

        def joined(parts: Sequence[Array]) -> Array:
            whole = np.concatenate([np.atleast_1d(each) for each in parts])
            return whole[: len(whole) * samples // (size * len(runs))]

        inner = {name: joined([each.inner[name] for each in runs]) for name in runs[0].inner}
        outputs = {name: joined([each.outputs[name] for each in runs]) for name in runs[0].outputs}
        return replace(runs[0], inner=inner, outputs=outputs)
