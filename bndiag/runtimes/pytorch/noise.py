"""Giving a module the fixed draws in place of torch's random numbers. Dropout keeps its own."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bndiag.numerics.draws import draws
from bndiag.runtimes.pytorch.operations import by_name

NOISE = ("randn", "randn_like", "normal_", "rand", "rand_like", "uniform_")


def with_fixed_draws(op: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls the operator."""
    result = function(*args, **kwargs)
    if op not in NOISE or not result.is_floating_point():
        return result
    given = by_name(function, args, kwargs)
    if op in NOISE[:3]:
        numbers = draws("normal", result.shape, given.get("std", 1), given.get("mean", 0))
    else:
        numbers = draws("uniform", result.shape, given.get("to", 1) - given.get("from", 0), given.get("from", 0))
    return result.copy_(torch.from_numpy(numbers))


class FixedDraws(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return with_fixed_draws(func._schema.name.removeprefix("aten::"), func, args, kwargs or {})
