"""bndiag dump"""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bndiag.errors import BndiagError
from bndiag.support.files import check_free_folder
from bndiag.support.wording import count, printable
from bndiag_cli.options import RUNNING, Given, shares

if TYPE_CHECKING:
    from bndiag.formats.dumps.writing import Recording
    from bndiag.job import Job


@shares(*RUNNING, "force")
def dump(
    model: Annotated[Path | None, typer.Argument(help="An ONNX, PyTorch, Keras, TensorFlow or OpenVINO model.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="REF.npz", help="The file, or the folder, to write.")
    ] = None,
    raw: Annotated[
        bool,
        typer.Option("--raw", help="Write a folder of raw files with a manifest. Implied if OUTPUT has no extension."),
    ] = False,
    tensors: Annotated[str, typer.Option(metavar="all|batch-norms|outputs", help="Which activations to save.")] = "all",
    script: Annotated[
        bool, typer.Option("--script", help="Give a Python file that dumps a Keras or PyTorch model without bndiag.")
    ] = False,
    **shared: Any,
) -> None:
    """Save a model's inputs and activations for a later compare.

    \b
    Examples:
      bndiag dump model.onnx -o ref.npz --input photos.npy
      bndiag dump model.onnx -o expected/ --raw --tensors batch-norms
      bndiag dump --script -o bndiag_dump.py
    """
    if script and model:
        raise BndiagError("--script takes no model; the file that it gives is for any")
    if script:
        _give_script(output, Given(shared))
    elif model and output:
        _dump_model(model, output, raw or not output.suffix, tensors, Given(shared))
    else:
        raise BndiagError("name a model and a file to write: bndiag dump MODEL -o ref.npz")


def _give_script(output: Path | None, given: Given) -> None:
    from bndiag.commands.job_files import JobFiles, Kind

    source = resources.files("bndiag").joinpath("formats/originals/dump_script.py").read_bytes()
    if output is None:
        typer.echo(source.decode(), nl=False)
        return
    files = JobFiles([], force=given.get("force", False))
    files.claim(output, Kind("this script", lambda path: path.read_bytes() == source))
    with files.open(output) as file:
        file.write(source)
    typer.echo(printable(f'{output}: written; use it as `from {output.stem} import dump; dump(model, x, "ref.npz")`'))


def _recorded(job: "Job", model: Path, tensors: str) -> "Recording":
    from bndiag.formats import load_model
    from bndiag.formats.originals.files import library_for, preparing

    with preparing(model):
        from bndiag.commands.dump import (
            record,  # these import torch
            record_original,
        )

        if library := library_for(model):
            return record_original(model, library, job.inputs, tensors, job.settings)
        return record(load_model(model, job.settings), job.inputs, tensors, job.settings)


def _dump_model(model: Path, output: Path, raw: bool, tensors: str, given: Given) -> None:
    from bndiag.cases.processed import with_processor
    from bndiag.commands.job_files import JobFiles, dump_of, model_digest
    from bndiag.commands.supervision import supervised
    from bndiag.formats.dumps.writing import write_npz, write_raw
    from bndiag.job import Job
    from bndiag.options.configuration import settings_from
    from bndiag_cli.progress import progress_bars

    files = JobFiles([model, *given.paths], force=given.get("force", False))
    digest = model_digest(model, given.get("factory"), given.get("weights"))
    if raw:
        check_free_folder(output)
    else:
        files.claim(output, dump_of(digest))
    with progress_bars("dump") as progress, redirect_stdout(sys.stderr):
        job = with_processor(Job(model, given.inputs, settings_from(given.keywords | {"progress": progress})))
        recording = supervised(_recorded, job, model, tensors, has_verdict=False)
        recording = replace(recording, model=digest)
        if raw:
            write_raw(recording, output)
        else:
            with files.open(output) as file:
                write_npz(recording, file)
    run, activations = recording.run, count(len(recording.arrays) - len(recording.inputs), "activation")
    lines = [
        f"{output}: {count(len(recording.inputs), 'input')} and {activations}",
        f"ran     {run['backend']} on {run['device']} in {run['precision']}",
        f"inputs  {run['inputs']}",
        *(f"assumed {note}" for note in run["assumptions"]),
    ]
    typer.echo("\n".join(map(printable, lines)))
