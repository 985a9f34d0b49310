"""bndiag compare"""

from pathlib import Path
from typing import Annotated, Any

import typer

import bndiag
from bndiag_cli.options import JUDGING, REFERENCE, REPORTING, RUNNING, Given, shares
from bndiag_cli.output import deliver


@shares(
    *REFERENCE,
    "actual",
    *RUNNING,
    *JUDGING,
    "strict",
    "static",
    "vary",
    "verdict_only",
    "thorough",
    "config",
    "layer",
    *REPORTING,
)
def compare(
    model: Annotated[
        Path | None, typer.Argument(help="Default: the configured one, or the only one here or beside REF.")
    ] = None,
    reproducer: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Write each cause's steps, inputs and results for a bug report."),
    ] = None,
    **shared: Any,
) -> None:
    """Say where, why and by how much a model differs from a reference.

    It exits 0 if the outputs are the same, 1 if they differ, and 2 if one cannot be compared.

    \b
    Examples:
      bndiag compare model.onnx --ref tf_outputs.npz
      bndiag compare port.onnx --ref original.keras
      bndiag compare model.onnx --input x.npy --actual cpp_dump/
    """
    given = Given(shared)
    deliver(
        "compare",
        lambda progress: bndiag.compare(
            model, given.inputs, reproducer=reproducer, all=given.get("all", False), progress=progress, **given.keywords
        ),
        given,
        [model] if model else [],
        given.configured_paths(),
    )
