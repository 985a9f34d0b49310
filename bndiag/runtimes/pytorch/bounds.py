"""Checking indices before a GPU reads them. There, one out of range ends every later run of the process."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


def check_indices(op: str, args: Sequence[Any]) -> None:
    """Raises IndexError, as the operator does on a CPU."""
    if not (args and isinstance(x := args[0], Tensor) and x.is_cuda and x.ndim):
        return
    ranges: list[tuple[Tensor, int, int]] = []
    if re.fullmatch("_?embedding(_bag.*)?", op):
        ranges.append((args[1], 0, len(x)))
    elif re.fullmatch("gather|scatter.*|index_(select|copy|add|fill)_?", op):
        ranges.append((args[2], 0, x.shape[args[1]]))
    elif re.fullmatch("index|_?index_put.*", op):
        axis = 0
        for indices in args[1]:
            is_mask = indices is not None and indices.dtype in (torch.bool, torch.uint8)
            ranges += [] if indices is None or is_mask else [(indices, -x.shape[axis], x.shape[axis])]
            axis += indices.ndim if is_mask else 1
    if any(((indices < start) | (indices >= end)).any() for indices, start, end in ranges):
        raise IndexError("index out of range")


class CheckedIndices(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if hasattr(func, "_schema"):
            check_indices(func._schema.name.removeprefix("aten::"), args)
        return func(*args, **(kwargs or {}))
