"""bndiag compare"""

from pathlib import Path
from typing import Annotated

import typer

import bndiag
from bndiag_cli import options
from bndiag_cli.output import Destination, deliver


def compare(
    model: Annotated[
        Path | None, typer.Argument(help="Default: the configured one, or the only one here or beside REF.")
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
    layer: options.Layer = None,
    everything: options.Everything = False,
    output_format: options.Format = "table",
    report_files: options.Reports = None,
) -> None:
    """Say where, why and by how much a model departs from a reference.

    \b
    Examples:
      bndiag compare model.onnx --ref tf_outputs.npz
      bndiag compare port.onnx --ref original.keras
      bndiag compare model.onnx --input x.npy --actual cpp_dump/
    """
    given, files = dict(locals()), options.parse_inputs(inputs)
    deliver(
        "compare",
        lambda progress: bndiag.compare(
            model, files, ref=ref, actual=actual, progress=progress, **options.library_options(given)
        ),
        Destination(output_format, report_files or [], everything),
        models=[model] if model else [],
        inputs=options.input_paths(files, ref, actual),
    )
