"""Deciding when Python may import from the current folder, which can hold anybody's files."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.machinery import PathFinder
from pathlib import Path

_SAFE_PATH = "PYTHONSAFEPATH"


@contextmanager
def current_folder_importable() -> Iterator[None]:
    folder = str(Path.cwd())
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


def importable(name: str) -> AbstractContextManager[None]:
    """For code that the user named as "package.module:function": the current folder is searched only if it has that.

    Otherwise a file there could stand in for a module that an installed package imports. A bare folder counts only if
    no installed package has its name.
    """
    package = name.partition(":")[0].partition(".")[0]
    local = PathFinder.find_spec(package, [str(Path.cwd())])
    installed = PathFinder.find_spec(package)
    is_local = local and (local.origin or not (installed and installed.origin))
    return current_folder_importable() if is_local else nullcontext()


@contextmanager
def safe_child_paths() -> Iterator[None]:
    """joblib starts its workers with `python -m`, which searches the current folder before the standard library."""
    was_set = _SAFE_PATH in os.environ
    os.environ[_SAFE_PATH] = os.environ.get(_SAFE_PATH) or "1"
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(_SAFE_PATH, None)
