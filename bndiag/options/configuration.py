"""`[tool.bndiag]` in pyproject.toml, or bndiag.toml, and the keywords that override it. docs/gate.md has the keys."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bndiag.errors import BndiagError, OptionError, summarize
from bndiag.options.settings import ATTRIBUTES, HUB_PREFIX, OPTIONS, Settings
from bndiag.support.wording import decode, suggestion

_KEYS = {name.replace("_", "-"): option for name, option in OPTIONS.items() if option.configured}
_PATH_KEYS = {"path", "model", *(key for key, option in _KEYS.items() if option.holds_paths)}
_TYPES = {key: option.toml_types for key, option in _KEYS.items()} | {"model": (str,)}
_TOP_KEYS = _TYPES | {"models": (list,)}
_MODEL_KEYS = {key: types for key, types in _TYPES.items() if key not in ("baseline", "jobs")} | {"path": (str,)}
_ALIASES = {"reference": "ref", "inputs": "input"}
_TYPE_NAMES = {str: "a string", list: "a list", dict: "a table", int: "a number", bool: "true or false"}
_KEYWORDS = ATTRIBUTES | {"progress": "progress"}


@dataclass(frozen=True)
class Configuration:
    """Paths are resolved against the file's folder, and keys are spelt with "-"."""

    path: Path | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    models: tuple[tuple[Path, Mapping[str, Any]], ...] = ()

    def options_for(self, model: object) -> list[dict[str, Any]]:
        """The options of each entry for this model, or else the defaults alone."""
        entries = [own for path, own in self.models if _holds(path, model)] or [{}]
        return [self.merged(own) for own in entries]

    def merged(self, own: Mapping[str, Any]) -> dict[str, Any]:
        """An entry's options over the defaults. What is ignored adds up."""
        return {**self.defaults, **own, "ignore": [*self.defaults.get("ignore", ()), *own.get("ignore", ())]}


@dataclass(frozen=True)
class ConfiguredKeys:
    """The options of one job whose values come from the file `path`."""

    path: Path | None
    keys: Sequence[str]

    @contextmanager
    def noted(self) -> Iterator[None]:
        """An error in one of these is made to name the file."""
        try:
            yield
        except OptionError as error:
            if not (keys := [key for key in error.options if key in self.keys]):
                raise
            raise BndiagError(f"{self.path} sets {' and '.join(keys)}: {error}") from error


def _holds(entry: Path, model: object) -> bool:
    return isinstance(model, str | Path) and Path(model).resolve().is_relative_to(entry.resolve())


def find_configuration(path: Path | None = None) -> Configuration:
    """From `path`, or else the nearest file that has one: here or, in a repository, up to its root.

    A configuration can name code, and the folders above a repository may be anybody's.
    """
    if path is not None:
        return _read(path, required=True) or Configuration()
    folders = (Path.cwd(), *Path.cwd().parents)
    depth = next((depth for depth, folder in enumerate(folders) if (folder / ".git").exists()), 0)
    for level in range(depth + 1):
        for file in (Path(*[".."] * level, name) for name in ("bndiag.toml", "pyproject.toml")):
            if file.is_file() and (found := _read(file, required=False)):
                return found
    return Configuration()


def configured_files(path: Path | None) -> Iterator[Path]:
    """Every file that the configuration names, none of which a report may replace."""
    try:
        configuration = find_configuration(path)
    except BndiagError:
        return  # the job itself reports this, in every format
    pending: list[object] = [configuration.defaults, *(part for entry in configuration.models for part in entry)]
    while pending:
        value = pending.pop()
        if isinstance(value, Path):
            yield value
        elif isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value


