"""Finding what in a Keras file's configuration could run code, before Keras sees it.

Keras's own `safe_mode` stays on as well, but it has had gaps, and Keras 2 ignores it for .h5 files.
"""

import re
from collections.abc import Iterator
from typing import Any

_HOLD_CODE = (
    "Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer", "TensorFlowOpLayer",
    "ClassMethod", "InstanceMethod",
)  # fmt: skip
_ACTIVATION_MODULES = re.compile(r"builtins|(tf_)?keras(\.src)?\.(activations|ops)(\.\w+)*")
"""Keras files give "builtins" as the module of a built-in activation."""
_ACTIVATIONS = frozenset((
    "celu", "elu", "exponential", "gelu", "glu", "hard_shrink", "hard_sigmoid", "hard_silu", "hard_swish", "hard_tanh",
    "leaky_relu", "linear", "log_sigmoid", "log_softmax", "mish", "relu", "relu6", "selu", "sigmoid", "silu",
    "soft_shrink", "softmax", "softplus", "softsign", "sparse_plus", "sparse_sigmoid", "sparsemax", "squareplus",
    "swish", "tanh", "tanh_shrink", "threshold", "abs", "cos", "exp", "log", "sin", "sqrt", "square",
))  # fmt: skip
"""The only functions that a file may name. Keras 2 would fetch any other from its module, Python's `eval` included."""
_BUILDING_BLOCKS = re.compile(
    r"(tf_)?keras(\.src)?"
    r"(\.(layers|models|engine|ops|activations|initializers|regularizers|constraints|dtype_policies|mixed_precision"
    r"|legacy\.layers|applications)(\.\w+)*)?"
)
_ARITHMETIC = re.compile(r"(math|nn|linalg|__operators__)\.\w+|concat|reshape|expand_dims|cast|split|stack|identity")
"""What Keras 2 may call in TensorFlow, which also has functions that read and write files."""


def code_in(config: Any) -> str | None:
    """The first such thing, in words."""
    return next(filter(None, map(_code_of, _objects(config))), None)


def foreign_names(config: Any) -> set[tuple[str, str]]:
    """The module and the name of each class or function that is not one of Keras's building blocks."""
    return set(filter(None, map(_foreign_name, _objects(config))))


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    waiting = [{**config, "compile_config": None} if isinstance(config, dict) else config]  # it is not compiled
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict):
            yield node
            waiting.extend(node.values())
        elif isinstance(node, list):
            waiting.extend(node)


def _code_of(node: dict[str, Any]) -> str | None:
    kind, settings = str(node.get("class_name")), node.get("config")
    names = (kind, str(node.get("registered_name")), str(settings) if kind == "function" else "")
    if held := next((name for name in names if name.rpartition(">")[2] in _HOLD_CODE), None):
        return f"a {held.strip('_')} layer"
    if isinstance(node.get("vocabulary"), str):
        return "a layer that reads another file"
    function = settings.get("function") if isinstance(settings, dict) else None
    if function is not None and not _ARITHMETIC.fullmatch(str(function)):
        return f"a call of {function}"
    foreign = _foreign_name(node)
    return f"{foreign[1]} from {foreign[0]}" if foreign else None


def _foreign_name(node: dict[str, Any]) -> tuple[str, str] | None:
    kind, module = node.get("class_name"), node.get("module")
    if not (kind and module):
        return None
    if kind != "function":
        is_known = str(kind).isidentifier() and _BUILDING_BLOCKS.fullmatch(str(module))
        return None if is_known else (str(module), str(kind))
    # Where the module lacks the name, Keras looks the registered name up in it.
    names = [str(node.get("config")), *({str(node.get("registered_name"))} - {"None", "function"})]
    known = _ACTIVATIONS if _ACTIVATION_MODULES.fullmatch(str(module)) else ()
    return next(((str(module), name) for name in names if name not in known), None)
