"""Doing a model's job in a child process, as the command line does. A crash then costs that model's verdict at most."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import TypeVar

from bndiag.errors import BndiagError
from bndiag.job import Job
from bndiag.supervise import Child, Crash, shared_child, shared_children, tell

Result = TypeVar("Result")
_THREADS = "OMP_NUM_THREADS"
_OTHER_RUNTIME = {"onnxruntime": "try another version of it, or pass --backend torch"}

_preparation: ContextVar[Callable[[], None]] = ContextVar("preparation")


@contextmanager
def supervision(preparation: Callable[[], None]) -> Iterator[None]:
    """Within this block jobs are `supervised`, by children that begin with the `preparation`."""
    token = _preparation.set(preparation)
    try:
        with shared_children():
            yield
    finally:
        _preparation.reset(token)


def is_supervising() -> bool:
    return _preparation.get(None) is not None


def supervised(work: Callable[..., Result], job: Job, *arguments: object, has_verdict: bool = True) -> Result:
    """`work(job, *arguments)`. If it crashes and `has_verdict`, it is done again with nothing explained."""
    settings = job.settings
    if not is_supervising() or (settings.static and settings.jobs == 1):  # Then nothing runs.
        return work(job, *arguments)
    child = shared_child(threading.current_thread().name, partial(_new_child, settings.jobs))
    try:
        sent = replace(job, settings=replace(settings, progress=tell))
        return child.call(work, sent, *arguments, listener=settings.progress)
    except Crash as crash:
        problem = f"{crash.runtime or 'the analysis in torch'} {crash}"
        if has_verdict and not (settings.verdict_only or settings.static):
            again = replace(job, settings=replace(settings, verdict_only=True, exact=False), crash=problem)
            return supervised(work, again, *arguments)
        advice = _OTHER_RUNTIME.get(crash.runtime or "", "try another --backend or --device")
        if crash.is_kill:
            advice = "pass a smaller --batch-size or --shape"
        raise BndiagError(f"{job.label}: {problem}; {advice}") from None


def _new_child(workers: int) -> Child:
    """Those that work side by side share the cores."""
    threads = 1 if workers == -1 else max(1, (os.cpu_count() or 1) // workers)
    is_shared = threading.current_thread() is not threading.main_thread() and _THREADS not in os.environ
    child = Child({_THREADS: str(threads)} if is_shared else {}, shows_output=True)
    child.begin(_preparation.get())
    return child
