"""Running a Keras model. Only the child process loads one from a file."""

import json
import os
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from bndiag.errors import BndiagError, summarize
from bndiag.formats.keras.files import CONFIG_NAME, METADATA_NAME, WEIGHTS_NAME, shard_index, unzipped_folder
from bndiag.formats.originals.dump_script import Activations, is_keras_model, record
from bndiag.formats.originals.keras_code import code_in, foreign_names
from bndiag.formats.originals.original import Description
from bndiag.formats.sniff import sniff
from bndiag.graph.model import InputSpec
from bndiag.numerics.formats import Array, numpy_dtype
from bndiag.support.imports import Factory, folder_importable, named_function

_SAFE_FROM = (3, 12)
"""In older releases, a file could run code in spite of `safe_mode`."""
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}
"""The narrowest first."""


def import_library() -> Any:
    """On TensorFlow where that is installed, since most models were made on it."""
    os.environ.setdefault("KERAS_BACKEND", "tensorflow" if find_spec("tensorflow") else "torch")
    import keras

    return keras


def load(path: Path, trust: bool, factory: Factory | None) -> "KerasModel":
    keras = import_library()
    if not (trust or factory) and tuple(map(int, keras.__version__.split(".")[:2])) < _SAFE_FROM:
        raise BndiagError(f"Keras {keras.__version__} lets a file run code; upgrade it, or pass --trust")
    with tempfile.TemporaryDirectory() as folder:
        file = _with_its_suffix(path, Path(folder))
        return KerasModel(_built(factory, file) if factory else _loaded(keras, file, trust))


def _with_its_suffix(path: Path, folder: Path) -> Path:
    """Keras tells the formats apart by their names."""
    if unzipped := unzipped_folder(path):
        return Path(shutil.copytree(unzipped, folder / "model")) if unzipped.suffix == ".keras" else unzipped
    if index := shard_index(path):
        return index
    suffix = ".keras" if sniff(path) == "keras" else ".h5"
    return path if path.suffix == suffix else Path(shutil.copy(path, folder / f"model{suffix}"))


def _built(factory: Factory, file: Path) -> Any:
    try:
        with named_function(factory) as function:
            model = function()
        if not is_keras_model(model):
            raise TypeError(f"it returned {type(model).__name__}, not a Keras model")
        model.load_weights(str(file / WEIGHTS_NAME if file.is_dir() else file))
    except (Exception, SystemExit) as error:
        raise BndiagError(f"the factory {factory} failed: {type(error).__name__}: {summarize(error)}") from error
    return model


def _loaded(keras: Any, file: Path, trust: bool) -> Any:
    version, architecture = _header(file)
    if not trust and (code := code_in(architecture)):  # judged again, on just what Keras will read
        raise BndiagError(f"it holds code ({code}); pass --trust if you trust it")
    is_old, library = version.startswith(("1.", "2.")), keras
    if is_old and find_spec("tf_keras") and find_spec("tensorflow"):  # Keras 3 reads only some of these
        library = import_module("tf_keras")
    own = _own_objects(architecture) if trust else {}
    try:
        return library.models.load_model(str(file), own, compile=False, safe_mode=not trust)
    except Exception as error:
        remedy = "; it is from Keras 2, so pip install 'bndiag[tensorflow]'" if is_old and library is keras else ""
        raise BndiagError(f"Keras does not load it ({_first_cause(error)}){remedy}") from error


def _header(file: Path) -> tuple[str, Any]:
    """The version of Keras that wrote it, and the model's configuration."""
    if file.is_dir():
        metadata, architecture = (json.loads((file / name).read_bytes()) for name in (METADATA_NAME, CONFIG_NAME))
        return str(metadata.get("keras_version")), architecture
    if file.suffix == ".keras":
        with zipfile.ZipFile(file) as archive:
            metadata = json.loads(archive.read(METADATA_NAME)) if METADATA_NAME in archive.namelist() else {}
            return str(metadata.get("keras_version")), json.loads(archive.read(CONFIG_NAME))
    import h5py

    with h5py.File(file, "r") as opened:
        version = opened.attrs.get("keras_version", "")
        return version.decode() if isinstance(version, bytes) else version, json.loads(opened.attrs["model_config"])


def _own_objects(architecture: Any) -> dict[str, Any]:
    """The user's layers and functions that the file names, as far as they can be imported."""
    found = {}
    with folder_importable():
        for module, name in foreign_names(architecture):
            with suppress(ImportError, AttributeError, ValueError):  # Keras will say what it lacks
                found[name] = resolve_name(f"{module}:{name}")
    return found


def _first_cause(error: BaseException) -> str:
    """The outer errors, and all but the first sentence, only repeat the configuration."""
    while error.__context__ and "deserializ" in str(error):
        error = error.__context__
    return summarize(error, 120).partition(". ")[0]


class KerasModel:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._inputs = list(getattr(model, "inputs", None) or ())
        specs = tuple(_spec(tensor) for tensor in self._inputs)
        dtypes = {layer.compute_dtype for layer in layers_of(model) if layer.weights}
        precision = next((name for dtype, name in _PRECISIONS.items() if dtype in dtypes), "fp32")
        self.description = Description(specs, _runtime(model), precision)

    def run(self, inputs: Sequence[Array]) -> Activations:
        if self._inputs:
            dtypes = (numpy_dtype(spec.dtype) for spec in self.description.inputs)
            inputs = [np.asarray(array, dtype) for array, dtype in zip(inputs, dtypes, strict=True)]
        return record(self._model, self._nested(inputs))

    def _nested(self, arrays: Sequence[Array]) -> Any:
        """In the lists and dicts that the model was built with."""
        by_tensor = {id(tensor): array for tensor, array in zip(self._inputs, arrays, strict=False)}

        def filled(part: Any) -> Any:
            if isinstance(part, Mapping):
                return {key: filled(child) for key, child in part.items()}
            if isinstance(part, list | tuple):
                items = [filled(child) for child in part]
                return tuple(items) if isinstance(part, tuple) else items
            return by_tensor[id(part)]

        try:
            return filled(self._model.input)
        except (AttributeError, ValueError, KeyError):  # a Sequential or a subclass
            return arrays[0] if len(arrays) == 1 else list(arrays)


def layers_of(model: Any) -> list[Any]:
    """With the nested ones, and each only once."""
    return list(model._flatten_layers(include_self=False))


def _spec(tensor: Any) -> InputSpec:
    return InputSpec(tensor.name, getattr(tensor.dtype, "name", tensor.dtype), tuple(tensor.shape))


def _runtime(model: Any) -> str:
    if any(base.__module__.startswith("tf_keras.") for base in type(model).__mro__):
        return "Keras 2 (tensorflow)"
    keras = sys.modules["keras"]
    return f"Keras {keras.__version__} ({keras.backend.backend()})"
