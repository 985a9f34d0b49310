"""Progress on standard error, for work that takes a while."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bars

from bndiag.settings import Progress

_QUIET_SECONDS = 1.0
_LOG_SECONDS = 10.0


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """Bars that vanish at the end on a terminal; elsewhere, a plain line now and then."""
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    bars = Bars(*columns, console=console, transient=True, redirect_stdout=False)
    tasks: dict[str, TaskID] = {}
    since = time.monotonic()

    def update(task: str, done: int, total: int) -> None:
        nonlocal since
        waited = time.monotonic() - since
        if console.is_terminal and waited >= _QUIET_SECONDS:
            if task not in tasks:
                bars.start()
                tasks[task] = bars.add_task(task)
            bars.update(tasks[task], completed=done, total=total)
        elif not console.is_terminal and waited >= _LOG_SECONDS and 0 < done < total:
            console.print(f"{task}: {done:,} of {total:,}", highlight=False)
            since = time.monotonic()

    try:
        yield update
    finally:
        if tasks:
            bars.stop()
