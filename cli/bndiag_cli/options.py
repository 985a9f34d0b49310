"""The options that the commands share, and their parsing."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from bndiag.errors import BndiagError

if TYPE_CHECKING:
    from bndiag.inputs.feed import InputFiles

Inputs = Annotated[
    list[str] | None,
    Option(
        "--input", metavar="[NAME=]PATH", help="Real inputs: .npy, .npz or a folder of them. Default: seeded N(0,1)."
    ),
]
Shapes = Annotated[
    list[str] | None, Option("--shape", metavar="[NAME=]1x3x224x224", help="The shape of a made-up input.")
]
Seed = Annotated[int, Option(metavar="N", help="The seed for made-up inputs.")]
BatchSize = Annotated[int | None, Option(metavar="N", help="Samples to run at a time. Default: by their size.")]
Outputs = Annotated[
    list[str] | None,
    Option("--outputs", metavar="NAME", help="Judge these tensors, layers or steps in place of the outputs."),
]
Device = Annotated[str, Option(metavar="auto|cpu|cuda[:N]", help="Where the model runs.")]
Backend = Annotated[str, Option(metavar="auto|onnxruntime|torch", help="What runs it.")]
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
Everything = Annotated[bool, Option("--all", help="List every layer, channel and finding.")]
Format = Annotated[str, Option("--format", metavar="table|json", help="The format of standard output.")]
Reports = Annotated[
    list[Path] | None, Option("--report", metavar="FILE", help="Also write this file, in its extension's format.")
]


def parse_inputs(values: list[str] | None) -> "InputFiles | None":
    """A value is a plain path if that exists, since paths may hold "=" too."""
    from bndiag.inputs.feed import InputFiles

    paths = []
    for value in values or ():
        name, equals, path = value.partition("=")
        paths.append((name, Path(path)) if equals and not Path(value).exists() else ("", Path(value)))
    return InputFiles(paths) if paths else None


def parse_shapes(values: list[str] | None) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for value in values or ():
        name, _, sizes = value.rpartition("=")
        if not re.fullmatch(r"[0-9]{1,18}([xX,][0-9]{1,18})*", sizes):
            raise BndiagError(f"--shape {value}: write it as 1x3x224x224 or NAME=1x3x224x224")
        shapes[name] = tuple(int(size) for size in re.split("[xX,]", sizes))
    return shapes


def parse_names(values: list[str] | None) -> list[str]:
    return [name for value in values or () for name in value.split(",") if name]
