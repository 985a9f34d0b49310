"""Finding, in a recorded PyTorch run, the norms that take their statistics from their input."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from bndiag.formats.pytorch.weights import Weights, to_array
from bndiag.graph.model import Layer, layer_without_statistics
from bndiag.graph.patterns import ArithmeticStep, written_norms
from bndiag.layers.group_norm import GroupNorm
from bndiag.layers.layer_norm import RMS_EPSILON, LayerNorm
from bndiag.layers.norm import Norm
from bndiag.numerics.batch_norm import MEAN_SQUARE
from bndiag.numerics.formats import Array, numpy_dtype
from bndiag.runtimes.pytorch.operations import NORM_KERNELS, Operation, TensorName, is_batch_norm
from bndiag.runtimes.pytorch.recorder import Recorder
from bndiag.support.wording import UniqueNames

_ELEMENTWISE = {
    **{op: op.capitalize() for op in ("add", "sub", "mul", "div", "pow", "sqrt", "rsqrt", "reciprocal")},
    **{op: op.capitalize() for op in ("neg", "abs", "relu")},
    **dict.fromkeys(("clamp", "clamp_min", "maximum"), "Max"),
}
_SAME = ("_to_copy", "clone", "alias", "detach")


class LayerCall(NamedTuple):
    """A layer as it ran. `operands` are as in `Site`, and `owner` is the state-dict key of its scale or bias."""

    layer: Layer
    operations: Sequence[Operation]
    input: str
    owner: str = ""
    operands: tuple[str, ...] = ()


class RecordedNormFinder:
    """`constant` gives the float64 value of anything that does not depend on the inputs."""

    def __init__(self, recorder: Recorder, weights: Weights, constant: Callable[[str], Tensor]) -> None:
        self._recorder, self._weights, self._constant = recorder, weights, constant
        self._dtype = numpy_dtype(weights.stored_format.dtype)
        self._operations = recorder.steps
        self._producers = {name: operation for operation in recorder.steps for name in operation.outputs}
        self._readers: dict[str, list[Operation]] = defaultdict(list)
        for operation in self._operations:
            for name in operation.inputs:
                self._readers[name].append(operation)

    def calls(self, known: Mapping[str, Layer], outputs: Sequence[str]) -> Iterator[LayerCall]:
        """Each layer is named after its module. Calls with the same module and numbers are one layer."""
        unique = UniqueNames(layer.id for layer in known.values() if layer.norm.stores_statistics)
        names: dict[tuple[object, ...], str] = {}
        parents = {path.rpartition(".")[0] for path in self._weights.modules if path}
        for found in (*filter(None, map(self._of_kernel, self._operations)), *self._written_out(outputs)):
            layer, scopes = found.layer, {operation.scope for operation in found.operations}
            scope, module = found.operations[-1].scope, found.owner.rpartition(".")[0]
            if len(scopes) == 1 and (scope in known or (scope and scope not in parents)):
                name = scope
            elif module in known or (found.owner.endswith(".weight") and not scope):
                name = module
            else:
                name = f"{scope}:{layer.norm.kind}".lstrip(":")
            is_shared = found.owner or name == scope
            identity = name, found.owner, layer.norm, layer.epsilon, None if is_shared else found.input
            names[identity] = names.get(identity) or unique.claim(name)
            classes = self._weights.modules[name].classes if name in self._weights.modules else ()
            form = classes[0] if classes else layer.kind
            layer = replace(layer, epsilon_name=known[name].epsilon_name) if name in known else layer
            yield found._replace(layer=replace(layer, id=names[identity], name=names[identity], kind=form))

    def _vector(self, argument: TensorName | None) -> Array | None:
        return None if argument is None else to_array(self._constant(argument.name)).astype(self._dtype)

    def _owner(self, operations: Sequence[Operation]) -> str:
        return max(self._recorder.keys_read_by(*operations), default="")

    def _of_kernel(self, operation: Operation) -> LayerCall | None:
        if operation.op not in NORM_KERNELS and not is_batch_norm(operation.op):
            return None
        named, operations = operation.named, [operation]
        x, vectors = named["input"].name, [named.get("weight"), named.get("bias")]
        if any(vector and vector.name in self._recorder.variables for vector in vectors):
            return None
        scale, bias = map(self._vector, vectors)
        norm: Norm
        if "group" in named:
            norm = GroupNorm(named["group"])
        elif "normalized_shape" in named:
            norm = LayerNorm((-len(named["normalized_shape"]),), onward=True)
            norm = replace(norm, formula=MEAN_SQUARE) if "rms" in operation.op else norm
        elif named.get("training") and (view := instance_view(x, self._producers, self._recorder.values)):
            norm, x = GroupNorm(), view.inputs[0]
            operations = [view, operation, *self._readers[operation.outputs[0]][:1]]
            channels = self._recorder.values[x].shape[1]
            scale, bias = (None if array is None else array[:channels] for array in (scale, bias))
        else:
            return None
        epsilon = named.get("eps", named.get("epsilon"))
        epsilon = RMS_EPSILON if epsilon is None else epsilon
        layer = layer_without_statistics("", operation.op, norm, epsilon, scale, bias)
        return LayerCall(layer, operations, x, self._owner(operations))

    def _written_out(self, outputs: Sequence[str]) -> Iterator[LayerCall]:
        steps, read = list[ArithmeticStep](), set(outputs)
        for operation in self._operations:
            steps += (found := list(self._arithmetic(operation)))
            read.update(() if found else operation.inputs)

        def count_of(name: str, axes: tuple[int, ...]) -> int:
            return math.prod(self._recorder.values[name].shape[axis] for axis in axes)

        for norm in written_norms(steps, read, count_of):
            operations = [self._producers[name] for name in dict.fromkeys(norm.steps)]
            scale, bias = (norm.reads.get(role) for role in ("scale", "bias"))
            vectors = (reads[0].values.astype(self._dtype) if reads else None for reads in (scale, bias))
            layer = layer_without_statistics("", "written out", norm.norm, norm.epsilon, *vectors)
            layer = replace(layer, frozen=True, one_pass=norm.one_pass)
            yield LayerCall(layer, operations, norm.input, self._owner(operations))

    def _arithmetic(self, operation: Operation) -> Iterator[ArithmeticStep]:
        """Each step is named by the operation's first output."""
        op, output = operation.op.rstrip("_"), operation.outputs[0]
        if op not in (*_SAME, *_ELEMENTWISE, "mean", "sum", "var", "std", "var_mean", "std_mean"):
            return
        named: dict[str, Any] = operation.named
        if not self._recorder.values[output].is_floating_point():
            return
        if op in _SAME:
            yield ArithmeticStep(output, "Same", operation.inputs[:1], output)
        elif op in _ELEMENTWISE:
            given = [argument for argument in operation.args if argument is not None]
            is_plain = named.get("alpha", 1) == 1 and not named.get("rounding_mode") and named.get("max") is None
            if is_plain and len(given) <= 2:
                yield ArithmeticStep(output, _ELEMENTWISE[op], list(map(self._operand, given)), output)
        elif named.get("keepdim") and named.get("dim"):
            yield from self._reduction(op, operation)

    def _reduction(self, op: str, operation: Operation) -> Iterator[ArithmeticStep]:
        x, output, named = operation.inputs[0], operation.outputs[0], operation.named
        rank = self._recorder.values[x].ndim
        axes = tuple(sorted(axis % rank - rank for axis in named["dim"]))
        if -rank in axes:  # over the batch
            return
        step = ArithmeticStep(output, {"mean": "ReduceMean", "sum": "ReduceSum"}.get(op, "Variance"), [x], output, axes)
        correction = named.get("correction", named.get("unbiased"))
        step = replace(step, unbiased=correction is None or bool(correction))
        if op.startswith("std"):
            yield replace(step, output=f"{output}:variance")
            yield ArithmeticStep(output, "Sqrt", [f"{output}:variance"], output)
        else:
            yield step
        if op.endswith("_mean"):
            yield replace(step, op="ReduceMean", output=operation.outputs[1])

    def _operand(self, argument: TensorName | float) -> str | Array:
        if not isinstance(argument, TensorName):
            return np.array(argument, np.float64)
        is_variable = argument.name in self._recorder.variables
        return argument.name if is_variable else to_array(self._constant(argument.name))


def instance_view(x: str, producers: Mapping[str, Operation], values: Mapping[str, Tensor]) -> Operation | None:
    """InstanceNorm calls the batch-norm kernel on its input viewed as one sample. This is that view."""
    view = producers.get(x)
    if view is None or view.op != "view":
        return None
    before, after = (values[name].shape for name in (view.inputs[0], x))
    return view if len(before) > 2 and after == (1, before[0] * before[1], *before[2:]) else None
