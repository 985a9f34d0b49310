"""Recording a real PyTorch forward pass as operations on values that never change.

The module runs as it always does, so in-place operators, custom autograd functions and
TorchScript all work. A tensor is known by the memory that it covers. Before an operator writes,
the values that live in that memory are copied away; a view that is read after a write gets a new
value, made by `overlay`.
"""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from bndiag.runtimes.pytorch.bounds import check_indices
from bndiag.runtimes.pytorch.compilation import eagerly
from bndiag.runtimes.pytorch.noise import NOISE, with_fixed_draws
from bndiag.runtimes.pytorch.operations import (
    RECURRENT,
    Operation,
    TensorName,
    by_name,
    is_fake_quantizer,
    only_first_result,
    tensors_in,
    with_tf32_operands,
)

_ESCAPES = ("numpy", "tolist", "__array__", "__dlpack__")


@dataclass(frozen=True)
class Footprint:
    """Where a tensor's elements lie. Two tensors with equal footprints hold the same values."""

    storage: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Footprint":
        if tensor.layout != torch.strided:  # a sparse tensor has no single storage, and no views
            return cls(id(tensor), tensor.dtype, 0, (), ())
        storage = tensor.untyped_storage().data_ptr()
        return cls(storage, tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    @property
    def end(self) -> int:
        return self.offset + 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    def positions(self, device: torch.device) -> Tensor:
        return torch.arange(self.end, device=device).as_strided(self.shape, self.strides, self.offset)


def overlay(old: Tensor, written: Tensor, old_region: Footprint, written_region: Footprint) -> Tensor:
    """`old` after `written` was stored in the memory that they share."""
    if not (old.numel() and written.numel()):
        return old
    sources = torch.full((max(old_region.end, written_region.end),), -1, device=old.device)
    sources[written_region.positions(old.device).flatten()] = torch.arange(written.numel(), device=old.device)
    picks = sources[old_region.positions(old.device)]
    return torch.where(picks >= 0, written.flatten()[picks.clamp(min=0)], old)


def restride(source: Tensor, region: Footprint, source_region: Footprint) -> Tensor:
    """`as_strided` for a source that may no longer be laid out as it was."""
    return overlay(source.new_zeros(region.shape), source, region, source_region)


class Recorder:
    """`values` holds every tensor as it was made.

    `variables` are the values that depend on the inputs, and `steps` the operations that give them. For each other
    value, `origins` holds the state-dict keys that it was computed from.
    """

    def __init__(self, state: Mapping[str, Tensor], simulate_tf32: bool) -> None:
        self.operations: list[Operation] = []
        self.steps: list[Operation] = []
        self.producers: dict[str, Operation] = {}
        self.values: dict[str, Tensor] = {}
        self.variables: set[str] = set()
        self.origins: dict[str, frozenset[str]] = {}
        self.escape: str | None = None
        self.draws_noise = False
        self._keys = {Footprint.of(tensor): key for key, tensor in state.items()}
        self._simulate_tf32 = simulate_tf32
        self._current: dict[Footprint, tuple[str, int]] = {}  # the value, and how many writes it has seen
        self._writes: dict[int, list[tuple[Footprint, str]]] = defaultdict(list)
        self._in_place: dict[int, list[str]] = defaultdict(list)
        self._alive: list[Tensor] = []  # so that no address is used twice
        self._blank: list[str] = []
        self._scopes = [""]
        self._paused = False

    @contextmanager
    def recording(self, module: torch.nn.Module, paths: Callable[[str], str]) -> Iterator[None]:
        """`paths` gives the name by which to know each submodule."""
        with ExitStack() as stack:
            for path, part in module.named_modules():
                if not isinstance(part, torch.jit.ScriptModule):  # these refuse hooks
                    enter = part.register_forward_pre_hook(lambda *_, path=path: self._scopes.append(paths(path)))
                    stack.callback(enter.remove)
                    stack.callback(part.register_forward_hook(self._leave_scope).remove)
            stack.enter_context(eagerly())  # or torch.compile would compile the recorder too
            with _Functions(self), _Operators(self):
                yield
        self._alive.clear()
        if any(self.values[name].any() for name in self._blank):
            self.escape = "a kernel outside PyTorch's dispatcher writes one of its tensors"

    def _leave_scope(self, *_: object) -> None:
        self._scopes.pop()

    def add_input(self, tensor: Tensor) -> str:
        name = self._define(tensor)
        self.variables.add(name)
        return name

    def name_of(self, tensor: Tensor) -> str:
        """The value that the tensor holds now."""
        region = Footprint.of(tensor)
        if region not in self._current:
            if self.escape and region not in self._keys:
                return self.add_input(tensor)  # it may be an activation that has come back
            name = self._define(tensor)
            self.origins[name] = frozenset([self._keys[region]] if region in self._keys else [])
            return name
        name, seen = self._current[region]
        for written_region, written in self._writes[region.storage][seen:]:
            regions = (region, written_region)
            value = overlay(self.values[name], self.values[written], *regions)
            operation = Operation(
                "overlay", overlay, (TensorName(name), TensorName(written), *regions), inputs=(name, written)
            )
            name = self._define(value, region)
            self._append(operation, [name])
        return name

    def _define(self, tensor: Tensor, region: Footprint | None = None) -> str:
        name, region = f"%{len(self.values)}", region or Footprint.of(tensor)
        self.values[name] = tensor.detach()  # its own shape, should an operator reshape the original in place
        self._alive.append(tensor)
        self._current[region] = (name, len(self._writes[region.storage]))
        self._in_place[region.storage].append(name)
        return name

    def _append(self, operation: Operation, outputs: Sequence[str]) -> None:
        operation = replace(operation, outputs=tuple(outputs), scope=self._scopes[-1], source=_calling_line())
        self.operations.append(operation)
        self.producers.update(dict.fromkeys(outputs, operation))
        if self.variables.isdisjoint(operation.inputs):
            origins = frozenset[str]().union(*(self.origins[name] for name in operation.inputs))
            self.origins.update(dict.fromkeys(outputs, origins))
        else:
            self.variables.update(outputs)
            self.steps.append(operation)

    def call(self, op: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs an operator for real, and records it."""
        if self._paused:
            return function(*args, **kwargs)
        self._paused = True
        try:
            return self._record(op, function, args, kwargs)
        finally:
            self._paused = False

    def _record(self, op: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        arguments, keywords = tree_map_only(Tensor, lambda x: TensorName(self.name_of(x)), (tuple(args), kwargs))
        inputs = tuple(dict.fromkeys(self.name_of(tensor) for tensor in tensors_in((args, kwargs))))
        tags, written = getattr(function, "tags", ()), _written(op, function, args, kwargs)
        operation = Operation(op, function, arguments, keywords, inputs, written=tuple(map(self.name_of, written)))
        stored = [] if torch.Tag.inplace_view in tags else written
        for tensor in stored:
            for name in self._in_place.pop(Footprint.of(tensor).storage, ()):
                self.values[name] = self.values[name].clone()
        source = Footprint.of(args[0]) if op.startswith("as_strided") else None

        check_indices(op, args)
        result = with_fixed_draws(op, function, with_tf32_operands(op, args) if self._simulate_tf32 else args, kwargs)
        self.draws_noise |= op in NOISE

        results = tensors_in(result)[: 1 if only_first_result(op) else None]
        results += [tensor for tensor in written if not any(tensor is other for other in results)]
        if op.startswith(("empty", "new_empty")):
            results[0].zero_()  # or its leftover bytes could read as NaN
        if any(y.is_quantized or y.layout != torch.strided for y in results) and self.variables & set(inputs):
            self.escape = "it has quantised or sparse activations"
        outputs = []
        for tensor in results:
            if any(tensor is other for other in stored):
                self._writes[Footprint.of(tensor).storage].append((Footprint.of(tensor), f"%{len(self.values)}"))
            outputs.append(self._define(tensor))
        random = torch.Tag.nondeterministic_seeded in tags and self.variables.isdisjoint(inputs)
        if random or op.endswith("_like") or op.startswith(("new_", "empty")):  # no input's values matter
            self.origins.update(dict.fromkeys(outputs, frozenset()))
            self._blank += outputs if "empty" in op else []
        elif source is not None and op in ("as_strided", "as_strided_"):
            self._append(Operation(op, restride, (arguments[0], Footprint.of(result), source), inputs=inputs), outputs)
        elif outputs:
            self._append(operation, outputs)
        return result

    def keys_read_by(self, *operations: Operation) -> list[str]:
        """The state-dict keys from which the constant operands of these operations were computed, in order."""
        names = (name for operation in operations for name in operation.inputs)
        return sorted(key for name in names for key in self.origins.get(name, ()))

    def note_escape(self, how: str, tensor: Tensor) -> None:
        name, _ = self._current.get(Footprint.of(tensor), ("", 0))
        if tensor.is_floating_point() and name in self.variables:
            self.escape = f"it takes an activation out of PyTorch with {how}()"


def _calling_line() -> str | None:
    """The innermost line of the module's own code. A module that is built of torch's alone has none."""
    for frame, line in traceback.walk_stack(None):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("torch", "bndiag"):
            return f"{PurePath(frame.f_code.co_filename).name}:{line}"
        if package == "bndiag" and frame.f_code.co_name == "__init__":  # The program has called the module from here.
            break
    return None


def _written(op: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that the operator changes, apart from running statistics and ranges."""
    if op in RECURRENT or "batch_norm" in op or is_fake_quantizer(op) or not hasattr(function, "_schema"):
        return []
    if not function._schema.is_mutable:
        return []
    named = by_name(function, args, kwargs)
    changed = [formal.name for formal in function._schema.arguments if formal.alias_info and formal.alias_info.is_write]
    return tensors_in([named.get(name) for name in changed])


class _Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.higher_order.cond:  # The branch that is taken is recorded, as that of an `if` is.
            predicate, if_true, if_false, operands = args
            branch = if_true if predicate else if_false
            with self:
                return branch(*operands)
        op = func._schema.name.removeprefix("aten::") if hasattr(func, "_schema") else func.name()
        return self._recorder.call(op, func, args, kwargs or {})


class _Functions(TorchFunctionMode):
    """Sees what the dispatcher cannot: recurrent layers as a whole, and values that leave PyTorch."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _ESCAPES:
            self._recorder.note_escape(name, args[0])
        if RECURRENT.get(name) is func:
            return self._recorder.call(name, func, args, kwargs or {})
        return func(*args, **(kwargs or {}))
