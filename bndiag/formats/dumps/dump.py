"""Reading dumps: a model's inputs or activations, as one file or a folder."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from bndiag.errors import BndiagError, summarize
from bndiag.formats.dumps.array_files import SHAPED_KINDS, parse_json, read_shaped, read_tensor_proto
from bndiag.formats.dumps.polygraphy import read_polygraphy
from bndiag.formats.dumps.text_arrays import read_text_array
from bndiag.formats.sniff import Kind, check_size, damaged, natural_order, sniff
from bndiag.numerics.formats import Array, is_float, numpy_dtype
from bndiag.support.wording import decode, spell_shape

DUMP_VERSION = 1
METADATA_KEY, MANIFEST_NAME = "__bndiag__", "manifest.json"
RAW_DTYPES = ("float32", "float64", "float16", "bfloat16")
_RAW_SUFFIXES, _TEXT_SUFFIXES = (".bin", ".raw", ".dat", ".data"), (".csv", ".tsv", ".txt")
_SHAPED_SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth", ".h5", ".hdf5", ".pb", ".json")
_SUFFIXES = _SHAPED_SUFFIXES + _RAW_SUFFIXES + _TEXT_SUFFIXES
BINARY_SUFFIXES = tuple(suffix for suffix in _SHAPED_SUFFIXES + _RAW_SUFFIXES if suffix != ".json")
_NOT_DUMPS = (
    ".md", ".html", ".htm", ".log", ".png", ".jpg", ".jpeg", ".py", ".sh", ".toml", ".yaml", ".yml", ".xml", ".onnx",
    ".zip", ".tar", ".gz",
)  # fmt: skip
_LAYOUTS = {"channels_first": False, "channels_last": True, "nchw": False, "nhwc": True}


@dataclass(frozen=True)
class Dump:
    """`runs` holds the arrays of each run of the model, in the order in which they were written.

    An array without a known shape is flat. `text_errors` is the RMS error that text made in each, and
    `row_lengths` has its rows there. `channels_last` is the layout where a manifest gives it, and `untyped` names the
    raw files, whose dtype is a guess. `unread` names a folder's files that may hold tensors, in no known format.

    A dump that bndiag wrote states its `precision` and lists its `inputs` and `outputs`, unless it is from a
    release that saved `floats_only`. Those that came in a dict are not `ordered_outputs`.
    """

    path: str
    runs: Sequence[dict[str, Array]]
    text_errors: dict[str, float] = field(default_factory=dict)
    channels_last: dict[str, bool] = field(default_factory=dict)
    untyped: frozenset[str] = frozenset()
    unread: tuple[str, ...] = ()
    precision: str | None = None
    inputs: tuple[str, ...] | None = None
    outputs: tuple[str, ...] | None = None
    floats_only: bool = False
    ordered_outputs: bool = True
    row_lengths: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def readings(self) -> Iterator[tuple["Dump", str | None]]:
        """The dump with its raw files read as each float type in turn, and that type."""
        yield self, RAW_DTYPES[0] if self.untyped else None
        for name in RAW_DTYPES[1:] if self.untyped else ():
            arrays = {
                key: _retyped(array, name) if key in self.untyped else array for key, array in self.runs[0].items()
            }
            yield replace(self, runs=[arrays]), name


def _retyped(array: Array, dtype: str) -> Array:
    content, wanted = array.view(np.uint8), numpy_dtype(dtype)
    return content.view(wanted) if content.size % wanted.itemsize == 0 else array


def dump_files(folder: Path) -> list[Path]:
    """The files of a folder that can hold arrays, in natural order.

    Notes and logs lie in such folders too, so .txt, .json and unknown extensions count only where nothing else does.
    """
    files = [path for path in folder.iterdir() if path.is_file() and not path.name.startswith(".")]
    files = sorted((path for path in files if path.name != MANIFEST_NAME), key=natural_order)
    kinds = _unknown_files(folder)
    shaped = {path for path, kind in kinds.items() if kind in ("npy", "npz", "tensor")}
    for suffixes in (set(_SUFFIXES) - {".txt", ".json"}, _TEXT_SUFFIXES, _SHAPED_SUFFIXES):
        if found := [path for path in files if path.suffix.lower() in suffixes or path in shaped]:
            return found
    if found := [path for path, kind in kinds.items() if kind in (*SHAPED_KINDS, "text")]:
        return found
    raise BndiagError(f"{folder}: the folder holds no arrays; save them as .npy, .npz, .csv, .pb or raw .bin files")


def _unknown_files(folder: Path) -> dict[Path, Kind]:
    """What those files hold whose extension is neither a dump's nor, as .md and .png are, that of something else."""
    found = {}
    for file in sorted(folder.iterdir(), key=natural_order):
        foreign = file.name.startswith(".") or any(suffix.lower() in _SUFFIXES + _NOT_DUMPS for suffix in file.suffixes)
        if file.is_file() and not foreign:
            with suppress(BndiagError):
                found[file] = sniff(file)
    return found


