"""Progress on standard error, for work that takes a while."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from bndiag.options.settings import NEWS, Progress, no_progress
from bndiag.reports.github import without_commands
from bndiag.support.wording import printable

_QUIET_SECONDS = 1.0
"""For shorter work, a bar would only flicker."""
_LOG_SECONDS = 10.0
"""Often enough to show that a job is alive, without filling its log."""


@contextmanager
def progress_bars(command: str) -> Iterator[Progress]:
    """On a terminal, a clock and a bar for each task, which vanish at the end. Elsewhere, a line now and then."""
    if os.environ.get("BNDIAG_NO_PROGRESS"):
        yield no_progress
        return
    console = Console(stderr=True)
    columns = (
        SpinnerColumn("line"), TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[count]}"),
        TimeElapsedColumn(),
    )  # fmt: skip
    bars = Bars(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    bars.add_task(command, total=None, count="")
    tasks: dict[str, TaskID] = {}
    news: dict[str, float] = {}
    start, ended, latest = time.monotonic(), threading.Event(), ""

    def show() -> None:
        """From a thread of its own, since one step of the work can be long."""
        told, logged = 0, start
        while not ended.wait(min(_QUIET_SECONDS, _LOG_SECONDS)):
            if console.is_terminal:
                bars.start()
            elif time.monotonic() - logged >= _LOG_SECONDS:
                logged = time.monotonic()
                console.print(f"{latest or command + ': working'} ({logged - start:.0f} s)", highlight=False)
            for line, since in list(news.items())[told:]:
                if time.monotonic() - since >= _QUIET_SECONDS:  # If the report follows at once, it says the same.
                    console.print(
                        without_commands(printable(line)), highlight=False, markup=False, emoji=False, soft_wrap=True
                    )
                    told += 1

    def update(task: str, done: int, total: int) -> None:
        nonlocal latest
        if task.startswith(NEWS):
            news.setdefault(task, time.monotonic())
        elif console.is_terminal:
            if task not in tasks:
                tasks[task] = bars.add_task(task, count="")
            bars.update(tasks[task], completed=done, total=total, count=f"{done:,}/{total:,}", visible=total > 1)
        elif total > 1:
            latest = f"{task}: {done:,} of {total:,}" if done < total else ""

    shower = threading.Thread(target=show, daemon=True)
    shower.start()
    try:
        yield update
    finally:
        ended.set()
        shower.join()
        if console.is_terminal:
            bars.stop()
