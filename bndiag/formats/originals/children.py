"""The child processes that run originals, from the parent's side."""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from bndiag.errors import BndiagError, summarize
from bndiag.formats.originals.worker import Request

ANSWER_SECONDS = 600.0
PROGRAM = "import sys; from bndiag.formats.originals.worker import main; main(sys.argv[1])"
_ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu", "KERAS_TORCH_DEVICE": "cpu"}
"""A GPU would round to TF32, and TensorFlow would take all its memory from the model under test."""

_children: ContextVar[dict[str, "Child"]] = ContextVar("children")


class Child:
    def __init__(self, library: str) -> None:
        paths = [str(Path(__file__).parents[3]), *filter(None, sys.path)]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        self._folder = tempfile.TemporaryDirectory(prefix="bndiag-")  # a process that is killed removes nothing
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", PROGRAM, library],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | _ON_THE_CPU | {"PYTHONPATH": os.pathsep.join(paths), "TMPDIR": self._folder.name},
        )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: Request, label: str) -> Any:
        """Raises `BndiagError`, which calls the model `label`, if the process crashes or hangs."""
        late = threading.Event()

        def give_up() -> None:
            late.set()
            self._process.kill()

        watchdog = threading.Timer(ANSWER_SECONDS, give_up)
        watchdog.start()
        try:
            pickle.dump(request, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            status = self._process.wait()
            what = f"gave no answer in {ANSWER_SECONDS:.0f} s" if late.is_set() else self._crash(status)
            raise BndiagError(
                f"{label}: the process that runs it {what}; check the file, "
                "or dump the model where it runs (bndiag dump --script)"
            ) from None
        finally:
            watchdog.cancel()

    def _crash(self, status: int) -> str:
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        ending = f"signal {-status}" if status < 0 else f"status {status}"
        return f"crashed with {ending}" + (f" ({summarize(Exception(last_words), 120)})" if last_words else "")

    def close(self) -> None:
        self._process.kill()  # it has nothing to save, and its library takes seconds to unload
        self._process.wait()
        for file in (self._process.stdin, self._process.stdout, self._log):
            with suppress(OSError):
                file.close()
        self._folder.cleanup()


@contextmanager
def shared_children() -> Iterator[None]:
    """Within this block, each library is started once. The outermost such block ends the processes."""
    if _children.get(None) is not None:
        yield
        return
    token = _children.set({})
    try:
        yield
    finally:
        for child in _children.get().values():
            child.close()
        _children.reset(token)


def child_for(library: str) -> Child:
    """Only within `shared_children`. It returns before the library is imported."""
    children = _children.get()
    if library in children and not children[library].is_running:
        children.pop(library).close()
    if library not in children:
        children[library] = Child(library)
    return children[library]
