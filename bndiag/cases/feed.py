"""A model's inputs, in batches."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from bndiag.errors import OptionError
from bndiag.graph.model import InputSpec
from bndiag.job import Inputs
from bndiag.numerics.formats import Array
from bndiag.support.wording import some

Arrays = dict[str, Array]


@dataclass(frozen=True)
class Feed:
    """`batches(input elements in a batch)` yields each batch with its number of new samples.

    `left_out` names the inputs that the user left out, and `unused` the arrays that no input took. `files` has each
    sample's file, where the samples come from several. `labels` are those that came with the samples.
    """

    source: Literal["given", "random"]
    description: str
    samples: int
    batches: Callable[[int], Iterator[tuple[Any, int]]]
    assumptions: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    sample_elements: int = 1
    unused: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    labels: Array | None = field(default=None, compare=False)


@dataclass(frozen=True)
class InputFiles:
    """`--input` options: each path with the input that it is for, or "" for whichever it fits."""

    paths: Sequence[tuple[str, Path]]


@dataclass(frozen=True)
class InputArrays:
    """Inputs that are already in memory: the arrays of each run, from the file `label`."""

    label: str
    runs: Sequence[Mapping[str, Array]]


@dataclass(frozen=True)
class ConfiguredInputs:
    """Inputs from the configuration, which give way to those of a dump that a flag names."""

    given: Inputs


def check_names(names: Iterable[str], specs: Sequence[InputSpec], option: str) -> None:
    for name in names:
        if name and name not in (spec.name for spec in specs):
            raise OptionError(
                option.removeprefix("--"),
                f"{option}: the model has no input {name!r}; it has {some(spec.name for spec in specs)}",
            )


def named_paths(inputs: object, name: str = "") -> Iterator[tuple[str, Path]]:
    """The files and folders among whatever was given as inputs, each with the input that it is for, or ""."""
    if isinstance(inputs, str | os.PathLike):
        yield name, Path(inputs)
    elif isinstance(inputs, InputFiles):
        yield from inputs.paths
    elif isinstance(inputs, Mapping | list | tuple):
        for key, item in inputs.items() if isinstance(inputs, Mapping) else (("", item) for item in inputs):
            yield from named_paths(item, key)


def paths_in(inputs: object) -> list[Path]:
    return [path for _, path in named_paths(inputs)]
