"""The entry point, and the exit status for whatever goes wrong.

It imports next to nothing, so that Ctrl-C is handled from the start.
"""

import os
import sys

from bndiag_cli import process


def main(arguments: list[str] | None = None) -> None:
    """Exit 1 means a failed check, so nothing else may end that way, not even a bug."""
    try:
        if arguments is None:  # the process is ours
            process.take_over()
        _run(arguments)
    except KeyboardInterrupt:
        sys.exit(process.INTERRUPTED)
    finally:
        process.exit_if_signalled()


def _run(arguments: list[str] | None) -> None:
    import traceback
    from contextlib import nullcontext

    from bndiag.commands.supervision import supervision
    from bndiag.errors import describe
    from bndiag_cli.app import app
    from bndiag_cli.output import CANNOT_DO, complain

    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        with supervision(process.tune) if arguments is None else nullcontext():
            app(arguments, prog_name="bndiag")
    except Exception as error:
        process.exit_if_signalled()  # a library may have turned the interruption into an error of its own
        if os.environ.get("BNDIAG_DEBUG"):
            traceback.print_exc()
        complain(describe(error))
        sys.exit(CANNOT_DO)
