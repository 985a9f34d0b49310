"""What a comparison needs of its other side."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from torch import Tensor

from bndiag.cases.batches import Batch
from bndiag.errors import describe, wants_traceback
from bndiag.exact.replay import Replay
from bndiag.formats.dumps.dump import Dump
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import InputSpec, Model
from bndiag.measures.metric import distance
from bndiag.numerics.formats import Array, is_float
from bndiag.runtimes.program import Program

Role = Literal["reference", "actual"]


@dataclass(frozen=True)
class ExactTensors:
    """Every step's result in a model's exact run, in float32, under the name of its layer, step or output.

    `values` has the program's name for each. `problem` says why there are none, if that is so. If one run gave them
    all, its `replay` has these results, views and integers too, in place of the actual ones.
    """

    arrays: Mapping[str, Array] = field(default_factory=dict)
    values: Mapping[str, str] = field(default_factory=dict)
    problem: str | None = None
    replay: Replay | None = None


class _Results(dict[str, Tensor]):
    def keep(self, name: str, value: Tensor) -> None:
        self[name] = value.float()


@dataclass(eq=False)
class Tensors:
    """The other side's arrays for one batch: all that a dump holds, or a model's outputs as deployed.

    `outputs` lists the outputs, where they are known. They must have the model's own shapes, unless the side may have
    `any_layout`. `unreadable` has the type of each output that is no numbers. `runs` are a model's, and give its inner
    tensors on demand.
    """

    arrays: Mapping[str, Array]
    any_layout: bool = True
    outputs: Sequence[str] | None = None
    unreadable: Mapping[str, str] = field(default_factory=dict)
    runs: list[Batch] | None = None

    @cached_property
    def exact(self) -> ExactTensors:
        """The exact run keeps the errors of the side's runtime out of the causes."""
        parts, names, replay = [], dict[str, str](), None
        try:
            for run in (run for run in self.runs or () if not run.program.opaque):
                found = _Results()
                replay = Replay(run.program, run.actual, found.keep)
                replay.actual = {**run.actual, **found}
                names = run.program.tensor_names(replay.shapes)
                parts.append((run, {key: to_array(found[value]) for key, value in names.items()}))
        except Exception as error:
            if wants_traceback(error):
                raise
            return ExactTensors(problem=describe(error))
        return ExactTensors(joined(parts), names, replay=replay if len(parts) == 1 else None)

    @property
    def inner(self) -> Mapping[str, Array]:
        """What the steps of the model can be held against."""
        return self.arrays if self.runs is None else self.exact.arrays

    @cached_property
    def own_drifts(self) -> dict[str, float]:
        """That of each output of a model from its exact run."""
        pairs = ((key, output, self.exact.arrays.get(key)) for key, output in self.arrays.items() if is_float(output))
        return {key: distance(a, b) for key, a, b in pairs if b is not None and a.shape == b.shape}

    def release_runs(self) -> None:
        """Frees a model's actual run, once its `exact` tensors are all that is needed."""
        if replay := self.exact.replay:
            replay.forget_run(replay.actual)
        self.runs = self.runs and []


def joined(parts: Sequence[tuple[Batch, Mapping[str, Array]]]) -> dict[str, Array]:
    """The arrays of several runs, where a side takes fewer samples at a time than the model."""
    found: dict[str, list[Array]] = {}
    for run, arrays in parts:
        size = run.program.batch_size
        for name, array in arrays.items():
            if run.samples < size and size in array.shape:  # Repeats of its samples fill the batch.
                array = array.take(range(run.samples), axis=array.shape.index(size))
            elif run.samples < size and array.ndim and len(array) % size == 0:
                array = array[: len(array) // size * run.samples]
            found.setdefault(name, []).append(array)
    return {name: rows[0] if len(rows) == 1 else np.concatenate(np.atleast_1d(*rows)) for name, rows in found.items()}


class Side(ABC):
    """Only `tensors` must be written for a new kind. `dump` has the side's path, and its arrays if it `is_saved`."""

    is_saved = False
    """Its tensors were computed earlier, so it may hold the inputs too."""
    is_original = False
    """Another framework runs it, and gives no more than a dump does."""
    can_vary = False
    """It can be run on further inputs."""
    model: Model | None = None
    """Its weights and norms, where they can be read."""
    batch_size: int | None = None
    """The only one that it can be run with."""
    asked_precision: str | None = None
    """The one that the user has chosen for it."""

    def __init__(self, dump: Dump) -> None:
        self.dump = dump
        self.assumptions: dict[str, None] = {}

    @abstractmethod
    def tensors(self, batch: Batch) -> Tensors:
        """For the inputs of this run of the model."""

    def outputs_for(self, program: Program) -> Mapping[str, Array]:
        """Its outputs alone, for the inputs of a program that need not have run. Raises `BndiagError` if it refuses."""
        return self.tensors(Batch(program, {}, 0, program.batch_size, program.batch_size)).arrays

    def rest(self) -> None:  # noqa: B027
        """Frees what only speeds up further runs."""

    @property
    def gives_outputs(self) -> bool:
        """False if only its weights can be read."""
        return True

    def readings(self) -> Iterator[tuple["Side", str | None]]:
        """Itself first, then the other ways to read it; each with the dtype that it assumes for raw files."""
        yield self, None

    def is_quantized(self, model: Model) -> bool:
        """Whether it has rounded to integer levels, as a quantised `model` does."""
        return False

    def names(self) -> Collection[str]:
        """Those of its tensors, as far as they are known yet."""
        return self.dump.runs[0].keys()

    def narrowed_inputs(self, own: Sequence[InputSpec]) -> list[tuple[InputSpec, ...]]:
        """The ways to fix the open sizes of the model's inputs so that it can take them too, likeliest first."""
        return []
