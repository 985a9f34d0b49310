"""bndiag scan"""

from pathlib import Path
from typing import Annotated, Any

import typer

import bndiag
from bndiag_cli.options import JUDGING, REPORTING, RUNNING, Given, shares
from bndiag_cli.output import deliver


@shares(*RUNNING, *JUDGING, "static", "vary", "exact", "layer", "jobs", *REPORTING)
def scan(
    models: Annotated[
        list[Path], typer.Argument(metavar="MODEL", help="ONNX, PyTorch or Keras files, or folders.", readable=False)
    ],
    trend: Annotated[bool, typer.Option("--trend", help="Follow the statistics through a run's checkpoints.")] = False,
    **shared: Any,
) -> None:
    """Rank a model's batch norms by their share of the output's drift.

    \b
    Examples:
      bndiag scan model.onnx --input photos.npy
      bndiag scan model.onnx --precision fp16
      bndiag scan weights.pth --factory my_net:build
      bndiag scan models/ --static
      bndiag scan --trend checkpoints/
    """
    given = Given(shared)
    deliver(
        "scan",
        lambda progress: bndiag.scan(models, given.inputs, trend=trend, progress=progress, **given.keywords),
        given,
        models,
    )
