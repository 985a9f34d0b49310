"""bndiag probe"""

from pathlib import Path
from typing import Annotated, Any

import typer

import bndiag
from bndiag.errors import BndiagError
from bndiag.support.wording import printable
from bndiag_cli.options import Given, shares
from bndiag_cli.output import deliver


@shares("device", "backend", "provider", "trust", "force")
def probe(
    kernel: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="Test this function, called as F.batch_norm is.")
    ] = None,
    export: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the inputs and exact answers.")] = None,
    check: Annotated[Path | None, typer.Option(metavar="DIR", help="Judge the results written into an export.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="List every failure and reason.")] = False,
    output_format: Annotated[
        str, typer.Option("--format", metavar="table|json|csv", help="Standard output.")
    ] = "table",
    report_files: Annotated[
        list[Path] | None, typer.Option("--report", metavar="FILE", help="Also write this .json or .csv file.")
    ] = None,
    **shared: Any,
) -> None:
    """Test this machine's batch-norm kernels against exact arithmetic.

    \b
    Examples:
      bndiag probe
      bndiag probe --backend openvino
      bndiag probe --kernel my_kernels:batch_norm --device cuda
      bndiag probe --export cases/   # then run your kernel on them, and:
      bndiag probe --check cases/
    """
    if sum(choice is not None for choice in (kernel, export, check)) > 1:
        raise BndiagError("choose one of --kernel, --export and --check")
    suffixes = {path.suffix for path in report_files or ()}
    if output_format not in ("table", "json", "csv") or not suffixes <= {".json", ".csv"}:
        raise BndiagError("probe reports as a table, as JSON or as CSV")
    if export is not None:
        from bndiag.probing import exchange

        cases = exchange.export(export)
        typer.echo(printable(f"{export}: {cases} cases; write results into each one's actual/, then pass --check"))
        return
    given = Given(
        shared | {"kernel": kernel, "check": check, "all": everything, "format": output_format, "report": report_files}
    )
    inputs = [check / "probes.json"] if check else []
    deliver("probe", lambda progress: bndiag.probe(progress=progress, **given.keywords), given, [], inputs)
