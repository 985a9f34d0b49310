"""Another model as a side: a file or a live module, which gets the very inputs that the model got."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
import torch

from bndiag.cases.batches import Batch, batches, start_model
from bndiag.cases.candidates import candidate_feeds, fixed_batch
from bndiag.cases.feed import InputArrays
from bndiag.cases.starting import Started
from bndiag.cases.state import is_cache
from bndiag.errors import BndiagError, CannotLoad, CannotRun, OtherSideRefuses, not_deployable
from bndiag.formats import is_model_file, load_model
from bndiag.formats.dumps.dump import Dump
from bndiag.formats.hugging_face.pretrained import Pretrained
from bndiag.formats.originals.original import NotRunnable
from bndiag.formats.pytorch.module import VARIADIC, forward_signature, load_module
from bndiag.formats.pytorch.weights import is_averaged, is_module, to_array
from bndiag.graph.model import InputSpec, Model
from bndiag.job import Inputs, ModelSource, SideSource
from bndiag.numerics.formats import Array
from bndiag.options.settings import Settings
from bndiag.records import Skipped
from bndiag.runtimes.program import Program, Runner, Value, arrays_of, cast_floats
from bndiag.runtimes.targets import close_runner
from bndiag.sides.side import Role, Side, Tensors, joined
from bndiag.support.wording import some


@dataclass(frozen=True)
class Binding:
    """The `reference` as it takes these `inputs`. Those that are `unnamed` go into its *args or **kwargs."""

    reference: Model
    inputs: Inputs
    unnamed: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()

    def check_read(self, program: Program) -> None:
        """A `forward` can swallow a keyword that it does not know. `program` is the reference's."""
        read = {name for step in program.steps for name in step.inputs}
        for value, name in program.input_names.items():
            if name in self.unnamed and value not in read:
                raise _not_taken(self.reference, [name])


def bind_inputs(batch: Batch, reference: Model, imposed: Mapping[str, str]) -> Binding:
    """By the user's choice, by name, and else by position. Raises `BndiagError` if one side would lack an input."""
    call, is_module = batch.program.call, reference.inputs and reference.inputs[0].guessed
    if is_module and call and not call.is_flat:
        if not call.fits(reference):
            raise BndiagError(f"{reference.path} does not take the model's arguments; wrap it in a module that does")
        floats = getattr(torch, reference.stored_format.dtype)
        return Binding(reference, call.map(lambda tensor: cast_floats(tensor, floats)))
    known = {spec.name for spec in (*reference.inputs, *reference.optional_inputs)}
    renamed = {own: theirs for theirs, own in imposed.items() if theirs in known}
    arrays = {renamed.get(name, name): to_array(x) for name, x in batch.program.named_inputs.items()}
    arrays, notes = _with_scalars_settled(arrays, reference)
    by_keyword = [name for name in arrays if reference.is_pretrained and is_cache(name)]
    specs = reference.inputs_for([name for name in arrays if name not in by_keyword], by_position=True)
    free = [spec.name for spec in specs if spec.name not in arrays]
    others = [name for name in arrays if name not in known]
    if lacking := free[len(others) :] or sorted(known.intersection(batch.unused) - {spec.name for spec in specs}):
        raise BndiagError(
            f"{reference.path} takes {some(lacking)}, which the model does not get; give both sides the same inputs"
        )
    unnamed, parameters = others[len(free) :], forward_signature(reference.source).parameters if is_module else {}
    if unnamed and not any(parameter.kind in VARIADIC for parameter in parameters.values()):
        raise _not_taken(reference, unnamed)
    pairs = dict(zip(others, free, strict=False))
    if is_module:
        specs += tuple(InputSpec(name, reference.stored_format.dtype, None, guessed=True) for name in unnamed)
        reference = replace(reference, inputs=specs, optional_inputs=())
        arrays = {pairs.get(name, name): array for name, array in arrays.items()}
        if pairs and len(known) > 1:
            listed = some(f"{theirs}={own}" for own, theirs in pairs.items())
            notes.append(f"the inputs of {reference.path} are paired by order ({listed}); change that with --map")
    else:  # Its declared shapes can tell the others apart.
        arrays = {f"input {others.index(key)}" if key in others else key: array for key, array in arrays.items()}
    return Binding(reference, InputArrays("the model's inputs", [arrays]), tuple(unnamed), tuple(notes))


