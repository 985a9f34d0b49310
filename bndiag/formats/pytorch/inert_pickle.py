"""Reading PyTorch's pickles without running them, and without torch.

No name in a file is ever imported. A few build tensors and containers; every other one becomes
an inert `StandIn`. `torch.load(weights_only=True)` refuses much that people save beside their
weights (dict subclasses, pickle protocol 4, modules in the old format, TorchScript), so the two
container formats are read here.
"""

import io
import math
import pickle
import re
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np

from bndiag.errors import BndiagError, summarize
from bndiag.formats.sniff import check_size, damaged
from bndiag.numerics.formats import Array, numpy_dtype

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LARGEST_EXPANSION = 2**28
"""In bytes. An expanded tensor is larger than its storage, but only damage makes it this large."""
_STORAGE_DTYPES = {
    "DoubleStorage": "float64", "FloatStorage": "float32", "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16", "LongStorage": "int64", "IntStorage": "int32", "ShortStorage": "int16",
    "CharStorage": "int8", "ByteStorage": "uint8", "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64", "ComplexDoubleStorage": "complex128",
}  # fmt: skip
_NUMBER_TYPES = ("float", "bfloat", "int", "uint", "bool", "complex")

# Safety does not rest on these lists, since nothing is called. They only decide which files are
# refused as programs rather than read as data.
_DATA_PACKAGES = {"torch", "numpy", "collections", "datetime", "functools", "copyreg", "copy_reg", "_codecs"}
_DATA_FUNCTIONS = {"set", "frozenset", "slice", "range", "xrange", "complex", "bytearray", "bytes", "getattr"}
_PROCESS_PACKAGES = {"os", "posix", "nt", "subprocess", "commands", "socket"}


class StandIn:
    """Takes the place of an object from a pickle. `pickled_name` is its class, as the file names it."""

    pickled_name: ClassVar[str] = ""
    constants: ClassVar[dict[str, float]] = {}
    pickled_arguments: tuple[Any, ...] = ()
    pickled_state: Any = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        package, function = self.pickled_name.partition(".")[0], self.pickled_name.rpartition(".")[2]
        is_class = function.lstrip("_")[:1].isupper() and package not in _PROCESS_PACKAGES
        if not (is_class or package in _DATA_PACKAGES or function in _DATA_FUNCTIONS):
            raise _WouldRunCode(self.pickled_name)
        self.pickled_arguments = args

    @property
    def fields(self) -> dict[Any, Any]:
        """The object's attributes and items."""
        return self.__dict__.setdefault("_fields", dict(self.constants))

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.fields.update(state)
        else:
            self.pickled_state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.fields[key] = value

    def extend(self, items: object) -> None:
        """Lists hold nothing that is needed."""

    append = add = extend


class _WouldRunCode(Exception):
    """The pickle calls a function that does not merely rebuild data."""


class _Mapping(dict[Any, Any]):
    """Unlike dict, accepts the attributes that a state dict carries."""


@dataclass(frozen=True)
class Storage:
    """`positions` says where in an old-format file each storage starts."""

    key: str
    dtype: str | None
    read: Callable[[str], bytes]
    positions: dict[str, int]
    byte_order: str = "little"


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file, whose bytes are read when they are asked for."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str

    def content(self) -> bytes:
        """The bytes of the whole storage, in this machine's byte order."""
        return self.reordered(self.storage.read(self.storage.key))

    def reordered(self, content: bytes) -> bytes:
        """From the file's byte order to this machine's, or back."""
        if self.storage.byte_order == sys.byteorder:
            return content
        dtype = numpy_dtype(self.dtype)
        width = dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
        return np.frombuffer(content, f"u{width}").byteswap().tobytes()

    def array(self, content: bytearray | None = None) -> Array:
        """A view of the storage's content, or of `content` in its place."""
        dtype, data = numpy_dtype(self.dtype), content or self.content()
        if math.prod(self.shape) * dtype.itemsize > max(len(data), _LARGEST_EXPANSION):
            raise BndiagError("a tensor is far larger than its storage, so the file is damaged; save it again")
        if not math.prod(self.shape):
            return np.empty(self.shape, dtype)
        strides = [stride * dtype.itemsize for stride in self.strides]
        # ndarray checks that every element lies within the buffer.
        return np.ndarray(self.shape, dtype, data, self.offset * dtype.itemsize, strides)


def _rebuild_tensor(storage: object, offset: int, shape: Any, strides: Any, *rest: object) -> object:
    if not isinstance(storage, Storage):
        return None
    named = [getattr(argument, "pickled_name", "") for argument in rest]  # Newer dtypes come as arguments.
    dtype = storage.dtype or next((name[6:] for name in named if name.startswith("torch.")), None)
    if dtype is None or not dtype.startswith(_NUMBER_TYPES):
        return None
    return StoredTensor(storage, int(offset), tuple(map(int, shape)), tuple(map(int, strides)), dtype)


def _rebuild_from_numpy(array: StandIn, dtype: type[StandIn], *_: object) -> Array:
    """Older releases pickled a tensor on a device without storage, such as XLA, as a NumPy array."""
    _version, shape, stored, is_fortran, data = array.pickled_state
    if isinstance(data, StandIn):  # protocol 2 spells bytes as text
        data = data.pickled_arguments[0].encode("latin1")
    code, byte_order = stored.pickled_arguments[0], stored.pickled_state[1]
    values = np.frombuffer(data, byte_order + code).reshape(shape, order="F" if is_fortran else "C")
    wanted = dtype.pickled_name.removeprefix("torch.")
    if not wanted.startswith(_NUMBER_TYPES):
        raise ValueError(f"{wanted} is no type of number")
    return values.astype(numpy_dtype(wanted))


