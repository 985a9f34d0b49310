"""The files of a Keras model, of which there may be several, and the configuration and variables in them."""

import json
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bndiag.errors import BndiagError, summarize
from bndiag.formats.hdf5 import Hdf5File
from bndiag.formats.shards import indexed_names, shard_paths
from bndiag.formats.sniff import check_size, damaged, natural_order, sniff
from bndiag.numerics.formats import Array

WEIGHTS_NAME, CONFIG_NAME, METADATA_NAME = "model.weights.h5", "config.json", "metadata.json"
_SHARD = re.compile(r"(.+)_\d{5}\.weights\.h5")
CONTAINERS = ("layers", "_layer_checkpoint_dependencies", "_operations", "vars")


def unzipped_folder(path: Path) -> Path | None:
    """The folder of the unzipped model that this path names, by itself or by its file of weights."""
    folder = path.parent if path.name == WEIGHTS_NAME else path
    files = (folder / name for name in (WEIGHTS_NAME, CONFIG_NAME, METADATA_NAME))
    return folder if all(map(os.path.isfile, files)) else None


def shard_index(path: Path) -> Path | None:
    """The index that this file is, or that lists it. Checkpoints that are numbered by epoch have none."""
    if match := _SHARD.fullmatch(path.name):
        index = path.with_name(f"{match[1]}.weights.json")
        return index if index.is_file() and path.name in indexed_names(index) else None
    names = indexed_names(path) if os.path.isfile(path) else []  # noqa: PTH113 (Path.is_file raises for a long name)
    return path if names and all(name.endswith(".h5") for name in names) else None


def weight_files(path: Path) -> list[Path]:
    if folder := unzipped_folder(path):
        return [folder / WEIGHTS_NAME]
    index = shard_index(path)
    return shard_paths(index, indexed_names(index)) if index else [path]


def is_later_shard(path: Path) -> bool:
    """In a folder, the first shard stands for all."""
    index = shard_index(path) if _SHARD.fullmatch(path.name) else None
    return index is not None and path.name != indexed_names(index)[0]


@dataclass(frozen=True, eq=False)
class VariableGroup:
    """One layer's variables, in order. Keras 3 numbers them and may state the layer's `name`; .h5 names them."""

    path: str
    name: str
    arrays: dict[str, Array]

    @property
    def place(self) -> tuple[str, ...]:
        return tuple(part for part in re.split(r"[/\\]", self.path) if part not in CONTAINERS)

    @property
    def is_numbered(self) -> bool:
        return all(map(str.isdecimal, self.arrays))


@dataclass(frozen=True, eq=False)
class Saved:
    """`names` has the name of the layer that each group holds, where the file states it."""

    architecture: Any
    arrays: dict[str, Array]
    names: dict[str, str]

    def groups(self) -> Iterator[VariableGroup]:
        found: dict[str, dict[str, Array]] = defaultdict(dict)
        for key in sorted(self.arrays, key=natural_order):
            path, _, variable = key.rpartition("/")
            found[path][variable.removesuffix(":0")] = self.arrays[key]
        for path, arrays in found.items():
            yield VariableGroup(path, self.names.get(path, ""), arrays)


def read_saved(path: Path) -> Saved:
    text = _separate_config(path)
    is_zipped = path.is_file() and sniff(path) == "keras"
    arrays, names = dict[str, Array](), dict[str, str]()
    for part in weight_files(path):
        file = Hdf5File(part, WEIGHTS_NAME if is_zipped else None)
        if text is None and not is_keras(file):
            raise BndiagError(
                f"{path}: this HDF5 file holds no Keras model or weights; pass a dump with --input or --ref"
            )
        text = text or file.objects[""].get("model_config") or ""
        arrays |= {key: array for key, array in file.arrays().items() if not key.startswith("optimizer")}
        names |= {key: item["name"] for key, item in file.objects.items() if "name" in item}
    return Saved(_parsed(path, text), arrays, names)


def is_keras(file: Hdf5File) -> bool:
    return bool(file.objects[""].keys() & {"model_config", "layer_names"} or file.objects.keys() & CONTAINERS)


def read_architecture(path: Path) -> Any:
    """The model's configuration, which is empty in a file of weights alone."""
    text = _separate_config(path)
    return _parsed(path, Hdf5File(path).objects[""].get("model_config") if text is None else text)


def _separate_config(path: Path) -> bytes | str | None:
    """The text of the configuration. It is None for an HDF5 file, which holds its own if it has any."""
    try:
        if folder := unzipped_folder(path):
            return (folder / CONFIG_NAME).read_bytes()
        if shard_index(path):
            return ""
        if sniff(path) != "keras":
            return None
        with zipfile.ZipFile(path) as archive:
            check_size(path, max(member.file_size for member in archive.infolist()))
            return archive.read(CONFIG_NAME)
    except BndiagError:
        raise
    except Exception as error:  # zipfile and its decompressors each have their own
        raise damaged(path, summarize(error, 120)) from error


def _parsed(path: Path, text: bytes | str | None) -> Any:
    try:
        return json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise damaged(path, summarize(error, 120)) from error