def _with_scalars_settled(arrays: Mapping[str, Array], reference: Model) -> tuple[dict[str, Array], list[str]]:
    """A scalar that only chooses a branch is dropped for a part that is that branch, and added for a whole."""
    chosen = reference.stands_for or {}
    kept = {name: x for name, x in arrays.items() if name not in chosen or (x != chosen[name]).any()}
    lacking = [spec for spec in reference.inputs if spec.name not in kept and len(kept) < len(reference.inputs)]
    added = {
        spec.name: np.array(spec.usual, spec.dtype) for spec in lacking if spec.usual is not None and spec.shape == ()
    }
    return kept | added, [f"{reference.path} gets {name}={x}, the value that it expects" for name, x in added.items()]


def _not_taken(reference: Model, names: list[str]) -> BndiagError:
    takes = some(
        dict.fromkeys(spec.name for spec in (*reference.inputs, *reference.optional_inputs) if spec.name not in names)
    )
    return BndiagError(
        f"the model gets {some(names)}, which {reference.path} does not take (it takes {takes}); "
        "give both sides the same inputs, or pair them with --map"
    )


def read(source: SideSource, role: Role, model: Model, settings: Settings) -> Side | None:
    own = settings.of_side(role, model.framework == "pytorch" and (model.is_pretrained or os.path.isfile(model.path)))  # noqa: PTH113
    if pretrained := Pretrained.of(source, settings.trust):
        from bndiag.formats.hugging_face.loading import load_pretrained

        outputs = [output.name for output in model.source.proto.graph.output] if model.framework == "onnx" else []
        inputs = [spec.name for spec in model.inputs if model.framework == "onnx"]
        return ModelSide(load_pretrained(pretrained, own, inputs, outputs), own, role=role)
    if not (is_module(source) or (isinstance(source, str | os.PathLike) and is_model_file(Path(source)))):
        return None
    other = exported_part(load_model(cast(ModelSource, source), own), model, own)
    if other.source is None and not any(is_averaged(layer.id) for layer in model.layers):
        other = _without_averages(other)
    if (model.framework, other.framework) != ("onnx", "onnx") or model.is_quantized:
        return ModelSide(other, own, role=role)
    from bndiag.formats.onnx.likeness import are_identical  # imports onnx

    asks_for_more = settings.static or settings.outputs or settings.pairs or settings.layer or model.origin.source
    may_skip = role == "reference" and own.runs_as(settings) and not asks_for_more
    return (
        IdenticalSide(other)
        if may_skip and are_identical(model.source, other.source)
        else ModelSide(other, own, role=role)
    )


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
    """`settings` are its own. `not_runnable` says why only its weights are read, if it is an original."""

    model: Model
    can_vary = True

    def __init__(
        self,
        model: Model,
        settings: Settings,
        not_runnable: NotRunnable | None = None,
        role: Role = "reference",
    ) -> None:
        super().__init__(Dump(model.path, [{}]))
        self._role = role
        self.model, self.not_runnable, self._settings = model, not_runnable, settings
        self.batch_size = fixed_batch(model.inputs) if model.inputs else None
        self.asked_precision = settings.precision
        self._runner: Runner | None = None
        self.assumptions |= dict.fromkeys(
            model.assumptions if model.is_pretrained or model.stands_for is not None else ()
        )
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
        try:
            started = start_model(binding.reference, binding.inputs, settings)[0]
        except BndiagError as error:
            if isinstance(error.__cause__, CannotRun) and not isinstance(error.__cause__, CannotLoad):
                raise OtherSideRefuses(str(error)) from error
            raise
        notes = started.runner.target.assumptions if settings.precision else ()
        self.assumptions |= dict.fromkeys([*binding.assumptions, *(f"for {self.dump.path}, {note}" for note in notes)])
        return started, binding

    def tensors(self, batch: Batch) -> Tensors:
        (started, binding), parts = self.start(batch), []
        self._runner = started.runner
        for run in batches(started):
            binding.check_read(run.program)
            if batch.samples == batch.total and run.samples == run.total:
                started.runner.rest()
            parts.append((run, arrays_of(run.program.outputs, [run.actual, self._deployed(run)])))
        if batch.first + batch.samples == batch.total:
            started.runner.rest()
            close_runner(self.model)
        own, theirs = ({tuple(x.shape[1:]) for x in side.program.inputs.values()} for side in (batch, run))
        runs = [run for run, _ in parts]
        return Tensors(joined(parts), own != theirs, list(run.program.outputs), run.program.unreadable, runs)

    def outputs_for(self, program: Program) -> Mapping[str, Array]:
        if self._runner is None or self.batch_size not in (None, program.batch_size):
            return super().outputs_for(program)
        binding = bind_inputs(Batch(program, {}, 0, 1, 1), self.model, self._settings.pairs)
        settings = replace(self._settings, batch_size=program.batch_size)
        *first, last = (
            next(feed.batches(1))[0] for feed in candidate_feeds(binding.reference, binding.inputs, settings)
        )
        for batch in first:
            with suppress(CannotRun):
                return self._runner.outputs_for(batch)
        return self._runner.outputs_for(last)

    def rest(self) -> None:
        if self._runner:
            self._runner.rest()
        self._runner = None

    def narrowed_inputs(self, own: Sequence[InputSpec]) -> list[tuple[InputSpec, ...]]:
        """With the sizes that it fixes and the numbers that it expects, for each input of the same name or place."""
        theirs, by_name = self.model.inputs, {spec.name: spec for spec in self.model.inputs}
        if self.model.stands_for is not None or (own and own[0].guessed and own[0].axes):
            return []  # A part has the sizes of its export.
        if not (self.model.is_pretrained or (own and len(own) == len(theirs) and not theirs[0].guessed)):
            return []
        found = []
        for place, spec in enumerate(own):
            other = by_name.get(spec.name, theirs[place] if len(own) == len(theirs) or not place else spec)
            if spec.guessed and other.shape:
                spec = replace(spec, shape=other.shape, dtype=other.dtype, tokens=other.tokens or spec.tokens)
            elif spec.shape and other.shape and len(spec.shape) == len(other.shape):
                sizes = list(zip(spec.shape, other.shape, strict=True))[1:]
                if all(None in pair or pair[0] == pair[1] for pair in sizes):
                    spec = replace(spec, shape=(spec.shape[0], *(mine or size for mine, size in sizes)))
            found.append(replace(spec, usual=spec.usual or other.usual))
        return [tuple(found), tuple(own)]

    def _deployed(self, run: Batch) -> Mapping[str, Value]:
        try:
            return run.program.deployed(list(run.program.outputs.values()))
        except CannotRun as error:
            if self._role == "actual":
                raise BndiagError(f"{self.dump.path} could not be compared: {not_deployable(error)}") from error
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


