"""Checking many models: in turn, or side by side through joblib."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, nullcontext
from pathlib import Path
from pickle import PicklingError
from typing import TypeVar

from bndiag.errors import describe, wants_traceback
from bndiag.options.settings import Progress
from bndiag.records import ModelReport
from bndiag.support.imports import safe_child_paths

Result = TypeVar("Result")
Job = tuple[object, Callable[[], Result]]
"""A model, and the work on it."""

_one_at_a_time = threading.Lock()
"""A run sets TF32 and seeds for its whole process, so a worker's threads must take turns."""


def for_each(
    jobs: Sequence[Job[Result]], progress: Progress, task: str = "models", workers: int = 1
) -> list[Result | ModelReport]:
    """Each job's result, or a report of its error. Not even a bug of ours in one may hide the others."""
    results: list[Result | ModelReport] = []
    coming = _side_by_side(jobs, workers) if is_parallel(jobs, workers) else (_attempt(*each) for each in jobs)
    for done in range(len(jobs)):
        if len(jobs) > 1:
            progress(task, done, len(jobs))
        results.append(next(coming))
    next(coming, None)  # or joblib takes the work as abandoned
    return results


def is_parallel(jobs: Sequence[object], workers: int) -> bool:
    """Then the jobs are pickled, and must hold no `Progress`."""
    return workers != 1 and len(jobs) > 1


def _failed(source: object, message: str) -> ModelReport:
    label = str(source) if isinstance(source, str | os.PathLike) else type(source).__name__
    return ModelReport(path=label, status="error", error=message)


def _attempt(source: object, work: Callable[[], Result]) -> Result | ModelReport:
    try:
        return work()
    except Exception as error:
        if wants_traceback(error):
            raise
        return _failed(source, describe(error))


def _in_worker(folder: Path, source: object, work: Callable[[], Result]) -> Result | ModelReport:
    """Paths are relative to the caller's `folder`."""
    with _one_at_a_time, chdir(folder) if folder.is_dir() else nullcontext():
        return _attempt(source, work)


def _side_by_side(jobs: Sequence[Job[Result]], workers: int) -> Iterator[Result | ModelReport]:
    """A worker that is killed takes all running jobs with it, so those that are left then run one by one."""
    import joblib
    from joblib.externals.loky import BrokenProcessPool

    def run(some: Sequence[Job[Result]]) -> Iterator[Result | ModelReport]:
        parallel = joblib.Parallel(workers, return_as="generator", batch_size=1, max_nbytes=None)
        with safe_child_paths():
            yield from parallel(joblib.delayed(_in_worker)(Path.cwd(), *each) for each in some)

    done = 0
    try:
        for result in run(jobs):
            done += 1
            yield result
    except PicklingError:  # a live module may hold a lock or an open file
        yield from (_attempt(*job) for job in jobs[done:])
    except BrokenProcessPool:
        for job in jobs[done:]:
            try:
                yield from run([job])
            except BrokenProcessPool:
                yield _failed(job[0], f"{job[0]}: its process crashed or ran out of memory; check it alone")
