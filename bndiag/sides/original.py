"""A Keras model, a SavedModel or a TFLite file as the other side. Its own library runs it."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from bndiag.cases.batches import Batch
from bndiag.cases.given import fixed_batch
from bndiag.explain.narrow_files import without_their_rounding
from bndiag.explain.outcome import Outcome
from bndiag.explain.search.explanation import Explanation
from bndiag.explain.search.noise import Precisions
from bndiag.formats import load_model
from bndiag.formats.dumps.dump import Dump
from bndiag.formats.originals.dump_script import Activations, is_keras_model
from bndiag.formats.originals.files import OriginalFile, library_for
from bndiag.formats.originals.live import LiveKeras
from bndiag.formats.originals.original import NotRunnable, Original
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import InputSpec, Layer, Model
from bndiag.numerics.formats import FORMATS, FP32, Array
from bndiag.options.settings import INT8, Settings
from bndiag.sides.model import ModelReference, differences_in_parameters
from bndiag.sides.original_inputs import Routing, check_types, narrowed_inputs, route_inputs
from bndiag.sides.side import Reference, Tensors
from bndiag.unfolding.source import with_original


def read(source: object, model: Model, settings: Settings) -> Reference | None:
    if is_keras_model(source):
        live = LiveKeras(source)
        return OriginalReference(live.label, live, live.weights(), model, settings)
    if not (library := library_for(source)):
        return None
    path = Path(source)  # type: ignore[arg-type]
    if library != "keras":
        return OriginalReference(str(path), OriginalFile(path, library, settings.trust), None, model, settings)
    weights = load_model(path, settings)  # also refuses a damaged file before Keras sees it
    if model.source is None:
        return ModelReference(weights, model, settings)
    try:
        original = OriginalFile(path, library, settings.trust, settings.ref_factory)
    except NotRunnable as error:
        return ModelReference(weights, model, settings, error)
    return OriginalReference(str(path), original, weights, model, settings)


class OriginalReference(Reference):
    """`weights` has its batch norms and filters, where they can be read."""

    is_original = True

    def __init__(self, path: str, original: Original, weights: Model | None, model: Model, settings: Settings) -> None:
        super().__init__(Dump(path, [{}]))
        self._original, self._weights, self._model, self._settings = original, weights, model, settings
        self._description, self.model = original.description, weights
        self._routing: Routing | None = None
        self._names = {each.name for each in self._description.inputs}

    def is_quantized(self, model: Model) -> bool:
        return self._description.precision == INT8

    def names(self) -> Collection[str]:
        return self._names

    def narrowed_inputs(self) -> list[tuple[InputSpec, ...]]:
        return narrowed_inputs(self._model.inputs, self._description.inputs)

    def precisions(self) -> Precisions:
        computed = FORMATS.get(self._description.precision, FP32)
        stored = FORMATS.get(self._description.weights or "", self._model.stored_format)
        formats = (computed,) if computed.fraction_bits < FP32.fraction_bits else ()
        weights = stored if stored.fraction_bits < FP32.fraction_bits else None
        return Precisions(formats, weights, casts=self._settings.float_precision is None)

    def unfolded(self, model: Model) -> Model:
        return with_original(model, self._weights) if self._weights else model

    def known_differences(self, layers: Sequence[Layer]) -> list[Explanation]:
        return differences_in_parameters(layers, self._weights.layers, self._model) if self._weights else []

    def tensors(self, batch: Batch) -> Tensors:
        program = batch.program
        names = list(program.named_inputs)
        self._routing = route_inputs(program, names, self._description.inputs, self._settings.pairs, self.dump.path)
        inputs = self._routing.apply([to_array(each) for each in program.inputs.values()])
        check_types(inputs, self._description.inputs, self.dump.path)
        found = self._run(inputs, program.batch_size)
        self._names.update(found.inner, found.outputs)
        self.dump = replace(self.dump, ordered_outputs=found.ordered)
        shows_its_layout = any(each.ndim > 2 for each in inputs)
        any_layout = any(each.is_transposed for each in self._routing.routes) or not shows_its_layout
        return Tensors(found.inner | found.outputs, None, any_layout, list(found.outputs))

    def _run(self, inputs: Sequence[Array], samples: int) -> Activations:
        """In several runs, if it takes a fixed number of samples."""
        size = fixed_batch(self._description.inputs) if self._description.inputs else None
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

    def completed(self, outcome: Outcome) -> Outcome:
        """It gives every layer unasked, so one that the model has folded away or lacks is no gap in the check."""
        notes = [f"{self.dump.path} ran on {self._description.runtime}", *self._description.assumptions]
        notes += self._routing.assumptions if self._routing else ()
        skipped = [each for each in outcome.skipped if each.kind != "unmatched"]
        outcome = replace(outcome, assumptions=[*outcome.assumptions, *notes], skipped=skipped)
        return without_their_rounding(outcome, self._description)