def array_name(file: Path) -> str:
    """What follows the last dot is part of it, as in "layer1.0", unless that is an extension of a dump."""
    return file.stem if file.suffix.lower() in _SUFFIXES else file.name


def read_dump(path: Path) -> Dump:
    if path.name == MANIFEST_NAME or (path / MANIFEST_NAME).is_file():
        return _read_manifest(path if path.name == MANIFEST_NAME else path / MANIFEST_NAME)
    if not path.is_dir():
        return _read_file(path)
    files = dump_files(path)
    others = {file: kind for file, kind in _unknown_files(path).items() if file not in files}
    read = {file: _read_file(file) for file in files}
    for file in (file for file, kind in others.items() if kind == "text"):
        with suppress(BndiagError):  # it may be a note that has numbers in it
            read[file] = _read_file(file)
    files, unread = sorted(read, key=natural_order), [file.name for file in others if file not in read]
    parts = [read[file] for file in files]
    runs = [run for part in parts for run in part.runs]
    if len(runs) > 1 and runs[0] and all(run.keys() == runs[0].keys() for run in runs):  # a file for each run
        if len(runs[0]) > 1 or files[0].suffix.lower() == ".json":
            return Dump(str(path), runs, unread=tuple(unread))
        runs = [{array_name(file): next(iter(run.values()))} for file, run in zip(files, runs, strict=False)]
    return Dump(
        str(path),
        [{name: array for run in runs for name, array in run.items()}],
        {name: error for part in parts for name, error in part.text_errors.items()},
        untyped=frozenset().union(*(part.untyped for part in parts)),
        unread=tuple(unread),
        row_lengths={name: rows for part in parts for name, rows in part.row_lengths.items()},
    )


def _read_file(path: Path) -> Dump:
    kind, suffix, name = sniff(path), path.suffix.lower(), array_name(path)
    if kind == "tensor" or (suffix == ".pb" and kind in ("onnx", "other")):
        try:
            return Dump(str(path), [_numeric(read_tensor_proto(path, name))])
        except BndiagError:
            if suffix not in _RAW_SUFFIXES:
                raise
    if kind == "pickle" and suffix in _RAW_SUFFIXES:  # raw floats can begin with any two bytes
        kind = "other"
    if kind in SHAPED_KINDS:
        arrays = read_shaped(path, kind, name)
        header = parse_json(path, str(arrays.pop(METADATA_KEY))) if METADATA_KEY in arrays else None
        return _with_header(Dump(str(path), [_numeric(arrays)]), path, header)
    if kind == "text" or suffix in _TEXT_SUFFIXES:
        text = read_text_array(path)
        return Dump(str(path), [{name: text.values}], {name: text.error}, row_lengths={name: text.row_lengths})
    if suffix in _RAW_SUFFIXES:
        dtype = RAW_DTYPES[0] if path.stat().st_size % 4 == 0 else "float16"
        return Dump(str(path), [{name: _read_raw(path, dtype)}], untyped=frozenset([name]))
    if kind == "json":
        return Dump(str(path), [_numeric(run) for run in read_polygraphy(path)] or [{}])
    raise BndiagError(f"{path}: not a dump that bndiag reads, or damaged; use numpy.savez, or name raw floats *.bin")


