"""PyTorch modules as programs, made by recording one forward pass.

Their exact run is the one in float, so a quantiser's rounding is its own error, and a weight's that of its step.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bndiag.errors import CannotRun, Unsupported
from bndiag.formats.pytorch.weights import from_module, plain_key
from bndiag.graph.model import Model, batch_norms
from bndiag.graph.nodes import Chain, Node
from bndiag.graph.steps import Provenance, Reads, Step
from bndiag.numerics.formats import Array
from bndiag.records import Skipped
from bndiag.runtimes.devices import in_channels_last, torch_dtype
from bndiag.runtimes.program import Program, Runner, Target, Value, arrays_of, cast_floats, widen
from bndiag.runtimes.pytorch.bounds import CheckedIndices
from bndiag.runtimes.pytorch.compilation import (
    compile_alike,
    eagerly,
    has_compiled_parts,
    has_compiler,
    without_falling_back,
)
from bndiag.runtimes.pytorch.module_calls import Call, forward_pass, output_leaves, private_copy
from bndiag.runtimes.pytorch.nodes import described, translated
from bndiag.runtimes.pytorch.noise import FixedDraws
from bndiag.runtimes.pytorch.operations import Operation, TensorName, is_fake_quantizer, role_of
from bndiag.runtimes.pytorch.recorder import Recorder
from bndiag.runtimes.pytorch.sites import SiteFinder
from bndiag.support.imports import importable
from bndiag.support.wording import UniqueNames, count


class TorchRunner(Runner):
    """Holds a private copy of the module on the device and in the precision."""

    def __init__(self, model: Model, target: Target, seed: int) -> None:
        self.model, self.target, self.seed = model, target, seed
        self.floats = torch_dtype(target.precision) if target.converted else None
        self.weights = from_module(model.source)
        with forward_pass(target, seed):
            self.module = private_copy(model.source).to(target.device, self.floats)
            compile_alike(model.source, self.module)
            # Only its nested path zeroes padded positions, and neither a recording nor an export takes that path.
            for part in (part for part in self.module.modules() if isinstance(part, torch.nn.TransformerEncoder)):
                part.use_nested_tensor = False
            if target.channels_last:
                for tensor in (*self.module.parameters(), *self.module.buffers()):
                    tensor.data = in_channels_last(tensor.data)
        self._packages = {type(module).__module__.partition(".")[0] for module in self.module.modules()}
        self._wide: dict[str, Tensor] = {}
        self.peaks: dict[str, Array] = {}

    def stored(self, key: str) -> Tensor:
        """A tensor of the user's module, in float64."""
        if key not in self._wide:
            self._wide[key] = widen(self.weights.tensors[key].detach().to(self.target.device, copy=True))
        return self._wide[key]

    def converted(self, tensor: Tensor) -> Tensor:
        """A copy of an input for the module, which may write to it."""
        copy = cast_floats(tensor.detach().to(self.target.device, copy=True), self.floats)
        return in_channels_last(copy) if self.target.channels_last else copy

    def bind(self, batch: Call | Mapping[str, Array]) -> Program:
        call = batch if isinstance(batch, Call) else Call.of_arrays(self.model, batch)
        if notes := _freeze_observers(self.module, lambda: self.call(call)):
            self.target = replace(self.target, assumptions=(*self.target.assumptions, *notes))
        had_compiler = has_compiler()
        try:
            return TorchProgram(self, call)
        except CannotRun:
            if had_compiler or not has_compiler():
                raise
        return TorchProgram(self, call)  # `torch.cond` has loaded the compiler, which can only now be told to rest.

    def outputs_for(self, batch: Call | Mapping[str, Array]) -> dict[str, Array]:
        call = batch if isinstance(batch, Call) else Call.of_arrays(self.model, batch)
        result = None
        if self.target.device.type == "cuda":  # Derived inputs may be longer than a table of positions.
            with eagerly(), CheckedIndices():
                result = self.call(call)
        tensors = output_leaves(self.call(call) if result is None or has_compiled_parts(self.module) else result)[0]
        return arrays_of({name: name for name in tensors}, [tensors])

    @contextmanager
    def running_module(self) -> Iterator[None]:
        """A module from the current folder may import more from there as it runs."""
        with forward_pass(self.target, self.seed), ExitStack() as stack:
            for package in self._packages:
                stack.enter_context(importable(package))
            yield

    def call(self, call: Call) -> Any:
        """Calls the module as the user would, without recording it."""
        with self.running_module(), without_falling_back():
            given = call.map(self.converted)
            return self.module(*given.args, **given.kwargs)


