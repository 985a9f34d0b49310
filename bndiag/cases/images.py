"""Images as a model's input: which files are used, and how they are prepared."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bndiag.errors import BndiagError, OptionError, summarize
from bndiag.formats.dumps.array_files import SHAPED_KINDS
from bndiag.formats.dumps.dump import BINARY_SUFFIXES, MANIFEST_NAME
from bndiag.formats.sniff import damaged, natural_order, sniff
from bndiag.graph.model import InputSpec
from bndiag.numerics.formats import Array
from bndiag.support.wording import spell_shape, suggestion

if TYPE_CHECKING:
    from PIL import Image

_NEVER_READ = ("EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG", "IPTC")
"""The first two are programs that draw. Pillow only recognises the next, and the last can wrap any of them."""
_WITH_A_SIGNATURE = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "JPEG2000", "AVIF")
"""Raw floats can pass for some of the others, which therefore need their extension."""
_PNG_AND_JPEG_SUFFIXES, _PNG_AND_JPEG_STARTS = (".png", ".jpg", ".jpeg"), (b"\x89PNG", b"\xff\xd8\xff")
_IMAGENET = {"mean": "0.485,0.456,0.406", "std": "0.229,0.224,0.225"}
_KEYS = ("size", "divide", "mean", "std", "order", "imagenet")
_MOST_PIXELS = 89_000_000
"""Just under where Pillow warns of a decompression bomb."""
_MOST_RESIZED_PIXELS = 2**26
"""1.5 GiB as RGB in float64."""
_LARGEST_LEVEL = 2**16 - 1


@cache
def readable_formats() -> tuple[str, ...]:
    from PIL import Image

    Image.init()
    return tuple(name for name in Image.ID if name not in _NEVER_READ)


@cache
def _image_suffixes() -> frozenset[str]:
    from PIL import Image

    return frozenset(suffix for suffix, name in Image.registered_extensions().items() if name in readable_formats())


def image_files(path: Path) -> list[Path]:
    """The file if it is an image; or a folder's images; or if it has none, those of the folders within it."""
    if not path.is_dir():
        return [path] if path.is_file() and _is_image(path) else []
    files = [file for file in visible(path) if file.is_file()]
    suffixes = {file.suffix.lower() for file in files}
    if suffixes & {".npy", ".npz"}:
        return []  # the pictures only show what the arrays hold
    if own := list(filter(_is_image, files)):
        return own
    if suffixes.intersection(BINARY_SUFFIXES) or (path / MANIFEST_NAME).is_file():
        return []
    return list(filter(_is_image, _files_below(path)))


def visible(folder: Path) -> list[Path]:
    """What a folder holds that is not hidden, in natural order."""
    return sorted((path for path in folder.iterdir() if not path.name.startswith(".")), key=natural_order)


def left_out(folder: Path, used: Sequence[Path]) -> list[str]:
    """The other files, and each folder of which nothing is used."""
    files, folders = set(used), {path for file in used for path in file.parents}

    def unused(parent: Path) -> Iterator[Path]:
        for path in visible(parent):
            if path in folders:
                yield from unused(path)
            elif path not in files:
                yield path

    return [path.relative_to(folder).as_posix() for path in unused(folder)]


def _files_below(folder: Path) -> list[Path]:
    """Links are followed, but no folder is entered twice."""
    found, seen = list[Path](), set[Path]()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = Path(parent).resolve()
        folders[:] = [] if real in seen else sorted(name for name in folders if not name.startswith("."))
        if real not in seen:
            found += [Path(parent, name) for name in names if not name.startswith(".")]
        seen.add(real)
    return sorted(filter(Path.is_file, found), key=natural_order)


def _is_image(file: Path) -> bool:
    if file.suffix.lower() in BINARY_SUFFIXES:  # spares the import of all Pillow's readers
        return _is_png_or_jpeg(file)
    if file.suffix.lower() in _image_suffixes():
        return sniff(file) not in (*SHAPED_KINDS, "tensor")
    return _is_png_or_jpeg(file) or _has_a_signature(file)


def _is_png_or_jpeg(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() in _PNG_AND_JPEG_SUFFIXES or file.read(4).startswith(_PNG_AND_JPEG_STARTS)


def _has_a_signature(file: Path) -> bool:
    from PIL import Image

    formats = [name for name in _WITH_A_SIGNATURE if name in readable_formats()]
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=formats):
            return True
    except Image.DecompressionBombError:
        return True
    except Exception:  # each of Pillow's readers has its own
        return False


