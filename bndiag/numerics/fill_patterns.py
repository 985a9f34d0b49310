"""The values that allocators and debuggers leave in memory that was never written."""

import numpy as np

from bndiag.numerics.formats import Array

_PATTERNS = ("CD", "CC", "DD", "FD", "AB", "A5", "BE", "FEEE", "DEADBEEF", "BAADF00D")
_SAMPLED = 4096
_SAME = 1e-5
"""Five digits, so that a pattern is still known after a trip through text."""
_ORDINARY = 1e6
"""Real data can hold a value within this factor of 1, so such a pattern must fill nearly all."""
_NEARLY_ALL = 0.9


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
