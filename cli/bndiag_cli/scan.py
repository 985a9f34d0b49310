"""bndiag scan"""

from pathlib import Path
from typing import Annotated

import typer

import bndiag
from bndiag_cli import options
from bndiag_cli.output import Destination, deliver


def scan(
    models: Annotated[
        list[Path], typer.Argument(metavar="MODEL", help="ONNX, PyTorch or Keras files, or folders.", readable=False)
    ],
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
    exact: Annotated[bool, typer.Option("--exact", help="Check every batch-norm output with mpmath.")] = False,
    trend: Annotated[bool, typer.Option("--trend", help="Follow the statistics through a run's checkpoints.")] = False,
    layer: options.Layer = None,
    everything: options.Everything = False,
    output_format: options.Format = "table",
    report_files: options.Reports = None,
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
    given, files = dict(locals()), options.parse_inputs(inputs)
    deliver(
        "scan",
        lambda progress: bndiag.scan(models, files, trend=trend, progress=progress, **options.library_options(given)),
        Destination(output_format, report_files or [], everything),
        models=models,
        inputs=options.input_paths(files),
    )
