"""bndiag gate"""

from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

import bndiag
from bndiag.configuration import configured_files
from bndiag_cli import options
from bndiag_cli.output import Destination, deliver


def gate(
    models: Annotated[
        list[Path] | None, typer.Argument(metavar="MODEL", help="Files or folders. Default: the configured ones.")
    ] = None,
    ref: options.Reference = None,
    actual: options.Actual = None,
    pairs: options.Pairs = None,
    inputs: options.Inputs = None,
    image: options.Image = None,
    shapes: options.Shapes = None,
    seed: options.Seed = None,
    batch_size: options.BatchSize = None,
    outputs: options.Outputs = None,
    device: options.Device = None,
    backend: options.Backend = None,
    precision: options.Precision = None,
    tolerance: options.Tolerance = None,
    assume_epsilon: options.AssumeEpsilon = None,
    factory: options.Factory = None,
    weights: options.Weights = None,
    trust: options.Trust = False,
    static: options.Static = False,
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
    everything: options.Everything = False,
    output_format: options.Format = "table",
    report_files: options.Reports = None,
) -> None:
    """Give a CI verdict: exit 0 if all models pass, 1 if one fails, 2 if one cannot be checked.

    \b
    Examples:
      bndiag gate models/ --report bndiag.xml
      bndiag gate model.onnx --ref tf_outputs.npz
      bndiag gate --baseline bndiag-baseline.json --update-baseline
    """
    given, files = dict(locals()), options.parse_inputs(inputs)
    deliver(
        "gate",
        lambda progress: bndiag.gate(
            models,
            files,
            ref=ref,
            actual=actual,
            fail_on=fail_on,
            ignore=ignore or (),
            strict=strict,
            allow_no_batch_norm=allow_no_batch_norm or None,
            baseline=baseline,
            update_baseline=update_baseline,
            config=config,
            progress=progress,
            **options.library_options(given),
        ),
        Destination(output_format, report_files or [], everything),
        models=models or [],
        inputs=chain(options.input_paths(files, ref, actual, baseline, config), configured_files(config)),
    )
