"""The entries of a tensor that hold no results: filled by a mask, or left by an allocator or a debugger."""

from typing import Any

import numpy as np

from bndiag.numerics.formats import CLAMPS, Array

HIGHEST_FILL = -9e3
"""Masks are filled with -1e4 or less, to which a score may be added."""
_SURELY_A_FILL = -1e6
"""Beside small scores, such an entry is a fill even if it is the only one, or masks have added up in it."""
_LARGEST_SCORE = 1e3
"""Beside larger values, -1e4 could be a result too."""
_SILENCED = -50.0
"""A score this low has no weight after a Softmax, whichever fill has brought it there."""
_ALIKE, _SAME_FILL = 0.01, 2.0**-8
"""How far a score moves a fill, and how far bf16 rounds one."""
_PATTERNS = ("CD", "CC", "DD", "FD", "AB", "A5", "BE", "FEEE", "DEADBEEF", "BAADF00D")
_SAMPLED = 4096
_SAME = 1e-5
"""Five digits, so that a pattern is still known after a trip through text."""
_ORDINARY = 1e6
"""Real data can hold a value within this factor of 1, so such a pattern must fill nearly all."""
_NEARLY_ALL = 0.9


def masked_entries(actual: Any, expected: Any) -> Any | None:
    """Where both arrays, or tensors, hold a mask's fill value; None if nowhere.

    A fill of -1e9 would hide every error beside it, and fp16 holds it as -65504 or -Inf, which is no error.
    To count as a fill, an entry must lie far below all others, and unless it is surely one, be one of several alike.
    """
    low = expected <= HIGHEST_FILL
    if not bool(low.any()) or bool(low.all()) or not float(abs(expected[~low]).max()) < _LARGEST_SCORE:
        return None
    doubtful = expected[low & (expected > _SURELY_A_FILL)]
    if len(doubtful) == 1 or (len(doubtful) and float(doubtful.min()) < float(doubtful.max()) * (1 + _ALIKE)):
        return None
    same = (actual <= expected * (1 - _SAME_FILL)) & (actual >= expected * (1 + _SAME_FILL))
    found = same | (actual == float("-inf"))
    for limit in CLAMPS:
        found = found | ((expected < -limit) & (abs(actual + limit) <= _ALIKE * limit))
    return low & found


def is_silenced(scores: Any) -> Any:
    return scores <= _SILENCED


def with_small_fills(expected: Array, others: Array) -> tuple[Array, Array]:
    """If `expected` is masked, both with one fill value of the size of its results.

    A distance then shows whether the same entries are masked, and how the other entries differ.
    """
    if (masked := masked_entries(expected, expected)) is None:
        return expected, others
    fill = -max(float(np.abs(expected[~masked]).max()), 1.0)
    return np.where(masked, fill, expected), np.where(others <= HIGHEST_FILL, fill, others)


def fill_pattern(array: Array) -> tuple[str, float, int] | None:
    """The pattern, the number that it reads as and how many elements hold it; None for real data."""
    flat = array.reshape(-1)
    if flat.dtype.kind != "f" or flat.size < 2:
        return None
    sample = np.ascontiguousarray(flat[:: max(1, flat.size // _SAMPLED)])
    if (sample.view(np.uint8) == 0xFF).all():
        return "0xFF", np.nan, flat.size
    # Two bytes of a pattern are an ordinary fp16 number, so there it must fill most of the tensor.
    least = max(2, sample.size // (2 if flat.itemsize == 2 else 100))
    for pattern in _PATTERNS:
        content = (bytes.fromhex(pattern)[::-1] * 8)[:8]
        for dtype in (np.float16,) if flat.itemsize == 2 else (np.float32, np.float64):
            value = np.float64(np.frombuffer(content, dtype)[0])
            is_ordinary = 1 / _ORDINARY < abs(value) < _ORDINARY
            if _count(sample, value) >= (max(least, _NEARLY_ALL * sample.size) if is_ordinary else least):
                return f"0x{pattern}", float(value), _count(flat, value)
    return None


def _count(values: Array, wanted: np.float64) -> int:
    with np.errstate(all="ignore"):
        return int(np.count_nonzero(np.abs(values / wanted - 1) < _SAME))
