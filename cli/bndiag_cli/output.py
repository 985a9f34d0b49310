"""Getting a command's report to standard output and to files, whatever happens on the way."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from bndiag.errors import BndiagError, describe, wants_traceback
from bndiag.options.settings import Progress
from bndiag.records import ModelReport, Report
from bndiag.reports import FORMATS, format_for
from bndiag.reports.github import annotations, without_commands
from bndiag.support.wording import printable
from bndiag_cli.options import Given

PASSED, FAILED, CANNOT_DO = 0, 1, 2


def complain(message: str) -> None:
    typer.echo(without_commands(f"bndiag: {printable(message)}"), err=True)


class ReportingCommand(TyperCommand):
    """Refuses a wrong option like any other bad input: in one line, and with JSON if that was asked for."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        wants_json = "--format json" in " ".join(args).replace("=", " ")
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if not hasattr(error, "format_message"):  # typer does not export its usage errors' class
                raise
            message = f"{error.format_message().rstrip('.')}; see `bndiag {self.name} --help`"
        if wants_json:
            failed = ModelReport(path="", status="error", error=message)
            sys.stdout.write(FORMATS["json"](Report(command=self.name or "", error=message, models=(failed,))))
        raise BndiagError(message)


def deliver(
    command: str, work: Callable[[Progress], Report], given: Given, models: Sequence[Path], others: Iterable[Path] = ()
) -> None:
    """Do the work, print and write its report, and exit. JSON is printed even when the work fails.

    `others` are the files that the work reads or writes, beyond the models and those that the options name.
    """
    from bndiag.commands.job_files import REPORT, JobFiles
    from bndiag_cli.progress import progress_bars

    if (output_format := given.get("format", "table")) not in ("table", *FORMATS):
        raise BndiagError(f"unknown format {output_format!r}; use {', '.join(('table', *FORMATS))}")
    destinations: dict[Path, str] = {}
    try:
        files = JobFiles([*models, *given.paths, *others], force=given.get("force", False))
        for path in given.get("report", ()):
            files.claim(path, REPORT)
        destinations = {path: format_for(path) for path in given.get("report", ())}
        with progress_bars(command) as progress, redirect_stdout(sys.stderr):
            report = work(progress)
    except Exception as error:
        if wants_traceback(error):
            raise
        message = describe(error)
        failed = tuple(ModelReport(path=str(path), status="error", error=message) for path in models or [Path()])
        report = Report(command=command, error=message, models=failed)

    problems = [report.error, *(model.error for model in report.models)]
    for path, name in destinations.items():
        try:
            with files.open(path) as file:
                file.write(FORMATS[name](report).encode())
        except BndiagError as error:
            problems.append(str(error))
    if command in ("gate", "compare") and os.environ.get("GITHUB_ACTIONS") == "true":
        problems.append(_tell_github(report))
    _print(report, output_format, given)
    for problem in dict.fromkeys(filter(None, problems)):
        complain(problem)
    failed_a_check = any(model.status == "failed" for model in report.models)
    failed_a_check |= any(probe.status == "fail" for probe in report.probes)
    raise typer.Exit(CANNOT_DO if any(problems) else FAILED if failed_a_check else PASSED)


def _tell_github(report: Report) -> str | None:
    """Annotations go to standard error, which the runner reads too, so that standard output stays one format."""
    sys.stderr.write(annotations(report))
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(summary).open("a", encoding="utf-8") as file:
                file.write(FORMATS["markdown"](report))
        except OSError as error:
            return f"cannot write the step summary {summary}: {error.strerror}"
    return None


def _print(report: Report, output_format: str, given: Given) -> None:
    from bndiag.reports.terminal.console import new_console
    from bndiag.reports.terminal.report import show_report
    from bndiag_cli.next_command import show_next_command

    if output_format == "table":
        console = new_console()
        with console.capture() as capture:
            show_report(console, report, everything=given.get("all", False))
            show_next_command(console, report, given)
        text = "".join(line.rstrip() + "\n" for line in capture.get().splitlines())
    else:
        text = FORMATS[output_format](report)
    sys.stdout.write(without_commands(text) if output_format in ("table", "text") else text)
    sys.stdout.flush()
