"""The tensors of an ONNX model that stay on disk: in files of their own, or within the model's.

protobuf would copy every weight into the graph, and again for each session that is made from it.
So the three outer messages are split into their fields here, and each large float initializer
becomes external data whose location is the model's own file.
"""

import math
import mmap
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError, Message

from bndiag.errors import BndiagError
from bndiag.formats.onnx.graphs import all_parts
from bndiag.formats.sniff import damaged

MAX_TENSOR_ELEMENTS = 2**31
_HUB_REPOSITORIES = ("models--", "datasets--", "spaces--")
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # field numbers in ModelProto, GraphProto and TensorProto
_VARINT, _BYTES, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # wire types
_ITEM_SIZES = {onnx.TensorProto.FLOAT: 4, onnx.TensorProto.DOUBLE: 8, onnx.TensorProto.FLOAT16: 2}
_MOST_BYTES_INSIDE = 2 * 10**9
_LEAST_BYTES = _ALIGNMENT = 4096

Span = tuple[int, int]


class FileRange(NamedTuple):
    """The bytes of a file that hold one tensor. Without a `length`, they reach to its end."""

    location: str
    offset: int
    length: int | None

    def read(self, folder: Path) -> bytes:
        with (folder / self.location).open("rb") as file:
            file.seek(self.offset)
            return file.read(self.length)


def place_of(tensor: onnx.TensorProto) -> FileRange | None:
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return None
    entry = {pair.key: pair.value for pair in tensor.external_data}
    return FileRange(
        entry["location"], int(entry.get("offset", 0)), int(entry["length"]) if "length" in entry else None
    )


def set_place(tensor: onnx.TensorProto, place: FileRange) -> None:
    tensor.data_location = onnx.TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in place._asdict().items():
        tensor.external_data.add(key=key, value=str(value))


def data_ends(proto: onnx.ModelProto) -> dict[str, int]:
    """The location of each external file, with the number of bytes that it must have."""
    ends: dict[str, int] = {}
    for place in filter(None, map(place_of, all_parts(proto, onnx.TensorProto))):
        ends[place.location] = max(place.offset + (place.length or 0), ends.get(place.location, 0))
    return ends


def check_tensors(proto: onnx.ModelProto, path: Path) -> None:
    """Refuses a tensor that is too large, and external data that is missing, short or out of bounds."""
    for tensor in all_parts(proto, onnx.TensorProto):
        if math.prod(tensor.dims) > MAX_TENSOR_ELEMENTS:
            raise BndiagError(
                f"{path}: its tensor {tensor.name!r} claims {math.prod(tensor.dims):,} elements, over the limit of "
                f"{MAX_TENSOR_ELEMENTS:,}; the file is probably damaged, so export it again"
            )
    for location, end in data_ends(proto).items():
        file = path.parent / location
        inside = any(file.resolve().is_relative_to(folder) for folder in _own_folders(path))
        if Path(location).is_absolute() or ".." in Path(location).parts or not inside:
            raise BndiagError(
                f"{path}: its external data {location} lies outside the model's folder; "
                "save the model again with the data beside it"
            )
        if not file.is_file():
            raise BndiagError(f"{path}: its external data file {location} is missing; put it beside the model")
        if file.stat().st_size < end:
            raise damaged(file, f"the model expects {end:,} bytes of external data")


def is_in_several_stores(path: Path, data_files: Iterable[Path]) -> bool:
    """Whether a cache has put the model and its data into different folders, which onnxruntime refuses."""
    return any(_blob_stores(path)) and any(file.resolve().parent != path.resolve().parent for file in data_files)


def _own_folders(path: Path) -> Iterator[Path]:
    """A link beside the model may lead into its folder, or to where the model itself lies."""
    yield path.parent.resolve()
    yield path.resolve().parent
    yield from _blob_stores(path)


def _blob_stores(path: Path) -> Iterator[Path]:
    """Hugging Face's cache has a store of blobs for each repository, and one that all repositories share.

    They are not resolved, so a folder that only looks like a cache cannot point them elsewhere.
    """
    for folder in path.parent.resolve().parents:
        if folder.name == "snapshots" and folder.parent.name.startswith(_HUB_REPOSITORIES):
            yield folder.parent / "blobs"
            yield folder.parent.parent / "blobs"


