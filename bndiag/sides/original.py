"""A Keras model, a SavedModel or a TFLite file as the other side. Its own library runs it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, permutations
from pathlib import Path

import numpy as np

from bndiag.cases.batches import Batch
from bndiag.cases.candidates import fixed_batch
from bndiag.cases.fitting import plain_name
from bndiag.errors import BndiagError, OptionError
from bndiag.formats import load_model
from bndiag.formats.dumps.dump import Dump
from bndiag.formats.originals.dump_script import Activations, is_keras_model
from bndiag.formats.originals.files import OriginalFile, library_for
from bndiag.formats.originals.live import LiveKeras
from bndiag.formats.originals.original import NotRunnable, Original
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import InputSpec, Model
from bndiag.graph.steps import channels_to_end, channels_to_front
from bndiag.job import SideSource
from bndiag.numerics.formats import Array
from bndiag.options.settings import INT8, Settings
from bndiag.runtimes.program import Program
from bndiag.sides.model import ModelSide
from bndiag.sides.side import Role, Side, Tensors
from bndiag.support.wording import some, spell_shape

Shape = tuple[int | None, ...]
Axes = tuple[int, ...]
_MOST_ORDERS = 720
"""All orders of six inputs."""


@dataclass(frozen=True)
class Route:
    """The model's input at `place` goes to the original, with its axes in this order."""

    place: int
    axes: Axes

    @property
    def is_transposed(self) -> bool:
        return list(self.axes) != sorted(self.axes)


@dataclass(frozen=True)
class Routing:
    """A route for each input of the original."""

    routes: Sequence[Route]
    assumptions: Sequence[str]

    def apply(self, arrays: Sequence[Array]) -> list[Array]:
        return [np.asarray(arrays[route.place].transpose(route.axes), order="C") for route in self.routes]


def route_inputs(
    program: Program, names: Sequence[str], theirs: Sequence[InputSpec], imposed: Mapping[str, str], path: str
) -> Routing:
    """By the user's choice, by name, and else in the first order in which the shapes fit. `names` are the model's."""
    values, shapes = list(program.inputs), [tuple(tensor.shape) for tensor in program.inputs.values()]
    theirs = theirs or [InputSpec(name, "float32", None) for name in names]

    def route(place: int, spec: InputSpec) -> Route | None:
        layouts = _layouts(len(shapes[place]), _is_channel_first(program, values[place]))
        fitting = (axes for axes in layouts if _fits(_turned(shapes[place], axes), spec.shape))
        return next((Route(place, axes) for axes in fitting), None)

    options = []
    for order in _orders(names, theirs, imposed):
        routes = [found for place, spec in zip(order, theirs, strict=True) if (found := route(place, spec))]
        if len(routes) == len(theirs):
            options.append(routes)
    if not options:
        takes = some(f"{spec.name} {spell_shape(spec.shape or ())}" for spec in theirs)
        gets = some(f"{name} {spell_shape(shape)}" for name, shape in zip(names, shapes, strict=True))
        raise BndiagError(f"{path} takes {takes}, and the model gets {gets}; pass an --input that fits both")
    assumptions = []
    for option in options[0]:
        if option.is_transposed:
            turned = spell_shape(_turned(shapes[option.place], option.axes)[1:])
            assumptions.append(f"{path} gets {names[option.place]} transposed, each sample as {turned}")
    if len(options) > 1:
        pairs = some(f"{spec.name}={names[route.place]}" for route, spec in zip(options[0], theirs, strict=True))
        assumptions.append(f"the inputs of {path} are paired by order ({pairs}); change that with --map")
    return Routing(options[0], assumptions)


def check_types(arrays: Sequence[Array], theirs: Sequence[InputSpec], path: str) -> None:
    """A cast that changes the values would give the two sides different inputs."""
    for array, spec in zip(arrays, theirs, strict=False):
        with np.errstate(invalid="ignore"):
            if "float" not in spec.dtype and not np.array_equal(array.astype(spec.dtype), array):
                raise BndiagError(f"{path} takes {spec.name} as {spec.dtype}; pass an --input whose values fit that")


def narrowed_inputs(own: Sequence[InputSpec], theirs: Sequence[InputSpec]) -> list[tuple[InputSpec, ...]]:
    """The model's inputs with the sizes that the original fixes, for random values. The likeliest layout is first."""
    found = []
    for order in _orders([spec.name for spec in own], theirs, {}):
        counterparts = [theirs[order.index(place)] for place in range(len(own))]
        for channel_first in (True, False):
            specs = [_narrowed(spec, other, channel_first) for spec, other in zip(own, counterparts, strict=True)]
            if all(specs):
                found.append(tuple(filter(None, specs)))
        if found:
            break
    found.sort(key=lambda specs: not all(_fits(new.shape, old.shape) for new, old in zip(specs, own, strict=True)))
    return list(dict.fromkeys(found))


