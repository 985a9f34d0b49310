"""Reading one file of named arrays, in any of the formats that carry shapes."""

import json
import math
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from bndiag.errors import BndiagError, summarize
from bndiag.formats.hdf5 import Hdf5File
from bndiag.formats.pytorch.inert_pickle import read_pickle
from bndiag.formats.pytorch.weights import is_tensor, join, to_array
from bndiag.formats.safetensors_file import read_safetensors
from bndiag.formats.sniff import Kind, check_size, damaged
from bndiag.numerics.formats import Array

SHAPED_KINDS = ("npy", "npz", "safetensors", "torch", "pickle", "hdf5")


def read_shaped(path: Path, kind: Kind, name: str) -> dict[str, Array]:
    """`name` is for an array that has none. An .npy file is mapped, not read."""
    try:
        if kind == "npy":
            with path.open("rb") as file:
                _promised_bytes(path, file)
            return {name: np.load(path, mmap_mode="r")}
        if kind == "npz":
            return dict(archive_arrays(path, path))
        if kind == "safetensors":
            return {key: to_array(array) for key, array in read_safetensors(path).items()}
        if kind == "hdf5":
            return Hdf5File(path).arrays()
        return {key or name: array for key, array in _tensors(read_pickle(path, zipped=kind == "torch"), "")}
    except BndiagError:
        raise
    except Exception as error:  # NumPy parses a header with several tools, each with its own errors
        raise damaged(path, summarize(error, 120)) from error


def archive_arrays(path: Path, content: Path | IO[bytes]) -> Iterator[tuple[str, Array]]:
    """Those of an .npz, which is the file at `path` or lies within it."""
    with zipfile.ZipFile(content) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        check_size(path, sum(member.file_size for member in members))
        for member in members:
            with archive.open(member) as file:
                if _promised_bytes(path, file) > member.file_size:
                    raise damaged(path, f"{member.filename} is shorter than its header says")
                file.seek(0)
                yield member.filename.removesuffix(".npy"), np.lib.format.read_array(file)


def _promised_bytes(path: Path, file: IO[bytes]) -> int:
    """By the header of an .npy file. Refuses one of Python objects."""
    formats = np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    shape, _, dtype = read(file)
    if dtype.hasobject:
        raise BndiagError(f"{path}: holds Python objects, which need pickle and could run code; save plain arrays")
    return math.prod(shape) * dtype.itemsize


def _tensors(content: object, name: str) -> Iterator[tuple[str, Array]]:
    if is_tensor(content):
        yield name, to_array(content)
    elif isinstance(content, Mapping | list | tuple):
        for key, value in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from _tensors(value, join(name, str(key)))


def read_tensor_proto(path: Path, name: str) -> dict[str, Array]:
    """A .pb file of ONNX's test data sets."""
    import onnx

    try:
        tensor = onnx.load_tensor(path, format="protobuf")
        return {tensor.name or name: onnx.numpy_helper.to_array(tensor, str(path.parent))}
    except Exception as error:  # protobuf, onnx and NumPy each have their own
        raise damaged(path, f"not an ONNX tensor: {summarize(error, 80)}") from error


def parse_json(path: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, summarize(error, 120)) from error
