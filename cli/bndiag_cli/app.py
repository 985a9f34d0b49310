"""The commands."""

from typing import Annotated

import typer

import bndiag
from bndiag_cli import compare, dump, explain, fix, gate, probe, scan
from bndiag_cli.output import ReportingCommand

app = typer.Typer(
    help="""Say why two versions of a model differ: which layer, whether it matters, and what to do.

    It knows batch norms best: their rounding, their epsilon and their stored statistics.

    \b
    Examples:
      bndiag compare model.onnx --ref hf:microsoft/resnet-50 --input photos/
      bndiag compare model.onnx --ref tf_outputs.npz --report report.html
      bndiag scan model.onnx --precision fp16
      bndiag gate models/
    """,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=ReportingCommand)(compare.compare)
app.command(cls=ReportingCommand)(scan.scan)
app.command(cls=ReportingCommand)(gate.gate)
app.command(cls=ReportingCommand)(fix.fix)
app.command(cls=ReportingCommand)(probe.probe)
app.command(cls=ReportingCommand)(dump.dump)
app.command()(explain.explain)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"bndiag {bndiag.__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Holds the options that come before a command."""
