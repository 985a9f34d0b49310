"""Reading HDF5 files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from bndiag.errors import BndiagError, summarize
from bndiag.loaders.sniff import check_size, damaged
from bndiag.numerics.formats import Array, numpy_dtype


@contextmanager
def open_hdf5(path: Path, content: IO[bytes] | None = None) -> Iterator[Any]:
    """`content` is the HDF5 data where `path` is an archive around it."""
    try:
        with h5py.File(content or path, "r") as file:
            yield file
    except (OSError, RuntimeError, LookupError, ValueError, TypeError, AttributeError) as error:
        raise damaged(path, summarize(error, 120)) from error


def read_datasets(file: Any, path: Path) -> dict[str, Array]:
    """The numeric datasets by their paths. Links to other files are not followed."""
    datasets: dict[str, Any] = {}
    file.visititems(lambda name, item: datasets.update({name: item}) if isinstance(item, h5py.Dataset) else None)
    check_size(path, sum(each.nbytes for each in datasets.values() if each.shape is not None))
    arrays = {}
    for name, dataset in datasets.items():
        if dataset.external or dataset.is_virtual:
            raise BndiagError(f"{path}: the data of {name} lies in another file; save it in one file")
        if text_of(dataset.attrs.get("dtype")) == "bfloat16":  # how Keras stores a type that HDF5 lacks
            arrays[name] = np.asarray(dataset[()]).view(numpy_dtype("bfloat16"))
        elif dataset.dtype.kind in "fiub" and dataset.shape is not None:
            arrays[name] = np.asarray(dataset[()], dataset.dtype.newbyteorder("="))
    return arrays


def text_of(attribute: object) -> str:
    return attribute.decode(errors="replace") if isinstance(attribute, bytes) else str(attribute or "")
