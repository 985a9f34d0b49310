"""Reading HDF5 files."""

import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from bndiag.errors import BndiagError, summarize
from bndiag.formats.sniff import check_size, damaged
from bndiag.numerics.formats import Array, numpy_dtype

LISTING_SECONDS = 20.0
_BYTES_A_SECOND = 10**7


class Hdf5File:
    """`objects` describes each group and dataset by its path, which is "" for the root.

    `member` names the HDF5 file where `path` is a zip archive around it.
    """

    def __init__(self, path: Path, member: str | None = None) -> None:
        self._path, self._member = path, member
        program = [sys.executable, "-P", str(Path(__file__).with_name("hdf5_listing.py")), str(path)]
        seconds = LISTING_SECONDS + path.stat().st_size / _BYTES_A_SECOND
        try:
            child = subprocess.run(program + ([member] if member else []), capture_output=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            raise damaged(path, f"the HDF5 library did not get through it in {seconds:.0f} s") from None
        if child.returncode:
            last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise damaged(path, summarize(Exception(last_line or "the HDF5 library crashes on it"), 120))
        self.objects: dict[str, dict[str, Any]] = json.loads(child.stdout)

    def arrays(self) -> dict[str, Array]:
        """The numeric datasets by their paths."""
        import h5py

        datasets = {name: each for name, each in self.objects.items() if "bytes" in each}
        check_size(self._path, sum(each["bytes"] for each in datasets.values()))
        for name in (name for name, each in datasets.items() if each["elsewhere"]):
            raise BndiagError(f"{self._path}: the data of {name} lies in another file; save it in one file")
        arrays = {}
        try:
            with h5py.File(self._content(), "r") as file:
                for name, each in datasets.items():
                    if each.get("dtype") == "bfloat16":  # how Keras stores a type that HDF5 lacks
                        arrays[name] = np.asarray(file[name][()]).view(numpy_dtype("bfloat16"))
                    elif each["kind"] in "fiub":
                        arrays[name] = np.asarray(file[name][()], file[name].dtype.newbyteorder("="))
        except (OSError, RuntimeError, LookupError, ValueError, TypeError) as error:
            raise damaged(self._path, summarize(error, 120)) from error
        return arrays

    def _content(self) -> Path | io.BytesIO:
        if self._member is None:
            return self._path
        with zipfile.ZipFile(self._path) as archive:
            return io.BytesIO(archive.read(self._member))
