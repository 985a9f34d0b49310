"""Saves what a Keras or PyTorch model computes, layer by layer, for `bndiag compare PORT --ref ref.npz`.

Put this file beside your code as bndiag_dump.py. It needs Python 3.7, NumPy and the model's own framework.

    from bndiag_dump import dump
    dump(model, x, "ref.npz")

`x` is a batch of inputs, or a list or dict of them. The model runs in inference mode, and is left as it was.
"""

from __future__ import annotations

import json
import os
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

_KERAS_PACKAGES = ("keras.", "tf_keras.", "tensorflow.python.keras.")


@dataclass
class Activations:
    """One run: the `inner` tensors in running order, and the `outputs`. No name is in both.

    The outputs are `ordered` unless they come in a dict. `around_norms` names what batch norms read and give.
    """

    inner: dict[str, np.ndarray] = field(default_factory=dict)
    outputs: dict[str, np.ndarray] = field(default_factory=dict)
    ordered: bool = True
    around_norms: set[str] = field(default_factory=set)


def dump(model: Any, inputs: Any, path: str | os.PathLike[str]) -> None:
    """Write the inputs, each layer's result and the outputs to one .npz file."""
    arrays = {}
    for place, tensor in leaves(inputs):
        name = place if isinstance(inputs, Mapping) else _joined("input", place)
        arrays[name] = to_array(tensor)
    if not arrays or any(array is None for array in arrays.values()):
        raise TypeError("the inputs must be arrays or tensors of numbers, or a list or dict of them")
    input_names = list(arrays)
    found = record(model, inputs, reserved=input_names)
    header = {
        "version": 1,
        "written_by": "bndiag dump --script",
        "inputs": input_names,
        "outputs": list(found.outputs),
        "ordered_outputs": found.ordered,
    }
    _write(Path(path), {**arrays, **found.inner, **found.outputs, "__bndiag__": np.array(json.dumps(header))})


def record(model: Any, inputs: Any, reserved: list[str] | None = None) -> Activations:
    """Run the model once. No tensor gets one of the `reserved` names."""
    recorder = _Recorder(reserved or [])
    if is_keras_model(model):
        with _watching_keras(model, recorder), _without_gradients():
            return recorder.finish(model(inputs, training=False), named_by_layer=True)
    if not hasattr(model, "named_modules"):
        raise TypeError(f"the model must be a Keras model or a torch.nn.Module, not {type(model).__name__}")
    with _watching_torch(model, recorder), _without_gradients():
        return recorder.finish(_call_torch(model, inputs), named_by_layer=False)


def is_keras_model(model: object) -> bool:
    return _keras_class(model, "Model") is not None


