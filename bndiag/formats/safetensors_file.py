"""Reading safetensors files without torch."""

import json
import math
from pathlib import Path

import numpy as np

from bndiag.errors import summarize
from bndiag.formats.sniff import damaged
from bndiag.numerics.formats import Array, numpy_dtype

_BEYOND_NUMPY = {
    "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip
_PACKED = ("F4", "F6")
_LENGTH_BYTES = 8


def read_safetensors(path: Path) -> dict[str, Array]:
    """Floats of less than a byte are passed over."""
    from safetensors import SafetensorError, safe_open

    arrays = {}
    try:
        with safe_open(path, framework="np") as file:  # checks the header against the file
            starts, keys = _starts(path), file.keys()
            for key in keys:
                view = file.get_slice(key)
                stored, shape = view.get_dtype(), view.get_shape()
                if stored in _BEYOND_NUMPY:
                    values = np.fromfile(path, numpy_dtype(_BEYOND_NUMPY[stored]), math.prod(shape), offset=starts[key])
                    arrays[key] = values.reshape(shape)
                elif not stored.startswith(_PACKED):
                    arrays[key] = file.get_tensor(key)
    except (SafetensorError, TypeError, AttributeError, ValueError) as error:
        raise damaged(path, summarize(error)) from error
    return arrays


def _starts(path: Path) -> dict[str, int]:
    """Where in the file each tensor's bytes begin."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        return {key: file.tell() + entry["data_offsets"][0] for key, entry in header.items() if key != "__metadata__"}
