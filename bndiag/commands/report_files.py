"""The keyword `report=`, which writes the files that --report does."""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import Any, TypeVar, cast

from bndiag.cases.feed import paths_in
from bndiag.commands.job_files import REPORT, JobFiles
from bndiag.errors import BndiagError
from bndiag.options.configuration import configured_files
from bndiag.records import Report
from bndiag.reports import FORMATS, format_for

Command = TypeVar("Command", bound=Callable[..., Report])


def writing_reports(command: Command) -> Command:
    """Every other path among the arguments is a file of the job's, which no report may replace."""

    @wraps(command)
    def with_files(*arguments: Any, report: Any = (), **keywords: Any) -> Report:
        force = keywords.get("force") if "force" in signature(command).parameters else keywords.pop("force", None)
        if report and not (paths := paths_in(report)):
            raise BndiagError("report= takes a file's path, or a list of them")
        if not report:
            return command(*arguments, **keywords)
        config = keywords.get("config")
        used = [*paths_in([arguments, keywords]), *configured_files(Path(config) if config else None)]
        files, formats = JobFiles(used, force=bool(force)), {path: FORMATS[format_for(path)] for path in paths}
        for path in paths:
            files.claim(path, REPORT)
        result = command(*arguments, **keywords)
        for path, render in formats.items():
            with files.open(path) as file:
                file.write(render(result).encode())
        return result

    return cast(Command, with_files)
