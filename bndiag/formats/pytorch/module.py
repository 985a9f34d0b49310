"""Live PyTorch modules: handed over, built by a factory, or loaded from a trusted file."""

import inspect
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from inspect import Parameter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bndiag.errors import BndiagError, OptionError, summarize
from bndiag.formats.pytorch.layers import extract_layers, unknown_parameters
from bndiag.formats.pytorch.weights import Weights, from_module, is_averaged, plain_key, to_array
from bndiag.formats.sniff import Kind
from bndiag.graph.model import InputSpec, Layer, Model
from bndiag.numerics.formats import Array
from bndiag.options.settings import Settings
from bndiag.supervise import watched
from bndiag.support.imports import Factory, folder_importable, named_function
from bndiag.support.wording import count, some

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_WRAPPED = ("_orig_mod", "module")
"""Where `torch.compile` and `DataParallel` keep the module to which they pass all arguments on."""


def has_torch_dtype(array: Array) -> bool:
    """False for strings, and for the 4-bit and 8-bit types that ml_dtypes adds to NumPy."""
    return array.dtype.name == "bfloat16" or (array.dtype.kind in "fiub" and hasattr(np, array.dtype.name))


def to_tensor(array: Array, *, share: bool = False) -> torch.Tensor:
    """A tensor in the same dtype. It is a copy, unless it may `share` the array's memory and can."""
    share &= min(array.strides, default=0) >= 0  # NumPy calls an array contiguous whose reversed axes have one index.
    array = np.require(array, requirements=["C", "A", "W"]) if share else np.array(array, order="C")
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


@contextmanager
def users_code() -> Iterator[None]:
    """Keeps the prints and warnings of the user's code out of the report."""
    with watched("torch"), redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def load_trusted(path: Path, kind: Kind) -> object:
    """Load a file with torch's own loaders, which may run code from it."""
    try:
        with users_code(), folder_importable(), path.open("rb") as file:
            if kind == "torchscript":
                return torch.jit.load(file, map_location="cpu")
            if kind == "pt2":
                return torch.export.load(file).module()
            return torch.load(file, map_location="cpu", weights_only=False)
    except (ImportError, AttributeError) as error:
        raise BndiagError(
            f"{path}: needs code that cannot be imported here ({summarize(error)}); "
            "install it, or drop --trust to read the stored statistics alone"
        ) from error
    except Exception as error:
        raise BndiagError(f"{path}: torch cannot load it; it may be damaged ({summarize(error)})") from error


def build(factory: Factory, weights: Weights, path: Path) -> tuple[torch.nn.Module, list[str]]:
    """The module that `factory` returns, in eval mode, with these weights.

    Also the prefixes under which the file holds such a module, the one that was used first.
    """
    if isinstance(factory, str) and ":" not in factory:
        raise OptionError(
            "factory", f"--factory {factory}: write it as package.module:function or 'file.py:Class(size=3)'"
        )
    try:
        with users_code(), named_function(factory) as function:
            module = function()
    except (Exception, SystemExit) as error:
        raise OptionError(
            "factory", f"--factory {factory} failed: {type(error).__name__}: {summarize(error)}"
        ) from error
    if not isinstance(module, torch.nn.Module):
        raise OptionError("factory", f"--factory {factory} returned {type(module).__name__}, not a torch.nn.Module")

    expected = module.state_dict(keep_vars=True)
    prefix, *rivals = _prefixes({plain_key(key) for key in expected}, weights)
    keys = {key: prefix + plain_key(key) for key in expected if prefix + plain_key(key) in weights.tensors}
    loaded = {id(expected[key]) for key in keys}  # A shared tensor is stored under one of its names.
    missing = [k for k, v in expected.items() if id(v) not in loaded and "num_batches_tracked" not in k]
    unused = [key for key in weights.tensors.keys() - keys.values() if key.startswith(prefix)]
    unused = [key for key in unused if not key.endswith(("num_batches_tracked", "n_averaged"))]
    unused = sorted(key for key in unused if not key.startswith(tuple(filter(None, rivals))))
    for names, problem in ((missing, "lacks {} that the module needs"), (unused, "has {} that the module lacks")):
        if names:
            raise BndiagError(
                f"{path} {problem.format(count(len(names), 'tensor'))} ({some(names, 2)}); "
                f"check that --factory {factory} builds this architecture"
            )
    state = {key: to_tensor(to_array(weights.tensors[name])) for key, name in keys.items()}
    try:
        module.load_state_dict(state, strict=False, assign=True)  # Assigning keeps the stored dtype.
    except RuntimeError as error:
        raise BndiagError(f"{path} does not fit --factory {factory}: {summarize(error)}") from error
    return module.eval(), [prefix, *filter(None, rivals)]


