"""Checking many models: in turn, or side by side."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, nullcontext
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from pathlib import Path
from pickle import PicklingError
from typing import TypeVar

from bndiag.commands.supervision import is_supervising, supervised
from bndiag.errors import describe, wants_traceback
from bndiag.job import Job
from bndiag.options.settings import no_progress
from bndiag.records import ModelReport
from bndiag.support.imports import safe_child_paths

Result = TypeVar("Result")
Task = tuple[Callable[[Job], Result], Job]

_one_at_a_time = threading.Lock()
"""A run sets TF32 and seeds for its whole process, so a worker's threads must take turns."""


def for_each(tasks: Sequence[Task[Result]], unit: str = "models") -> list[Result | ModelReport]:
    """Each task's result, or a report of its error. Not even a bug of ours in one may hide the others."""
    settings = tasks[0][1].settings
    if settings.jobs == 1 or len(tasks) == 1:
        coming: Iterator[Result | ModelReport] = (_attempt(*task) for task in tasks)
    else:
        quiet = [(work, replace(job, settings=replace(job.settings, progress=no_progress))) for work, job in tasks]
        coming = (_in_children if is_supervising() else _through_joblib)(quiet, settings.jobs)
    results: list[Result | ModelReport] = []
    for done in range(len(tasks)):
        if len(tasks) > 1:
            settings.progress(unit, done, len(tasks))
        results.append(next(coming))
    next(coming, None)  # Otherwise joblib takes the work as abandoned.
    return results


def _attempt(work: Callable[[Job], Result], job: Job) -> Result | ModelReport:
    try:
        return supervised(work, job)
    except Exception as error:
        if wants_traceback(error):
            raise
        return ModelReport(path=job.label, status="error", error=describe(error))


def _in_children(tasks: Sequence[Task[Result]], workers: int) -> Iterator[Result | ModelReport]:
    """Each thread waits for a supervised child of its own."""
    cores = os.cpu_count() or 1
    threads = ThreadPoolExecutor(cores if workers == -1 else workers)
    try:
        futures = [threads.submit(copy_context().run, partial(_attempt, *task)) for task in tasks]
        yield from (future.result() for future in futures)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _in_worker(folder: Path, work: Callable[[Job], Result], job: Job) -> Result | ModelReport:
    """Paths are relative to the caller's `folder`."""
    with _one_at_a_time, chdir(folder) if folder.is_dir() else nullcontext():
        return _attempt(work, job)


def _through_joblib(tasks: Sequence[Task[Result]], workers: int) -> Iterator[Result | ModelReport]:
    """A worker that is killed takes all running tasks with it, so those that are left then run one by one."""
    import joblib
    from joblib.externals.loky import BrokenProcessPool

    def run(some: Sequence[Task[Result]]) -> Iterator[Result | ModelReport]:
        parallel = joblib.Parallel(workers, return_as="generator", batch_size=1, max_nbytes=None)
        with safe_child_paths():
            yield from parallel(joblib.delayed(_in_worker)(Path.cwd(), *task) for task in some)

    done = 0
    try:
        for result in run(tasks):
            done += 1
            yield result
    except PicklingError:  # A live module may hold a lock or an open file.
        yield from (_attempt(*task) for task in tasks[done:])
    except BrokenProcessPool:
        for work, job in tasks[done:]:
            try:
                yield from run([(work, job)])
            except BrokenProcessPool:
                problem = f"{job.label}: its process crashed or ran out of memory; check it alone"
                yield ModelReport(path=job.label, status="error", error=problem)
