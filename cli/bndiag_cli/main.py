"""The entry point: the commands, and the exit status for whatever goes wrong."""

import os
import sys
import traceback
from typing import Annotated

import typer

import bndiag
from bndiag.errors import describe
from bndiag_cli import compare, dump, explain, fix, gate, probe, scan
from bndiag_cli.output import CANNOT_DO, ReportingCommand, complain
from bndiag_cli.process import tune_process

app = typer.Typer(
    help="""Find the batch-norm layer that makes a model's outputs drift, and say why.

    \b
    Examples:
      bndiag scan model.onnx --precision fp16
      bndiag compare model.onnx --ref tf_outputs.npz --report report.html
      bndiag gate models/
    """,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=ReportingCommand)(scan.scan)
app.command(cls=ReportingCommand)(compare.compare)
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


def main(arguments: list[str] | None = None) -> None:
    """Exit 1 means a failed check, so nothing else may end that way, not even a bug."""
    if arguments is None:  # the process is ours
        tune_process()
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="bndiag")
    except Exception as error:
        if os.environ.get("BNDIAG_DEBUG"):
            traceback.print_exc()
        complain(describe(error))
        sys.exit(CANNOT_DO)
