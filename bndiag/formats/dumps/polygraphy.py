"""Inputs and outputs as Polygraphy saves them: base64 .npy inside JSON."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np

from bndiag.errors import BndiagError
from bndiag.formats.dumps.array_files import parse_json
from bndiag.numerics.formats import Array
from bndiag.support.wording import decode


def read_polygraphy(path: Path) -> list[dict[str, Array]]:
    """The arrays of each iteration. Of several runners, the first counts."""
    content = parse_json(path, decode(path.read_bytes()))
    try:
        if isinstance(content, dict) and content.get("polygraphy_class") == "RunResults":
            iterations = [each["outputs"] for each in content["lst"][0][1]]
        else:
            iterations = content if isinstance(content, list) else [content]
        return [{name: _array(value) for name, value in each.items()} for each in iterations]
    except (ValueError, LookupError, TypeError, AttributeError, EOFError) as error:
        raise BndiagError(
            f"{path}: this JSON is not what Polygraphy's --save-inputs or --save-outputs writes; save an .npz"
        ) from error


def _array(value: Any) -> Array:
    return np.lib.format.read_array(io.BytesIO(base64.b64decode(value.get("values", value)["array"])))
