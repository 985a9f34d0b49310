"""A quantised model as a float one, in which each tensor's error can be put in or left out."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx
import torch
from torch import Tensor

from bndiag.explain.quantization.constants import Stored
from bndiag.explain.quantization.grids import Grid, in_torch
from bndiag.explain.quantization.quantized_model import QuantizedModel
from bndiag.formats.onnx.building import drop_unused
from bndiag.formats.onnx.quantized.inventory import Quantized
from bndiag.formats.onnx.quantized.restoring import Bias
from bndiag.graph.steps import Graph
from bndiag.measures.drift import activation_before, output_metrics
from bndiag.measures.metric import Metric
from bndiag.runtimes.devices import CPU, tf32
from bndiag.runtimes.onnx.interpreter import Constants, Interpreter
from bndiag.runtimes.onnx.program import graph_steps
from bndiag.runtimes.onnxruntime.node import NodeRuntime
from bndiag.runtimes.program import Value, cast_floats

_QUANTIZED_FLOOR = 0.01
"""This is a few levels of a quantised probability. With more, a detector that lost its high scores would pass."""

AtTensor = Callable[[Quantized, str, Tensor], Tensor]
"""Gets a tensor, the name of a dequantised value and its float values. It returns the values to go on with."""


@dataclass(frozen=True)
class LocalError:
    """A dequantised value minus the float one. `clipping` and `kernel` are parts of the `whole`, if it has any.

    The kernel's part is what rounding the float result cannot give, as when an integer kernel's sums overflow.
    """

    whole: Tensor
    clipping: Tensor | None = None
    kernel: Tensor | None = None


class Twin:
    """Computes the values `judged`, in float32: the errors of quantisation are far larger than float32's.

    `tensors` has the quantised tensor that is charged for the error in a value.
    """

    def __init__(self, quantized: QuantizedModel, judged: Collection[str], device: torch.device) -> None:
        self.quantized, self.judged, self._device = quantized, list(judged), device
        source, self.tensors = quantized.inventory.source, dict(quantized.inventory.by_value)
        self._interpreter = Interpreter(source, device, torch.float32, runtime=NodeRuntime(source, CPU))
        self._constants = Constants(self._interpreter)
        graph = onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in judged])
        nodes = list(map(self._as_float, source.proto.graph.node))
        self._weights = {
            _float_name(tensor): in_torch(quantized.floats.constants.get(tensor, found.values), device)
            for tensor, found in quantized.stored.items()
        }
        self._weight_errors: dict[str, LocalError] = {}
        graph.node.extend(self._corrected(weight, bias) for weight, bias in quantized.floats.biases.items())
        graph.node.extend(nodes)
        biases = {bias.node: bias for bias in quantized.floats.biases.values()}
        for node in (node for node in graph.node if node.name in biases):
            node.input[biases[node.name].place] = f"{node.name}:bias"
        drop_unused(graph)
        self._nodes = {node.name: node for node in graph.node}
        self.steps = graph_steps(graph, [*(spec.name for spec in quantized.model.inputs), *self._weights])
        self._producers = Graph(self.steps).producers
        self._last_use = {name: step.name for step in self.steps for name in step.inputs}
        self._grids: dict[Quantized, list[Grid]] = {}

    def _corrected(self, weight: Quantized, bias: Bias) -> onnx.NodeProto:
        """A node that gives the bias, and whose error is charged to the weight."""
        value, original = f"{bias.node}:bias", in_torch(bias.values, self._device)
        self.tensors[value], self._weights[f"{value}:float"] = weight, original
        self._weight_errors[value] = LocalError(self._constants[bias.name] - original)
        return onnx.helper.make_node("Identity", [f"{value}:float"], [value], value)

    def _as_float(self, node: onnx.NodeProto) -> onnx.NodeProto:
        tensor = self.tensors.get(node.output[0]) if node.output else None
        if tensor is None:
            return node
        source = _float_name(tensor) if tensor.is_constant else tensor.real
        return onnx.helper.make_node("Identity", [source], node.output, node.name)

    def run(self, inputs: Mapping[str, Tensor], at: AtTensor | None = None, whole: bool = False) -> dict[str, Value]:
        """Returns the judged values, or with `whole` all values. Raises `Unsupported`."""
        values = {name: cast_floats(tensor.to(self._device), torch.float32) for name, tensor in inputs.items()}
        values |= self._weights
        with tf32(False):
            for step in self.steps:
                operands = [values[name] if name in values else self._constants[name] for name in step.inputs]
                if tensor := self.tensors.get(step.outputs[0]):
                    x = operands[0]
                    x = x.clamp(*bounds) if (bounds := self.quantized.floats.bounds.get(tensor)) else x
                    values[step.outputs[0]] = at(tensor, step.outputs[0], x) if at else x
                else:
                    results = self._interpreter.node(self._nodes[step.name], operands)
                    values.update(zip(step.outputs, results, strict=False))
                for name in () if whole else step.inputs:
                    if self._last_use[name] == step.name and name not in self.judged:
                        values.pop(name, None)
        return values if whole else {name: values[name] for name in self.judged if name in values}

    def metrics(self, values: Mapping[str, Value]) -> dict[str, dict[str, Metric]]:
        """`values` is a `whole` run. Quantised probabilities are too coarse to be judged by their logits."""
        return {name: output_metrics(name, self._producers, values, _QUANTIZED_FLOOR) for name in self.judged}

    def activations(self) -> dict[str, str | None]:
        """For each judged value, "sigmoid" or "softmax" if it comes from one."""
        return {name: step.role if (step := activation_before(name, self._producers)) else None for name in self.judged}

    def logits(self) -> list[str]:
        """Returns the inputs of the Sigmoids and Softmaxes that give judged values."""
        steps = filter(None, (activation_before(name, self._producers) for name in self.judged))
        return [step.inputs[0] for step in steps if step.inputs[0] in self._producers]

    def gives_maps(self, values: Mapping[str, Value]) -> bool:
        """Whether each judged value is a Sigmoid at every position of an image."""
        return set(self.activations().values()) == {"sigmoid"} and all(
            values[name].ndim > 3 and min(values[name].shape[1:][-2:]) > 1 for name in self.judged
        )

    def local_error(self, tensor: Quantized, value: str, x: Tensor, seen: Mapping[str, Value]) -> LocalError:
        """Quantises the float values `x`. Levels that a real run has `seen` replace those that `x` rounds to."""
        if tensor.is_constant:
            if value not in self._weight_errors:
                self._weight_errors[value] = self._weight_error(tensor, value, x)
            return self._weight_errors[value]
        own, reading = self._grids_of(tensor, value, x, seen)
        unclipped = own.unclipped(x)
        levels, kernel = unclipped.clamp(*own.limits), None
        clipping = None if levels.equal(unclipped) else (levels - unclipped).mul_(own.step(x))
        if (real := seen.get(tensor.levels)) is not None and real.shape == x.shape:
            gaps = (real := real.to(x)) - levels
            is_off = gaps.abs() > 1  # one level is a tie that fell the other way
            levels, kernel = real, gaps * is_off * own.step(x) if is_off.any() else None
        return LocalError(reading.real(levels).sub_(x), clipping, kernel)

    def _weight_error(self, tensor: Quantized, value: str, x: Tensor) -> LocalError:
        node = next(dequantizer for dequantizer in tensor.dequantizers if dequantizer.output[0] == value)
        stored = Stored.of(tensor, node, self.quantized.inventory.scope)
        error = in_torch(stored.values, self._device) - x
        is_clipped = (error.abs() > in_torch(stored.steps, self._device)) & (tensor.kind == "weight")
        return LocalError(error, error * is_clipped if is_clipped.any() else None)

    def _grids_of(self, tensor: Quantized, value: str, x: Tensor, seen: Mapping[str, Value]) -> Sequence[Grid]:
        """Returns the quantiser's grid, and that of the dequantiser which gives this value."""
        assert tensor.quantizer is not None
        if tensor.is_dynamic:
            grid = Grid.dynamic(x)
            if all(name in seen for name in tensor.quantizer.output):
                scale, zero = (seen[name].to(x) for name in tensor.quantizer.output[1:])
                grid = Grid(scale, zero, grid.dtype)
            return grid, grid
        if tensor not in self._grids:
            self._grids[tensor] = self.quantized.grids(tensor, self._device)
        own, *readings = self._grids[tensor]
        return own, readings[[node.output[0] for node in tensor.dequantizers].index(value)]


def _float_name(tensor: Quantized) -> str:
    return f"{tensor.levels}:float"
