"""bndiag dump"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from bndiag.errors import BndiagError
from bndiag.support.files import check_writable
from bndiag.support.wording import count, printable
from bndiag_cli.options import RUNNING, Given, shares


@shares(*RUNNING)
def dump(
    model: Annotated[Path, typer.Argument(help="An ONNX or PyTorch model.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="REF.npz", help="The file, or the folder, to write.")
    ],
    raw: Annotated[
        bool,
        typer.Option("--raw", help="Write a folder of raw files with a manifest. Implied if OUTPUT has no extension."),
    ] = False,
    tensors: Annotated[str, typer.Option(metavar="all|batch-norms|outputs", help="Which activations to save.")] = "all",
    **shared: Any,
) -> None:
    """Save a model's inputs and activations for a later compare.

    \b
    Examples:
      bndiag dump model.onnx -o ref.npz --input photos.npy
      bndiag dump model.onnx -o expected/ --raw --tensors batch-norms
    """
    from bndiag.commands.dump import record, write_npz, write_raw
    from bndiag.formats import load_model
    from bndiag.options.keywords import settings_from
    from bndiag_cli.progress import progress_bars

    given, raw = Given(shared), raw or not output.suffix
    if not raw:
        check_writable(output, [model, *given.paths])
    elif output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise BndiagError(f"{output} already exists; name a new or empty folder")
    with progress_bars("dump") as progress, redirect_stdout(sys.stderr):
        settings = settings_from(given.keywords | {"progress": progress})
        recording = record(load_model(model, settings), given.inputs, tensors, settings)
        (write_raw if raw else write_npz)(recording, output)
    run, activations = recording.run, count(len(recording.arrays) - len(recording.inputs), "activation")
    lines = [
        f"{output}: {count(len(recording.inputs), 'input')} and {activations}",
        f"ran     {run['backend']} on {run['device']} in {run['precision']}",
        f"inputs  {run['inputs']}",
        *(f"assumed {each}" for each in run["assumptions"]),
    ]
    typer.echo("\n".join(map(printable, lines)))
