"""bndiag dump"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from bndiag.errors import BndiagError
from bndiag.files import check_writable
from bndiag.wording import count, printable
from bndiag_cli import options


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
    inputs: options.Inputs = None,
    image: options.Image = None,
    shapes: options.Shapes = None,
    seed: options.Seed = None,
    batch_size: options.BatchSize = None,
    device: options.Device = None,
    backend: options.Backend = None,
    precision: options.Precision = None,
    factory: options.Factory = None,
    weights: options.Weights = None,
    trust: options.Trust = False,
) -> None:
    """Save a model's inputs and activations for a later compare.

    \b
    Examples:
      bndiag dump model.onnx -o ref.npz --input photos.npy
      bndiag dump model.onnx -o expected/ --raw --tensors batch-norms
    """
    given, files = dict(locals()), options.parse_inputs(inputs)
    from bndiag import dumping
    from bndiag.loaders import load_model
    from bndiag.options import settings_from
    from bndiag_cli.progress import progress_bars

    raw = raw or not output.suffix
    if not raw:
        check_writable(output, options.input_paths(files, model))
    elif output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise BndiagError(f"{output} already exists; name a new or empty folder")
    with progress_bars() as progress, redirect_stdout(sys.stderr):
        settings = settings_from(options.library_options(given) | {"progress": progress})
        recording = dumping.record(load_model(model, settings), files, tensors, settings)
        (dumping.write_raw if raw else dumping.write_npz)(recording, output)
    run, activations = recording.run, count(len(recording.arrays) - len(recording.inputs), "activation")
    lines = [
        f"{output}: {count(len(recording.inputs), 'input')} and {activations}",
        f"ran     {run['backend']} on {run['device']} in {run['precision']}",
        f"inputs  {run['inputs']}",
        *(f"assumed {each}" for each in run["assumptions"]),
    ]
    typer.echo("\n".join(map(printable, lines)))
