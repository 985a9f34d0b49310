"""The values that allocators and debuggers leave in memory that was never written."""

import numpy as np

from bndiag.numerics.formats import Array

_PATTERNS = ("CD", "CC", "DD", "FD", "AB", "A5", "BE", "FEEE", "DEADBEEF", "BAADF00D")


def fill_pattern(array: Array) -> tuple[str, float, int] | None:
    """The pattern, the number that it reads as and how many elements hold it; None for real data.

    Numbers are compared to five digits, so that a pattern is still known after a trip through text.
    """
    flat = array.reshape(-1)
    if flat.dtype.kind != "f" or flat.size < 2:
        return None
    sample = np.ascontiguousarray(flat[:: max(1, flat.size // 4096)])
    if (sample.view(np.uint8) == 0xFF).all():
        return "0xFF", np.nan, flat.size
    # Two bytes of a pattern are an ordinary fp16 number, so there it must fill most of the tensor.
    least = max(2, sample.size // (2 if flat.itemsize == 2 else 100))
    for pattern in _PATTERNS:
        content = (bytes.fromhex(pattern)[::-1] * 8)[:8]
        for dtype in (np.float16,) if flat.itemsize == 2 else (np.float32, np.float64):
            value = np.float64(np.frombuffer(content, dtype)[0])
            ordinary = 1e-6 < abs(value) < 1e6
            with np.errstate(all="ignore"):
                hits = np.count_nonzero(np.abs(sample / value - 1) < 1e-5)
                if hits >= (max(least, 0.9 * sample.size) if ordinary else least):
                    return f"0x{pattern}", float(value), int(np.count_nonzero(np.abs(flat / value - 1) < 1e-5))
    return None