def _builder(name: str) -> Callable[..., object] | None:
    """A new function on each call, so that a pickle cannot set attributes on ours."""
    match name:
        case "collections.OrderedDict":
            return lambda items=(): _Mapping(items)
        case "collections.defaultdict":
            return lambda *_: _Mapping()
        case _ if name.startswith("torch._utils._rebuild_tensor"):
            return lambda *args: _rebuild_tensor(*args)
        case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
            return lambda data, *_: data
        case "torch._utils._rebuild_device_tensor_from_cpu_tensor":
            return lambda data, *_: data
        case "torch._utils._rebuild_device_tensor_from_numpy" | "torch._utils._rebuild_xla_tensor":
            return lambda *args: _rebuild_from_numpy(*args)
        case "torch._tensor._rebuild_from_type_v2":
            return lambda rebuild, _, args, __: rebuild(*args)
    return None


def _script_constants(archive: zipfile.ZipFile, module: str, name: str) -> dict[str, float]:
    """TorchScript keeps epsilon in the class's source text: as a constant, or if traced in the call."""
    ending = f"/code/{module.replace('.', '/')}.py"
    sources = (archive.read(file).decode(errors="replace") for file in archive.namelist() if file.endswith(ending))
    source = next(sources, "").partition(f"class {name}(")[2].partition("\nclass ")[0]
    pattern = r"\beps : Final\[float\] = ([\d.e+-]+)|torch\.batch_norm\(.*, (?:True|False), [\d.e+-]+, ([\d.e+-]+), "
    return {"eps": float(match[1] or match[2])} if (match := re.search(pattern, source)) else {}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], read: Callable[[str], bytes], archive: zipfile.ZipFile | None = None) -> None:
        super().__init__(file, encoding="latin1")
        self._read, self._archive = read, archive
        self._byte_order = byte_order(archive) if archive else "little"  # the old format has no other
        self.item_sizes: dict[str, int] = {}
        self.positions: dict[str, int] = {}

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        scripted = _script_constants(self._archive, module, name) if self._archive and "__torch__" in module else {}
        return _builder(full) or type("StandIn", (StandIn,), {"pickled_name": full, "constants": scripted})

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] == "module":  # the old format stores a module's class with its source
            return saved[1]
        dtype = _STORAGE_DTYPES.get(saved[1].pickled_name.rpartition(".")[2])
        self.item_sizes[str(saved[2])] = numpy_dtype(dtype).itemsize if dtype else 1
        return Storage(str(saved[2]), dtype, self._read, self.positions, self._byte_order)


def read_pickle(path: Path, *, zipped: bool, pickled: bytes | None = None, embedded: bytes | None = None) -> object:
    """What `torch.save` stored, with `StoredTensor` for tensors and `StandIn` for other objects.

    `pickled` is read in place of an archive's own pickle. `embedded` is an archive that the file holds, in its place.
    """
    try:
        return _read_archive(path, pickled, embedded) if zipped else _read_legacy(path)
    except _WouldRunCode as call:
        raise BndiagError(
            f"{path}: loading this pickle would run code ({summarize(call, 80)}); nothing was run. "
            "Pass --trust only if you know where it came from"
        ) from None
    except BndiagError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise damaged(path, summarize(error, 120)) from error


def member_reader(path: Path, archive: zipfile.ZipFile, folder: str) -> Callable[[str], bytes]:
    """The function that reads a file of this folder of the archive."""
    check_size(path, max(member.file_size for member in archive.infolist()))

    def read(name: str) -> bytes:
        try:
            return archive.read(folder + name)
        except Exception as error:  # zipfile and its decompressors each have their own
            raise damaged(path, summarize(error, 120)) from error

    return read


def byte_order(archive: zipfile.ZipFile) -> str:
    """The byte order of the machine that wrote the archive. Raises ValueError."""
    records = (archive.read(name) for name in archive.namelist() if name.partition("/")[2] == "byteorder")
    found = next(records, b"little")
    if found not in (b"little", b"big"):
        raise ValueError("its byte order is neither little nor big")
    return found.decode()


def pickle_member(archive: zipfile.ZipFile) -> str:
    return next(name for name in archive.namelist() if name.partition("/")[2] == "data.pkl")


def _read_archive(path: Path, pickled: bytes | None, embedded: bytes | None) -> object:
    archive = zipfile.ZipFile(io.BytesIO(embedded) if embedded else path)  # open for as long as a tensor refers to it
    root = pickle_member(archive).removesuffix("data.pkl")
    read = member_reader(path, archive, f"{root}data/")
    return _Unpickler(io.BytesIO(pickled or archive.read(f"{root}data.pkl")), read, archive).load()


def _read_legacy(path: Path) -> object:
    """Five pickles (magic, version, system, content, storage keys), then each storage after its length."""
    storages: dict[str, bytes] = {}
    with path.open("rb") as file:

        def load() -> Any:
            return _Unpickler(file, storages.__getitem__).load()

        if load() != _LEGACY_MAGIC:
            raise BndiagError(f"{path}: this pickle was not written by torch.save; save the model with that")
        load(), load()
        unpickler = _Unpickler(file, storages.__getitem__)
        content = unpickler.load()
        for key in load():
            header = file.read(8)
            size = int.from_bytes(header, "little") * unpickler.item_sizes[key]
            if len(header) < 8 or size > path.stat().st_size - file.tell():
                raise damaged(path, "it ends inside a tensor")
            unpickler.positions[key] = file.tell()
            storages[key] = file.read(size)
    return content
