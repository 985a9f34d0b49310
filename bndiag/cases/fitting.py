"""Deciding which of a file's arrays is a model's input, and how to turn it to fit."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bndiag.graph.model import InputSpec
from bndiag.numerics.formats import Array
from bndiag.support.wording import spell_shape

_OUTPUT_NAME = re.compile(r"out|results?|(outputs?|identity|statefulpartitionedcall)[_.:\[]?(?P<number>\d*)\]?")
_INPUT_WORDS = ("input", "image", "img", "data", "pixel", "arr_0")


@dataclass(frozen=True, eq=False)
class Fit:
    """The array as the model takes it, apart from its dtype and its number of samples.

    `rivals` counts the file's other arrays that would have fitted.
    """

    key: str
    array: Array
    change: str | None = None
    rivals: int = 0
    file: str = ""


def _forms(array: Array, rank: int) -> Iterator[tuple[Array, str | None]]:
    """The ways to read an array as a tensor of this rank, likeliest first."""
    single = array.ndim == rank - 1
    batch = array[None] if single else array
    if batch.ndim == rank:
        yield batch, "given a batch axis" if single else None
        if rank > 2:
            yield np.moveaxis(batch, -1, 1), "transposed from channel-last"
            yield np.moveaxis(batch, 1, -1), "transposed from channel-first"
    if single and rank > 2:
        yield array[:, None], "given a channel axis"
        yield array[..., None], "given a channel axis"
    if array.ndim == rank - 2 and rank > 3:
        yield array[None, None], "given a batch and a channel axis"


def fit(key: str, array: Array, spec: InputSpec) -> Fit | None:
    """None if no reading of the array has the input's shape. Any number of samples will do."""
    if array.dtype.kind == "f" and "float" not in spec.dtype and not np.array_equal(array, np.round(array)):
        return None
    if array.dtype.kind == "c":
        return None
    if spec.shape is None:
        return Fit(key, array) if array.ndim < 2 or len(array) else None
    sample = [size for size in spec.shape[1:] if size]
    if array.ndim == 1 and len(sample) == len(spec.shape) - 1 > 0 and array.size % math.prod(sample) == 0 < array.size:
        shaped = array.reshape(-1, *sample)  # a raw or text file has no shape
        return Fit(key, shaped, f"given the shape {spell_shape(shaped.shape)}")
    first = 1 if len(spec.shape) > 1 else 0
    for form, change in _forms(array, len(spec.shape)):
        sizes = zip(form.shape[first:], spec.shape[first:], strict=True)
        if form.size and all(wanted in (None, size) for size, wanted in sizes):
            return Fit(key, form, change and f"{change}, {spell_shape(array.shape)} to {spell_shape(form.shape)}")
    return None


def plain_name(name: str) -> str:
    """Without the ":0" that TensorFlow appends, and in lower case."""
    return name.removesuffix(":0").lower()


def is_input_name(key: str, specs: Sequence[InputSpec]) -> bool:
    """Whether it is the name of one of these inputs, or one that frameworks give to an input."""
    known = (plain_name(spec.name) for spec in specs)
    return plain_name(key) in known or bool(re.fullmatch(r"inputs?(_layer)?([_.]\d)?", plain_name(key)))


def is_output_name(key: str) -> bool:
    return bool(_OUTPUT_NAME.fullmatch(key.lower().removesuffix(":0")))


def output_number(key: str) -> int | None:
    """The place that a name such as "output_1" gives."""
    found = _OUTPUT_NAME.fullmatch(key.lower())
    return int(found["number"]) if found and found["number"] else None


def looks_like_input(key: str) -> bool:
    return plain_name(key) == "x" or any(word in key.lower() for word in _INPUT_WORDS)


def choose(arrays: Mapping[str, Array], specs: Sequence[InputSpec]) -> dict[str, Fit]:
    """An array for each input that has one: by its name, else the first that fits and is named like an input."""
    keys = {plain_name(key): key for key in arrays}
    named = {spec.name: keys[plain_name(spec.name)] for spec in specs if plain_name(spec.name) in keys}
    free = sorted((key for key in arrays if key not in named.values()), key=lambda key: not looks_like_input(key))
    chosen = {}
    for spec in specs:
        candidates = [named[spec.name]] if spec.name in named else free
        if found := next(filter(None, (fit(key, arrays[key], spec) for key in candidates)), None):
            chosen[spec.name] = found
            free = [key for key in free if key != found.key]
    return chosen
