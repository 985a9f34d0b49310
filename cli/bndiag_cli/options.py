"""The shared options as flags, and their parsing."""

import os
import shlex
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Option

from bndiag.errors import BndiagError
from bndiag.options.configuration import configured_files, shapes_from
from bndiag.options.settings import OPTIONS, Group
from bndiag.support.wording import spell_shape

if TYPE_CHECKING:
    from bndiag.cases.feed import InputFiles

Command = TypeVar("Command", bound=Callable[..., None])


def _in_group(group: Group) -> tuple[str, ...]:
    return tuple(name for name, option in OPTIONS.items() if option.group == group)


REFERENCE, RUNNING, JUDGING = _in_group("reference"), _in_group("running"), _in_group("judging")
POLICY, REPORTING = _in_group("policy"), _in_group("reporting")


def quoted(word: str) -> str:
    """For this system's shell."""
    return shlex.quote(word) if os.name == "posix" else subprocess.list2cmdline([word])


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def shares(*names: str) -> Callable[[Command], Command]:
    """Gives a command these options after its own. They arrive in its `**shared`."""

    def parameter(name: str) -> Parameter:
        row = OPTIONS[name]
        flags = f"{_flag(name)}/{_flag(f'no_{name}')}" if row.negatable else _flag(name)
        annotation: Any = Annotated[row.kind | None, Option(flags, metavar=row.metavar, help=row.help)]
        return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    def decorate(command: Command) -> Command:
        own = [
            parameter
            for parameter in signature(command).parameters.values()
            if parameter.kind is not parameter.VAR_KEYWORD
        ]
        parameters = [*own, *map(parameter, names)]
        command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


class Given:
    """The shared options that the user gave."""

    def __init__(self, shared: dict[str, Any]) -> None:
        self._values = {name: option for name, option in shared.items() if option is not None and option != []}

    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(name, default)

    @property
    def inputs(self) -> "InputFiles | None":
        """A value is a plain path if that exists, since paths may hold "=" too."""
        from bndiag.cases.feed import InputFiles

        paths = []
        for value in self.get("input", ()):
            name, equals, path = value.partition("=")
            paths.append((name, Path(path)) if equals and not Path(value).exists() else ("", Path(value)))
        return InputFiles(paths) if paths else None

    @property
    def paths(self) -> list[Path]:
        """The files that they name, which a command reads and so must not write."""
        inputs = [path for _, path in self.inputs.paths] if self.inputs else []
        inputs += [Path(text) for text in self.get("text", ()) if os.path.isfile(text)]  # noqa: PTH113 (it may be long)
        return [*inputs, *filter(None, map(self.get, ("ref", "actual", "source", "labels")))]

    def configured_paths(self) -> Iterator[Path]:
        """The same for the configuration, the baseline and all that the configuration names."""
        yield from filter(None, (self.get("baseline"), self.get("config")))
        yield from configured_files(self.get("config"))

    @property
    def keywords(self) -> dict[str, Any]:
        """Those that are keywords of the library's functions, in the form that these take."""
        found = {name: value for name, value in self._values.items() if name not in ("input", *REPORTING)}
        for value in (pair for pair in self.get("map", ()) if "=" not in pair):
            raise BndiagError(f"--map {value}: write it as DUMP_NAME=MODEL_NAME")
        for name in found.keys() & {"image", "map"}:
            found[name] = dict(entry.partition("=")[::2] for entry in found[name])
        for name, _, shape in (entry.rpartition("=") for entry in found.pop("shape", ())):
            found.setdefault("shape", {}).setdefault(name, []).append(shape)
        if outputs := found.pop("outputs", None):
            found["outputs"] = [name for value in outputs for name in value.split(",") if name] or None
        return found

    def over(self, configured: Mapping[str, Any]) -> "Given":
        """With a model's configured options for those that were not given."""
        values = {name.replace("-", "_"): value for name, value in configured.items()}
        for name, value in values.items():
            if name == "shape":
                entries = [(key, spell_shape(shape)) for key, shapes in shapes_from(value).items() for shape in shapes]
                values[name] = [f"{key}={shape}".removeprefix("=") for key, shape in entries]
            elif isinstance(value, dict):
                values[name] = [f"{key}={entry}" for key, entry in value.items()]
        return Given(values | self._values)

    def words(self, names: Iterable[str]) -> list[str]:
        """Those of these options that were given, as they would be typed again."""
        words = []
        for name in (name for name in names if name in self._values):
            value = self._values[name]
            for part in value if isinstance(value, list) else [value]:
                words += (
                    [_flag(name if part else f"no_{name}")]
                    if isinstance(part, bool)
                    else [_flag(name), quoted(str(part))]
                )
        return words
