"""bndiag gate"""

from pathlib import Path
from typing import Annotated, Any

import typer

import bndiag
from bndiag_cli.options import JUDGING, POLICY, REFERENCE, REPORTING, RUNNING, Given, shares
from bndiag_cli.output import deliver


@shares(
    *POLICY, *REFERENCE, "actual", *RUNNING, *JUDGING, "static", "vary", "verdict_only", "thorough", "jobs", *REPORTING
)
def gate(
    models: Annotated[
        list[Path] | None, typer.Argument(metavar="MODEL", help="Files or folders. Default: the configured ones.")
    ] = None,
    **shared: Any,
) -> None:
    """Give a CI verdict, with a tolerance and a baseline.

    It exits 0 if all models pass, 1 if one fails, and 2 if one cannot be checked.

    \b
    Examples:
      bndiag gate models/ --report bndiag.xml
      bndiag gate model.onnx --ref tf_outputs.npz
      bndiag gate --baseline bndiag-baseline.json --update-baseline
    """
    given = Given(shared)
    deliver(
        "gate",
        lambda progress: bndiag.gate(models, given.inputs, progress=progress, **given.keywords),
        given,
        models or [],
        given.configured_paths(),
    )