def leaves(value: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    """What nested lists and dicts hold, each with its keys and positions as a name."""
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from leaves(part, _joined(place, str(key)))
    elif isinstance(value, (list, tuple)):
        for position, part in enumerate(value):
            yield from leaves(part, _joined(place, str(position)) if len(value) > 1 else place)
    elif value is not None:
        yield place, value


def to_array(tensor: Any) -> Any:
    """A copy, since a later step may work in place. None for a symbolic tensor, and for all but numbers."""
    try:
        if hasattr(tensor, "detach"):
            tensor = tensor.detach().cpu()
            tensor = (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy()
        array = np.array(tensor)
    except Exception:  # each framework has its own
        return None
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    return array if array.dtype.kind in "fiub" else None


def _joined(first: str, second: str) -> str:
    return "_".join(part for part in (first, second) if part)


class _Recorder:
    """Keeps each result once: a container, or a Dropout, only hands on a tensor that is already there."""

    def __init__(self, reserved: list[str]) -> None:
        self._found, self._taken = Activations(), set(reserved)
        self._seen: dict[int, tuple[Any, str]] = {}  # holding the tensor keeps its id from being used again

    def _claim(self, name: str) -> str:
        """The second call of a shared layer is "name#2"."""
        unique, calls = name, 1
        while unique in self._taken:
            calls += 1
            unique = f"{name}#{calls}"
        self._taken.add(unique)
        return unique

    def _name_of(self, tensor: Any, array: np.ndarray) -> str | None:
        name = self._seen.get(id(tensor), (None, ""))[1]
        kept = self._found.inner.get(name)
        return name if kept is not None and kept.tobytes() == array.tobytes() else None

    def add(self, name: str, layer: Any, arguments: Any, result: Any) -> None:
        for place, tensor in leaves(result):
            array = to_array(tensor)
            if array is not None and array.dtype.kind == "f" and not self._name_of(tensor, array):
                key = self._claim(_joined(name, place))
                self._found.inner[key] = array
                self._seen[id(tensor)] = (tensor, key)
        if "BatchNorm" in type(layer).__name__:
            around = (id(tensor) for _, tensor in leaves([arguments, result]))
            self._found.around_norms.update(self._seen[tensor][1] for tensor in around if tensor in self._seen)

    def finish(self, result: Any, named_by_layer: bool) -> Activations:
        found = self._found
        found.ordered = not isinstance(result, Mapping)
        for place, tensor in leaves(result):
            array = to_array(tensor)
            if array is None:
                raise TypeError(f"the {_joined('output', place)} is no tensor of numbers")
            layer = self._name_of(tensor, array)
            if layer:
                del found.inner[layer]
                self._taken.remove(layer)
            by_position = layer if layer and named_by_layer else _joined("output", place)
            found.outputs[self._claim(by_position if found.ordered else place)] = array
        if not found.outputs:
            raise TypeError("the model gives no output")
        return found


def _keras_class(value: object, name: str) -> Any:
    """Found among the value's own bases, so that Keras 2 and 3 both work and neither is imported."""
    bases = (base for base in type(value).__mro__ if base.__module__.startswith(_KERAS_PACKAGES))
    return next((base for base in bases if base.__name__ == name), None)


@contextmanager
def _watching_keras(model: Any, recorder: _Recorder) -> Iterator[None]:
    """Keras has no hooks, so the one method through which every layer is called is wrapped."""
    base = _keras_class(model, "Operation") or _keras_class(model, "Layer")
    plain_call, running = base.__call__, []

    def is_container(layer: Any) -> bool:
        """What happens inside one of Keras's own layers, such as each step of an LSTM, is of no use."""
        return is_keras_model(layer) or not type(layer).__module__.startswith(_KERAS_PACKAGES)

    def watched_call(layer: Any, *arguments: Any, **keywords: Any) -> Any:
        running.append(layer)
        try:
            result = plain_call(layer, *arguments, **keywords)
        finally:
            running.pop()
        if running and all(is_container(layer) for layer in running):
            recorder.add(layer.name, layer, arguments, result)
        return result

    base.__call__ = watched_call
    try:
        yield
    finally:
        base.__call__ = plain_call


@contextmanager
def _watching_torch(model: Any, recorder: _Recorder) -> Iterator[None]:
    with ExitStack() as undo:
        for name, module in model.named_modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            if name and not isinstance(module, sys.modules["torch"].jit.ScriptModule):  # which takes no hooks
                undo.callback(module.register_forward_hook(partial(recorder.add, name)).remove)
        yield


def _call_torch(model: Any, inputs: Any) -> Any:
    torch = sys.modules["torch"]
    device = next((parameter.device for parameter in model.parameters()), None)

    def own_copy(value: Any) -> Any:
        return torch.as_tensor(value, device=device).clone()

    if isinstance(inputs, Mapping):
        return model(**{key: own_copy(value) for key, value in inputs.items()})
    return model(*(own_copy(leaf) for _, leaf in leaves(inputs)))


def _without_gradients() -> Any:
    return sys.modules["torch"].no_grad() if sys.modules.get("torch") else ExitStack()


def _write(path: Path, arrays: Mapping[str, Any]) -> None:
    """Not with numpy.savez, which takes the names as keywords and so cannot write one called "file"."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with zipfile.ZipFile(draft, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
        draft.replace(path)
    finally:
        if draft.exists():
            draft.unlink()


if __name__ == "__main__":
    sys.exit(__doc__)