def _numeric(arrays: dict[str, Array]) -> dict[str, Array]:
    return {name: _native(array) for name, array in arrays.items() if array.dtype.kind in "fiub" or is_float(array)}


def _native(array: Array) -> Array:
    """torch takes no other byte order."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _read_raw(path: Path, dtype: str) -> Array:
    size, wanted = path.stat().st_size, numpy_dtype(dtype)
    check_size(path, size)
    if not wanted.itemsize:
        raise ValueError(f"{dtype} is no type of number")
    if size % wanted.itemsize:
        raise damaged(path, f"{size:,} bytes are no whole number of {dtype} values")
    return _native(np.fromfile(path, np.uint8).view(wanted))


def _with_header(dump: Dump, path: Path, header: object) -> Dump:
    if not isinstance(header, dict):
        return dump
    if (version := header.get("version", DUMP_VERSION)) != DUMP_VERSION:
        raise BndiagError(f"{path}: dump format {version} is newer than this bndiag reads; upgrade bndiag")
    if not str(header.get("written_by")).startswith("bndiag"):
        return dump
    lists = (header.get(key) for key in ("inputs", "outputs"))
    inputs, outputs = (tuple(map(str, names)) if isinstance(names, list) else None for names in lists)
    dump = replace(dump, inputs=inputs, ordered_outputs=header.get("ordered_outputs") is not False)
    return replace(dump, precision=str(header.get("precision")), outputs=outputs, floats_only=outputs is None)


def _read_manifest(path: Path) -> Dump:
    """The listed tensors, in the manifest's order."""
    sniff(path)
    manifest = parse_json(path, decode(path.read_bytes()))
    dump = _with_header(Dump(str(path.parent), [{}]), path, manifest)
    try:
        entries = manifest.get("tensors", manifest) if isinstance(manifest, dict) else manifest
        if isinstance(entries, dict):
            entries = [{"name": name, **entry} for name, entry in entries.items() if name != "version"]
        for entry in entries:
            _add_entry(dump, path.parent, entry)
    except (TypeError, LookupError, AttributeError, ValueError) as error:
        raise BndiagError(
            f"{path}: cannot be understood ({type(error).__name__}: {summarize(error, 80)}); each of its "
            '"tensors" needs a name, and may give file, dtype, shape and layout (channels_first or channels_last)'
        ) from error
    return dump


def _add_entry(dump: Dump, folder: Path, entry: dict[str, Any]) -> None:
    name = str(entry["name"])
    guesses = [name + suffix for suffix in ("", *_RAW_SUFFIXES, *_TEXT_SUFFIXES, ".npy")]
    candidates, usual = ([entry["file"]], entry["file"]) if "file" in entry else (guesses, f"{name}.bin")
    if any(Path(candidate).is_absolute() or ".." in Path(candidate).parts for candidate in candidates):
        raise BndiagError(f"{folder / MANIFEST_NAME}: the file of {name} lies outside the folder; move it there")
    file = folder / next((candidate for candidate in candidates if (folder / candidate).is_file()), usual)
    kind, dtype = sniff(file), entry.get("dtype", RAW_DTYPES[0])
    if kind == "text" and file.stat().st_size == math.prod(entry.get("shape", [0])) * numpy_dtype(dtype).itemsize:
        kind = "other"  # bytes that happen to be letters
    if kind in ("npy", "text") or file.suffix.lower() in _TEXT_SUFFIXES:
        part = _read_file(file)
        (array,) = part.runs[0].values()
        dump.text_errors[name] = sum(part.text_errors.values())
    else:
        array = _read_raw(file, dtype)
    shape = entry.get("shape", array.shape)
    if math.prod(shape) != array.size:
        raise damaged(file, f"it holds {array.size:,} values, and the manifest says {spell_shape(shape)}")
    dump.runs[0][name] = array.reshape(shape)
    if "layout" in entry:
        dump.channels_last[name] = _LAYOUTS[entry["layout"].lower().replace("-", "_")]
