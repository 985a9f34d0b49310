"""What the user gave as inputs, as files to be read one at a time."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bndiag.cases.feed import InputArrays, InputFiles, check_names
from bndiag.cases.fitting import is_input_name
from bndiag.cases.images import Preprocessing, image_files, left_out
from bndiag.cases.loaders import LoadedBatches
from bndiag.cases.processed import Processed
from bndiag.errors import BndiagError, OptionError
from bndiag.formats.dumps.dump import MANIFEST_NAME, Dump, array_name, dump_files, read_dump
from bndiag.formats.pytorch.weights import is_tensor, to_array
from bndiag.formats.sniff import sniff
from bndiag.graph.model import InputSpec, Model
from bndiag.job import Inputs
from bndiag.numerics.formats import Array
from bndiag.support.wording import count, some, spell_shape

Reader = tuple[str, Callable[[], Mapping[str, Array]]]
"""A file's name, and the function that gives its arrays."""


@dataclass(frozen=True)
class InputSource:
    """One `--input`. `name` is the model's input that it is for, or "" for whichever it fits."""

    name: str
    label: str
    readers: Sequence[Reader]
    notes: tuple[str, ...] = ()
    labels: Array | None = None


def array_names(sources: Sequence[InputSource]) -> list[str]:
    """What the user calls the arrays of the first sample."""
    return [name for source in sources for name in ([source.name] if source.name else source.readers[0][1]())]


def array_source(name: str, tensor: object) -> InputSource:
    return InputSource(name, "given", [("the input", partial(dict, array=to_array(tensor)))])


def input_sources(model: Model, inputs: Inputs, image_options: Mapping[str, object]) -> list[InputSource] | None:
    """None for objects that are to be passed to a module as they are."""
    if not model.inputs:
        raise BndiagError(f"{model.path}: the model takes no inputs; drop --input")
    if isinstance(inputs, InputArrays):
        return [InputSource("", inputs.label, [(inputs.label, partial(dict, run)) for run in inputs.runs])]
    if isinstance(inputs, Processed):
        return [_processed(inputs, model)]
    if isinstance(inputs, LoadedBatches):
        loaded: list[Reader] = [("the DataLoader", partial(inputs.inputs, file, model)) for file in inputs.files]
        return [InputSource("", "the DataLoader", loaded, inputs.notes(model), inputs.labels(model))]
    if isinstance(inputs, InputFiles):
        items: list[tuple[str, object]] = list(inputs.paths)
    elif isinstance(inputs, Mapping):
        items = list(inputs.items())
    else:
        items = [("", given) for given in (inputs if isinstance(inputs, list | tuple) else [inputs])]
    if model.framework == "pytorch" and not (items and all(isinstance(given, str | os.PathLike) for _, given in items)):
        return None
    specs = tuple(dict.fromkeys((*model.inputs, *model.optional_inputs)))
    check_names((name for name, _ in items), specs, "--input")
    sources = []
    for name, item in items:
        wanted = [spec for spec in specs if name in ("", spec.name)]
        if isinstance(item, str | os.PathLike) and not os.path.lexists(item):
            raise OptionError("input", f"{item}: no such file; check the path")
        if isinstance(item, str | os.PathLike) and (pictures := image_files(Path(item))):
            how = Preprocessing.of(image_options, wanted[0])
            readers: list[Reader] = [(str(path), partial(how.read, path)) for path in pictures]
            sources.append(InputSource(name, str(item), readers, (str(how), *_unused(Path(item), pictures))))
        elif isinstance(item, str | os.PathLike):
            files = _array_files(Path(item), None if name else model)
            sources.append(InputSource(name, str(item), _readers(files, wanted), _unused(Path(item), files)))
        elif is_tensor(item):
            sources.append(array_source(name, item))
        else:
            raise BndiagError(f"an input is a path, an array or a tensor, not {type(item).__name__}")
    return sources


