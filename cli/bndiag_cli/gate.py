"""bndiag gate"""

from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

import bndiag
from bndiag.options.configuration import configured_files
from bndiag_cli.options import JUDGING, REFERENCE, REPORTING, RUNNING, Given, shares
from bndiag_cli.output import deliver


@shares(*REFERENCE, "actual", *RUNNING, *JUDGING, "static", *REPORTING)
def gate(
    models: Annotated[
        list[Path] | None, typer.Argument(metavar="MODEL", help="Files or folders. Default: the configured ones.")
    ] = None,
    fail_on: Annotated[str | None, typer.Option(metavar="error|warning", help="The least severity that fails.")] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="RULE[:LAYER]", help="Show such findings, but do not fail on them.")
    ] = None,
    strict: Annotated[bool | None, typer.Option("--strict/--no-strict", help="Fail if anything was skipped.")] = None,
    allow_no_batch_norm: Annotated[
        bool, typer.Option("--allow-no-batch-norm", help="Accept a model whose batch norms were folded away.")
    ] = False,
    baseline: Annotated[Path | None, typer.Option(metavar="FILE", help="Fail on what has changed since this.")] = None,
    update_baseline: Annotated[bool, typer.Option("--update-baseline", help="Record today's state in it.")] = False,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: bndiag.toml or pyproject.toml.")] = None,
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
    given = Given(shared | {"config": config})
    deliver(
        "gate",
        lambda progress: bndiag.gate(
            models,
            given.inputs,
            fail_on=fail_on,
            ignore=ignore or (),
            strict=strict,
            allow_no_batch_norm=allow_no_batch_norm or None,
            baseline=baseline,
            update_baseline=update_baseline,
            progress=progress,
            **given.keywords,
        ),
        given,
        models or [],
        chain(filter(None, (baseline, config)), configured_files(config)),
    )
