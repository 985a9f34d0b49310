"""Writing bndiag's own dumps. docs/formats.md describes the files."""

import json
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from bndiag.formats.dumps.dump import DUMP_VERSION, MANIFEST_NAME, METADATA_KEY
from bndiag.numerics.formats import Array
from bndiag.support.files import atomic_folder
from bndiag.version import __version__


@dataclass(frozen=True)
class Recording:
    """Arrays by name, the inputs first, and what made them. `model` is the digest of its files."""

    arrays: dict[str, Array]
    inputs: list[str]
    outputs: list[str]
    run: dict[str, Any]
    ordered_outputs: bool = True
    model: str | None = None


def _header(recording: Recording) -> dict[str, Any]:
    run = {key: recording.run[key] for key in ("backend", "device", "precision")}
    names = {"inputs": recording.inputs, "outputs": recording.outputs, "ordered_outputs": recording.ordered_outputs}
    return {"version": DUMP_VERSION, "written_by": f"bndiag {__version__}", "model": recording.model, **run, **names}


def write_npz(recording: Recording, file: BinaryIO) -> None:
    # numpy.savez takes the names as keywords, and so cannot write one called "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in {**recording.arrays, METADATA_KEY: np.array(json.dumps(_header(recording)))}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def write_raw(recording: Recording, path: Path) -> None:
    """A little-endian file for each array, in C order, and a manifest."""
    entries = []
    with atomic_folder(path) as folder:
        for index, (name, array) in enumerate(recording.arrays.items()):
            file = f"{index:03d}_{re.sub(r'[^A-Za-z0-9]+', '_', name).strip('_')[-80:]}.bin"
            np.ascontiguousarray(array, array.dtype.newbyteorder("<")).tofile(folder / file)
            entries.append({"name": name, "file": file, "dtype": array.dtype.name, "shape": array.shape})
        (folder / MANIFEST_NAME).write_text(json.dumps(_header(recording) | {"tensors": entries}, indent=1) + "\n")
