"""Tensors that were saved earlier, in a file, a folder or a dict of arrays, and the model's inputs among them."""

import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, permutations
from pathlib import Path

import numpy as np

from bndiag.cases.batches import Batch
from bndiag.cases.feed import InputArrays
from bndiag.cases.fitting import Fit, choose, is_input_name, looks_like_input
from bndiag.errors import BndiagError, OptionError
from bndiag.formats.dumps.dump import Dump, read_dump
from bndiag.formats.pytorch.weights import is_tensor, to_array
from bndiag.graph.model import InputSpec, Model
from bndiag.job import SideSource
from bndiag.numerics.formats import Array
from bndiag.options.settings import Settings
from bndiag.runtimes.program import arrays_of
from bndiag.sides.side import Role, Side, Tensors
from bndiag.support.wording import count

_MOST_ORDERS = 24
"""All orders of four inputs. Each costs a comparison."""
_SAME_RELATIVE, _SAME_ABSOLUTE = 1e-2, 1e-3
"""Two dumps hold the same inputs even if one has them in bf16, or as text."""


def read(source: SideSource, role: Role, model: Model, settings: Settings) -> Side | None:
    if isinstance(source, Mapping):
        arrays = {str(key): to_array(value) for key, value in source.items() if is_tensor(value)}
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
        names = {name for node in nodes for name in (node.name, *node.output)} - {
            output.name for output in graph.output
        }
        return not names.isdisjoint(self.names())


def _as_runs(dump: Dump, model: Model) -> Dump:
    """For a model of one input, input_0, output_0, input_1 and so on are a run for each number."""
    runs: dict[str, dict[str, Array]] = defaultdict(dict)
    for key, array in dump.runs[0].items():
        stem, _, number = key.rpartition("_")
        runs[number][stem] = array
    stems = [sorted(run) for run in runs.values()]
    numbered = len(runs) > 1 and all(map(str.isdigit, runs)) and all(stem == stems[0] for stem in stems)
    plain = len(dump.runs) == len(model.inputs) == 1 and not (dump.untyped or dump.text_errors)
    if plain and numbered and len(stems[0]) > 1 and any(is_input_name(stem, model.inputs) for stem in stems[0]):
        return replace(dump, runs=list(runs.values()))
    return dump


def dumped_inputs(model: Model, dumps: Sequence[Dump]) -> Iterator[InputArrays]:
    """The ways to read them, likeliest first."""
    if model.source is None:
        yield InputArrays("", [])  # refused when the model is started
        return
    _check_agreement(model, dumps)
    for dump in (dump for dump in dumps if dump.inputs is not None and len(dump.inputs) < len(model.inputs)):
        raise _made_without(dump, [spec.name for spec in model.inputs if spec.name not in (dump.inputs or ())][-1])
    for dump in reversed(dumps):
        for reading, _ in dump.readings():
            fits = input_fits(model, reading)
            for keys in _orders(fits, reading.runs[0]):
                runs = [{name: run[key] for name, key in keys.items()} for run in reading.runs]
                yield InputArrays(dump.path, runs)
                turned = [{name: _channel_last(run[name], fits[name].array.shape) for name in run} for run in runs]
                if any(turned[0][name] is not array for name, array in runs[0].items()):
                    yield InputArrays(f"{dump.path} (read as channel-last)", turned)


def _check_agreement(model: Model, dumps: Sequence[Dump]) -> None:
    held = [list(fits.values()) for dump in reversed(dumps) if (fits := input_fits(model, dump))]
    if len(held) == 2 and all(looks_like_input(fit.key) for fits in held for fit in fits):
        first, second = (np.sort(np.concatenate([fit.array.ravel() for fit in fits])) for fits in held)
        if first.shape != second.shape or not np.allclose(first, second, _SAME_RELATIVE, _SAME_ABSOLUTE):
            raise BndiagError(f"{dumps[0].path} and {dumps[1].path} hold different inputs; make both from the same")


def check_samples(model: Model, dump: Dump, samples: int) -> None:
    """Refuses another number of them than the dump's own input has."""
    first = next(iter(input_fits(model, dump).values()), None)
    if first and is_input_name(first.key, model.inputs) and dump.runs[0][first.key].ndim > 1:
        held = len(first.array) * len(dump.runs)
        if held != samples:
            raise OptionError(
                "input",
                f"--input is not the dump's own input: it has {count(samples, 'sample')}, and {first.key} in "
                f"{dump.path} has {held}; leave out --input, so that the dump's own is used",
            )


def _orders(fits: Mapping[str, Fit], arrays: Mapping[str, Array]) -> Iterator[dict[str, str]]:
    """A key for each input. Inputs of one shape whose names say nothing may be in any order."""
    keys = [fit.key for fit in fits.values()]
    count = 0 if not fits else 1 if keys == list(fits) else _MOST_ORDERS
    for order in islice(permutations(keys), count):
        if all(arrays[key].shape == arrays[usual].shape for key, usual in zip(order, keys, strict=True)):
            yield dict(zip(fits, order, strict=True))


def _specs_for(model: Model, dump: Dump) -> tuple[InputSpec, ...]:
    return model.inputs_for(dump.runs[0]) if dump.inputs is None else model.inputs_for(dump.inputs, by_position=True)


def check_all_given(model: Model, dump: Dump, given: Collection[str], imposed: Mapping[str, str]) -> None:
    """Refuses a dump that was made with other inputs than those that the model is `given`."""
    optional = (spec.name for spec in model.optional_inputs if spec.name in dump.runs[0])
    held = [name for name in dump.inputs or optional if imposed.get(name) != ""]
    if (lacking := [name for name in held if name not in given]) and (dump.inputs is None or len(held) > len(given)):
        raise BndiagError(
            f"{dump.path} was made with the input {lacking[-1]}, which the model does not get; give both sides the "
            f"same inputs, or pass --map {lacking[-1]}= if it has no effect"
        )
    if dump.inputs is not None and len(given) > len(dump.inputs):
        raise _made_without(dump, [name for name in given if name not in dump.inputs][-1])


def _made_without(dump: Dump, name: str) -> BndiagError:
    return BndiagError(f"{dump.path} was made without the input {name}, which the model gets; dump it again with that")


def input_fits(model: Model, dump: Dump) -> dict[str, Fit]:
    """Empty unless every input is there. Any flat array has the size of something, so that needs a name too."""
    arrays, specs = dump.runs[0], _specs_for(model, dump)
    named = {key: array for key, array in arrays.items() if looks_like_input(key) or is_input_name(key, specs)}
    shaped = {key: array for key, array in arrays.items() if array.ndim != 1 or key in named}
    named |= {key: arrays[key] for key in dump.inputs or () if key in arrays}
    unshaped = [replace(spec, shape=None) for spec in specs if spec.guessed]
    return next((fits for fits in (choose(shaped, specs), choose(named, unshaped)) if len(fits) == len(specs)), {})


def _channel_last(array: Array, shape: tuple[int, ...]) -> Array:
    """The array read as channel-last, where its shape cannot tell: it is flat, or the same either way."""
    stored = (shape[0], *shape[2:], shape[1]) if len(shape) > 2 else None
    ambiguous = stored and (array.shape == stored == shape or array.shape == (math.prod(shape),))
    return np.moveaxis(array.reshape(stored), -1, 1) if stored and ambiguous else array
