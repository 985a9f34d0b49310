"""Seeded random inputs, with a guess for each open dimension."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bndiag.cases.feed import Arrays, Feed, check_names
from bndiag.cases.state import is_cache
from bndiag.errors import BndiagError, OptionError
from bndiag.graph.model import InputSpec, Model, batch_norms
from bndiag.numerics.formats import Array, numpy_dtype
from bndiag.options.settings import Settings
from bndiag.support.wording import some, spell_shape

Shapes = Mapping[str, tuple[int, ...]]
"""Of each input, in one run."""
_MOST_ELEMENTS = 2**28
"""2 GiB as it is drawn, in float64."""
SIZE_GUESSES = (224, 48, 32, 28, 64, 256, 299, 128, 96, 16, 8)
_WAVEFORM_GUESSES = (16000, 576, 512, 1024)
_PAST = 8
"""So many earlier tokens are in a cache."""
_VOLUME_GUESSES = (32, 16, 64)
_DEVIATIONS_IN_RANGE = 8
_CALIBRATED_RUNS, _CALIBRATED_ELEMENTS = 8, 1_250_000
"""The error of a quantised model scatters widely between samples, so it gets several, up to so many elements."""
_BATCH_SAMPLES = 4
"""The batch statistics of one sample can be a single value, whose variance is 0."""


def random_feeds(model: Model, settings: Settings) -> list[Feed]:
    """Tokens are all ones at last, since a model may add to them, or read another table with them."""
    cases = [_with_shapes(model.inputs, shapes) for shapes in _shapes_by_case(model.inputs, settings)]
    feeds = _feeds_of(cases, model, settings)
    if any(spec.tokens for spec in model.inputs):
        note = "the tokens are all ones, since the model does not run on others; pass real ones with --input"
        plain = _feeds_of([[replace(spec, tokens=None) for spec in specs] for specs in cases], model, settings)
        feeds += [replace(feed, assumptions=(*feed.assumptions, note)) for feed in plain]
    return feeds


def _feeds_of(cases: Sequence[Sequence[InputSpec]], model: Model, settings: Settings) -> list[Feed]:
    """One for each guess of the open sizes. A feed has a batch for each case."""
    feeds, specs = {}, cases[0]
    samples = 1 if all(layer.mode == "inference" for layer in batch_norms(model.layers)) else _BATCH_SAMPLES
    is_calibrated = any(spec.calibrated for spec in specs)
    spread = "within the calibrated range" if is_calibrated else "N(0,1)"
    guessed = [spec.name for spec in specs if spec.shape is None or None in spec.shape[1:]]
    for size in size_guesses(specs):
        shapes = [guess_shapes(case, samples, size) for case in cases]
        listed = "; ".join(some(f"{name} {spell_shape(shape)}" for name, shape in case.items()) for case in shapes)
        if is_calibrated:
            elements = sum(math.prod(shape) for case in shapes for shape in case.values())
            shapes *= max(1, min(_CALIBRATED_RUNS // sum(map(_samples_in, shapes)), _CALIBRATED_ELEMENTS // elements))
        feeds[listed] = Feed(
            "random",
            f"random, {spread} with seed {settings.seed}: {listed}",
            sum(map(_samples_in, shapes)),
            partial(_random_batches, specs, shapes, settings.seed),
            (f"the shape of {some(guessed)} is a guess; set it with --shape",) if guessed else (),
        )
    return list(feeds.values())


def size_guesses(specs: Sequence[InputSpec]) -> Sequence[int]:
    if any(len(spec.shape or ()) > 4 for spec in specs):
        return _VOLUME_GUESSES
    has_signal = any("float" in spec.dtype and spec.shape in ((None, None), (None, 1, None)) for spec in specs)
    has_signal |= any("float" in spec.dtype and spec.shape in ((1, None), (1, 1, None), (None,)) for spec in specs)
    return (*SIZE_GUESSES, *_WAVEFORM_GUESSES) if has_signal else SIZE_GUESSES


def guess_shapes(specs: Sequence[InputSpec], samples: int, size: int) -> dict[str, tuple[int, ...]]:
    """Shapes that go together: one batch size, one size for each name, and a mask as long as a cache and its tokens."""
    shapes = {spec.name: list(guess_shape(spec, samples, size)) for spec in specs}
    first, lead = specs[0], shapes[specs[0].name]
    named = {first.axis_name(axis): length for axis, length in enumerate(lead) if first.axis_name(axis)}
    has_open_batch, past = len(lead) > 1 and (first.shape or (None,))[0] is None, 0
    for spec in specs[1:]:
        shape, open_axes = shapes[spec.name], [axis for axis, length in enumerate(spec.shape or ()) if length is None]
        for axis in open_axes:
            if spec.axis_name(axis) in named:
                shape[axis] = named[spec.axis_name(axis)]
            elif has_open_batch and axis == open_axes[0] and len(shape) > 2:  # A state has its layers first.
                shape[axis] = lead[0]
        if is_cache(spec.name) and open_axes and open_axes[-1] > 0 and (len(open_axes) > 1 or not has_open_batch):
            shape[open_axes[-1]] = past = _PAST
    for spec in (spec for spec in specs if past and "mask" in spec.name.lower() and len(lead) > 1):
        if len(shapes[spec.name]) == 2 and (spec.shape or (None,))[-1] is None and "encoder" not in spec.name:
            shapes[spec.name][1] = past + lead[1]
    return {name: tuple(shape) for name, shape in shapes.items()}


def _samples_in(shapes: Shapes) -> int:
    return next((shape[0] for shape in shapes.values() if len(shape) > 1), 1)


def _shapes_by_case(specs: Sequence[InputSpec], settings: Settings) -> list[Shapes]:
    by_input: dict[str, list[tuple[int, ...]]] = {}
    for name, shapes in settings.shapes.items():
        by_input.setdefault(name or specs[0].name, []).extend(map(tuple, shapes))
    cases = max(map(len, by_input.values()), default=1)
    for name in (name for name, shapes in by_input.items() if len(shapes) not in (1, cases)):
        raise OptionError(
            "shape",
            f"--shape gives {name} {len(by_input[name])} shapes and another input {cases}; give it 1 or {cases}",
        )
    return [{name: shapes[case % len(shapes)] for name, shapes in by_input.items()} for case in range(cases)]


def _with_shapes(specs: Sequence[InputSpec], shapes: Shapes) -> list[InputSpec]:
    check_names(shapes, specs, "--shape")
    for spec in (spec for spec in specs if spec.name in shapes and spec.shape is not None and not spec.guessed):
        wanted, given = spec.shape or (), shapes[spec.name]
        if len(wanted) != len(given) or any(a not in (None, b) for a, b in zip(wanted, given, strict=True)):
            raise OptionError(
                "shape",
                f"--shape {spell_shape(given)} does not fit {spec.name}, which is {spell_shape(wanted)}; "
                "keep the fixed sizes",
            )
    return [replace(spec, shape=shapes.get(spec.name, spec.shape)) for spec in specs]


def guess_shape(spec: InputSpec, samples: int, size: int) -> tuple[int, ...]:
    declared = (None, 3, None, None) if spec.shape is None else spec.shape
    defaults = [samples, 3 if len(declared) > 3 and declared[-1] not in (1, 3) else size, *[size] * len(declared)]
    shape = tuple(given or default for given, default in zip(declared, defaults, strict=False))
    if math.prod(shape) > _MOST_ELEMENTS:
        raise BndiagError(
            f"a random {spec.name} of {spell_shape(shape)} is over the limit of {_MOST_ELEMENTS:,} "
            "elements; pass a smaller --shape, or use --static"
        )
    return shape


def random_array(spec: InputSpec, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Floats are N(0,1), and tokens any rows of their table. Ones are the safest for masks, lengths and indices.

    A quantised model would clip N(0,1), so its floats are moved into the range that it was calibrated on.
    """
    if spec.tokens and "int" in spec.dtype:
        return random.integers(min(spec.tokens, np.iinfo(spec.dtype).max), size=shape).astype(spec.dtype)
    values = random.standard_normal(shape) if "float" in spec.dtype else np.full(shape, spec.usual or 1)
    if spec.calibrated:
        low, high = spec.calibrated
        values = np.clip((low + high) / 2 + values * (high - low) / _DEVIATIONS_IN_RANGE, low, high)
    return np.asarray(values).astype(numpy_dtype(spec.dtype))


def _random_batches(
    specs: Sequence[InputSpec], cases: Sequence[Shapes], seed: int, batch_elements: int
) -> Iterator[tuple[Arrays, int]]:
    random = np.random.default_rng(seed)
    for shapes in cases:
        yield {spec.name: random_array(spec, shapes[spec.name], random) for spec in specs}, _samples_in(shapes)
