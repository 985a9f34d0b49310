"""Keeping a module's copy as compiled as the module is."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any

import torch

from bndiag.errors import CannotRun


def _compiled_functions(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    attributes = vars(module).items()
    return ((name, value) for name, value in attributes if inspect.isfunction(value) and _is_compiled(value))


def _is_compiled(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and not getattr(function, "_torchdynamo_disable", False)


def has_compiled_parts(module: torch.nn.Module) -> bool:
    return any(any(_compiled_functions(part)) for part in module.modules())


def compile_alike(original: torch.nn.Module, copy: torch.nn.Module) -> None:
    """A copy loses what `module.compile()` did, and a compiled method of it would still run the original."""
    if not has_compiled_parts(original):
        return
    copies = dict(zip(map(id, original.modules()), copy.modules(), strict=True))
    for module in (part for part in original.modules() if not hasattr(part, "dynamo_ctx")):  # a wrapper copies well
        for name, compiled in _compiled_functions(module):
            method = inspect.unwrap(compiled, stop=inspect.ismethod)
            if inspect.ismethod(method) and id(method.__self__) in copies:
                own = MethodType(method.__func__, copies[id(method.__self__)])
                setattr(copies[id(module)], name, _compiler_of(compiled)(own))


def _compiler_of(compiled: Any) -> Any:
    """What `torch.compile` has made of the user's options."""
    compiler = inspect.getclosurevars(compiled).nonlocals.get("self")
    if not callable(compiler):
        raise CannotRun("this torch does not tell how it was compiled; pass torch.compile(module) instead")
    return compiler


def has_compiler() -> bool:
    """It takes seconds to import, so that is left to the module."""
    return "torch._dynamo" in sys.modules


def eagerly() -> AbstractContextManager[Any]:
    return torch.compiler.set_stance("force_eager") if has_compiler() else nullcontext()


def without_falling_back() -> AbstractContextManager[Any]:
    """Once a function has been compiled in a few ways, as for several models of one class, torch runs it eagerly."""
    if not has_compiler():
        return nullcontext()
    config: Any = torch._dynamo.config
    return config.patch(
        cache_size_limit=max(config.cache_size_limit, config.accumulated_cache_size_limit),
        fail_on_cache_limit_hit=not config.suppress_errors,
    )