class TorchProgram(Program):
    outputs_by_position = False  # a place is part of an output's name

    def __init__(self, runner: TorchRunner, call: Call) -> None:
        self._runner, self.call, self.has_spare_outputs = runner, call, runner.model.is_pretrained
        self._recorder = recorder = Recorder(from_module(runner.module).tensors, runner.target.simulated)
        self.inputs = inputs = {}
        self.input_names = input_names = {}
        self.in_runtime: set[str] = set()
        names = iter(call.tensor_names(runner.model))

        def enter(tensor: Tensor) -> Tensor:
            given = runner.converted(tensor)
            inputs[value := recorder.add_input(given)] = tensor.detach().to(runner.target.device)
            if name := next(names):
                input_names[value] = str(name)
            return given

        with runner.running_module():
            given = call.map(enter)
            with recorder.recording(runner.module, lambda path: plain_key(f"{path}.")[:-1]):
                result = runner.module(*given.args, **given.kwargs)
            tensors, self.unreadable = output_leaves(result)
            self.outputs = {name: recorder.name_of(tensor) for name, tensor in tensors.items()}

        self._constants: dict[str, Tensor] = {}
        self._operations = self._name_operations()
        self.steps = [
            Step(name, made.op, made.inputs, made.outputs, role_of(made.op)) for name, made in self._operations.items()
        ]
        rounded = _fake_quantized_values(recorder)
        self.fake_quantized = {step.name for step in self.steps if step.outputs[0] in rounded}
        finder = SiteFinder(recorder, runner.weights, runner.model.layers, self.constant, runner.peaks)
        self.sites = finder.sites({step.outputs[0]: step.name for step in self.steps}, list(self.outputs.values()))
        self.layers = tuple(finder.layers.values())
        self.draws_noise = recorder.draws_noise
        self.opaque = recorder.escape or self._why_not_repeatable()

    def _name_operations(self) -> dict[str, Operation]:
        """A step is named after the module that ran it: "conv1" for a leaf module, and else as in "block:add"."""
        modules, unique, named = self._runner.weights.modules, UniqueNames(), {}
        layers = {layer.id for layer in batch_norms(self._runner.model.layers)}
        parents = {path.rpartition(".")[0] for path in modules if path}
        for operation in self._recorder.steps:
            scope = self._scope_of(operation)
            role = role_of(operation.op)  # a layer's name is for its batch norm alone
            alone = role == "batch norm" if scope in layers else scope and scope not in parents and role != "view"
            alone = alone or (is_fake_quantizer(operation.op) and f"{scope}.activation_post_process" in modules)
            named[unique.claim(scope if alone else f"{scope}:{operation.op}".lstrip(":"))] = operation
        return named

    def _scope_of(self, operation: Operation) -> str:
        """TorchScript has no scopes, so its weights tell."""
        keys = self._recorder.keys_read_by(operation)
        return operation.scope or (keys[0].rpartition(".")[0] if keys else "")

    def _why_not_repeatable(self) -> str | None:
        """Checks that the recorded operations alone reproduce the outputs."""
        recorded = self._recorder.values
        floats = [name for name in self.outputs.values() if recorded[name].is_floating_point()]
        if self._recorder.variables.isdisjoint(self.outputs.values()):
            return "it returns no tensor that PyTorch computed from its inputs"
        try:
            repeated = self._replay({})
        except CannotRun as error:
            return f"its recording cannot be repeated ({error})"
        for name in floats:
            first, second = (widen(run[name]).nan_to_num(0, 0, 0) for run in (recorded, repeated))
            limit = 64 * torch.finfo(recorded[name].dtype).eps * first.norm()
            if first.shape != second.shape or (first - second).norm() > limit:
                return "its recording gives other outputs when repeated; if it uses dropout, call eval()"
        return None

    def _replay(self, replace: Mapping[str, Tensor]) -> dict[str, Value]:
        values = dict(self._recorder.values)
        values |= {name: self._runner.converted(x) for name, x in replace.items() if name in self.inputs}
        with forward_pass(self._runner.target, self._runner.seed + 1):
            for operation in self._operations.values():
                results = operation.replay(
                    [values[name] for name in operation.inputs], simulate_tf32=self._runner.target.simulated
                )
                values.update(zip(operation.outputs, results, strict=True))
                values.update({name: replace[name] for name in operation.outputs if name in replace})
        return values

    def run(self, keep: Collection[str] | None = None, replace: Mapping[str, Tensor] | None = None) -> dict[str, Value]:
        values = self._replay(replace) if replace else self._recorder.values
        return {name: values[name] for name in self._recorder.variables}

    def deployed(self, keep: Collection[str]) -> dict[str, Value]:
        is_compiled = has_compiled_parts(self._runner.module)
        if self._runner.target.simulated:  # Only the recorder rounds to TF32.
            if is_compiled:
                raise CannotRun("TF32 can be simulated only eagerly, so the compiled module needs a GPU for it")
            return {}
        first = self._plain_run()
        if not _identical(first, self._recorder.values) and self._changes_by_itself(first):
            reason = "the module's outputs change from call to call"
            if is_compiled:
                raise CannotRun(f"{reason}, so its compiled run has nothing to be held against")
            self.skipped = (Skipped("the drift of a plain run", reason, "deployed"),)
            return {}
        return first

    def _changes_by_itself(self, first: Mapping[str, Tensor]) -> bool:
        """A module with state changes from call to call. If only its compiled code does, it is still judged."""
        if _identical(first, self._plain_run()):
            return False
        with eagerly():
            return not _identical(self._plain_run(), self._recorder.values)

    def _plain_run(self) -> dict[str, Any]:
        with FixedDraws() if self.draws_noise else nullcontext():
            result = self._runner.call(self.call)
        return {self.outputs[name]: tensor for name, tensor in output_leaves(result)[0].items() if name in self.outputs}

    def constant(self, name: str) -> Value:
        if name not in self._constants:
            origins, operation = self._recorder.origins[name], self._recorder.producers.get(name)
            if not origins:
                self._constants[name] = widen(self._recorder.values[name])
            elif operation is None:
                self._constants[name] = self._runner.stored(*origins)
            else:
                results = operation.exact([self.constant(read) for read in operation.inputs])
                self._constants.update(zip(operation.outputs, results, strict=True))
        return self._constants[name]

    def forget_run(self) -> None:
        values = self._recorder.values
        values.update({name: values[name].to("meta") for name in self._recorder.variables})

    def node(self, step: Step) -> Node | None:
        return described(self._operations[step.name], self._recorder.values)

    def chain(self, step: Step) -> Chain:
        return translated(self._operations[step.name], self._recorder.values)

    def provenance(self, step: Step) -> Provenance:
        operation = self._operations[step.name]
        named = operation.named if hasattr(operation.function, "_schema") else {}
        settings = {key: Reads(x.name) if isinstance(x, TensorName) else x for key, x in named.items()}
        settings |= {"linear_before_reset": 1} if operation.op == "gru" else {}  # ONNX's name for what it always does
        return Provenance(self._scope_of(operation) or None, operation.source, settings)

    def stored_as(self, constant: str) -> str | None:
        keys, stored = list(self._recorder.origins.get(constant, ())), self._runner.weights.tensors
        is_whole = len(keys) == 1 and stored[keys[0]].numel() == self._recorder.values[constant].numel()
        return keys[0] if is_whole else None

    def exact(self, step: Step, inputs: Sequence[Value]) -> Sequence[Value]:
        operation = self._operations[step.name]
        try:
            return operation.exact(inputs)
        except Unsupported:
            dtypes = [self._recorder.values[name].dtype for name in operation.inputs]
            with suppress(CannotRun), forward_pass(self._runner.target, self._runner.seed):
                results = operation.replay([x.to(dtype) for x, dtype in zip(inputs, dtypes, strict=True)])
                self.in_runtime.add(step.name)
                return [widen(result) for result in results]
            raise


