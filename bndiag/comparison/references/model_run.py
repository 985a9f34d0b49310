"""Running a reference model on the inputs of the model under test."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from bndiag.comparison.batches import Batch, batches, start_model
from bndiag.comparison.outputs.distance import distance
from bndiag.comparison.references.dump import Tensors
from bndiag.comparison.search.replay import Replay
from bndiag.errors import CannotRun, describe, wants_traceback
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import Layer, Model
from bndiag.inputs.feed import InputArrays
from bndiag.numerics.formats import Array, is_float
from bndiag.options.settings import Settings
from bndiag.runtimes.arrays import arrays_of
from bndiag.runtimes.program import Value
from bndiag.support.memory import release_memory


class RunningReference:
    """It runs as it is stored, on the model's device. `own_drift` is that of its outputs against its exact run."""

    def __init__(self, reference: Model, model: Model, settings: Settings) -> None:
        self._reference, self._settings = reference, settings
        names = [spec.name for spec in model.inputs]
        self._names = names if set(names) == {spec.name for spec in reference.inputs} else []
        self.layers: Sequence[Layer] = ()
        self.own_drift = 0.0
        self.assumptions: dict[str, None] = {}

    def on(self, batch: Batch) -> Tensors:
        """The outputs as deployed; and the exact run, so that its runtime's errors stay out of the causes."""
        inputs = [to_array(each) for each in batch.program.inputs.values()]
        names = self._names if len(self._names) == len(inputs) else [f"input_{n}" for n in range(len(inputs))]
        own = Settings(device=self._settings.device, seed=self._settings.seed, batch_size=batch.program.batch_size)
        given = InputArrays("the model's inputs", [dict(zip(names, inputs, strict=True))])
        started, _ = start_model(self._reference, given, own)
        is_last = batch.first + batch.samples == batch.total
        exact_parts, deployed_parts = _Parts(), _Parts()
        for each in batches(started):
            deployed_parts.add(arrays_of(each.program.outputs, [each.actual, self._deployed(each)]), each)
            if is_last and each.first + each.samples == each.total:
                started.runner.rest()
            exact_parts.add(self._exact(each), each)
            labels = list(each.program.outputs)
            self.layers = self.layers or each.program.layers
            shapes = {tuple(tensor.shape[1:]) for tensor in each.program.inputs.values()}
        del started, each
        if is_last:
            self._reference.runners.clear()
            release_memory()
        exact, deployed = exact_parts.joined(), deployed_parts.joined()
        for key in (
            key for key, each in deployed.items() if key in exact and exact[key].shape == each.shape and is_float(each)
        ):
            self.own_drift = max(self.own_drift, distance(deployed[key], exact[key]))
        return Tensors(exact, deployed, shapes != {each.shape[1:] for each in inputs}, labels)

    def _exact(self, batch: Batch) -> Mapping[str, Array]:
        """Only the causes need it, so the verdict does without if it fails."""
        try:
            return {} if batch.program.opaque else _activations(batch)
        except Exception as error:
            if wants_traceback(error):
                raise
            self.assumptions[f"only the reference's outputs are compared ({describe(error)})"] = None
            return {}

    def _deployed(self, batch: Batch) -> Mapping[str, Value]:
        try:
            return batch.program.deployed(list(batch.program.outputs.values()))
        except CannotRun as error:
            self.assumptions[f"the reference ran step by step, since it does not run as deployed ({error})"] = None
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


def _activations(batch: Batch) -> dict[str, Array]:
    """Every step's exact result, in float32, under the name of its layer, step or output."""
    found: dict[str, Tensor] = {}
    replay = Replay(batch.program, batch.actual, lambda name, value: found.update({name: value.float()}))
    return {key: to_array(found[value]) for key, value in batch.program.tensor_names(replay.shapes).items()}
