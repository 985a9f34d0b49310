"""Checkpoints that are split over several files, with an index as transformers and Keras write it."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from bndiag.errors import BndiagError
from bndiag.support.wording import decode

_HEAD_BYTES = 4096
_SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5,6})((?:\.\w+)+)")
"""A variant can follow the numbers, as in "model-00001-of-00002.fp16.safetensors"."""


def indexed_names(path: Path) -> list[str]:
    """The shards that an index lists; none for any other file. Keras can give a list of them for a layer."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        if "weight_map" not in decode(head):
            return []
        try:
            places = json.loads(decode(head + file.read()))["weight_map"].values()
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return []
    return sorted({str(name) for place in places for name in (place if isinstance(place, list) else [place])})


def shard_paths(path: Path, names: Sequence[str]) -> list[Path]:
    """These files, from the folder of `path`. Refuses one that is missing or outside it."""
    for name in names:
        if Path(name).anchor or ".." in Path(name).parts:
            raise BndiagError(f"{path}: its shard {name} lies outside its folder; put the shards beside it")
        if not (path.parent / name).is_file():
            raise BndiagError(f"{path}: the shard {name} is missing; put all {len(names)} in one folder")
    return [path.parent / name for name in names]


def shard_files(path: Path) -> list[Path]:
    """All the files of the checkpoint that this index or shard belongs to; else the file alone."""
    return shard_paths(path, _siblings(path) or indexed_names(path)) or [path]


def _siblings(path: Path) -> list[str]:
    """The shards among which this file is one. The index comes first, since some are numbered from 0."""
    if not (match := _SHARD.fullmatch(path.name)):
        return []
    for index in filter(Path.is_file, sorted(path.parent.glob("*.index*.json"))):
        if path.name in (names := indexed_names(index)):
            return names
    stem, _, total, suffix = match.groups()
    names = [f"{stem}-{number:05d}-of-{total}{suffix}" for number in range(int(total) + 1)]
    return names if path.with_name(names[0]).is_file() else names[1:]


def is_later_shard(path: Path) -> bool:
    """In a folder, the first shard that is there stands for all."""
    present = (name for name in _siblings(path) if (path.parent / name).is_file())
    return next(present, path.name) != path.name
