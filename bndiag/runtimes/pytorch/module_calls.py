"""Calling a user's module without changing it."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten_with_path, tree_is_leaf, tree_leaves, tree_map_only, tree_unflatten

from bndiag.errors import CannotRun, last_line
from bndiag.formats.pytorch.module import (
    POSITIONAL,
    VARIADIC,
    forward_signature,
    has_torch_dtype,
    to_tensor,
    users_code,
)
from bndiag.graph.model import Model
from bndiag.job import Inputs
from bndiag.numerics.formats import Array
from bndiag.runtimes.devices import tf32
from bndiag.runtimes.program import Target

_NO_CONTAINERS = Tensor | np.ndarray | str | bytes | set | frozenset


@dataclasses.dataclass(frozen=True)
class Call:
    """The arguments of one forward pass."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)

    def map(self, function: Any) -> "Call":
        return Call(*tree_map_only(Tensor, function, (self.args, self.kwargs)))

    @classmethod
    def of_arrays(cls, model: Model, batch: Mapping[str, Array]) -> "Call":
        """From arrays by input name. They go by position up to the first parameter that gets none."""
        tensors = {name: to_tensor(array) for name, array in batch.items()}
        structure = getattr(model.source, "_in_spec", None)  # how an exported program nests its inputs
        if structure is not None and structure.num_leaves == len(tensors):
            return cls(*tree_unflatten(list(tensors.values()), structure))
        parameters, args = forward_signature(model.source).parameters, []
        for name, parameter in parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                args += [tensors.pop(key) for key in list(tensors) if key not in parameters]
            if parameter.kind not in POSITIONAL or name not in tensors:
                break
            args.append(tensors.pop(name))
        return cls(tuple(args), tensors)

    @classmethod
    def of_inputs(cls, model: Model, inputs: Inputs) -> "Call":
        """A tuple is the arguments, and a dict whose keys name parameters of `forward` is the keywords.

        Anything else is the one argument, and so is a tuple that is too long for `forward`.
        """

        if isinstance(inputs, Call):
            return inputs

        def convert(array: Array) -> Tensor:
            tensor = to_tensor(array)
            return tensor.to(getattr(torch, model.stored_format.dtype)) if tensor.is_floating_point() else tensor

        inputs = tree_map_only(np.ndarray, convert, dict(inputs) if isinstance(inputs, Mapping) else inputs)
        spread = cls(inputs) if isinstance(inputs, tuple) else cls((), inputs) if isinstance(inputs, dict) else None
        return spread if spread is not None and spread.fits(model) else cls((inputs,))

    @property
    def is_flat(self) -> bool:
        """Whether its tensors are all that it holds, each as an argument of its own."""
        return all(value is None or isinstance(value, Tensor) for value in (*self.args, *self.kwargs.values()))

    def tensor_names(self, model: Model) -> list[str | None]:
        """For each tensor, in the order in which `map` visits them: its parameter, or its key in a dict."""
        parameters = forward_signature(model.source).parameters.values()
        names = [parameter.name for parameter in takewhile(lambda found: found.kind not in VARIADIC, parameters)]
        found = []
        for path, leaf in tree_flatten_with_path((self.args, self.kwargs))[0]:
            if isinstance(leaf, Tensor):
                place = getattr(path[1], "idx", len(names)) if len(path) == 2 else len(names)
                found.append(names[place] if place < len(names) else getattr(path[-1], "key", None))
        return found

    def fits(self, model: Model) -> bool:
        try:
            forward_signature(model.source).bind(*self.args, **self.kwargs)
        except TypeError:
            return False
        return True


def private_copy(module: torch.nn.Module) -> torch.nn.Module:
    """A deep copy. Attributes that cannot be copied, such as locks and open files, are shared."""
    try:
        return copy.deepcopy(module)
    except Exception:
        memo: dict[int, Any] = {}
        for value in (value for part in module.modules() for name, value in vars(part).items() if name != "_modules"):
            if isinstance(value, Tensor):
                memo[id(value)] = value.detach().clone()  # weight_norm keeps one that is part of a graph
                continue
            try:
                copy.deepcopy(value)
            except Exception:
                memo[id(value)] = value
        return copy.deepcopy(module, memo)


@contextmanager
def forward_pass(target: Target, seed: int) -> Iterator[None]:
    """The conditions for running user code: seeded, without gradients, and with its errors as `CannotRun`."""
    on_gpu = target.device.type == "cuda"
    try:
        with (
            users_code(),
            torch.no_grad(),
            tf32(target.precision == "tf32"),
            torch.random.fork_rng(devices=[target.device.index] if on_gpu else []),
        ):
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                torch.cuda.default_generators[target.device.index].manual_seed(seed)
            yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise CannotRun(f"the module raised {type(error).__name__}: {last_line(error)}") from error


def output_leaves(result: object) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The numbers in what a module returns, under names such as `output[0]` or `output.logits`; and each other type."""
    tensors, unreadable = {}, {}
    for name, leaf in _leaves(result, "output"):
        if isinstance(leaf, Tensor):
            tensors[name] = leaf
        elif isinstance(leaf, np.ndarray | np.generic | float | int) and has_torch_dtype(np.asarray(leaf)):
            tensors[name] = to_tensor(np.asarray(leaf))
        elif leaf is not None:
            unreadable[name] = type(leaf).__name__
    return tensors, unreadable


def _leaves(node: Any, name: str) -> Iterator[tuple[str, Any]]:
    """As torch's pytree has them. Unless told to, it enters no dataclass and no other container, such as a cache."""
    if isinstance(node, Mapping):
        children = [(f".{key}", child) for key, child in node.items()]
    elif dataclasses.is_dataclass(node):
        children = [(f".{field.name}", getattr(node, field.name)) for field in dataclasses.fields(node)]
    elif hasattr(node, "_asdict"):
        children = [(f".{key}", child) for key, child in node._asdict().items()]
    elif isinstance(node, Sized) and isinstance(node, Iterable) and not isinstance(node, _NO_CONTAINERS):
        children = [(f"[{index}]", child) for index, child in enumerate(node)]
    elif tree_is_leaf(node):
        yield name, node
        return
    else:
        children = [(f"[{index}]", child) for index, child in enumerate(tree_leaves(node))]
    for key, child in children:
        yield from _leaves(child, name + key)
