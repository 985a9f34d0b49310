"""The one way to run something in a child process, so that a crash, a kill for memory or a hang stays there.

The parent sends a function and its arguments, and the child answers with any number of notes and then a result.
Both are pickled, over the child's standard input and output.
"""

import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from bndiag.errors import BndiagError, describe, summarize, wants_traceback

Result = TypeVar("Result")
_PROGRAM = "from bndiag.supervise import serve; serve()"
_NOTE, _RUNTIME, _RESULT, _ERROR = "note", "runtime", "result", "error"
_KILLED = -9

_to_parent: BinaryIO | None = None
_sending = threading.Lock()


class Crash(Exception):
    """The child has ended without an answer. The message completes "the process ...".

    `runtime` is the one that was at work, if any was. It `is_late` if it was given up, and `is_kill` for memory.
    """

    def __init__(self, ending: str, runtime: str | None, is_late: bool = False, is_kill: bool = False) -> None:
        super().__init__(ending)
        self.runtime, self.is_late, self.is_kill = runtime, is_late, is_kill


class Child:
    """It has a temporary folder of its own, since a process that is killed removes nothing.

    What it prints is kept back for the message of a crash, unless it `shows_output`.
    """

    def __init__(self, environment: Mapping[str, str] | None = None, shows_output: bool = False) -> None:
        paths = [str(Path(__file__).parents[1]), *filter(None, sys.path)]
        own = {**os.environ, **(environment or {}), "PYTHONPATH": os.pathsep.join(paths)}
        self._log, self._folder = None, ""
        with suppress(OSError):  # On a read-only machine, whatever needs no temporary file still works.
            self._folder = own["TMPDIR"] = tempfile.mkdtemp(prefix="bndiag-")
            self._log = None if shows_output else tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, self._folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=own,
            close_fds=False,  # A path may name one that the shell has opened.
        )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def begin(self, function: Callable[..., object], *arguments: object) -> None:
        """Returns at once. Whatever goes wrong shows in the next call."""
        with suppress(OSError):
            self._send(function, arguments, wants_answer=False)

    def call(
        self,
        function: Callable[..., Result],
        *arguments: object,
        seconds: float | None = None,
        listener: Callable[..., object] | None = None,
    ) -> Result:
        """`listener` gets what the function passes to `tell`. Raises `Crash`, or `BndiagError` for any error there."""
        late, runtime = threading.Event(), None

        def give_up() -> None:
            late.set()
            self._kill()

        watchdog = threading.Timer(seconds or threading.TIMEOUT_MAX, give_up)
        watchdog.start()
        try:
            self._send(function, arguments, wants_answer=True)
            while (message := pickle.load(self._process.stdout))[0] in (_NOTE, _RUNTIME):
                if message[0] == _RUNTIME:
                    runtime = message[1]
                elif listener:
                    listener(*message[1])
        except (OSError, EOFError, pickle.UnpicklingError):
            status = self._process.wait()
            if late.is_set():
                raise Crash(f"gave no answer in {seconds:.0f} s", runtime, is_late=True) from None
            if status == _KILLED:
                raise Crash("was killed, most likely for lack of memory", runtime, is_kill=True) from None
            raise Crash(self._ending(status), runtime) from None
        finally:
            watchdog.cancel()
        if message[0] == _ERROR:
            raise BndiagError(message[1])
        return message[1]

    def _send(self, function: Callable[..., object], arguments: tuple[object, ...], wants_answer: bool) -> None:
        pickle.dump((pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL), wants_answer), self._process.stdin)
        self._process.stdin.flush()

    def _ending(self, status: int) -> str:
        how = f"signal {-status}" if status < 0 else f"status {status}"
        last_words = ""
        if self._log:
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"crashed with {how}" + (f" ({summarize(Exception(last_words), 120)})" if last_words else "")

    def _kill(self) -> None:
        if self.is_running:
            _kill_descendants(self._process.pid)
            self._process.kill()

    def close(self) -> None:
        self._kill()  # It has nothing to save, and its libraries take seconds to unload.
        self._process.wait()
        for file in filter(None, (self._process.stdin, self._process.stdout, self._log)):
            with suppress(OSError):
                file.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def _kill_descendants(pid: int) -> None:
    import psutil

    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()


class _Children:
    def __init__(self) -> None:
        self.by_key: dict[Hashable, Child] = {}
        self.lock, self.is_closed = threading.Lock(), False


_children: ContextVar[_Children] = ContextVar("children")


@contextmanager
def shared_children() -> Iterator[None]:
    """Within this block, each kind of child is started once. The outermost such block ends the processes."""
    if _children.get(None) is not None:
        yield
        return
    token = _children.set(children := _Children())
    try:
        yield
    finally:
        with children.lock:
            children.is_closed = True
        for child in children.by_key.values():
            child.close()
        _children.reset(token)


def shared_child(key: Hashable, start: Callable[[], Child]) -> Child:
    """Only within `shared_children`. One that has ended is started again."""
    children = _children.get()
    with children.lock:
        if children.is_closed:
            raise BndiagError("the command was interrupted")
        if key in children.by_key and not children.by_key[key].is_running:
            children.by_key.pop(key).close()
        if key not in children.by_key:
            children.by_key[key] = start()
        return children.by_key[key]


def _answer(kind: str, content: object) -> None:
    if _to_parent:
        message = pickle.dumps((kind, content), pickle.HIGHEST_PROTOCOL)
        with _sending:
            _to_parent.write(message)
            _to_parent.flush()


def tell(*note: object) -> None:
    """Passes these to the parent's listener, if this is a child."""
    _answer(_NOTE, note)


@contextmanager
def watched(runtime: str) -> Iterator[None]:
    """A crash within this block is put down to the runtime."""
    _answer(_RUNTIME, runtime)
    try:
        yield
    finally:
        _answer(_RUNTIME, None)


def _read_requests(source: BinaryIO, requests: queue.SimpleQueue[tuple[bytes, bool]], folder: str) -> None:
    """The pipe closes when the parent dies. Nobody waits for the work then, or removes its files."""
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            requests.put(pickle.load(source))
    _kill_descendants(os.getpid())
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def serve() -> None:
    """The child's program. Its argument is its temporary folder."""
    global _to_parent
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches the parent too, which speaks for both.
    source, _to_parent = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What the libraries print must not get into the answers.
    sys.stdout = sys.stderr
    requests: queue.SimpleQueue[tuple[bytes, bool]] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(source, requests, sys.argv[1]), daemon=True).start()
    with shared_children():
        while True:
            _carry_out(*requests.get())


def _carry_out(request: bytes, wants_answer: bool) -> None:
    try:
        function, arguments = pickle.loads(request)
        result = function(*arguments)
        if wants_answer:
            _answer(_RESULT, result)
    except (Exception, SystemExit) as error:
        failure = error if isinstance(error, Exception) else BndiagError(f"the model's code exits ({error.code})")
        if wants_traceback(failure):
            traceback.print_exc()
        if wants_answer:
            _answer(_ERROR, describe(failure))
