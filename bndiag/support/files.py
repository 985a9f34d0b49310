"""Writing files so that nothing is lost."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from bndiag.errors import BndiagError

_LOCK_SECONDS = 60
"""A holder only reads and writes one small file."""


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other processes from changing the file meanwhile, if they lock it too."""
    import filelock

    real = path.resolve()
    lock = real.with_name(f".{real.name}.lock")
    try:
        with filelock.FileLock(lock, timeout=_LOCK_SECONDS):
            try:
                yield
            finally:
                with suppress(OSError):  # filelock makes one who waits on the removed file start again
                    lock.unlink()
    except filelock.Timeout:
        raise BndiagError(f"cannot write {path}: another process holds {lock}; try again") from None
    except OSError as error:
        raise BndiagError(f"cannot write {path}: {error.strerror}") from error


def _nameless_file(folder: Path) -> BinaryIO | None:
    """Where Linux offers one, it vanishes even if the process is killed."""
    try:
        if Path("/proc/self/fd").is_dir():
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except (AttributeError, OSError):
        pass
    return None


@contextmanager
def atomic_file(path: Path, check_replacing: Callable[[], None] = lambda: None) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once the block has ended without an error.

    A link stays a link, and a file keeps its permissions. If a file is there by then, `check_replacing` is called
    first, and may raise to keep it.
    """
    real = Path(os.path.realpath(path))
    draft = real.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        nameless = _nameless_file(real.parent)
        with nameless or draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless:  # with a descriptor given, Python calls linkat, which follows the link in /proc
                os.link(f"/proc/self/fd/{file.fileno()}", draft, src_dir_fd=file.fileno())
        with suppress(OSError):  # Unlike a rename, a link fails if another process has just made the file.
            os.link(draft, real)
            return
        if real.exists():
            check_replacing()
            shutil.copymode(real, draft)
        draft.replace(real)
    except OSError as error:
        raise BndiagError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def check_free_folder(path: Path) -> None:
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise BndiagError(f"{path} already exists; name a new or empty folder")
    if not Path(os.path.realpath(path)).parent.is_dir():
        raise BndiagError(f"cannot write {path}: the folder {path.parent} does not exist")


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder that appears at `path`, where there must be none with files, once the block has ended well."""
    real = Path(os.path.realpath(path))
    draft = real.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.mkdir()
        yield draft
        if real.is_dir():
            real.rmdir()
        draft.rename(real)
    except OSError as error:
        raise BndiagError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
