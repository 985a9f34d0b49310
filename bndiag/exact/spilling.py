"""Keeping a large run's tensors in temporary files.

A spilled tensor is an ordinary one whose memory maps a file. Between steps, `evict` takes all those pages out of the
process, so it holds only what one step works on.
"""

import mmap
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from weakref import WeakSet

import torch
from torch import Tensor

from bndiag.support.memory import release_memory

_LEAST_BYTES = 2**18
"""Smaller tensors stay in memory."""
_FILE_BYTES = 2**28
"""Tensors share files of this size, since each costs a descriptor. A file goes with the last of its tensors."""


class _File:
    def __init__(self, size: int) -> None:
        self.file = tempfile.TemporaryFile(prefix="bndiag-")  # noqa: SIM115 (closed by `_Store`)
        self.file.truncate(size)
        self.mapping, self.used = mmap.mmap(self.file.fileno(), size), 0


class _Store:
    def __init__(self) -> None:
        self.mappings: WeakSet[mmap.mmap] = WeakSet()
        self._current: _File | None = None

    def copy(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        size = storage.nbytes()
        if self._current is None or self._current.used + size > len(self._current.mapping):
            self.close()
            self._current = _File(max(size, _FILE_BYTES))
            self.mappings.add(self._current.mapping)
        current, offset = self._current, self._current.used
        current.file.seek(offset)  # through the mapping, a full disk would be a bus error
        current.file.write(torch.empty(0, dtype=torch.uint8).set_(storage).numpy().data)
        current.file.flush()
        current.used += size + -size % mmap.PAGESIZE
        return torch.frombuffer(current.mapping, dtype=torch.uint8, count=size, offset=offset).untyped_storage()

    def close(self) -> None:
        if self._current:
            self._current.file.close()
        self._current = None


_store: ContextVar[_Store | None] = ContextVar("store", default=None)


@contextmanager
def spilling() -> Iterator[None]:
    """This module's functions take effect only within this context."""
    token = _store.set(store := _Store())
    try:
        yield
    finally:
        store.close()
        _store.reset(token)


def spilling_what_autograd_saves() -> AbstractContextManager[object]:
    """This must not be used around a user's code, since torch.func refuses such hooks."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack) if _store.get() else nullcontext()


def _pack(tensor: Tensor) -> Tensor:
    return spilled(tensor) if tensor.requires_grad else tensor


def _unpack(tensor: Tensor) -> Tensor:
    evict()
    return tensor


def _suits(value: Tensor) -> bool:
    is_plain = type(value) is Tensor and value.is_cpu and value.layout == torch.strided
    has_flags = value.is_quantized or value.is_conj() or value.is_neg()
    return is_plain and not has_flags and value.nbytes >= _LEAST_BYTES


def spilled(tensor: Tensor) -> Tensor:
    """Returns a detached tensor that is spilled if possible. The original is left as it is."""
    tensor = tensor.detach()
    if _store.get() and tensor.untyped_storage().nbytes() > tensor.nbytes:  # a small view of a large tensor
        tensor = tensor.clone()
    spill([tensor])
    return tensor


def spill(values: Iterable[object]) -> None:
    """Moves these tensors themselves, so that whoever holds them frees their memory. Views stay views."""
    if (store := _store.get()) is None:
        return
    moved: dict[int, list[Tensor]] = {}
    for tensor in values:
        if isinstance(tensor, Tensor) and _suits(tensor):
            moved.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
    for views in moved.values():
        storage = store.copy(views[0].untyped_storage())
        for view in views:
            view.data = view.new_empty(0).set_(storage, view.storage_offset(), view.shape, view.stride())
    evict()


def evict() -> None:
    if store := _store.get():
        for mapping in store.mappings if hasattr(mmap, "MADV_DONTNEED") else ():
            mapping.madvise(mmap.MADV_DONTNEED)
        release_memory()