@dataclass(frozen=True)
class Preprocessing:
    """Resize to `size` (height, width), order the channels, then (pixel / divide - mean) / std."""

    size: tuple[int, ...] | None
    channels: int
    channels_last: bool
    order: str
    divide: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, options: Mapping[str, object], spec: InputSpec) -> "Preprocessing":
        """The size and the channels default to the model's."""
        for key in options.keys() - _KEYS:
            raise OptionError("image", f"--image: unknown setting {key!r}; {suggestion(key, _KEYS)}")
        has_preset = str(options.get("imagenet", False)).lower() != "false"
        preset = _IMAGENET if has_preset else {}
        given = {key: str(value).strip("[]()") for key, value in {**preset, **options}.items()}
        shape = spec.shape if spec.shape and len(spec.shape) == 4 else (None, 3, None, None)
        last = shape[3] in (1, 3) and shape[1] not in (1, 3)
        channels, sides = (shape[3], shape[1:3]) if last else (shape[1], shape[2:])
        try:
            size = tuple(int(side) for side in given["size"].lower().split("x")) if "size" in given else None
            mean = tuple(map(float, given.get("mean", "0").split(",")))
            std = tuple(map(float, given.get("std", "1").split(",")))
            divide = float(given.get("divide", 255 if "float" in spec.dtype else 1))
        except ValueError as error:
            raise OptionError(
                "image", f"--image: {summarize(error)}; write size=224x224, divide=255 or mean=0.5,0.5,0.5"
            ) from None
        size = size or (None if None in sides else tuple(side or 0 for side in sides))
        order, channels = given.get("order", "rgb").lower(), 1 if channels == 1 else 3
        sized = size is None or (len(size) == 2 and min(size) > 0 and size[0] * size[1] <= _MOST_RESIZED_PIXELS)
        if not (sized and order in ("rgb", "bgr") and {len(mean), len(std)} <= {1, channels} and divide and all(std)):
            raise OptionError(
                "image",
                f"--image needs size=HxW of at most 2^26 pixels, order=rgb or bgr, 1 or {channels} numbers for mean "
                "and std, and no 0 to divide by",
            )
        return cls(size, channels, last, order, divide, mean, std)

    def __str__(self) -> str:
        resized = f"resized to {spell_shape(self.size)}" if self.size else "at their own size"
        mean, std = (",".join(f"{number:g}" for number in vector) for vector in (self.mean, self.std))
        colours = "grey" if self.channels == 1 else self.order.upper()
        return f"images were read as {colours}, {resized}, as (pixel / {self.divide:g} - {mean}) / {std}; see --image"

    def decoded(self, path: Path) -> "Image.Image":
        """Upright, at its own size, with the model's channels. Of several frames, the first."""
        from PIL import Image, ImageOps

        try:
            with Image.open(path, formats=readable_formats()) as file:
                if file.width * file.height > _MOST_PIXELS:
                    raise Image.DecompressionBombError
                return _in_eight_bits(path, ImageOps.exif_transpose(file)).convert("L" if self.channels == 1 else "RGB")
        except Image.DecompressionBombError:
            raise BndiagError(f"{path}: over the limit of {_MOST_PIXELS:,} pixels; scale it down") from None
        except (BndiagError, MemoryError):
            raise
        except Exception as error:  # each of Pillow's readers has its own
            raise damaged(path, summarize(error, 120)) from error

    def read(self, path: Path) -> dict[str, Array]:
        from PIL import Image

        image = self.decoded(path)
        if self.size:
            image = image.resize((self.size[1], self.size[0]), Image.Resampling.BILINEAR)
        pixels = np.atleast_3d(np.asarray(image, np.float64))[..., :: -1 if self.order == "bgr" else 1]
        values = ((pixels / self.divide - self.mean) / self.std)[None]
        return {"image": values if self.channels_last else np.moveaxis(values, -1, 1)}


def _in_eight_bits(path: Path, image: "Image.Image") -> "Image.Image":
    """A conversion would clip deeper pixels."""
    from PIL import Image

    if not image.mode.startswith(("I", "F")):
        return image
    levels = np.asarray(image)
    if image.mode == "F" or levels.min() < 0 or levels.max() > _LARGEST_LEVEL:
        raise BndiagError(f"{path}: its pixels are not of 8 or 16 bits, so their range is unknown; save them as .npy")
    return Image.fromarray((levels >> 8).astype(np.uint8))
