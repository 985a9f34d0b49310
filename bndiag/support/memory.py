"""Giving freed memory back to the system."""

import ctypes
import sys

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_memory() -> None:
    """For the end of a phase. glibc keeps the holes that its tensors leave, and the next phase's seldom fit them."""
    if _trim:
        _trim(0)
