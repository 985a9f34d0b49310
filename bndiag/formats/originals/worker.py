"""What the child process of an original does.

The libraries are kept out of the parent because they can crash on a damaged file, and clash with torch and onnxruntime.
"""

import gc
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

from bndiag.errors import BndiagError, summarize
from bndiag.formats.originals.original import Original
from bndiag.numerics.formats import Array
from bndiag.support.imports import Factory

MODULES = {"keras": "keras_model", "tensorflow": "saved_model", "litert": "tflite", "openvino": "openvino_ir"}
"""By the extra that installs its library. Each has `import_library` and `load`."""
_KEPT_MODELS = 2
"""A reference and a suspect."""
_COLOURS = re.compile(r"\x1b\[\d+m")


@dataclass(frozen=True)
class Source:
    """`modified` tells a file from an earlier one of the same name."""

    path: Path
    modified: int
    trust: bool
    factory: Factory | None


@dataclass(frozen=True)
class Failure:
    reason: str


def _module(library: str) -> Any:
    return import_module(f"bndiag.formats.originals.{MODULES[library]}")


@lru_cache(_KEPT_MODELS)
def _loaded(library: str, source: Source) -> Original:
    return _module(library).load(source.path, source.trust, source.factory)


def answer(library: str, source: Source, inputs: Sequence[Array] | None) -> Any:
    """The model's `Activations` on these inputs; without any, its `Description`. Or a `Failure`."""
    try:
        original = _loaded(library, source)
        return original.description if inputs is None else original.run(inputs)
    except BndiagError as error:
        return Failure(str(error))
    except Exception as error:
        return Failure(in_words(error))


def in_words(error: Exception) -> str:
    return summarize(Exception(_COLOURS.sub("", f"{type(error).__name__}: {error}")))


def import_library(library: str) -> None:
    gc.disable()  # The import makes a million objects and no garbage.
    sys.modules["matplotlib"] = None  # type: ignore[assignment]  # Keras would spend most of a second on it.
    with suppress(Exception):  # The first request will tell.
        _module(library).import_library()
    del sys.modules["matplotlib"]
    gc.freeze()
    gc.enable()
