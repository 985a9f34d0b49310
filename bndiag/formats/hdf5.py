"""Reading HDF5 files."""

import io
import zipfile
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from bndiag.errors import BndiagError, summarize
from bndiag.formats.sniff import check_size, damaged
from bndiag.numerics.formats import Array, numpy_dtype
from bndiag.supervise import Child, Crash

LISTING_SECONDS = 20.0
_ATTRIBUTES = ("name", "dtype", "model_config", "layer_names")
_BYTES_A_SECOND = 10**7


class Hdf5File:
    """`objects` describes each group and dataset by its path, which is "" for the root.

    `member` names the HDF5 file where `path` is a zip archive around it.
    """

    def __init__(self, path: Path, member: str | None = None) -> None:
        self._path, self._member = path, member
        seconds = LISTING_SECONDS + path.stat().st_size / _BYTES_A_SECOND
        try:
            with closing(Child()) as child:  # The HDF5 library can loop for ever or crash on a damaged file.
                self.objects = child.call(_objects, path, member, seconds=seconds)
        except Crash as crash:
            problem = f"did not get through it in {seconds:.0f} s" if crash.is_late else "crashes on it"
            raise damaged(path, f"the HDF5 library {problem}") from None

    def arrays(self) -> dict[str, Array]:
        """The numeric datasets by their paths."""
        import h5py

        datasets = {name: entry for name, entry in self.objects.items() if "bytes" in entry}
        check_size(self._path, sum(dataset["bytes"] for dataset in datasets.values()))
        for name in (name for name, entry in datasets.items() if entry["elsewhere"]):
            raise BndiagError(f"{self._path}: the data of {name} lies in another file; save it in one file")
        arrays = {}
        try:
            with h5py.File(_content(self._path, self._member), "r") as file:
                for name, entry in datasets.items():
                    if entry.get("dtype") == "bfloat16":  # how Keras stores a type that HDF5 lacks
                        arrays[name] = np.asarray(file[name][()]).view(numpy_dtype("bfloat16"))
                    elif entry["kind"] in "fiub":
                        arrays[name] = np.asarray(file[name][()], file[name].dtype.newbyteorder("="))
        except (OSError, RuntimeError, LookupError, ValueError, TypeError) as error:
            raise damaged(self._path, summarize(error, 120)) from error
        return arrays


def _content(path: Path, member: str | None) -> Path | io.BytesIO:
    if member is None:
        return path
    with zipfile.ZipFile(path) as archive:
        return io.BytesIO(archive.read(member))


def _objects(path: Path, member: str | None) -> dict[str, dict[str, Any]]:
    import h5py

    def describe(item: Any) -> dict[str, Any]:
        found: dict[str, Any] = {key: _text(item.attrs[key]) for key in _ATTRIBUTES if key in item.attrs}
        if isinstance(item, h5py.Dataset) and item.shape is not None:
            is_elsewhere = bool(item.external or item.is_virtual)
            found |= {"bytes": item.nbytes, "kind": item.dtype.kind, "elsewhere": is_elsewhere}
        return found

    try:
        with h5py.File(_content(path, member), "r") as file:
            objects = {"": describe(file)}
            # It follows no link to another file.
            file.visititems(lambda name, item: objects.update({name: describe(item)}))
    except Exception as error:  # Its errors have no common base.
        raise damaged(path, summarize(error, 120)) from error
    return objects


def _text(attribute: object) -> str:
    return attribute.decode(errors="replace") if isinstance(attribute, bytes) else str(attribute)
