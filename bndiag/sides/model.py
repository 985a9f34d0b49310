"""Another model as a side: a file, or a live module."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from bndiag.cases.batches import Batch, batches, start_model
from bndiag.cases.given import fixed_batch
from bndiag.cases.starting import Started
from bndiag.errors import CannotRun
from bndiag.formats import is_model_file, load_model
from bndiag.formats.dumps.dump import Dump
from bndiag.formats.originals.original import NotRunnable
from bndiag.formats.pytorch.weights import is_averaged, is_module
from bndiag.graph.model import Model
from bndiag.options.settings import Settings
from bndiag.records import Skipped
from bndiag.runtimes.arrays import arrays_of
from bndiag.runtimes.program import Value
from bndiag.runtimes.targets import close_runner
from bndiag.sides.model_inputs import Binding, bind_inputs
from bndiag.sides.side import Role, Side, Tensors, joined

if TYPE_CHECKING:
    from bndiag.formats.onnx.likeness import Likeness


def read(source: object, role: Role, model: Model, settings: Settings) -> Side | None:
    if not (is_module(source) or (isinstance(source, str | os.PathLike) and is_model_file(Path(source)))):
        return None
    own = settings.of_side(role, model.framework == "pytorch" and os.path.isfile(model.path))  # noqa: PTH113
    other = load_model(source, own)
    if other.source is None and not any(is_averaged(layer.id) for layer in model.layers):
        other = _without_averages(other)
    if (model.framework, other.framework) != ("onnx", "onnx") or model.is_quantized:
        return ModelSide(other, own)
    from bndiag.formats.onnx.likeness import likeness  # imports onnx

    alike = likeness(model.source, other.source)
    asks_for_more = settings.outputs or settings.pairs or settings.layer or model.origin.source
    if alike and alike.is_identical and role == "reference" and own.runs_as(settings) and not asks_for_more:
        return IdenticalSide(other)
    return ModelSide(other, own, likeness=alike)


def _without_averages(other: Model) -> Model:
    """A checkpoint that holds the net twice stands for the one that was trained."""
    layers = tuple(layer for layer in other.layers if not is_averaged(layer.id))
    if len(layers) in (0, len(other.layers)):
        return other
    return replace(
        other,
        layers=layers,
        weights=lambda: (weight for weight in other.weights() if not is_averaged(weight[0])),
        skipped=(*other.skipped, Skipped("the averaged copy", "choose its prefix with --ref-weights", "other-weights")),
    )


class ModelSide(Side):
    """`settings` are its own. `not_runnable` says why only its weights are read, if it is an original.

    It has a `likeness` if its graph pairs with the model's node for node.
    """

    model: Model

    def __init__(
        self,
        model: Model,
        settings: Settings,
        not_runnable: NotRunnable | None = None,
        likeness: "Likeness | None" = None,
    ) -> None:
        super().__init__(Dump(model.path, [{}]))
        self.model, self.not_runnable, self.likeness, self._settings = model, not_runnable, likeness, settings
        self.batch_size = fixed_batch(model.inputs) if model.inputs else None
        self.asked_precision = settings.precision
        for choice in (skipped.what for skipped in model.skipped if skipped.kind == "other-weights"):
            self.assumptions[f"the reference is read without {choice}; see --ref-weights"] = None

    @property
    def gives_outputs(self) -> bool:
        return self.model.source is not None

    def is_quantized(self, model: Model) -> bool:
        return self.model.is_quantized

    def start(self, batch: Batch) -> tuple[Started, Binding]:
        """On the inputs of this run of the model."""
        binding = bind_inputs(batch, self.model, self._settings.pairs)
        settings = replace(self._settings, batch_size=batch.program.batch_size)
        started = start_model(binding.reference, binding.inputs, settings)[0]
        notes = started.runner.target.assumptions if settings.precision else ()
        self.assumptions |= dict.fromkeys([*binding.assumptions, *(f"for {self.dump.path}, {note}" for note in notes)])
        return started, binding

    def tensors(self, batch: Batch) -> Tensors:
        (started, binding), parts = self.start(batch), []
        for run in batches(started):
            binding.check_read(run.program)
            if batch.samples == batch.total and run.samples == run.total:
                started.runner.rest()
            parts.append((run, arrays_of(run.program.outputs, [run.actual, self._deployed(run)])))
        if batch.first + batch.samples == batch.total:
            started.runner.rest()
            close_runner(self.model)
        own, theirs = ({tuple(x.shape[1:]) for x in each.program.inputs.values()} for each in (batch, run))
        runs = [run for run, _ in parts]
        return Tensors(joined(parts), own != theirs, list(run.program.outputs), run.program.unreadable, runs)

    def _deployed(self, run: Batch) -> Mapping[str, Value]:
        try:
            return run.program.deployed(list(run.program.outputs.values()))
        except CannotRun as error:
            self.assumptions[f"the reference ran step by step, since it does not run as deployed ({error})"] = None
            return {}


class IdenticalSide(Side):
    """It has the model's own graph and weights, and would run as the model does. So it has the model's outputs."""

    def __init__(self, model: Model) -> None:
        super().__init__(Dump(model.path, [{}]))
        self.model = model
        self.assumptions["the reference has the same graph and weights, so it was not run again"] = None

    def tensors(self, batch: Batch) -> Tensors:
        outputs, runs = batch.program.outputs, [batch.actual]
        with suppress(CannotRun):  # The verdict says so for the model.
            runs.append(batch.program.deployed(list(outputs.values())))
        return Tensors(arrays_of(outputs, runs), any_layout=False, outputs=list(outputs), runs=[])
