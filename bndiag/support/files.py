"""Writing files so that nothing is lost."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from bndiag.errors import BndiagError


def check_writable(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse a destination that is an input or cannot be a file, before any work is done."""
    if path.is_dir():
        raise BndiagError(f"{path} is a folder; name a file to write")
    if not path.parent.is_dir():
        raise BndiagError(f"cannot write {path}: the folder {path.parent} does not exist")
    if path.exists() and any(other.exists() and _is_read(path, other) for other in inputs):
        raise BndiagError(f"{path} is an input of this run; write to another file")


def _is_read(path: Path, source: Path) -> bool:
    """Whether it is this input, or the manifest of this folder."""
    return path.samefile(source) or (path.name == "manifest.json" and path.parent.samefile(source))


def _nameless_file(folder: Path) -> BinaryIO | None:
    """Where Linux offers one, it vanishes even if the process is killed."""
    try:
        if Path("/proc/self/fd").is_dir():
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except (AttributeError, OSError):
        pass
    return None


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once the block has ended without an error."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        nameless = _nameless_file(path.parent)
        with nameless or draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless:  # with a descriptor given, Python calls linkat, which follows the link in /proc
                os.link(f"/proc/self/fd/{file.fileno()}", draft, src_dir_fd=file.fileno())
        draft.replace(path)
    except OSError as error:
        raise BndiagError(f"cannot write {path}: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder that appears at `path`, where there must be none with files, once the block has ended well."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.mkdir()
        yield draft
        if path.is_dir():
            path.rmdir()
        draft.rename(path)
    except OSError as error:
        raise BndiagError(f"cannot write {path}: {error.strerror}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
