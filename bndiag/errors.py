"""The errors that bndiag raises on purpose."""

import os
import re

_NO_ROOM = re.compile("No space left on device|Disk quota exceeded|File too large|No usable temporary directory")
"""Libraries wrap the system's error in their own, and keep its words."""


class BndiagError(Exception):
    """The job cannot be done with what was given. The message is one line: the cause and the next step."""


class OptionError(BndiagError):
    """The value of an option is at fault, or those of several that conflict. They may be the configuration's."""

    def __init__(self, options: str | tuple[str, ...], message: str) -> None:
        super().__init__(message)
        self.options = (options,) if isinstance(options, str) else options

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.options, str(self))


class OtherSideRefuses(BndiagError):
    """The model has run on some inputs, and the other side does not."""


class NoWeights(BndiagError):
    """A sound file of PyTorch's holds something else than a model, such as one tensor."""


class CannotRun(BndiagError):
    """A backend could not load or run the model. Another backend, device or input shape may work."""


class CannotLoad(CannotRun):
    """It failed before it saw any input, so other inputs will not help."""


class Unsupported(Exception):
    """One step has no exact counterpart, so the analysis stops there and says why."""


class StepFailed(Unsupported):
    """A step's function raised, perhaps because the inputs do not fit the model."""


def summarize(error: BaseException, limit: int = 240) -> str:
    """Another library's error as one short line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."


def last_line(error: BaseException, limit: int = 240) -> str:
    """For libraries that put a whole traceback before the reason."""
    return summarize(Exception(str(error).strip().rpartition("\n")[2] or type(error).__name__), limit)


def not_deployable(error: CannotRun) -> str:
    """Why an output was not compared, where its runtime refuses the model."""
    return f"the model does not run as deployed ({error}); to judge it on torch's kernels, pass --backend torch"


def wants_traceback(error: Exception) -> bool:
    return bool(os.environ.get("BNDIAG_DEBUG")) and not isinstance(error, BndiagError)


def describe(error: Exception) -> str:
    """The one line that the user gets for any error."""
    if isinstance(error, BndiagError):
        return str(error)
    if isinstance(error, ImportError):
        return f"the installation is damaged ({summarize(error, 120)}); install bndiag into a new environment"
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
        return "out of memory; pass a smaller --batch-size or --shape, or on a GPU --device cpu"
    if found := _NO_ROOM.search(str(error)):
        where = f" for {error.filename}" if isinstance(error, OSError) and error.filename else ""
        return f"there is no room on the disk{where} ({found[0]}); free some, or set TMPDIR to another folder"
    return (
        f"internal error, a bug in bndiag: {type(error).__name__}: {summarize(error)}; "
        "run it again with BNDIAG_DEBUG=1 and report what that prints"
    )
