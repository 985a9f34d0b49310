"""Another model as the reference: a file, or a live module."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from bndiag.cases.batches import Batch, batches, start_model
from bndiag.cases.given import fixed_batch
from bndiag.cases.starting import Started
from bndiag.errors import CannotRun, describe, wants_traceback
from bndiag.exact.replay import Replay
from bndiag.exact.rounding import narrowest
from bndiag.explain.causes.step import written
from bndiag.explain.narrow_files import without_quantization
from bndiag.explain.outcome import Outcome
from bndiag.explain.search.explanation import Explanation
from bndiag.explain.search.node_differences import NodeDifferences
from bndiag.explain.search.noise import Precisions
from bndiag.explain.search.problem import Problem
from bndiag.explain.weights import departures
from bndiag.explain.weights.comparison import compare_weights
from bndiag.explain.weights.layer_pairs import explain_pairs, pair_layers
from bndiag.explain.weights.other_weights import weights_format
from bndiag.formats import is_model_file, load_model
from bndiag.formats.dumps.dump import Dump
from bndiag.formats.originals.original import NotRunnable
from bndiag.formats.pytorch.weights import is_averaged, is_module, to_array
from bndiag.graph.model import Layer, Model
from bndiag.measures.metric import distance
from bndiag.numerics.formats import Array, is_float
from bndiag.options.settings import Settings
from bndiag.records import Skipped
from bndiag.runtimes.arrays import arrays_of
from bndiag.runtimes.program import Value
from bndiag.runtimes.targets import close_runner
from bndiag.sides.identical import IdenticalReference
from bndiag.sides.model_inputs import Binding, bind_inputs
from bndiag.sides.side import Reference, Tensors
from bndiag.support.memory import release_memory
from bndiag.unfolding.source import with_original

if TYPE_CHECKING:
    from bndiag.formats.onnx.likeness import Likeness

MANY_NODES = 150
_FEW_WEIGHTS, _SAME_OUTPUTS = 2, 1e-6
"""Where more weights differ, or the outputs agree, other weights may make up for them. Then values must pair."""


def read(source: object, model: Model, settings: Settings) -> Reference | None:
    if not (is_module(source) or (isinstance(source, str | os.PathLike) and is_model_file(Path(source)))):
        return None
    other = load_model(source, _for_the_reference(model, settings))
    if other.source is None and not any(is_averaged(each.id) for each in model.layers):
        other = _without_averages(other)
    alike = _likeness(model, other)
    if alike and alike.is_identical and _runs_as_a_reference(model, settings):
        return IdenticalReference(other)
    return ModelReference(other, model, settings, alike=alike)


def _likeness(model: Model, other: Model) -> "Likeness | None":
    """For models that are large enough to repay a short cut."""
    if (model.framework, other.framework) != ("onnx", "onnx") or model.is_quantized:
        return None
    from bndiag.formats.onnx.likeness import likeness  # imports onnx

    return likeness(model.source, other.source) if len(model.source.proto.graph.node) >= MANY_NODES else None


def _runs_as_a_reference(model: Model, settings: Settings) -> bool:
    """And nothing asks for an inner tensor."""
    usual = Settings()
    options = ("precision", "backend", "provider", "layout", "layer")
    is_plain = all(getattr(settings, each) == getattr(usual, each) for each in options)
    return is_plain and not (settings.outputs or settings.pairs or model.origin.source)


def _for_the_reference(model: Model, settings: Settings) -> Settings:
    """--factory and --weights describe the model if that is a PyTorch file. Else they can only mean the reference."""
    taken = model.framework == "pytorch" and os.path.isfile(model.path)  # noqa: PTH113
    factory, weights = (None, None) if taken else (settings.factory, settings.weights)
    return replace(settings, factory=settings.ref_factory or factory, weights=settings.ref_weights or weights)


def _without_averages(other: Model) -> Model:
    """A checkpoint that holds the net twice stands for the one that was trained."""
    layers = tuple(each for each in other.layers if not is_averaged(each.id))
    if len(layers) in (0, len(other.layers)):
        return other
    return replace(
        other,
        layers=layers,
        weights=lambda: (each for each in other.weights() if not is_averaged(each[0])),
        skipped=(*other.skipped, Skipped("the averaged copy", "choose its prefix with --ref-weights", "other-weights")),
    )


def differences_in_parameters(layers: Sequence[Layer], others: Sequence[Layer], model: Model) -> list[Explanation]:
    """One without a known cause may be harmless, such as a bias moved into the mean. There the tensors decide.

    Unless --source has shown the model's folded layers, these `others` have.
    """
    pairs = pair_layers([each for each in layers if each.site or not each.fold], others, {})
    certain = [each for each in pairs if each.record.matched_by == "value"]
    own = [each for each in certain if not each.own.fold or (model.origin.source and not each.own.departure)]
    found = [each for each in explain_pairs(own) if each.source or each.cause == "clamped"]
    return found if model.origin.source else [*found, *departures.explanations_of(layers, named=True)]


class ModelReference(Reference):
    """It runs as it is stored, on the model's device."""

    not_runnable: NotRunnable | None

    def __init__(
        self,
        reference: Model,
        model: Model,
        settings: Settings,
        not_runnable: NotRunnable | None = None,
        alike: "Likeness | None" = None,
    ) -> None:
        super().__init__(Dump(reference.path, [{}]))
        self.not_runnable, self.model = not_runnable, reference
        self.gives_outputs = reference.source is not None
        self._reference, self._model, self._settings = reference, model, settings
        self.batch_size = fixed_batch(reference.inputs) if reference.inputs else None
        self._layers: Sequence[Layer] = ()
        self._own_drift, self._is_fake_quantized = 0.0, False
        self._alike, self._values = alike, dict[str, str]()
        self._nodes: NodeDifferences | None = None
        self._assumptions: dict[str, None] = {}

    def spare_inner_tensors(self) -> None:
        self.has_inner_tensors = False

    def is_quantized(self, model: Model) -> bool:
        return self._reference.is_quantized

    def unfolded(self, model: Model) -> Model:
        self._model = with_original(model, self._reference)
        return self._model

    def compared_by_weights(self, inputs: object) -> Outcome | None:
        if self._model.source is not None and self._reference.source is not None:
            return None
        reason = self.not_runnable.reason if self.not_runnable else None
        return compare_weights(self._model, self._reference, inputs, self._settings, reason)

    def precisions(self) -> Precisions:
        formats = {weights_format(self._model), weights_format(self._reference)}
        return Precisions((), narrowest(*formats) if len(formats) > 1 else None)

    def known_differences(self, layers: Sequence[Layer]) -> list[Explanation]:
        return differences_in_parameters(layers, self._layers, self._model)

    def completed(self, outcome: Outcome) -> Outcome:
        choices = (each.what for each in self._reference.skipped if each.kind == "other-weights")
        notes = [f"the reference is read without {each}; see --ref-weights" for each in choices]
        assumptions = [*outcome.assumptions, *self._assumptions, *notes]
        self._nodes = None  # It holds a whole run.
        if self._reference.is_quantized or self._is_fake_quantized:
            return without_quantization(replace(outcome, assumptions=assumptions), self.dump.path)
        return replace(outcome, reference_drift=self._own_drift, assumptions=assumptions)

    def tensors(self, batch: Batch) -> Tensors:
        """The outputs as deployed; and the exact run, so that its runtime's errors stay out of the causes."""
        started, binding = self._started(batch)
        is_last = batch.first + batch.samples == batch.total
        exact_parts, deployed_parts = _Parts(), _Parts()
        for each in batches(started):
            binding.check_read(each.program)
            if batch.samples == batch.total and each.samples == each.total:
                started.runner.rest()
            deployed_parts.add(arrays_of(each.program.outputs, [each.actual, self._deployed(each)]), each)
            exact_parts.add(self._exact(each), each)
            labels = list(each.program.outputs)
            self._layers = self._layers or each.program.layers
            self._is_fake_quantized = bool(each.program.fake_quantized)
            shapes = {tuple(tensor.shape[1:]) for tensor in each.program.inputs.values()}
        del started, each
        if is_last:
            close_runner(self._reference)
            release_memory()
        exact, deployed = exact_parts.joined(), deployed_parts.joined()
        for key, output in deployed.items():
            if key in exact and exact[key].shape == output.shape and is_float(output):
                self._own_drift = max(self._own_drift, distance(output, exact[key]))
        any_layout = shapes != {tuple(each.shape[1:]) for each in batch.program.inputs.values()}
        return Tensors(exact, deployed, any_layout, labels, self._counterparts(batch, exact, deployed))

    def _counterparts(
        self, batch: Batch, exact: Mapping[str, Array], deployed: Mapping[str, Array]
    ) -> dict[str, str] | None:
        alike = self._alike
        if alike is None or alike.weights > (_FEW_WEIGHTS if alike.keeps_names else 0):
            return None
        found = {key: alike.values[self._values[key]] for key in exact}
        if any(getattr(batch.actual.get(value), "shape", None) != exact[key].shape for key, value in found.items()):
            return None
        own = arrays_of({key: found[key] for key in deployed if key in found}, [batch.actual])
        agree = all(distance(own[key], exact[key]) <= _SAME_OUTPUTS for key in own)
        return None if agree and (alike.weights or alike.details) else found

    def _started(self, batch: Batch) -> tuple[Started, Binding]:
        """On the inputs of this run of the model."""
        binding, size = bind_inputs(batch, self._reference, self._settings.pairs), batch.program.batch_size
        self._assumptions |= dict.fromkeys(binding.assumptions)
        own = Settings(device=self._settings.device, seed=self._settings.seed, batch_size=size)
        return start_model(binding.reference, binding.inputs, own)[0], binding

    def plain_differences(self, problem: Problem) -> list[Explanation]:
        """It runs once more for these, since it was closed to save memory."""
        if self._nodes is None:
            replay = problem.segment.replay
            batch = next(batches(self._started(Batch(replay.program, replay.actual, 0, 1, 1))[0]))
            if batch.program.opaque:
                return []
            self._nodes = NodeDifferences(batch)
        return self._nodes.explain(problem)

    def _exact(self, batch: Batch) -> Mapping[str, Array]:
        """Only the causes need it, so the verdict does without if it fails."""
        try:
            return self._inner_tensors(batch) if self.has_inner_tensors and not batch.program.opaque else {}
        except Exception as error:
            if wants_traceback(error):
                raise
            self._assumptions[f"only the reference's outputs are compared ({describe(error)})"] = None
            return {}

    def _inner_tensors(self, batch: Batch) -> dict[str, Array]:
        """Every step's exact result, in float32, under the name of its layer, step or output."""
        found: dict[str, Tensor] = {}
        replay = Replay(batch.program, batch.actual, lambda name, value: found.update({name: value.float()}))
        names, functions = batch.program.tensor_names(replay.shapes), written.by_result(replay)
        self._values = names
        self.activations = {key: functions[value].activation for key, value in names.items() if value in functions}
        return {key: to_array(found[value]) for key, value in names.items()}

    def _deployed(self, batch: Batch) -> Mapping[str, Value]:
        try:
            return batch.program.deployed(list(batch.program.outputs.values()))
        except CannotRun as error:
            self._assumptions[f"the reference ran step by step, since it does not run as deployed ({error})"] = None
            return {}


class _Parts:
    """Arrays from a reference that takes fewer samples at a time than the model."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Array]] = defaultdict(list)

    def add(self, arrays: Mapping[str, Array], batch: Batch) -> None:
        size = batch.program.batch_size
        for name, array in arrays.items():
            if batch.samples < size and size in array.shape:  # without the repeats that fill its batch
                array = array.take(range(batch.samples), axis=array.shape.index(size))
            elif batch.samples < size and array.ndim and len(array) % size == 0:
                array = array[: len(array) // size * batch.samples]
            self._parts[name].append(array)

    def joined(self) -> dict[str, Array]:
        return {
            name: each[0] if len(each) == 1 else np.concatenate([np.atleast_1d(part) for part in each])
            for name, each in self._parts.items()
        }