def _processed(inputs: Processed, model: Model) -> InputSource:
    if inputs.images is None:
        label = f"--text through the tokenizer of {inputs.source.label}"
        return InputSource("", label, [("--text", partial(inputs.tokens, model))])
    pictures = image_files(inputs.images)
    notes = (
        f"images went through the processor of {inputs.source.label}; see --image",
        *_unused(inputs.images, pictures),
    )
    return InputSource("", str(inputs.images), [(str(path), partial(inputs.pixels, path)) for path in pictures], notes)


def _unused(path: Path, files: Sequence[Path]) -> tuple[str, ...]:
    """What the report must say of a folder's other files."""
    others = left_out(path, files) if path not in files else []
    return (f"in {path}, these were left out: {some(others)}",) if others else ()


def _array_files(path: Path, model: Model | None) -> list[Path]:
    """A folder holds a file per sample or batch, unless it is one dump, with a file per input of the `model`."""
    files = dump_files(path) if path.is_dir() and not (path / MANIFEST_NAME).is_file() else [path]
    specs = model.inputs_for([array_name(file) for file in files]) if model else ()
    named = sum(is_input_name(array_name(file), specs) for file in files)
    one_array_each = all(file.suffix.lower() not in (".npz", ".json") for file in files)
    if len(files) > 1 and one_array_each and (len(specs) > 1 or (specs and named == 1)):
        return [path]
    return files


def _readers(files: Sequence[Path], specs: Sequence[InputSpec]) -> list[Reader]:
    readers: list[Reader] = []
    for file in files:
        if file.is_dir() or sniff(file) == "json":  # these can hold several runs
            readers += [(str(file), partial(dict, run)) for run in input_runs(read_dump(file), specs)]
        else:
            readers.append((str(file), partial(_only_run, file, specs)))
    return readers


def _only_run(file: Path, specs: Sequence[InputSpec]) -> Mapping[str, Array]:
    return input_runs(read_dump(file), specs)[0]


def input_runs(dump: Dump, specs: Sequence[InputSpec]) -> list[Mapping[str, Array]]:
    """The dump's runs, with each table in the shape of the input that it fits. One row or one column stays flat."""
    tables = {name: rows for name, rows in dump.row_lengths.items() if len(rows) > 1 and max(rows) > 1}
    runs: list[Mapping[str, Array]] = []
    for run in dump.runs:
        shaped = {name: _as_samples(run[name], tables[name], specs) for name in tables}
        for name, array in shaped.items():
            if array is None and (len(run) == 1 or is_input_name(name, specs)):
                raise _misfit(dump.path, tables[name], specs)
        runs.append({name: array for name, array in (run | shaped).items() if array is not None})
    return runs


def _as_samples(values: Array, rows: Sequence[int], specs: Sequence[InputSpec]) -> Array | None:
    """A row holds a whole sample, or its last axes, as `numpy.savetxt` needs them for an image."""
    is_rectangular = len(set(rows)) == 1
    has_open_shape = False
    with_samples = [spec for spec in specs if spec.shape is None or len(spec.shape) > 1]
    if not with_samples:
        return values
    for spec in with_samples:
        sample = [size or 0 for size in (spec.shape or (None, None))[1:]]
        widths = {math.prod(sample[axis:]) for axis in range(len(sample))}
        if is_rectangular and all(sample) and rows[0] in widths and values.size % math.prod(sample) == 0:
            return values.reshape(-1, *sample)
        has_open_shape |= spec.guessed or not all(sample)
    return values.reshape(len(rows), -1) if is_rectangular and has_open_shape else None


def _misfit(path: str, rows: Sequence[int], specs: Sequence[InputSpec]) -> BndiagError:
    columns = count(rows[0], "column") if len(set(rows)) == 1 else f"{min(rows)} to {max(rows)} columns"
    takes = some(f"{spec.name} {spell_shape(spec.shape or ())}" for spec in specs)
    return BndiagError(
        f"{path}: the table has {count(len(rows), 'row')} of {columns}, and the model takes {takes}; "
        "give each sample one row, without a column of labels"
    )