def exported_part(model: Model, export: Model, settings: Settings) -> Model:
    """The part of a module that an ONNX file was exported from, where the whole keeps its state to itself.

    It is the first child that takes as many tensors as the export and shares a name with it, or else the model itself.
    A scalar that the export only compares with a number, such as a sample rate, chooses among such parts.
    """
    if (model.framework, export.framework) != ("pytorch", "onnx") or model.source is None or model.is_pretrained:
        return model
    tensors = [spec for spec in export.inputs if spec.usual is None]
    scalars = {spec.name: spec.usual for spec in export.inputs if spec.usual is not None}
    parameters = forward_signature(model.source).parameters
    is_open = any(parameter.kind in VARIADIC for parameter in parameters.values())
    if is_open or len(parameters.keys() - scalars.keys()) >= len(tensors):
        return model
    for path, child in model.source.named_children():
        names = list(forward_signature(child).parameters) if hasattr(child, "forward") else []
        if len(names) == len(tensors) and any(spec.name in names and spec.name not in parameters for spec in tensors):
            specs = tuple(replace(spec, name=name, guessed=True) for name, spec in zip(names, tensors, strict=True))
            note = f"{model.path} does not take the inputs of {export.path}, so its part {path} runs"
            part = load_module(child, settings, model.path)
            return replace(part, inputs=specs, optional_inputs=(), assumptions=(note,), stands_for=scalars)
    return model
