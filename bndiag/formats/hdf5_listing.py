"""A program that prints an HDF5 file's objects as JSON: PATH, then its member if it is a zip archive.

It runs as a child process, because the HDF5 library can loop for ever or crash on a damaged file.
"""

import io
import json
import sys
import zipfile
from typing import Any

import h5py

_ATTRIBUTES = ("name", "dtype", "model_config", "layer_names")


def _text(attribute: object) -> str:
    return attribute.decode(errors="replace") if isinstance(attribute, bytes) else str(attribute)


def _describe(item: Any) -> dict[str, Any]:
    found: dict[str, Any] = {key: _text(item.attrs[key]) for key in _ATTRIBUTES if key in item.attrs}
    if isinstance(item, h5py.Dataset) and item.shape is not None:
        found |= {"bytes": item.nbytes, "kind": item.dtype.kind, "elsewhere": bool(item.external or item.is_virtual)}
    return found


def main(path: str, member: str | None = None) -> None:
    with h5py.File(io.BytesIO(zipfile.ZipFile(path).read(member)) if member else path, "r") as file:
        objects = {"": _describe(file)}
        file.visititems(lambda name, item: objects.update({name: _describe(item)}))  # follows no link to other files
    json.dump(objects, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
