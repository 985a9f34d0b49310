"""Telling the entries that a mask has filled from those that hold results."""

from typing import Any

from bndiag.numerics.formats import CLAMPS

_HIGHEST_FILL = -9e3
"""Masks are filled with -1e4 or less, to which a score may be added."""
_LARGEST_SCORE = 1e3
"""Beside larger values, -1e4 could be a result too."""
_SAME_FILL = 0.01
"""Rounding to bf16, or an added score, moves a fill by about this much."""


def masked_entries(actual: Any, expected: Any) -> Any | None:
    """Where both arrays, or tensors, hold a mask's fill value; None if nowhere.

    A fill of -1e9 would hide every error beside it, and fp16 holds it as -65504 or -Inf, which is no error.
    To count as a fill, two or more entries must be alike and lie far below all others.
    """
    low = expected <= _HIGHEST_FILL
    if int(low.sum()) < 2 or bool(low.all()) or not float(abs(expected[~low]).max()) < _LARGEST_SCORE:
        return None
    fill = float(expected[low].max())
    if not float(expected[low].min()) >= fill * (1 + _SAME_FILL):
        return None
    found = actual == float("-inf")
    for value in (fill, *(-limit for limit in CLAMPS if fill < -limit)):
        found = found | ((actual <= value * (1 - _SAME_FILL)) & (actual >= value * (1 + _SAME_FILL)))
    return low & found
