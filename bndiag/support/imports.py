"""Deciding when Python may import from the current folder, which can hold anybody's files."""

import ast
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

Factory = str | Callable[[], Any]
_SAFE_PATH = "PYTHONSAFEPATH"


@contextmanager
def folder_importable(path: Path = Path()) -> Iterator[None]:
    folder = str(path.resolve())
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
    return folder_importable() if is_local else nullcontext()


@contextmanager
def named_function(name: str | Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """From "package.module:function" or "file.py:function", with any literal arguments that follow in brackets.

    What it imports when it is called is found as long as the context lasts.
    """
    if callable(name):
        yield name
        return
    target, bracket, arguments = name.partition("(")
    where, _, attribute = target.rpartition(":")
    call: Any = ast.parse(f"function{bracket or '()'}{arguments}", mode="eval").body
    values = [ast.literal_eval(value) for value in call.args]
    keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    with folder_importable(Path(where).parent) if where.endswith(".py") else importable(target):
        function = pkgutil.resolve_name(f"{_imported(Path(where))}:{attribute}" if where.endswith(".py") else target)
        yield partial(function, *values, **keywords) if bracket else function


def _imported(file: Path) -> str:
    """The name under which it is now imported. Two files of one name do not meet."""
    name = f"{file.stem.replace('-', '_')}_{abs(hash(file.resolve())):x}"
    spec = spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None  # noqa: PT018
    sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return name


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