def _prefixes(wanted: set[str], weights: Weights) -> list[str]:
    """What a training wrapper, such as Lightning's, put before the module's own keys. Averaged copies come last."""
    votes = Counter({"": 0})
    for key in weights.tensors:
        starts = [0, *(index + 1 for index, letter in enumerate(key) if letter == ".")]
        votes.update(key[:start] for start in starts if key[start:] in wanted)
    return sorted((vote for vote in votes if votes[vote] == max(votes.values())), key=is_averaged)


def load_module(module: torch.nn.Module, settings: Settings, path: str | None = None) -> Model:
    path = path or type(module).__name__
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise BndiagError(f"{path}: {name} has no values yet; load weights or run the module once first")
    weights = from_module(module)
    try:
        layers = extract_layers(weights, settings.assume_epsilon)
    except ValueError as error:
        raise BndiagError(f"{path}: {error}") from error
    declared = _declared_inputs(module)
    inputs, optional = (declared, ()) if declared else _guessed_inputs(module, weights, layers)
    skipped = unknown_parameters(path, layers) if settings.static else ()
    stored = weights.stored_format
    return Model(path, "pytorch", layers, stored, module, inputs, optional, skipped=skipped, weights=weights.floats)


def _declared_inputs(module: torch.nn.Module) -> tuple[InputSpec, ...]:
    """The inputs of an exported program."""
    nodes = module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()
    examples: dict[str, Any] = {node.name: node.meta.get("val") for node in nodes if node.op == "placeholder"}
    return tuple(
        InputSpec(
            name,
            str(example.dtype).removeprefix("torch."),
            tuple(size if isinstance(size, int) else None for size in example.shape),
        )
        for name, example in examples.items()
        if isinstance(example, torch.Tensor)
    )


def _guessed_inputs(
    module: torch.nn.Module, weights: Weights, layers: tuple[Layer, ...]
) -> tuple[tuple[InputSpec, ...], tuple[InputSpec, ...]]:
    """The required inputs and the optional ones, from `forward`. The first takes its shape from the first layer."""
    declared = forward_signature(module).parameters.values()
    parameters = [parameter for parameter in declared if parameter.kind not in VARIADIC]
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    optional = [parameter.name for parameter in parameters if parameter.default is not parameter.empty]
    first = next(iter(required or optional), "input")
    dtype = weights.stored_format.dtype
    specs = {name: InputSpec(name, dtype, None, guessed=True) for name in (*required, *optional)}
    specs[first] = InputSpec(first, dtype, _first_shape(weights, layers), guessed=True)
    leaves = (child for child in module.modules() if not list(child.children()))
    table = next((leaf for leaf in leaves if list(leaf.parameters())), None)
    if isinstance(table, torch.nn.Embedding):
        # Any of the tables may be the tokens', and on a GPU a row out of range ends the process.
        rows = min(child.num_embeddings for child in module.modules() if isinstance(child, torch.nn.Embedding))
        specs[first] = InputSpec(first, "int64", (None, None), guessed=True, tokens=rows)
    return tuple(specs[name] for name in required or [first]), tuple(specs[name] for name in optional)


def _first_shape(weights: Weights, layers: tuple[Layer, ...]) -> tuple[int | None, ...] | None:
    for key, tensor in weights.tensors.items():
        path, _, name = key.rpartition(".")
        if name == "weight" and tensor.ndim >= 2:
            info = weights.modules[path]
            channels = tensor.shape[0] if info.is_transposed else tensor.shape[1] * info.attributes.get("groups", 1)
            return (None, channels, *[None] * (tensor.ndim - 2))
    return (None, layers[0].channel_count, *[None] * ((layers[0].rank or 4) - 2)) if layers else None


def forward_signature(module: Any) -> inspect.Signature:
    if isinstance(module, torch.jit.ScriptModule):
        return inspect.Signature(list(map(_of_script, module.forward.schema.arguments[1:])))  # type: ignore[attr-defined]
    signature = inspect.signature(module.forward)
    inner = next((module._modules[name] for name in _WRAPPED if name in module._modules), None)
    passes_all_on = all(parameter.kind in VARIADIC for parameter in signature.parameters.values())
    return forward_signature(inner) if inner is not None and passes_all_on else signature


def _of_script(argument: Any) -> Parameter:
    kind = Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD
    name = argument.name.replace(".", "_")
    return Parameter(name, kind, default=argument.default_value if argument.has_default_value() else Parameter.empty)
