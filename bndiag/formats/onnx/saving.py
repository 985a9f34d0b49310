"""Writing an ONNX model whose weights may still lie in the files that it was read from."""

from pathlib import Path

import onnx

from bndiag.formats.onnx.constants import Place, place_of, set_place
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.graphs import all_parts

_ALIGNMENT = 4096


def _content(place: Place, folder: Path) -> bytes:
    with (folder / place.location).open("rb") as file:
        file.seek(place.offset)
        return file.read(place.length)


def save(proto: onnx.ModelProto, folder: Path, path: Path, all_outside: bool = False) -> list[Path]:
    """Returns the files, the model last. It changes `proto`.

    External data goes from `folder` into one file beside the model, a tensor at a time. With `all_outside`, so does
    every other large tensor.
    """
    tensors = all_parts(proto, onnx.TensorProto)
    outside = [tensor for tensor in tensors if place_of(tensor) or (all_outside and len(tensor.raw_data) > _ALIGNMENT)]
    data = path.with_name(f"{path.name}.data")
    if outside:
        with data.open("wb") as file:
            for tensor in outside:
                content = _content(place, folder) if (place := place_of(tensor)) else tensor.raw_data
                offset = file.seek(-file.tell() % _ALIGNMENT if len(content) > _ALIGNMENT else 0, 1)
                file.write(content)
                tensor.ClearField("raw_data")
                set_place(tensor, Place(data.name, offset, len(content)))
    path.write_bytes(proto.SerializeToString())
    return [data, path] if outside else [path]


def save_source(source: OnnxSource, path: Path, all_outside: bool) -> list[Path]:
    """The weights that the loader has left in the model's own file go back into it."""
    proto = onnx.ModelProto()
    proto.CopyFrom(source.proto)
    if not all_outside:
        take_in_weights(proto, source.folder)
    return save(proto, source.folder, path, all_outside)


def take_in_weights(proto: onnx.ModelProto, folder: Path) -> None:
    for tensor in all_parts(proto, onnx.TensorProto):
        if place := place_of(tensor):
            tensor.raw_data = _content(place, folder)
            tensor.ClearField("data_location")
            del tensor.external_data[:]
