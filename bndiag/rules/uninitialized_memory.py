"""A dumped tensor holds a fill pattern, not results.

Why: Debug allocators fill new memory with a known byte, so the buffer was never written: the kernel
failed, wrote elsewhere, or was read too early. It is an error, and the tensors after it are not judged.

Example: 0xCD bytes read as -6.27744e+66 in float64, and as -4.31602e+08 in float32.

Remedy: Check the call's return status, that every pointer is on the device, and that the result is
copied back after the stream has finished.
"""

from bndiag.records import Finding
from bndiag.rules.evidence import Difference, Evidence
from bndiag.rules.wording import mismatch

NAME = "uninitialized-memory"


def report(difference: Difference, evidence: Evidence) -> Finding:
    return mismatch(
        difference,
        evidence,
        f"{difference.how}, which is the fill pattern {difference.cause}: this buffer was never written",
        "check the call's status, that its pointers are on the device, and that the result is copied back",
    )
