"""Parsing an ONNX file while its large weights stay on disk.

protobuf would copy every weight into the graph, and again for each session that is made from it.
So the three outer messages are split into their fields here, and each large float initializer
becomes external data whose location is the model's own file.
"""

import math
import mmap
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message

from bndiag.formats.onnx.constants import Place, set_place

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # field numbers in ModelProto, GraphProto and TensorProto
_VARINT, _BYTES, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # wire types
_ITEM_SIZES = {onnx.TensorProto.FLOAT: 4, onnx.TensorProto.DOUBLE: 8, onnx.TensorProto.FLOAT16: 2}
_LEAST_BYTES = 4096

Span = tuple[int, int]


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
                        set_place(tensor, Place(path.name, start, end - start))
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
