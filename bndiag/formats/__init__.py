"""Files in, `Model` and dumps out. Each format's library is imported only when a file needs it."""

import os
import re
from pathlib import Path

from bndiag.errors import BndiagError
from bndiag.formats.hugging_face.pretrained import Pretrained
from bndiag.formats.keras import files as keras_layout
from bndiag.formats.shards import indexed_names, is_later_shard
from bndiag.formats.sniff import saved_model_folder, sniff
from bndiag.graph.model import Model
from bndiag.job import ModelSource
from bndiag.options.settings import Settings

MODEL_SUFFIXES = (".onnx", ".pt", ".pth", ".pt2", ".ckpt", ".safetensors", ".torchscript", ".pth.tar", ".keras", ".h5")
_ALSO_MODELS = re.compile(r"(diffusion_)?pytorch_model([-.].+)?\.bin")
_MAYBE_RAW = (".bin", ".raw", ".dat", ".data", ".pb")
_ONLY_RUN = "can be run, but not analysed; compare it with another model or a dump, as --ref"


def load_model(source: ModelSource, settings: Settings) -> Model:
    """From a path or a live `nn.Module`."""
    if not isinstance(source, str | os.PathLike):
        from bndiag.formats.pytorch import weights
        from bndiag.formats.pytorch.module import load_module

        if not weights.is_module(source):
            raise BndiagError(f"a model is a path or a torch.nn.Module, not {type(source).__name__}")
        return load_module(source, settings)  # type: ignore[arg-type]
    if pretrained := Pretrained.of(source, settings.trust):
        from bndiag.formats.hugging_face.loading import load_pretrained

        return load_pretrained(pretrained, settings)
    path = Path(source)
    if saved_model_folder(path):
        raise BndiagError(f"{path}: a SavedModel {_ONLY_RUN}")
    if keras_layout.unzipped_folder(path):
        return _load_keras(path, settings)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        raise BndiagError(f"{path}: the folder holds no model file ({', '.join(MODEL_SUFFIXES)})")
    kind = sniff(path)
    if kind == "onnx":
        from bndiag.formats.onnx.file import load_onnx

        return load_onnx(path)
    if kind in ("keras", "hdf5") or (kind == "json" and keras_layout.shard_index(path)):
        return _load_keras(path, settings)
    if kind in ("torch", "torchscript", "pt2", "pickle", "safetensors") or (kind == "json" and indexed_names(path)):
        from bndiag.formats.pytorch.checkpoint import load_checkpoint

        return load_checkpoint(path, kind, settings)
    if kind == "tflite":
        raise BndiagError(f"{path}: a TFLite file {_ONLY_RUN}")
    if kind == "openvino":
        raise BndiagError(f"{path}: an OpenVINO file {_ONLY_RUN}")
    if kind in ("npy", "npz", "tensor"):
        raise BndiagError(f"{path}: holds arrays, not a model; pass inputs with --input")
    raise BndiagError(f"{path}: not an ONNX, PyTorch, safetensors or Keras model, or damaged; check the file")


def _load_keras(path: Path, settings: Settings) -> Model:
    from bndiag.formats.keras.layers import load_keras

    return load_keras(path, settings)


def is_model_file(path: Path) -> bool:
    """Tells a model from a dump, which can share its format: only a model has a module's weights."""
    if os.path.isdir(path):  # noqa: PTH112
        return keras_layout.unzipped_folder(path) is not None
    kind = sniff(path)
    if path.suffix.lower() in _MAYBE_RAW and kind in ("onnx", "pickle"):  # raw floats can begin with any bytes
        try:
            return bool(load_model(path, Settings(static=True)))
        except BndiagError:
            return False
    if kind == "json":
        return bool(indexed_names(path))
    if kind == "hdf5":
        from bndiag.formats.hdf5 import Hdf5File
        from bndiag.formats.keras.files import is_keras

        return bool(keras_layout.shard_index(path)) or is_keras(Hdf5File(path))
    if kind in ("torch", "pickle", "safetensors"):
        from bndiag.formats.pytorch.checkpoint import holds_weights

        return holds_weights(path, kind)
    return kind in ("keras", "torchscript", "pt2", "onnx")


def find_models(folder: Path) -> list[Path]:
    """The model files in a folder and below it, apart from hidden and installed ones."""
    found = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "site-packages"]
        found += [Path(parent, name) for name in files if _is_model_name(name.lower())]
    return sorted(path for path in found if not (is_later_shard(path) or keras_layout.is_later_shard(path)))


def _is_model_name(name: str) -> bool:
    return not name.startswith(".") and (name.endswith(MODEL_SUFFIXES) or bool(_ALSO_MODELS.fullmatch(name)))
