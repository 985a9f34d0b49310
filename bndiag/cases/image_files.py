"""Which files are images, and which of a folder's are used."""

import os
import warnings
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from bndiag.formats.dumps.array_files import SHAPED_KINDS
from bndiag.formats.dumps.dump import BINARY_SUFFIXES, MANIFEST_NAME
from bndiag.formats.sniff import natural_order, sniff

_NEVER_READ = ("EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG", "IPTC")
"""The first two are programs that draw. Pillow only recognises the next, and the last can wrap any of them."""
_WITH_A_SIGNATURE = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "JPEG2000", "AVIF")
"""Raw floats can pass for some of the others, which therefore need their extension."""
_PNG_AND_JPEG_SUFFIXES, _PNG_AND_JPEG_STARTS = (".png", ".jpg", ".jpeg"), (b"\x89PNG", b"\xff\xd8\xff")


@cache
def readable_formats() -> tuple[str, ...]:
    from PIL import Image

    Image.init()
    return tuple(each for each in Image.ID if each not in _NEVER_READ)


@cache
def _image_suffixes() -> frozenset[str]:
    from PIL import Image

    return frozenset(suffix for suffix, name in Image.registered_extensions().items() if name in readable_formats())


def image_files(path: Path) -> list[Path]:
    """The file if it is an image; or a folder's images; or if it has none, those of the folders within it."""
    if not path.is_dir():
        return [path] if path.is_file() and _is_image(path) else []
    files = [each for each in visible(path) if each.is_file()]
    suffixes = {each.suffix.lower() for each in files}
    if suffixes & {".npy", ".npz"}:
        return []  # the pictures only show what the arrays hold
    if own := list(filter(_is_image, files)):
        return own
    if suffixes.intersection(BINARY_SUFFIXES) or (path / MANIFEST_NAME).is_file():
        return []
    return list(filter(_is_image, _files_below(path)))


def visible(folder: Path) -> list[Path]:
    """What a folder holds that is not hidden, in natural order."""
    return sorted((each for each in folder.iterdir() if not each.name.startswith(".")), key=natural_order)


def left_out(folder: Path, used: Sequence[Path]) -> list[str]:
    """The other files, and each folder of which nothing is used."""
    files, folders = set(used), {each for file in used for each in file.parents}

    def unused(parent: Path) -> Iterator[Path]:
        for each in visible(parent):
            if each in folders:
                yield from unused(each)
            elif each not in files:
                yield each

    return [each.relative_to(folder).as_posix() for each in unused(folder)]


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

    formats = [each for each in _WITH_A_SIGNATURE if each in readable_formats()]
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=formats):
            return True
    except Image.DecompressionBombError:
        return True
    except Exception:  # each of Pillow's readers has its own
        return False