def _identical(some: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> bool:
    return all(torch.equal(value.nan_to_num(), others[name].nan_to_num()) for name, value in some.items())


def _freeze_observers(module: torch.nn.Module, run: Callable[[], object]) -> tuple[str, ...]:
    """Each call would move the quantisers' ranges, so they are frozen, as in a conversion. Returns the assumptions.

    Observers that have seen no data see one `run` first.
    """
    observing: list[Any] = [quantizer for quantizer in module.modules() if _is_observing(quantizer)]
    if not observing:
        return ()
    blank = sum(_has_seen_nothing(quantizer.activation_post_process) for quantizer in observing)
    if blank:
        run()
    for quantizer in observing:
        _switch(quantizer).zero_()
    if blank:
        return (f"{count(blank, 'fake quantiser')} had seen no data, so the first batch has set the ranges",)
    return (f"the ranges of {count(len(observing), 'fake quantiser')} are frozen as they stand",)


def _switch(module: torch.nn.Module) -> Any:
    """The flag that turns a quantiser's observer on. A learnable quantiser has the usual flag too, but ignores it."""
    return getattr(module, "static_enabled", getattr(module, "observer_enabled", None))


def _is_observing(module: torch.nn.Module) -> bool:
    switch = _switch(module)
    return isinstance(switch, Tensor) and bool(switch.any()) and hasattr(module, "activation_post_process")


def _has_seen_nothing(observer: torch.nn.Module) -> bool:
    least = getattr(observer, "min_val", None)
    return isinstance(least, Tensor) and not bool(least.isfinite().any())


def _fake_quantized_values(recorder: Recorder) -> set[str]:
    """The first output of each operation whose own error holds a quantiser's. One that is switched off has none."""
    values, weights, found = recorder.values, set[str](), set[str]()
    for operation in recorder.operations:
        result = operation.outputs[0]
        rounds = is_fake_quantizer(operation.op) and not torch.equal(values[result], values[operation.inputs[0]])
        if rounds or not weights.isdisjoint(operation.inputs):
            (found if result in recorder.variables else weights).add(result)
    return found
