"""The one place that knows which files a job reads and writes, and so what it may replace."""

import hashlib
import json
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial, wraps
from inspect import signature
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar, cast

from bndiag.cases.feed import paths_in
from bndiag.errors import BndiagError
from bndiag.formats import find_models
from bndiag.formats.dumps.dump import MANIFEST_NAME
from bndiag.formats.shards import shard_files
from bndiag.formats.sniff import saved_model_folder, sniff
from bndiag.options.configuration import configured_files
from bndiag.records import Report
from bndiag.reports import FORMATS, format_for, is_report
from bndiag.support.files import atomic_file

Command = TypeVar("Command", bound=Callable[..., Report])


class Kind(NamedTuple):
    """What a job writes, and how an earlier one is known."""

    name: str
    is_one: Callable[[Path], bool]


REPORT = Kind("a report of bndiag's", is_report)


def dump_of(digest: str) -> Kind:
    """A dump of the model that has this `model_digest`."""
    from bndiag.formats.dumps.dump import METADATA_KEY  # imports NumPy

    def is_one(path: Path) -> bool:
        import numpy as np

        with suppress(zipfile.BadZipFile, KeyError, ValueError), zipfile.ZipFile(path) as archive:
            header = json.loads(str(np.lib.format.read_array(archive.open(f"{METADATA_KEY}.npy"))))
            return isinstance(header, dict) and header.get("model") == digest
        return False

    return Kind("known to be a dump of this model", is_one)


def model_digest(model: Path, *choices: str | None) -> str:
    """The SHA-256 of a model's files, and of the `choices` that say what is built from them."""
    digest, files = hashlib.sha256(repr(choices).encode()), list[Path]()
    for part in _parts(model):
        files += part.rglob("*") if part.is_dir() else [part]
    for path in sorted(set(filter(Path.is_file, files))):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_same(path: Path, other: Path) -> bool:
    """By name, since it may be yet to be written; and by the file, since that may have several names."""
    with suppress(OSError):
        return path.samefile(other)
    return _real(path) == _real(other)


def check_place(path: Path) -> None:
    """Refuses a destination at which no ordinary file can be."""
    try:
        real = _real(path)
        if real.is_dir():
            raise BndiagError(f"{path} is a folder; name a file to write")
        if not real.parent.is_dir():
            raise BndiagError(f"cannot write {path}: the folder {path.parent} does not exist")
        if real.exists() and not real.is_file():
            raise BndiagError(f"{path} is no ordinary file; name a file to write")
    except OSError as error:
        raise BndiagError(f"cannot write {path}: {error.strerror}") from error
    if not os.access(real.parent, os.W_OK):
        raise BndiagError(f"cannot write {path}: its folder is not writable")


def check_empty_folder(path: Path) -> None:
    """Refuses a folder to write, unless it is empty or yet to be made."""
    try:
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise BndiagError(f"{path} already exists and is no empty folder; name a new one")
    except OSError as error:
        raise BndiagError(f"cannot write {path}: {error.strerror}") from error
    if not os.access(_real(path).parent, os.W_OK):
        raise BndiagError(f"cannot write {path}: its folder does not exist, or is not writable")


class JobFiles:
    """`used` are the files and folders that the job reads, or writes by other means. None of them is replaced."""

    def __init__(self, used: Iterable[Path], force: bool) -> None:
        self._used, self._force, self._claimed = list(used), force, dict[Path, Kind | None]()

    def claim(self, path: Path, kind: Kind | None = None) -> None:
        """Call it before the work. It refuses to replace all but an earlier file of this `kind`, unless forced."""
        check_place(path)
        if any(_is_same(path, other) for other in (*self._used, *(other for other in self._claimed if other != path))):
            what = "an input or another output" if path.exists() else "another output"
            raise BndiagError(f"{path} is {what} of this run; write to another file")
        self._check_replacing(path, kind)
        self._claimed[path] = kind

    def _check_replacing(self, path: Path, kind: Kind | None) -> None:
        if not (path.exists() and path.stat().st_size):
            return
        try:
            is_earlier = kind is not None and kind.is_one(path)
        except OSError as error:
            raise BndiagError(f"cannot replace {path}: {error.strerror}") from error
        if is_earlier and kind is REPORT:  # which no job reads, even in a folder of models
            return
        if any(_holds(used, path) for used in self._used):
            raise BndiagError(f"{path} is an input of this run, or a part of one; write to another file")
        if not (is_earlier or self._force):
            what = f", and is not {kind.name}" if kind else ""
            raise BndiagError(f"{path} already exists{what}; pass --force to replace it")

    def open(self, path: Path) -> AbstractContextManager[BinaryIO]:
        """The claim is checked again as the file takes its place, since another may have appeared meanwhile."""
        return atomic_file(path, partial(self._check_replacing, path, self._claimed[path]))


def _holds(source: Path, path: Path) -> bool:
    return any(
        _is_same(path, part) or (part.is_dir() and _real(path).is_relative_to(_real(part))) for part in _parts(source)
    )


def _parts(source: Path) -> Iterator[Path]:
    """It and the other files that are read with it. What is wrong with it is for the job to say."""

    with suppress(BndiagError, OSError):
        if source.exists():
            yield source
            yield from companions(source)


def companions(path: Path) -> list[Path]:
    """A folder among them stands for all that is in it. Raises `BndiagError` for a file that cannot be read."""
    if folder := saved_model_folder(path):
        return [folder]
    if path.is_dir():  # its models may be links, with their weights elsewhere
        return [file for model in find_models(path) if model != path for file in (model, *companions(model))]
    if path.name == MANIFEST_NAME:
        return [path.parent]
    kind = sniff(path)
    if kind == "onnx":
        from bndiag.formats.onnx.file import load_onnx

        return list(load_onnx(path).source.data_files())
    if kind == "openvino":
        return [path.with_suffix(".bin")]
    return shard_files(path)


def writing_reports(command: Command) -> Command:
    """Adds the keyword `report=`. Every other path among the arguments is the job's, and no report may replace it."""

    @wraps(command)
    def with_files(*arguments: Any, report: Any = (), **keywords: Any) -> Report:
        force = keywords.get("force") if "force" in signature(command).parameters else keywords.pop("force", None)
        if report and not (paths := paths_in(report)):
            raise BndiagError("report= takes a file's path, or a list of them")
        if not report:
            return command(*arguments, **keywords)
        config = keywords.get("config")
        used = [*paths_in([arguments, keywords]), *configured_files(Path(config) if config else None)]
        files, formats = JobFiles(used, force=bool(force)), {path: FORMATS[format_for(path)] for path in paths}
        for path in paths:
            files.claim(path, REPORT)
        result = command(*arguments, **keywords)
        for path, render in formats.items():
            with files.open(path) as file:
                file.write(render(result).encode())
        return result

    return cast(Command, with_files)