def _read(path: Path, required: bool) -> Configuration | None:
    try:
        text = decode(path.read_bytes())
        if not required and path.name == "pyproject.toml" and "bndiag" not in text:
            return None  # another tool's mistakes are not ours to refuse
        content = tomllib.loads(text)
    except OSError as error:
        raise BndiagError(f"{path}: cannot be read ({error.strerror})") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = "; write Windows paths with / or in 'single quotes'" if "\\" in text else ""
        raise BndiagError(f"{path}: not valid TOML ({summarize(error, 100)}){hint}") from None
    tools = content.get("tool")
    if isinstance(tools, dict) and "bndiag" in tools:
        table = tools["bndiag"]
    elif path.name != "pyproject.toml" and not isinstance(tools, dict):
        table = content
    elif required or path.name != "pyproject.toml":
        raise BndiagError(f"{path}: has no [tool.bndiag] table")
    else:
        return None
    defaults = _checked(path, table, _TOP_KEYS)
    models: list[tuple[Path, Mapping[str, Any]]] = [(defaults.pop("model"), {})] if "model" in defaults else []
    for entry in defaults.pop("models", ()):
        own = _checked(path, {"path": entry} if isinstance(entry, str) else entry, _MODEL_KEYS)
        if not (model := own.pop("path", None) or own.pop("model", None)):
            raise BndiagError(f"{path}: each entry of models needs a path")
        models.append((model, own))
    return Configuration(path, defaults, tuple(models))


def _checked(path: Path, table: object, keys: Mapping[str, tuple[type, ...]]) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise BndiagError(f"{path}: expected a table, not {table!r}")
    found: dict[str, Any] = {}
    for written, value in table.items():
        key = _ALIASES.get(written, written.replace("_", "-"))
        if key not in keys:
            raise BndiagError(f"{path}: unknown key {written!r}; {suggestion(key, keys)}")
        if type(value) not in keys[key]:
            expected = " or ".join(_TYPE_NAMES[kind] for kind in keys[key] if kind in _TYPE_NAMES)
            raise BndiagError(f"{path}: {written} must be {expected}, not {value!r}")
        found[key] = _resolved(path, value) if key in _PATH_KEYS else value
        if key == "text":
            texts = map(str, value if isinstance(value, list) else [value])
            found[key] = [path.parent / text if os.path.isfile(path.parent / text) else text for text in texts]  # noqa: PTH113
    return found


def _resolved(path: Path, value: object) -> object:
    if isinstance(value, list):
        return [_resolved(path, part) for part in value]
    if isinstance(value, dict):
        return {name: _resolved(path, part) for name, part in value.items()}
    if not isinstance(value, str):
        raise BndiagError(f"{path}: expected a path, not {value!r}")
    return Path(value) if value.startswith(HUB_PREFIX) else path.parent / value.replace("\\", "/")


def settings_from(options: Mapping[str, Any], configured: Mapping[str, Any] | None = None) -> Settings:
    """`options` override what is `configured`, unless they are None. Other configured keys are passed over."""
    for key in options.keys() - _KEYWORDS.keys():
        raise TypeError(f"unexpected keyword {key!r}; {suggestion(key, _KEYWORDS)}")
    values = {key.replace("-", "_"): value for key, value in (configured or {}).items()}
    values |= {key: value for key, value in options.items() if value is not None}
    if "shape" in values:
        values["shape"] = shapes_from(values["shape"])
    values |= {key: [values[key]] for key in ("outputs", "text") if isinstance(values.get(key), str | Path)}
    return Settings(**{_KEYWORDS[key]: value for key, value in values.items() if key in _KEYWORDS})


def shapes_from(value: Any) -> dict[str, list[tuple[int, ...]]]:
    """From one shape or a list of them, or a table of either by input name."""
    found = {}
    for name, shapes in (value if isinstance(value, Mapping) else {"": value}).items():
        are_several = isinstance(shapes, list | tuple) and shapes and isinstance(shapes[0], Sequence)
        found[name] = [_sizes(shape) for shape in (shapes if are_several else [shapes])]
    return found


def _sizes(shape: Any) -> tuple[int, ...]:
    text = shape if isinstance(shape, str) else "x".join(map(str, shape)) if isinstance(shape, Sequence) else ""
    if not re.fullmatch(r"[0-9]{1,18}([xX,][0-9]{1,18})*", text):
        raise OptionError("shape", f"--shape {shape}: write it as 1x3x224x224 or NAME=1x3x224x224")
    return tuple(int(size) for size in re.split("[xX,]", text))
