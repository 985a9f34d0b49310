"""Reading files of named arrays: a model's inputs, or a dump of its activations."""

import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from bndiag.errors import BndiagError, summarize
from bndiag.loaders.sniff import damaged, sniff
from bndiag.numerics.formats import Array

ARRAY_SUFFIXES = (".npy", ".npz")


def natural_order(name: object) -> list[object]:
    """A sort key that puts "bn2" before "bn10"."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(name)))]


def array_files(folder: Path) -> list[Path]:
    files = [each for each in folder.iterdir() if each.suffix.lower() in ARRAY_SUFFIXES]
    files = [each for each in files if not each.name.startswith(".")]
    if not files:
        raise BndiagError(f"{folder}: the folder holds no .npy or .npz files")
    return sorted(files, key=natural_order)


def read_arrays(path: Path) -> Mapping[str, Array]:
    """The numeric arrays of one file, by name. An .npy file is mapped, and takes the file's name."""
    kind = sniff(path)
    if kind not in ("npy", "npz"):
        raise BndiagError(f"{path}: not an .npy or .npz file; save the arrays with numpy.save or numpy.savez")
    try:
        arrays = {path.stem: np.load(path, mmap_mode="r")} if kind == "npy" else dict(_archive_arrays(path))
    except Exception as error:  # NumPy parses the header with several tools, each with its own errors
        if "pickle" in str(error) or "Python objects" in str(error):
            raise BndiagError(
                f"{path}: holds Python objects, which need pickle and could run code; save plain arrays"
            ) from None
        raise damaged(path, summarize(error, 120)) from error
    return {name: array for name, array in arrays.items() if array.dtype.kind in "fiub"}


def _archive_arrays(path: Path) -> Iterator[tuple[str, Array]]:
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name.endswith(".npy"):
                with archive.open(name) as file:
                    yield name.removesuffix(".npy"), np.lib.format.read_array(file)
