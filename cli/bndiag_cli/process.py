"""Settings for a short process that imports much and then handles large tensors.

They affect the whole interpreter, so the library never makes them.
"""

import atexit
import gc
import os
import warnings


def tune_process() -> None:
    # Importing torch makes about a million objects, which the collector would walk again and again, and at exit.
    gc.set_threshold(200_000)
    if not os.environ.get("BNDIAG_DEBUG"):  # NaN and overflow in a model are findings, not NumPy's to announce
        warnings.simplefilter("ignore", RuntimeWarning)
    atexit.register(_before_exit)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for torch's large tensors


def _before_exit() -> None:
    from bndiag.support.memory import release_memory

    gc.freeze()
    release_memory()  # unloading the CUDA libraries reads another 125 MB in