def _narrowed(spec: InputSpec, other: InputSpec, channel_first: bool) -> InputSpec | None:
    """None if the model declares a shape that this layout does not fit."""
    if not other.shape:
        return spec
    batch, *sample = other.shape
    shape = (batch, *sample[-1:], *sample[:-1]) if channel_first else other.shape
    if not _fits(shape, spec.shape) and not spec.guessed:
        return None
    if spec.shape and _fits(shape, spec.shape):
        shape = tuple(mine or size for mine, size in zip(spec.shape, shape, strict=True))
    takes_indices = spec.guessed and "int" in other.dtype and len(shape) < 4
    return replace(spec, shape=shape, dtype="int64" if takes_indices else spec.dtype)


def _orders(names: Sequence[str], theirs: Sequence[InputSpec], imposed: Mapping[str, str]) -> Iterator[list[int]]:
    """For each input of the original, the place of one of the model's."""
    if len(names) != len(theirs):
        return
    places = {plain_name(name): place for place, name in enumerate(names)}
    known = {}
    for spec in (spec for spec in theirs if imposed.get(spec.name)):
        if (place := places.pop(plain_name(imposed[spec.name]), None)) is None:
            raise OptionError("map", f"--map {spec.name}={imposed[spec.name]}: the model's inputs are {some(names)}")
        known[spec.name] = place
    for spec in (spec for spec in theirs if spec.name not in known and plain_name(spec.name) in places):
        known[spec.name] = places.pop(plain_name(spec.name))
    free = [place for place in range(len(names)) if place not in known.values()]
    for order in map(iter, islice(permutations(free), _MOST_ORDERS)):
        yield [known[spec.name] if spec.name in known else next(order) for spec in theirs]


def _layouts(rank: int, channel_first: bool) -> list[Axes]:
    """Originals are nearly always channel-last, which decides where the shapes do not."""
    same = tuple(range(rank))
    if rank < 3:
        return [same]
    to_last, to_first = channels_to_end(rank), channels_to_front(rank)
    return [to_last, same, to_first] if channel_first else [same, to_last, to_first]


def _turned(shape: Shape, axes: Axes) -> Shape:
    return tuple(shape[axis] for axis in axes)


def _fits(shape: Shape | None, wanted: Shape | None) -> bool:
    """Any number of samples will do."""
    if shape is None or wanted is None:
        return True
    sizes = zip(shape[1:], wanted[1:], strict=False)
    return len(shape) == len(wanted) and all(None in pair or pair[0] == pair[1] for pair in sizes)


def _is_channel_first(program: Program, value: str) -> bool:
    """Whether this input reaches a convolution or a batch norm with its axes where they were."""
    reached = {value}
    for step in program.steps:
        if step.given or reached.isdisjoint(step.inputs):
            continue
        if step.role in ("convolution", "batch norm"):
            return True
        if step.role not in ("view", "matrix product"):
            reached.update(step.outputs)
    return False


def read(source: SideSource, role: Role, model: Model, settings: Settings) -> Side | None:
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

    is_original = can_vary = True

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

    def narrowed_inputs(self, own: Sequence[InputSpec]) -> list[tuple[InputSpec, ...]]:
        return narrowed_inputs(own, self.description.inputs)

    def tensors(self, batch: Batch) -> Tensors:
        program = batch.program
        names = list(program.named_inputs)
        routing = route_inputs(program, names, self.description.inputs, self._settings.pairs, self.dump.path)
        self.assumptions |= dict.fromkeys(routing.assumptions)
        inputs = routing.apply([to_array(tensor) for tensor in program.inputs.values()])
        check_types(inputs, self.description.inputs, self.dump.path)
        found = self._run(inputs, program.batch_size)
        self._names.update(found.inner, found.outputs)
        self.dump = replace(self.dump, ordered_outputs=found.ordered)
        shows_its_layout = any(array.ndim > 2 for array in inputs)
        any_layout = any(route.is_transposed for route in routing.routes) or not shows_its_layout
        return Tensors(found.inner | found.outputs, any_layout, list(found.outputs))

    def _run(self, inputs: Sequence[Array], samples: int) -> Activations:
        """In several runs, if it takes a fixed number of samples."""
        size = fixed_batch(self.description.inputs) if self.description.inputs else None
        if size in (None, samples):
            return self._original.run(inputs)
        runs = []
        for first in range(0, samples, size):
            rows = np.arange(first, first + size) % samples
            runs.append(self._original.run([x[rows] if x.shape[:1] == (samples,) else x for x in inputs]))

        def joined(parts: Sequence[Array]) -> Array:
            whole = np.concatenate([np.atleast_1d(array) for array in parts])
            return whole[: len(whole) * samples // (size * len(runs))]

        inner = {name: joined([activations.inner[name] for activations in runs]) for name in runs[0].inner}
        outputs = {name: joined([activations.outputs[name] for activations in runs]) for name in runs[0].outputs}
        return replace(runs[0], inner=inner, outputs=outputs)
