"""The parameters of a module's `forward`."""

import inspect
from inspect import Parameter
from typing import Any

import torch

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_WRAPPED = ("_orig_mod", "module")
"""Where `torch.compile` and `DataParallel` keep the module to which they pass all arguments on."""


def forward_signature(module: Any) -> inspect.Signature:
    if isinstance(module, torch.jit.ScriptModule):
        return inspect.Signature([_of_script(each) for each in module.forward.schema.arguments[1:]])  # type: ignore[attr-defined]
    signature = inspect.signature(module.forward)
    inner = next((module._modules[name] for name in _WRAPPED if name in module._modules), None)
    passes_all_on = all(each.kind in VARIADIC for each in signature.parameters.values())
    return forward_signature(inner) if inner is not None and passes_all_on else signature


def _of_script(argument: Any) -> Parameter:
    kind = Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD
    name = argument.name.replace(".", "_")
    return Parameter(name, kind, default=argument.default_value if argument.has_default_value() else Parameter.empty)
