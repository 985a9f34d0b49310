"""PyTorch weights in one form, whether they come from a state dict, a pickled module or a live one."""

import math
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bndiag.formats.pytorch.inert_pickle import StandIn, StoredTensor
from bndiag.numerics.formats import FP32, STORAGE_FORMATS, Array, FloatFormat, numpy_dtype

EPSILON_NAMES = ("eps", "epsilon", "variance_epsilon")
"""A module holds its epsilon in an attribute with one of these names."""
_WRAPPER_NAMES = re.compile(r"^(module\.)+|(?<![^.])_orig_mod\.")


@dataclass(frozen=True)
class ModuleInfo:
    """A module's class, then its base classes where they are known; and its plain attributes.

    `live` is the module itself, if it is loaded. Only it has the tensors that it computes from others.
    """

    classes: tuple[str, ...]
    attributes: Mapping[str, Any]
    live: Any = None

    @property
    def is_transposed(self) -> bool:
        return any("Transpose" in name for name in self.classes)


@dataclass(frozen=True)
class Weights:
    """Tensors by their state-dict key, and modules by their path where the source has modules.

    `ordered` says that the keys are in the order in which the modules were built.
    """

    tensors: dict[str, Any]
    modules: dict[str, ModuleInfo] = field(default_factory=dict)
    ordered: bool = True

    @property
    def stored_format(self) -> FloatFormat:
        """The float format that holds most of the weights."""
        sizes: Counter[FloatFormat] = Counter()
        for tensor in self.tensors.values():
            if stored := STORAGE_FORMATS.get(str(tensor.dtype).removeprefix("torch.")):
                sizes[stored] += math.prod(tensor.shape)
        return sizes.most_common(1)[0][0] if sizes else FP32

    def info(self, path: str) -> ModuleInfo:
        """The record is empty where the file holds only tensors."""
        return self.modules.get(path, ModuleInfo((), {}))

    def under(self, prefix: str) -> "Weights":
        """The tensors whose keys start so. They keep their keys."""
        tensors = {key: tensor for key, tensor in self.tensors.items() if key.startswith(prefix)}
        return Weights(tensors, {}, self.ordered)

    def floats(self) -> Iterator[tuple[str, Array]]:
        for key, tensor in self.tensors.items():
            is_float = str(tensor.dtype).removeprefix("torch.") in STORAGE_FORMATS
            if is_float and len(tensor.shape) and math.prod(tensor.shape):
                yield key, to_array(tensor)


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return not torch.nn.parameter.is_lazy(value) and not (value.is_meta or value.is_quantized)
    return isinstance(value, StoredTensor | np.ndarray)


def is_float8(tensor: Any) -> bool:
    return "float8" in str(tensor.dtype)


def to_array(tensor: Any) -> Array:
    """The values of a stored, NumPy or torch tensor, in their own dtype; but fp8 is widened to float32."""
    is_fp8 = is_float8(tensor)
    if isinstance(tensor, StoredTensor | np.ndarray):
        array = tensor.array() if isinstance(tensor, StoredTensor) else tensor
        return array.astype(np.float32) if is_fp8 else array
    import torch

    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
    return (tensor.float() if is_fp8 else tensor).numpy()


def plain_key(key: str) -> str:
    """A state-dict key without what DataParallel and torch.compile add."""
    return _WRAPPER_NAMES.sub("", key)


def is_averaged(key: str) -> bool:
    """Whether it belongs to a copy of the net that averages the weights, as "ema_model.bn1.weight" does."""
    return bool(re.match(r"(?i)(\w*_)?(ema|swa|averaged)(_\w*)?\.", key))


def sole_attribute(layers: Iterable[str], shapes: Mapping[str, tuple[int, ...]]) -> str:
    """The prefix, such as "model.", of all layers and all weight matrices, where a training wrapper holds the net."""
    paths = [*layers, *(key for key, shape in shapes.items() if len(shape) > 1)]
    prefixes = {"".join(path.partition(".")[:2]) for path in paths}
    return prefixes.pop() if len(prefixes) == 1 and all("." in path for path in paths) else ""


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def from_state_dict(state: Mapping[Any, Any], *, ordered: bool = True) -> Weights:
    tensors = {key: value for key, value in state.items() if isinstance(key, str) and is_tensor(value)}
    return _without_wrappers(Weights(tensors, ordered=ordered))


def is_module(value: object) -> bool:
    if isinstance(value, StandIn):
        return "_modules" in value.fields or value.pickled_name.startswith("__torch__.")
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def from_module(module: Any) -> Weights:
    """The weights of a live module, or of a stand-in for a pickled or scripted one. A shared module counts once."""
    weights = Weights({})
    for path, info, tensors in _stand_ins(module) if isinstance(module, StandIn) else _live_modules(module):
        weights.modules[path] = info
        weights.tensors.update({join(path, key): value for key, value in tensors.items() if is_tensor(value)})
    return _without_wrappers(weights)


def _without_wrappers(weights: Weights) -> Weights:
    tensors = {plain_key(key): value for key, value in weights.tensors.items()}
    if len(tensors) < len(weights.tensors):
        return weights  # "module" is a real name here
    modules = {plain_key(f"{path}.")[:-1]: info for path, info in weights.modules.items()}
    return Weights(tensors, modules, weights.ordered)


_Found = Iterator[tuple[str, ModuleInfo, dict[str, Any]]]


def _live_modules(root: Any) -> _Found:
    for path, module in root.named_modules():
        classes = tuple(base.__name__ for base in type(module).__mro__)
        if scripted := getattr(module, "original_name", None):
            classes = (scripted,)
        names = (*EPSILON_NAMES, "training", "num_features", "track_running_stats", "momentum", "groups", "num_groups")
        attributes = {name: getattr(module, name) for name in names if hasattr(module, name)}
        tensors = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
        yield path, ModuleInfo(classes, attributes, module), tensors


def _stand_ins(root: StandIn) -> _Found:
    pending, seen = [("", root)], set()
    while pending:
        path, module = pending.pop()
        if id(module) in seen:
            continue
        seen.add(id(module))
        members = dict(module.fields)  # TorchScript keeps tensors and children as plain attributes
        for group in ("_parameters", "_buffers", "_modules"):
            if isinstance(members.get(group), dict):
                members |= members.pop(group)
        members = {key: value for key, value in members.items() if isinstance(key, str)}
        yield path, ModuleInfo((module.pickled_name.rpartition(".")[2],), members), members
        pending += [(join(path, key), value) for key, value in reversed(members.items()) if is_module(value)]
