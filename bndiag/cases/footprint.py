"""How much memory a run will take, told from the shapes before it starts."""

import math
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from bndiag.errors import BndiagError
from bndiag.runtimes.program import Program, Runner, Value
from bndiag.support.memory import available_memory

MOST_IN_ALL, MOST_IN_ONE = 192 * 2**20, 4 * 2**20
"""Bytes of one sample's activations. Beyond either, a scan spills, since no smaller batch would help."""
_IN_MEMORY, _ON_DISK = 1.3, 4
"""In multiples of the activations: the least that any run holds, and what a scan holds beside it or spills."""
_SMALL_INPUT = 2**18
"""Elements. Below it, the estimate would cost more time than it could save."""
_GIGABYTE = 2**30


def _has_room_to_spill(activations: int) -> bool:
    import psutil

    folder = Path(tempfile.gettempdir()).resolve()
    mounts = (disk for disk in psutil.disk_partitions(all=True) if folder.is_relative_to(disk.mountpoint))
    mount = max(mounts, key=lambda disk: len(disk.mountpoint), default=None)
    is_memory = mount is not None and mount.fstype in ("tmpfs", "ramfs")
    return not is_memory and shutil.disk_usage(folder).free > _ON_DISK * activations


def is_worth_spilling(program: Program, actual: Mapping[str, Value]) -> bool:
    sizes = [tensor.nbytes for tensor in actual.values() if isinstance(tensor, Tensor) and tensor.is_cpu]
    samples = program.batch_size
    is_large = sum(sizes) > samples * MOST_IN_ALL or max(sizes, default=0) > samples * MOST_IN_ONE
    return is_large and _has_room_to_spill(sum(sizes))


def check_fits(path: str, runner: Runner, batch: Any, samples: int) -> None:
    """Refuses a batch that will not fit."""
    elements = sum(array.size for array in batch.values()) if isinstance(batch, Mapping) else 0
    if runner.target.exact_device.type != "cpu" or elements < _SMALL_INPUT:
        return
    activations, available = runner.activation_bytes(batch), available_memory()
    spills = _has_room_to_spill(activations)
    needed = activations * (_IN_MEMORY if spills else _IN_MEMORY + _ON_DISK)
    if needed <= available:
        return
    if fitting := int(samples * available / needed):
        advice = f"pass --batch-size {fitting}"
    else:
        side = math.floor(math.sqrt(samples * available / needed) * 100)
        advice = f"scale an image's sides to {side}% with --image size= or --shape"
        advice += ", and pass --batch-size 1" * (samples > 1)
    if not spills and activations * _IN_MEMORY <= available:
        advice += f", or set TMPDIR to a disk with {_ON_DISK * activations / _GIGABYTE:.0f} GB free"
    raise BndiagError(
        f"{path}: on these inputs it needs about {needed / _GIGABYTE:.1f} GB of memory, and "
        f"{available / _GIGABYTE:.1f} GB is free; {advice}"
    )
