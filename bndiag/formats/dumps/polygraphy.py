"""Inputs and outputs as Polygraphy saves them: an .npy, an .npz or a torch tensor for each, inside JSON."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np

from bndiag.errors import BndiagError
from bndiag.formats.dumps.array_files import archive_arrays, parse_json
from bndiag.formats.pytorch.inert_pickle import read_pickle
from bndiag.formats.pytorch.weights import is_tensor, to_array
from bndiag.numerics.formats import Array
from bndiag.support.wording import decode

_ZIP_START = "PK\x03\x04"
"""The oldest releases wrote an .npz as Latin-1 text, and later ones in base64."""


def read_polygraphy(path: Path) -> list[dict[str, Array]]:
    """The arrays of each iteration. Of several runners, the first counts."""
    content = parse_json(path, decode(path.read_bytes()))
    try:
        if isinstance(content, dict) and content.get("polygraphy_class") == "RunResults":
            iterations = [iteration["outputs"] for iteration in content["lst"][0][1]]
        else:
            iterations = content if isinstance(content, list) else [content]
        return [{name: _array(path, value) for name, value in iteration.items()} for iteration in iterations]
    except BndiagError:
        raise
    except Exception as error:  # NumPy, zipfile and its decompressors each have their own
        raise BndiagError(
            f"{path}: this JSON is not what Polygraphy's --save-inputs or --save-outputs writes; save an .npz"
        ) from error


def _array(path: Path, value: Any) -> Array:
    payload = value.get("values", value)
    if "tensor" in payload:
        tensor = read_pickle(path, zipped=True, embedded=base64.b64decode(payload["tensor"]))
        if not is_tensor(tensor):
            raise TypeError("the payload is no tensor")
        return to_array(tensor)
    text = payload["array"]
    content = text.encode("latin-1") if text.startswith(_ZIP_START) else base64.b64decode(text)
    if content.startswith(_ZIP_START.encode()):
        (array,) = dict(archive_arrays(path, io.BytesIO(content))).values()
        return array
    return np.lib.format.read_array(io.BytesIO(content))
