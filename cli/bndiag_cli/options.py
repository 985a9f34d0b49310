"""The options that the commands share, and their parsing."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from bndiag.errors import BndiagError

if TYPE_CHECKING:
    from bndiag.inputs.feed import InputFiles

Inputs = Annotated[
    list[str] | None,
    Option(
        "--input",
        metavar="[NAME=]PATH",
        help="Real inputs: arrays, images, or a folder of them. Default: seeded N(0,1).",
    ),
]
Shapes = Annotated[
    list[str] | None, Option("--shape", metavar="[NAME=]1x3x224x224", help="The shape of a made-up input.")
]
Image = Annotated[
    list[str] | None,
    Option(
        metavar="KEY=VALUE", help="For PNG and JPEG inputs: size=HxW, divide=255, mean=, std=, order=bgr; or imagenet."
    ),
]
Seed = Annotated[int | None, Option(metavar="N", help="The seed for made-up inputs. Default: 0.")]
BatchSize = Annotated[int | None, Option(metavar="N", help="Samples to run at a time. Default: by their size.")]
Outputs = Annotated[
    list[str] | None,
    Option("--outputs", metavar="NAME", help="Judge these tensors, layers or steps in place of the outputs."),
]
Device = Annotated[str | None, Option(metavar="auto|cpu|cuda[:N]", help="Where the model runs.")]
Backend = Annotated[str | None, Option(metavar="auto|onnxruntime|torch", help="What runs it.")]
Precision = Annotated[
    str | None, Option(metavar="fp32|tf32|fp16|bf16", help="Deploy it so. Default: as stored. fp32 turns TF32 off.")
]
Tolerance = Annotated[
    float | None,
    Option(metavar="T", help="The limit on drift. Default: 1e-4 in fp32, 1e-2 in tf32, 5e-2 in fp16, 0.3 in bf16."),
]
AssumeEpsilon = Annotated[float | None, Option(metavar="E", help="Epsilon for files that store none. Default: 1e-5.")]
Factory = Annotated[str | None, Option(metavar="MODULE:FUNCTION", help="Builds the architecture for a state dict.")]
Weights = Annotated[str | None, Option(metavar="KEY", help="The entry of a checkpoint to use, such as ema.")]
Trust = Annotated[bool, Option("--trust", help="Run a file whose loading can run code: pickle, TorchScript, .pt2.")]
Static = Annotated[bool, Option("--static", help="Check the stored statistics alone, and run nothing.")]
Layer = Annotated[str | None, Option(metavar="NAME", help="Show one layer by channel, and its path.")]
Reference = Annotated[Path | None, Option("--ref", metavar="REF", help="A trusted dump or model to compare with.")]
Actual = Annotated[Path | None, Option(metavar="DUMP", help="Another runtime's dump, which is the suspect.")]
Pairs = Annotated[
    list[str] | None,
    Option("--map", metavar="DUMP_NAME=MODEL_NAME", help="Pair a tensor yourself. DUMP_NAME= leaves it out."),
]
Everything = Annotated[bool, Option("--all", help="List every layer, channel, pair and finding.")]
Format = Annotated[
    str,
    Option(
        "--format", metavar="table|json|...", help="Standard output: table, json, junit, sarif, markdown, csv or text."
    ),
]
Reports = Annotated[
    list[Path] | None,
    Option("--report", metavar="FILE", help="Also write this file: .json, .xml, .sarif, .md, .csv or .txt."),
]


def parse_inputs(values: list[str] | None) -> "InputFiles | None":
    """A value is a plain path if that exists, since paths may hold "=" too."""
    from bndiag.inputs.feed import InputFiles

    paths = []
    for value in values or ():
        name, equals, path = value.partition("=")
        paths.append((name, Path(path)) if equals and not Path(value).exists() else ("", Path(value)))
    return InputFiles(paths) if paths else None


def input_paths(files: "InputFiles | None", *others: Path | None) -> list[Path]:
    """The files that a command reads, and so must not write."""
    return [*(path for _, path in (files.paths if files else ())), *filter(None, others)]


def _pairs(option: str, values: list[str] | None) -> dict[str, str] | None:
    pairs = {}
    for value in values or ():
        name, equals, other = value.partition("=") if option == "--map" else value.rpartition("=")
        if option == "--map" and not equals:
            raise BndiagError(f"--map {value}: write it as DUMP_NAME=MODEL_NAME")
        pairs[name] = other
    return pairs or None


def library_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a command's parameters that are keywords of the library. What was not given is None."""
    plain = (
        "seed",
        "batch_size",
        "device",
        "backend",
        "precision",
        "tolerance",
        "assume_epsilon",
        "factory",
        "weights",
        "layer",
    )
    return {
        **{name: given.get(name) for name in plain},
        **{name: given.get(name) or None for name in ("trust", "static", "exact")},
        "shape": _pairs("--shape", given.get("shapes")),
        "image": dict(each.partition("=")[::2] for each in given.get("image") or ()) or None,
        "map": _pairs("--map", given.get("pairs")),
        "outputs": [name for value in given.get("outputs") or () for name in value.split(",") if name] or None,
    }
