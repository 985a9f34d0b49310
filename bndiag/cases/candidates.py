"""The feeds to try for a model. Of the user's files, only one is in memory at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves

from bndiag.cases.feed import Arrays, Feed
from bndiag.cases.fitting import Fit, choose, fit, is_input_name, plain_name
from bndiag.cases.loaders import LoadedBatches
from bndiag.cases.random_inputs import SIZE_GUESSES, guess_shape, random_array, random_feeds
from bndiag.cases.sources import InputSource, array_names, array_source, input_sources
from bndiag.errors import BndiagError
from bndiag.formats.pytorch.weights import is_tensor
from bndiag.graph.model import InputSpec, Model
from bndiag.job import Inputs
from bndiag.numerics.formats import Array, has_fractions, numpy_dtype
from bndiag.options.settings import Settings
from bndiag.runtimes.pytorch.module_calls import Call
from bndiag.support.wording import count, some, spell_shape

_INDICES = (np.int32, np.int64)


def candidate_feeds(model: Model, inputs: Inputs, settings: Settings) -> list[Feed]:
    """Readings of the inputs to try in turn, since only a run tells whether a guessed shape works."""
    if inputs is None:
        return random_feeds(model, settings)
    sources = input_sources(model, inputs, settings.image)
    if sources is None:
        feeds = [_call_feed(Call.of_inputs(model, inputs))]
        if is_tensor(inputs) and len(model.inputs) == 1:  # it may be channel-last, or lack its batch axis
            with suppress(BndiagError):
                feeds.append(given_feed(model.inputs, [array_source("", inputs)], settings))
        return feeds
    specs = model.inputs_for(array_names(sources)) if model.optional_inputs else model.inputs
    if not specs[0].guessed:
        return [given_feed(specs, sources, settings)]
    unshaped = [replace(spec, shape=None) for spec in specs]
    # The first layer only suggests whether the module takes tokens, so the numbers have a say.
    as_floats, as_tokens = (replace(unshaped[0], dtype=dtype) for dtype in (model.stored_format.dtype, "int64"))
    first = choose(sources[0].readers[0][1](), [as_floats]).get(as_floats.name)
    if first and "int" in specs[0].dtype and has_fractions(first.array):
        return [given_feed([as_floats, *unshaped[1:]], sources, settings)]
    as_they_are = [given_feed(unshaped, sources, settings)]
    if first and "float" in specs[0].dtype and first.array.dtype in _INDICES:
        as_they_are.append(given_feed([as_tokens, *unshaped[1:]], sources, settings))
    if isinstance(inputs, LoadedBatches):  # They are what the module gets in training.
        return as_they_are
    try:
        fitted = given_feed(specs, sources, settings)
    except BndiagError:
        return as_they_are
    return [fitted, *as_they_are] if fitted.left_out == as_they_are[0].left_out else as_they_are


def _call_feed(call: Call) -> Feed:
    tensors = [leaf for leaf in tree_leaves((call.args, call.kwargs)) if isinstance(leaf, Tensor)]
    if not tensors:
        raise BndiagError("the inputs hold no tensor; pass a tensor, or a tuple or dict of them")
    if not all(map(_is_usable, tensors)):
        raise BndiagError("the inputs hold NaN or Inf; pass finite ones")
    samples = len(tensors[0]) if tensors[0].ndim > 1 else 1
    shapes = some(spell_shape(tensor.shape) for tensor in tensors)
    return Feed("given", f"given, {shapes}", samples, lambda _: iter([(call, samples)]))


def _is_usable(tensor: Tensor) -> bool:
    """A mask may hold -Inf."""
    return bool((tensor.isfinite() | (tensor == -math.inf)).all())


def _files(specs: Sequence[InputSpec], sources: Sequence[InputSource], unused: set[str]) -> Iterator[dict[str, Fit]]:
    """The arrays that belong together, one file (or one file per input) at a time. Others go into `unused`."""
    if len(specs) == 1:
        sources = [InputSource("", "", [reader for source in sources for reader in source.readers])]
    lengths = {len(source.readers) for source in sources}
    if len(lengths - {1}) > 1:
        raise BndiagError("the --input folders hold different numbers of files; give each input one per sample")
    for index in range(max(lengths, default=0)):
        fits: dict[str, Fit] = {}
        for source in sorted(sources, key=lambda source: not source.name):
            label, read = source.readers[index % len(source.readers)]
            arrays, wanted = read(), [s for s in specs if source.name in ("", s.name) and s.name not in fits]
            if not (found := choose(arrays, wanted)):
                holds = some(f"{key} {spell_shape(array.shape)}" for key, array in arrays.items()) or "no numbers"
                takes = some(f"{spec.name} {spell_shape(spec.shape or ())}" for spec in wanted or specs)
                raise BndiagError(f"{label}: no array has the shape of the model's input {takes}; it holds {holds}")
            fits |= {name: replace(chosen, file=label) for name, chosen in found.items()}
            unused.update(arrays.keys() - {chosen.key for chosen in found.values()})
        if len(specs) == 1 and (rivals := [rival for key in arrays if (rival := fit(key, arrays[key], specs[0]))])[1:]:
            if len(rivals) == len(arrays) and not any(is_input_name(key, specs) for key in arrays):
                yield from ({specs[0].name: rival} for rival in rivals)  # as from numpy.savez(file, *samples)
                continue
            fits = {name: replace(chosen, rivals=len(rivals) - 1) for name, chosen in fits.items()}
        yield fits


def given_feed(specs: Sequence[InputSpec], sources: Sequence[InputSource], settings: Settings) -> Feed:
    samples, largest, unused, files = 0, 1, set[str](), list[str]()
    notes, shapes, absent = dict[str, str](), dict[str, str](), dict[str, InputSpec]()
    for fits in _files(specs, sources, unused):
        first = next(iter(fits.values())).array
        samples, largest = samples + _sample_count(first), max(largest, first.size // _sample_count(first))
        file, rows = next(iter(fits.values())).file, _sample_count(first)
        files += [file] if rows == 1 else [f"{file}[{row}]" for row in range(rows)]
        for name, chosen in fits.items():
            shapes.setdefault(name, f"{name} {spell_shape(chosen.array.shape)}")
            if chosen.change:
                notes.setdefault(name, f"input {name} was {chosen.change}")
            if chosen.rivals and plain_name(chosen.key) != plain_name(name):
                notes.setdefault(
                    f"{name}?", f"input {name} is {chosen.key}; {count(chosen.rivals, 'other array')} fit too"
                )
        absent |= {spec.name: spec for spec in specs if spec.name not in fits}
    if not samples:
        raise BndiagError("no inputs were given; pass an array or a path, or None for random ones")
    assumptions = [*dict.fromkeys(note for source in sources for note in source.notes), *notes.values()]
    if absent:
        assumptions.append(f"nothing given fits {some(absent)}, so random values were used (ones, for integers)")
    fixed = fixed_batch(specs)
    if fixed and samples % fixed:
        assumptions.append(f"the model takes {fixed} samples at a time, so some were repeated")
    labels = some(dict.fromkeys(source.label for source in sources))
    description = f"{labels}, {count(samples, 'sample')}: {some(shapes.values())}"
    batches = partial(_given_batches, specs, sources, settings)
    are_named = len({label for source in sources for label, _ in source.readers}) > len(specs)
    feed = Feed("given", description, samples, batches, tuple(assumptions), tuple(absent), largest)
    feed = replace(feed, labels=sources[0].labels)
    return replace(feed, unused=tuple(sorted(unused)), files=tuple(files) if are_named else ())


def _sample_count(array: Array) -> int:
    return len(array) if array.ndim > 1 else 1


def fixed_batch(specs: Sequence[InputSpec]) -> int | None:
    return specs[0].shape[0] if specs[0].shape and len(specs[0].shape) > 1 else None


def _given_batches(
    specs: Sequence[InputSpec], sources: Sequence[InputSource], settings: Settings, batch_elements: int
) -> Iterator[tuple[Arrays, int]]:
    """Splits large files, and joins small ones while their shapes agree. A part of one file is not copied."""
    fixed, waiting = fixed_batch(specs), list[_FilePart]()

    def flush() -> tuple[Arrays, int]:
        samples, arrays = sum(part.samples for part in waiting), dict(waiting[0].shared)
        for name, first in waiting[0].rows.items():
            rows = np.concatenate([part.rows[name] for part in waiting]) if waiting[1:] else first
            arrays[name] = np.ascontiguousarray(rows[np.arange(fixed) % samples] if fixed else rows)
        waiting.clear()
        return _complete(specs, arrays, fixed or samples, settings.seed), samples

    for fits in _files(specs, sources, set()):
        samples, done = _sample_count(next(iter(fits.values())).array), 0
        split = {
            name: chosen.array for name, chosen in fits.items() if chosen.array.ndim and len(chosen.array) == samples
        }
        shared = {name: chosen.array for name, chosen in fits.items() if name not in split}
        elements = sum(array[0].size for array in split.values()) or 1
        size = fixed or settings.batch_size or max(1, batch_elements // elements)
        while done < samples:
            if waiting and (sum(part.samples for part in waiting) >= size or not waiting[0].joins(split, shared)):
                yield flush()
            taken = min(size - sum(part.samples for part in waiting), samples - done)
            waiting.append(
                _FilePart({name: array[done : done + taken] for name, array in split.items()}, shared, taken)
            )
            done += taken
    yield flush()


class _FilePart(NamedTuple):
    """Some samples of one file: their `rows`, and the arrays that they share."""

    rows: Arrays
    shared: Arrays
    samples: int

    def joins(self, rows: Arrays, shared: Arrays) -> bool:
        own, other = ({name: array.shape[1:] for name, array in arrays.items()} for arrays in (self.rows, rows))
        return own == other and (self.shared is shared or not (shared or self.shared))


def _complete(specs: Sequence[InputSpec], arrays: Arrays, samples: int, seed: int) -> Arrays:
    """Every input, in order and in the model's dtype."""
    batch, random = {}, np.random.default_rng(seed)
    for index, spec in enumerate(specs):
        if spec.name not in arrays:
            batch[spec.name] = random_array(spec, guess_shape(spec, samples, SIZE_GUESSES[0]), random)
            continue
        array = arrays[spec.name]
        keeps_its_type = spec.guessed and index > 0 and array.dtype.kind != "f"  # a mask or an index
        with np.errstate(over="ignore", invalid="ignore"):
            batch[spec.name] = array = array if keeps_its_type else array.astype(numpy_dtype(spec.dtype), copy=False)
        if array.dtype.kind in "iu" and not np.array_equal(array, arrays[spec.name]):
            raise BndiagError(
                f"the input {spec.name} holds values that do not fit its type, {array.dtype}; check the file"
            )
        if array.size and not array.max() < np.inf:  # a mask may hold -Inf
            raise BndiagError(f"the input {spec.name} holds NaN or Inf as {array.dtype}; pass finite values")
    return batch
