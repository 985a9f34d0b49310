"""Tensors that were saved earlier: a file, a folder, or a dict of arrays."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from bndiag.cases.batches import Batch
from bndiag.cases.fitting import is_input_name
from bndiag.formats.dumps.dump import Dump, read_dump
from bndiag.formats.pytorch.weights import is_tensor, to_array
from bndiag.graph.model import Model
from bndiag.numerics.formats import Array
from bndiag.options.settings import Settings
from bndiag.runtimes.arrays import arrays_of
from bndiag.sides.side import Role, Side, Tensors


def read(source: object, role: Role, model: Model, settings: Settings) -> Side | None:
    if isinstance(source, Mapping):
        arrays = {str(key): to_array(each) for key, each in source.items() if is_tensor(each)}
        return DumpSide(Dump("the given arrays", [arrays]))
    if isinstance(source, str | os.PathLike):
        return DumpSide(_as_runs(read_dump(Path(source)), model))
    return None


class DumpSide(Side):
    is_saved = True

    def __init__(self, dump: Dump) -> None:
        super().__init__(dump)
        self._rows_before: dict[tuple[str, int], int] = {}

    def tensors(self, batch: Batch) -> Tensors:
        return Tensors(self._by_sample(batch) | self._by_length(batch), outputs=self.dump.outputs)

    def _by_sample(self, batch: Batch) -> dict[str, Array]:
        """The arrays' rows for these samples, repeated as the inputs were to fill a fixed batch."""
        per_run = max(1, batch.total // len(self.dump.runs))
        run, first = self.dump.runs[min(batch.first // per_run, len(self.dump.runs) - 1)], batch.first % per_run
        size = batch.program.batch_size
        if batch.samples == size == per_run:
            return run
        rows, found = first + np.arange(size) % batch.samples, {}
        for name, array in run.items():
            if array.ndim and (len(array) % per_run == 0 or per_run == 1):
                picked = array.reshape(per_run, -1)[rows]
                has_rows = len(array) == per_run or array.ndim == 1 or per_run > 1
                found[name] = picked.reshape(-1, *array.shape[1:]) if has_rows else picked.reshape(size, *array.shape)
        return found

    def _by_length(self, batch: Batch) -> dict[str, Array]:
        """Of an output of varying length, such as detections: as many rows as the model gives, and last the rest."""
        if len(self.dump.runs) > 1 or not batch.program.batch_size == batch.samples < batch.total:
            return {}
        outputs, found = arrays_of(batch.program.outputs, [batch.actual]), {}
        for name, array in self.dump.runs[0].items():
            fitting = {
                label: own
                for label, own in outputs.items()
                if own.ndim == array.ndim > 0 and own.shape[1:] == array.shape[1:]
            }
            if fitting and len(array) != batch.total:
                start, end = self._rows_before.get((name, batch.first), 0), batch.first + batch.samples
                stop = (
                    len(array) if end == batch.total else start + len(fitting.get(name, next(iter(fitting.values()))))
                )
                found[name], self._rows_before[name, end] = array[start:stop], stop
        return found

    def readings(self) -> Iterator[tuple[Side, str | None]]:
        for dump, dtype in self.dump.readings():
            yield self if dump is self.dump else DumpSide(dump), dtype

    def is_quantized(self, model: Model) -> bool:
        """A dump of a quantised model holds the results of steps that only such a model has."""
        graph = model.source.proto.graph
        nodes = [node for node in graph.node if "quantizelinear" in node.op_type.lower()]
        names = {name for node in nodes for name in (node.name, *node.output)} - {each.name for each in graph.output}
        return not names.isdisjoint(self.names())


def _as_runs(dump: Dump, model: Model) -> Dump:
    """For a model of one input, input_0, output_0, input_1 and so on are a run for each number."""
    runs: dict[str, dict[str, Array]] = defaultdict(dict)
    for key, array in dump.runs[0].items():
        stem, _, number = key.rpartition("_")
        runs[number][stem] = array
    stems = [sorted(each) for each in runs.values()]
    numbered = len(runs) > 1 and all(map(str.isdigit, runs)) and all(each == stems[0] for each in stems)
    plain = len(dump.runs) == len(model.inputs) == 1 and not (dump.untyped or dump.text_errors)
    if plain and numbered and len(stems[0]) > 1 and any(is_input_name(each, model.inputs) for each in stems[0]):
        return replace(dump, runs=list(runs.values()))
    return dump