def save(proto: onnx.ModelProto, folder: Path, path: Path, all_outside: bool = False) -> list[Path]:
    """Writes the model and returns its files, with the model's own last. This changes `proto`.

    External data goes from `folder` into one file beside the model, a tensor at a time. With `all_outside`, so does
    every other large tensor.
    """
    tensors = all_parts(proto, onnx.TensorProto)
    outside = [tensor for tensor in tensors if place_of(tensor) or (all_outside and len(tensor.raw_data) > _ALIGNMENT)]
    data = path.with_name(f"{path.name}.data")
    if outside:
        with data.open("wb") as file:
            for tensor in outside:
                content = place.read(folder) if (place := place_of(tensor)) else tensor.raw_data
                offset = file.seek(-file.tell() % _ALIGNMENT if len(content) > _ALIGNMENT else 0, 1)
                file.write(content)
                tensor.ClearField("raw_data")
                set_place(tensor, FileRange(data.name, offset, len(content)))
    path.write_bytes(proto.SerializeToString())
    return [data, path] if outside else [path]


@contextmanager
def loadable(proto: onnx.ModelProto, folder: Path) -> Iterator[bytes | Path]:
    """Its bytes; or a temporary file with external data, if they might be more than protobuf can hold."""
    inside = (tensor for tensor in all_parts(proto, onnx.TensorProto) if not place_of(tensor))
    sizes = (
        math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for tensor in inside
        if tensor.data_type
    )
    if sum(sizes) <= _MOST_BYTES_INSIDE:
        yield proto.SerializeToString()
        return
    with tempfile.TemporaryDirectory(prefix="bndiag-", ignore_cleanup_errors=True) as temporary:
        yield save(proto, folder, Path(temporary, "model.onnx"), all_outside=True)[-1]


def take_in_weights(proto: onnx.ModelProto, folder: Path) -> None:
    for tensor in all_parts(proto, onnx.TensorProto):
        if place := place_of(tensor):
            tensor.raw_data = place.read(folder)
            tensor.ClearField("data_location")
            del tensor.external_data[:]


def parse_model(path: Path) -> onnx.ModelProto:
    """Raises `DecodeError`."""
    model = onnx.ModelProto()
    least = _LEAST_BYTES if path.name.isprintable() else math.inf  # a location must be UTF-8
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for graph in _merge_except(model, _GRAPH, content, (0, len(content))):
            for initializer in _merge_except(model.graph, _INITIALIZER, content, graph):
                tensor = model.graph.initializer.add()
                for start, end in _merge_except(tensor, _RAW_DATA, content, initializer)[-1:]:
                    if least <= end - start == math.prod(tensor.dims) * _ITEM_SIZES.get(tensor.data_type, 0):
                        set_place(tensor, FileRange(path.name, start, end - start))
                    else:
                        tensor.raw_data = content[start:end]
    return model


def _merge_except(message: Message, number: int, content: mmap.mmap, span: Span) -> list[Span]:
    """Reads every field of the message but this one, and returns where its values lie."""
    others, values = [], []
    for tag, start, value, end in _fields(content, *span):
        if tag == number << 3 | _BYTES:
            values.append((value, end))
        else:
            others.append(content[start:end])
    message.MergeFromString(b"".join(others))
    return values


def _fields(content: mmap.mmap, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's tag, where it starts, where its value starts, and where it ends."""
    while (start := at) < end:
        tag, value = _varint(content, at, end)
        if tag & 7 == _BYTES:
            length, value = _varint(content, value, end)
            at = value + length
        elif tag & 7 == _VARINT:
            at = _varint(content, value, end)[1]
        else:
            at = value + _FIXED_SIZES.get(tag & 7, end)
        if at > end or tag < 8:
            raise DecodeError
        yield tag, start, value, at


def _varint(content: mmap.mmap, start: int, end: int) -> tuple[int, int]:
    number = 0
    for index, byte in enumerate(content[start : min(start + 10, end)]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, start + index + 1
    raise DecodeError
