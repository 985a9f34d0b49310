"""bndiag scan"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import bndiag
from bndiag.records import Report
from bndiag.settings import Progress
from bndiag_cli import options
from bndiag_cli.output import deliver

if TYPE_CHECKING:
    from rich.console import Console


def scan(
    models: Annotated[
        list[Path], typer.Argument(metavar="MODEL", help="ONNX or PyTorch files, or folders.", readable=False)
    ],
    inputs: options.Inputs = None,
    shapes: options.Shapes = None,
    seed: options.Seed = 0,
    batch_size: options.BatchSize = None,
    outputs: options.Outputs = None,
    device: options.Device = "auto",
    backend: options.Backend = "auto",
    precision: options.Precision = None,
    tolerance: options.Tolerance = None,
    assume_epsilon: options.AssumeEpsilon = None,
    factory: options.Factory = None,
    weights: options.Weights = None,
    trust: options.Trust = False,
    static: options.Static = False,
    exact: Annotated[bool, typer.Option("--exact", help="Check every batch-norm output with mpmath.")] = False,
    layer: Annotated[str | None, typer.Option(metavar="NAME", help="Show one layer by channel, and its path.")] = None,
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
    """
    files = options.parse_inputs(inputs)

    def work(progress: Progress) -> Report:
        return bndiag.scan(
            models,
            files,
            shape=options.parse_shapes(shapes),
            seed=seed,
            batch_size=batch_size,
            outputs=options.parse_names(outputs),
            device=device,
            backend=backend,
            precision=precision,
            tolerance=tolerance,
            assume_epsilon=assume_epsilon,
            factory=factory,
            weights=weights,
            trust=trust,
            static=static,
            exact=exact,
            layer=layer,
            progress=progress,
        )

    def show(console: "Console", report: Report) -> None:
        from bndiag_cli.report_view import show_report

        show_report(console, report, everything=everything)

    deliver(
        "scan",
        work,
        show,
        output_format=output_format,
        report_files=report_files or [],
        models=models,
        inputs=[path for _, path in files.paths] if files else [],
    )
