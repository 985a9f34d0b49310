"""Changing a PyTorch checkpoint by overwriting the bytes of single tensors in a copy.

Nothing is unpickled for real or pickled again, so whatever else the file holds stays as it is.
"""

import json
import pickletools
import shutil
import struct
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from bndiag.errors import BndiagError, Unsupported
from bndiag.formats.pytorch.checkpoint import stored_weights
from bndiag.formats.pytorch.inert_pickle import Storage, StoredTensor, pickle_member
from bndiag.formats.pytorch.layers import parameter_keys
from bndiag.formats.pytorch.weights import EPSILON_NAMES, join, plain_key, to_array
from bndiag.formats.shards import shard_files
from bndiag.formats.sniff import sniff
from bndiag.graph.model import Layer, Model
from bndiag.graph.nodes import Rewrite
from bndiag.numerics.formats import Array
from bndiag.options.settings import Settings

_LOCAL_HEADER, _CENTRAL_HEADER, _DESCRIPTOR = 30, 46, b"PK\x07\x08"


class CheckpointEditor:
    def __init__(self, model: Model, settings: Settings) -> None:
        self._path, self._entry, self._prefix = Path(model.path), settings.weights, model.key_prefix
        self._kind = sniff(self._path)
        if self._kind == "pt2":
            raise BndiagError(f"{model.path}: a .pt2 file cannot be repaired; fix the checkpoint, and export it again")
        if len(shard_files(self._path)) > 1 or self._kind == "json":
            raise BndiagError(f"{model.path}: a sharded checkpoint cannot be repaired; save it as one file")
        self._weights = stored_weights(self._path, self._kind, self._entry)
        in_the_pickle = any(isinstance(tensor, np.ndarray) for tensor in self._weights.tensors.values())
        if in_the_pickle and self._kind != "safetensors":
            raise BndiagError(
                f"{model.path}: tensors that were saved from XLA cannot be repaired; "
                "load it with map_location='cpu', and save it again"
            )
        self._tensors: dict[str, Array] = {}
        self._epsilons: dict[int, float] = {}

    def _path_of(self, module: str) -> str | None:
        """A factory's modules can stand under a wrapper's prefix in the file."""
        paths = {key.rpartition(".")[0] for key in self._weights.tensors}
        path = self._prefix + module
        return path if path in paths else self._prefix[:-1] if paths == {self._prefix[:-1]} else None

    def _keys(self, layer: Layer) -> dict[str, str]:
        path = self._path_of(layer.id)
        return {} if path is None else parameter_keys(self._weights, path)

    def can_hold(self, layer: Layer, name: str) -> bool:
        return name in self._keys(layer) and self._added_in_use(layer, name) is not None

    def set_parameter(self, layer: Layer, name: str, values: Array) -> None:
        added = self._added_in_use(layer, name)
        self._tensors[self._keys(layer)[name]] = (values - added).astype(values.dtype) if added else values

    def _added_in_use(self, layer: Layer, name: str) -> int | None:
        """The offset that a module adds to what it stores: 0, or 1 if it uses 1 + w. None for any other relation."""
        if layer.norm.stores_statistics:
            return 0
        key, used = self._keys(layer)[name], getattr(layer, name)
        stored = self._tensors[key] if key in self._tensors else to_array(self._weights.tensors[key])
        for added in (0, 1):
            made = (stored.ravel().astype(np.float64) + added).astype(used.dtype)
            if np.array_equal(made.astype(np.float64), used.astype(np.float64), equal_nan=True):
                return added
        return None

    def set_epsilon(self, layer: Layer, epsilon: float) -> bool:
        """A pickled module holds it as eight bytes. They are found by reading the pickle with each float
        replaced by its own position.
        """
        if self._kind != "torch" or layer.id not in self._weights.modules:
            return False
        with zipfile.ZipFile(self._path) as archive:
            marked = bytearray(archive.read(pickle_member(archive)))
        for opcode, _, position in pickletools.genops(bytes(marked)):
            if opcode.name == "BINFLOAT" and position is not None:
                struct.pack_into(">d", marked, position + 1, position + 1)
        attributes = stored_weights(self._path, self._kind, self._entry, bytes(marked)).modules[layer.id].attributes
        found = next((attributes[name] for name in EPSILON_NAMES if name in attributes), None)
        if isinstance(found, float):
            self._epsilons[int(found)] = epsilon
        return isinstance(found, float)

    def set_inference(self, layer: Layer) -> bool:
        return False

    def _bias_key(self, layer: Layer) -> str | None:
        path = self._path_of(layer.producer.name) if layer.producer and not layer.producer.assumed else None
        return join(path, "bias") if path is not None and join(path, "bias") in self._weights.tensors else None

    def producer_bias(self, layer: Layer) -> Array | None:
        key = self._bias_key(layer)
        return None if key is None else to_array(self._weights.tensors[key])

    def set_producer_bias(self, layer: Layer, values: Array) -> None:
        self._tensors[self._bias_key(layer) or ""] = values

    def subtract_before(self, layer: Layer, values: Array, rank: int) -> bool:
        return False

    def refold(self, step: str, gain: Array, shift: Array, later_axes: int) -> bool:
        return False

    def rewrite(self, rewrites: Sequence[Rewrite]) -> None:
        raise Unsupported("a checkpoint holds no steps")

    def weight(self, key: str) -> Array | None:
        """The tensor that the module knows by this key, if the file has it."""
        tensor = self._weights.tensors.get(self._prefix + key)
        return None if tensor is None else to_array(tensor)

    def set_weight(self, key: str, values: Array) -> None:
        self._tensors[self._prefix + key] = values

    def step_name(self, part: str) -> str:
        return part

    def write(self, path: Path) -> list[Path]:
        shutil.copyfile(self._path, path)
        with path.open("r+b") as file:
            if self._kind == "safetensors":
                self._patch_safetensors(file)
            elif self._kind == "pickle":
                for storage, content in self._changed_storages():
                    file.seek(storage.positions[storage.key])
                    file.write(content)
            else:
                self._patch_archive(file)
        return [path]

    def _patch_safetensors(self, file: IO[bytes]) -> None:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        for key, values in self._tensors.items():
            entry = header.get(key) or next(found for name, found in header.items() if plain_key(name) == key)
            file.seek(8 + size + entry["data_offsets"][0])
            file.write(values.astype(self._weights.tensors[key].dtype).tobytes())

    def _changed_storages(self) -> list[tuple[Storage, bytearray]]:
        """Each storage that changes, with its new content in the file's byte order. Tensors can share one."""
        changed: dict[str, tuple[StoredTensor, Any]] = {}
        for key, values in self._tensors.items():
            tensor: StoredTensor = self._weights.tensors[key]
            content = changed[tensor.storage.key][1] if tensor.storage.key in changed else bytearray(tensor.content())
            tensor.array(content)[...] = np.reshape(values, tensor.shape)
            changed[tensor.storage.key] = tensor, content
        return [(tensor.storage, bytearray(tensor.reordered(content))) for tensor, content in changed.values()]

    def _patch_archive(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(self._path) as archive:
            pickled = pickle_member(archive)
            members = {f"{pickled[:-8]}data/{storage.key}": content for storage, content in self._changed_storages()}
            if self._epsilons:
                members[pickled] = bytearray(archive.read(pickled))
                for position, epsilon in self._epsilons.items():
                    struct.pack_into(">d", members[pickled], position, epsilon)
            directory = archive.start_dir
            for info in archive.infolist():
                if info.filename in members:
                    if info.compress_type != zipfile.ZIP_STORED:
                        raise BndiagError(
                            f"{self._path}: it was compressed after saving; save it again with torch.save"
                        )
                    _overwrite_member(file, info, directory, members[info.filename])
                file.seek(directory + 28)
                directory += _CENTRAL_HEADER + sum(struct.unpack("<3H", file.read(6)))


def _overwrite_member(file: IO[bytes], info: zipfile.ZipInfo, directory_entry: int, content: bytearray) -> None:
    """The content has the same length, so only the checksum changes with it, in both places that hold one."""
    file.seek(info.header_offset + 26)
    file.seek(info.header_offset + _LOCAL_HEADER + sum(struct.unpack("<2H", file.read(4))))
    file.write(content)
    end = file.tell()
    has_descriptor = info.flag_bits & 8
    local = end + 4 * (file.read(4) == _DESCRIPTOR) if has_descriptor else info.header_offset + 14
    for position in (local, directory_entry + 16):
        file.seek(position)
        file.write(struct.pack("<I", zlib.crc32(content)))
