"""Tensors that were saved earlier: a file, a folder, or a dict of arrays."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from bndiag.cases.batches import Batch
from bndiag.cases.fitting import is_input_name
from bndiag.explain.search.noise import NARROW_FORMATS, Precisions
from bndiag.formats.dumps.dump import Dump, read_dump
from bndiag.formats.pytorch.weights import is_tensor, to_array
from bndiag.graph.model import Model
from bndiag.numerics.formats import FORMATS, FP32, Array
from bndiag.options.settings import Settings
from bndiag.sides.side import Reference, Tensors


def read(source: object, model: Model, settings: Settings) -> Reference | None:
    if isinstance(source, Mapping):
        arrays = {str(key): to_array(each) for key, each in source.items() if is_tensor(each)}
        return SavedReference(Dump("the given arrays", [arrays]), model, settings)
    if isinstance(source, str | os.PathLike):
        return SavedReference(_as_runs(read_dump(Path(source)), model), model, settings)
    return None


class SavedReference(Reference):
    is_saved = True

    def __init__(self, dump: Dump, model: Model, settings: Settings) -> None:
        super().__init__(dump)
        self._model, self._settings = model, settings

    def tensors(self, batch: Batch) -> Tensors:
        return Tensors(batch.arrays(self.dump))

    def readings(self) -> Iterator[tuple[Reference, str | None]]:
        for dump, dtype in self.dump.readings():
            yield self if dump is self.dump else SavedReference(dump, self._model, self._settings), dtype

    def is_quantized(self, model: Model) -> bool:
        """A dump of a quantised model holds the results of steps that only such a model has."""
        graph = model.source.proto.graph
        nodes = [node for node in graph.node if "quantizelinear" in node.op_type.lower()]
        names = {name for node in nodes for name in (node.name, *node.output)} - {each.name for each in graph.output}
        return not names.isdisjoint(self.names())

    def precisions(self) -> Precisions:
        """A dump that bndiag wrote says how it was computed, so no other format is suspected."""
        stored, stated = self._model.stored_format, self.dump.precision
        formats = tuple(each for each in NARROW_FORMATS if stated not in FORMATS or each.name == stated)
        weights = stored if stored.fraction_bits < FP32.fraction_bits else None
        return Precisions(formats, weights, casts=self._settings.float_precision is None)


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
