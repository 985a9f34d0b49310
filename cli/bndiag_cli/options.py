"""The options that the commands share, and their parsing."""

import os
import shlex
import subprocess
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar

from typer import Option

from bndiag.errors import BndiagError

if TYPE_CHECKING:
    from bndiag.inputs.feed import InputFiles

Command = TypeVar("Command", bound=Callable[..., None])


class Shared(NamedTuple):
    """`kind` is the type of its value: a list if it can be repeated, and bool for a switch."""

    kind: Any
    metavar: str | None
    help: str


# By the name of the flag, with "_" for "-".
SHARED = {
    "ref": Shared(Path, "REF", "A trusted dump or model to compare with."),
    "actual": Shared(Path, "DUMP", "Another runtime's dump, which is the suspect."),
    "ref_factory": Shared(str, "MODULE:FUNCTION", "Builds the architecture for a state dict given as --ref."),
    "ref_weights": Shared(str, "KEY", "The entry or prefix to use of a checkpoint given as --ref."),
    "map": Shared(list[str], "DUMP_NAME=MODEL_NAME", "Pair a tensor yourself. DUMP_NAME= leaves it out."),
    "input": Shared(
        list[str], "[NAME=]PATH", "Real inputs: arrays, images, or a folder of them. Default: seeded N(0,1)."
    ),
    "image": Shared(
        list[str], "KEY=VALUE", "For PNG and JPEG inputs: size=HxW, divide=255, mean=, std=, order=bgr; or imagenet."
    ),
    "shape": Shared(list[str], "[NAME=]1x3x224x224", "The shape of a made-up input."),
    "seed": Shared(int, "N", "The seed for made-up inputs. Default: 0."),
    "batch_size": Shared(int, "N", "Samples to run at a time. Default: by their size."),
    "device": Shared(str, "auto|cpu|cuda[:N]", "Where the model runs."),
    "backend": Shared(str, "auto|onnxruntime|torch", "What runs it."),
    "precision": Shared(str, "fp32|tf32|fp16|bf16", "Deploy it so. Default: as stored. fp32 turns TF32 off."),
    "factory": Shared(str, "MODULE:FUNCTION", "Builds the architecture for a state dict given as MODEL."),
    "weights": Shared(str, "KEY", "The entry or prefix of a checkpoint to use, such as ema."),
    "trust": Shared(bool, None, "Run a file whose loading can run code: pickle, TorchScript, .pt2."),
    "outputs": Shared(list[str], "NAME", "Judge these tensors, layers or steps in place of the outputs."),
    "tolerance": Shared(
        float, "T", "The limit on drift. Default: 1e-4 in fp32, 1e-2 in tf32, 5e-2 in fp16, 0.3 in bf16."
    ),
    "assume_epsilon": Shared(float, "E", "Epsilon for files that store none. Default: 1e-5."),
    "static": Shared(bool, None, "Check the stored statistics alone, and run nothing."),
    "exact": Shared(bool, None, "Check every batch-norm output with mpmath."),
    "layer": Shared(str, "NAME", "Show one layer by channel, and its path."),
    "all": Shared(bool, None, "List everything, not only what is most urgent."),
    "format": Shared(str, "table|json|...", "Standard output: table, json, junit, sarif, markdown, html, csv or text."),
    "report": Shared(list[Path], "FILE", "Also write this file: .html, .json, .xml, .sarif, .md, .csv or .txt."),
}
RUNNING = (
    "input",
    "image",
    "shape",
    "seed",
    "batch_size",
    "device",
    "backend",
    "precision",
    "factory",
    "weights",
    "trust",
)
REFERENCE = ("ref", "ref_factory", "ref_weights", "map")
JUDGING = ("outputs", "tolerance", "assume_epsilon")
REPORTING = ("all", "format", "report")


def quoted(word: str) -> str:
    """For this system's shell."""
    return shlex.quote(word) if os.name == "posix" else subprocess.list2cmdline([word])


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def shares(*names: str) -> Callable[[Command], Command]:
    """Gives a command these options after its own. They arrive in its `**shared`."""

    def parameter(name: str) -> Parameter:
        kind, metavar, text = SHARED[name]
        annotation: Any = Annotated[
            kind if kind is bool else kind | None, Option(_flag(name), metavar=metavar, help=text)
        ]
        return Parameter(name, Parameter.KEYWORD_ONLY, default=False if kind is bool else None, annotation=annotation)

    def decorate(command: Command) -> Command:
        own = [each for each in signature(command).parameters.values() if each.kind is not each.VAR_KEYWORD]
        parameters = [*own, *map(parameter, names)]
        command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


class Given:
    """The shared options that the user gave."""

    def __init__(self, shared: dict[str, Any]) -> None:
        self._values = {
            name: each for name, each in shared.items() if each is not None and each is not False and each != []
        }

    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(name, default)

    @property
    def inputs(self) -> "InputFiles | None":
        """A value is a plain path if that exists, since paths may hold "=" too."""
        from bndiag.inputs.feed import InputFiles

        paths = []
        for value in self.get("input", ()):
            name, equals, path = value.partition("=")
            paths.append((name, Path(path)) if equals and not Path(value).exists() else ("", Path(value)))
        return InputFiles(paths) if paths else None

    @property
    def paths(self) -> list[Path]:
        """The files that they name, which a command reads and so must not write."""
        inputs = [path for _, path in self.inputs.paths] if self.inputs else []
        return [*inputs, *filter(None, (self.get("ref"), self.get("actual")))]

    @property
    def keywords(self) -> dict[str, Any]:
        """Those that are keywords of the library's functions, in the form that these take."""
        found = {name: each for name, each in self._values.items() if name not in ("input", *REPORTING)}
        for value in (each for each in self.get("map", ()) if "=" not in each):
            raise BndiagError(f"--map {value}: write it as DUMP_NAME=MODEL_NAME")
        for name, split in (("shape", str.rpartition), ("image", str.partition), ("map", str.partition)):
            if name in found:
                found[name] = dict(split(each, "=")[::2] for each in found[name])
        if outputs := found.pop("outputs", None):
            found["outputs"] = [name for value in outputs for name in value.split(",") if name] or None
        return found

    def over(self, configured: Mapping[str, Any]) -> "Given":
        """With a model's configured options for those that were not given."""
        values = {name.replace("-", "_"): each for name, each in configured.items()}
        for name, value in values.items():
            entries = value if isinstance(value, dict) else {"": value}
            if name == "shape":
                entries = {
                    key: each if isinstance(each, str) else "x".join(map(str, each)) for key, each in entries.items()
                }
            if name in ("shape", "image", "map") or isinstance(value, dict):
                values[name] = [f"{key}={each}".removeprefix("=") for key, each in entries.items()]
        return Given(values | self._values)

    def words(self, names: Iterable[str]) -> list[str]:
        """Those of these options that were given, as they would be typed again."""
        words = []
        for name in (each for each in names if each in self._values):
            value = self._values[name]
            for each in value if isinstance(value, list) else [value]:
                words += [_flag(name)] if each is True else [_flag(name), quoted(str(each))]
        return words
