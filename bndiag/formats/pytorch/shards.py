"""Checkpoints that are split over several files."""

import json
import re
from pathlib import Path

from bndiag.errors import BndiagError
from bndiag.support.wording import decode

_SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\.\w+)")


def shard_files(path: Path) -> list[Path]:
    """All the files of the checkpoint that this index or shard belongs to; else the file alone."""
    if match := _SHARD.fullmatch(path.name):
        stem, _, total, suffix = match.groups()
        names = [f"{stem}-{number:05d}-of-{total}{suffix}" for number in range(1, int(total) + 1)]
    elif not (names := indexed_names(path)):
        return [path]
    for name in names:
        if Path(name).name != name:
            raise BndiagError(f"{path}: its shard {name} lies outside its folder; put the shards beside it")
        if not path.with_name(name).is_file():
            raise BndiagError(f"{path}: the shard {name} is missing; put all {len(names)} in one folder")
    return [path.with_name(name) for name in names] or [path]


def indexed_names(path: Path) -> list[str]:
    """The shards that an index lists; none for any other file."""
    with path.open("rb") as file:
        head = file.read(4096)
        if b"weight_map" not in head:
            return []
        try:
            return sorted(set(map(str, json.loads(decode(head + file.read()))["weight_map"].values())))
        except (ValueError, LookupError, TypeError, AttributeError):
            return []


def is_later_shard(name: str) -> bool:
    """In a folder, the first shard stands for all."""
    return bool((match := _SHARD.fullmatch(name)) and int(match[2]) > 1)
