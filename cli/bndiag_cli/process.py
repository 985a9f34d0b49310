"""Signals, pipes and settings for a short process that imports much and then handles large tensors.

They affect the whole interpreter, so the library never makes them.
"""

import atexit
import gc
import io
import os
import signal
import sys
import warnings

TYPE_CHECKING = False  # importing typing would delay the signal handlers
if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_BY_SIGNAL = 128
"""A shell adds the signal's number to it."""
INTERRUPTED = _BY_SIGNAL + signal.SIGINT
_received: list[int] = []


class _Outlet(io.FileIO):
    """A reader that has seen enough changes no verdict. Any other failure is raised once."""

    _is_lost = False

    def write(self, data: "ReadableBuffer", /) -> int:
        try:
            return memoryview(data).nbytes if self._is_lost else super().write(data)
        except OSError as error:
            self._is_lost = True
            if isinstance(error, BrokenPipeError):
                return memoryview(data).nbytes
            raise


def _interrupt(number: int, frame: object) -> None:
    """Unwinds the stack, which removes temporary files and ends child processes."""
    _received.append(number)
    signal.signal(number, signal.SIG_DFL if number == signal.SIGINT else signal.SIG_IGN)  # `timeout` sends two
    raise KeyboardInterrupt


def exit_if_signalled() -> None:
    if _received:
        sys.exit(_BY_SIGNAL + _received[0])


def take_over() -> None:
    for number in (getattr(signal, name, None) for name in ("SIGINT", "SIGTERM", "SIGHUP")):
        if number and signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is getattr(sys, f"__{name}__") and stream and not stream.isatty():
            outlet = io.BufferedWriter(_Outlet(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(outlet, stream.encoding, line_buffering=True))
    tune()
    atexit.register(_before_exit)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # which also leaves a file in the temporary folder
    os.environ["PYTHONSAFEPATH"] = "1"  # no Python that a library starts may import from the current folder
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for torch's large tensors


def tune() -> None:
    """What a child does not inherit."""
    # Importing torch makes about a million objects, which the collector would walk again and again, and at exit.
    gc.set_threshold(200_000)
    if not os.environ.get("BNDIAG_DEBUG"):  # NaN and overflow in a model are findings, not NumPy's to announce
        warnings.simplefilter("ignore", RuntimeWarning)


def _before_exit() -> None:
    gc.freeze()
    if "torch" in sys.modules:  # unloading its CUDA libraries reads another 125 MB in
        from bndiag.support.memory import release_memory

        release_memory()
