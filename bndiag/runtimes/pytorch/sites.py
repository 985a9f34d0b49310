"""Finding the layers in a recorded PyTorch run, and what the run shows about each."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bndiag.errors import Unsupported
from bndiag.formats.pytorch.layers import parameter_keys
from bndiag.formats.pytorch.weights import Weights, to_array
from bndiag.graph.folds import filter_peaks
from bndiag.graph.model import Layer, Producer, batch_norms, neutral
from bndiag.graph.steps import Site
from bndiag.numerics.batch_norm import PARAMETER_NAMES
from bndiag.numerics.formats import Array, numpy_dtype
from bndiag.records import Mode
from bndiag.runtimes import batch_norm
from bndiag.runtimes.program import widen
from bndiag.runtimes.pytorch.norms import LayerCall, RecordedNormFinder, instance_view
from bndiag.runtimes.pytorch.operations import Operation, TensorName, batch_norm_arguments, is_batch_norm
from bndiag.runtimes.pytorch.recorder import Recorder
from bndiag.support.wording import UniqueNames

_SAME_FORMULA = 1e-9
"""Two orders of one formula agree this well in float64, even where they cancel."""


class SiteFinder:
    """`constant` gives the float64 value of anything that does not depend on the inputs.

    `peaks` keeps the filters' sizes by step, from one batch to the next.
    """

    def __init__(
        self,
        recorder: Recorder,
        weights: Weights,
        layers: Sequence[Layer],
        constant: Callable[[str], Tensor],
        peaks: dict[str, Array],
    ) -> None:
        self._recorder, self._weights, self._constant = recorder, weights, constant
        self._peaks = peaks
        self.layers = {layer.id: layer for layer in layers}
        self._keys = {
            layer.id: parameter_keys(weights, layer.id) or parameter_keys(weights, "") for layer in batch_norms(layers)
        }
        self._owners = {key: layer for layer, keys in self._keys.items() for key in keys.values()}
        self._operations, self._producers = recorder.steps, recorder.producers
        self._uses = Counter(name for operation in self._operations for name in operation.inputs)

    def sites(self, step_names: Mapping[str, str], outputs: Sequence[str]) -> list[Site]:
        """Updates `layers` too. `step_names` names each operation by its first output."""
        calls = list(self._kernel_calls())
        calls += self._frozen_calls(self._keys.keys() - {call.layer.id for call in calls})
        taken = {operation.outputs[0] for call in calls for operation in call.operations}
        for found in RecordedNormFinder(self._recorder, self._weights, self._constant).calls(self.layers, outputs):
            if taken.isdisjoint(operation.outputs[0] for operation in found.operations):
                calls.append(found)
        order = {name: index for index, name in enumerate(step_names)}
        sites = []
        for layer, operations, x, _, operands in sorted(calls, key=lambda call: order[call.operations[0].outputs[0]]):
            rank = self._recorder.values[x].ndim
            producer = self._producer(x, layer, step_names) if layer.norm.stores_statistics else None
            self.layers[layer.id] = replace(layer, rank=rank, producer=producer)
            steps = tuple(step_names[operation.outputs[0]] for operation in operations)
            sites.append(Site(layer.id, steps, x, operations[-1].outputs[0], operands))
        return sites

    def _origins(self, name: str) -> frozenset[str]:
        return self._recorder.origins.get(name, frozenset())

    def _kernel_calls(self) -> Iterator[LayerCall]:
        names, unique = dict[str, str](), UniqueNames(self.layers)
        for operation in self._operations:
            if not is_batch_norm(operation.op):
                continue
            arguments = batch_norm_arguments(operation)
            operands = {key: arguments[key].name if arguments[key] else "" for key in PARAMETER_NAMES}
            keys = sorted(self._origins(operands["variance"]) or self._origins(operands["scale"]))
            owner = next((self._owners[key] for key in keys if key in self._owners), operation.scope)
            if owner in self._keys:
                layer = self._as_called(self.layers[owner], operands)
            elif instance_view(arguments["x"].name, self._producers, self._recorder.values):
                continue
            else:
                identity = keys[0] if keys else "".join(operands.values()) or operation.outputs[0]
                if identity not in names:
                    names[identity] = unique.claim(keys[0] if keys else f"{operation.scope}:batch_norm".lstrip(":"))
                layer = self._functional(names[identity], arguments)
            mode: Mode = "inference"
            if arguments["training"] or operands["mean"] in self._recorder.variables:
                mode = "training" if "mean" not in layer.missing else "batch"
            layer = replace(layer, epsilon=arguments["epsilon"], epsilon_source="model", mode=mode, frozen=False)
            if arguments["training"]:
                operands |= {"mean": "", "variance": ""}
            yield LayerCall(layer, [operation], arguments["x"].name, operands=tuple(operands.values()))

    def _as_called(self, layer: Layer, operands: Mapping[str, str]) -> Layer:
        """With the scale and bias that the module computes from its weights, as a pruned one does."""
        computed: dict[str, Any] = {
            key: to_array(self._constant(name).flatten()).astype(layer.variance.dtype)
            for key, name in operands.items()
            if key in ("scale", "bias") and name in self._producers and name not in self._recorder.variables
        }
        computed = {key: vector for key, vector in computed.items() if vector.size == layer.channel_count}
        return replace(layer, **computed, missing=tuple(key for key in layer.missing if key not in computed))

    def _functional(self, name: str, arguments: Mapping[str, Any]) -> Layer:
        """A layer for a call of a batch norm whose tensors belong to no known module."""
        size = self._recorder.values[arguments["x"].name].shape[1]
        dtype = self._weights.stored_format.dtype
        vectors: dict[str, Any] = {key: neutral(key, size, numpy_dtype(dtype)) for key in PARAMETER_NAMES}
        missing = []
        for key in PARAMETER_NAMES:
            argument: TensorName | None = arguments[key]
            if argument is not None and argument.name not in self._recorder.variables:
                vectors[key] = to_array(self._constant(argument.name).flatten().to(getattr(torch, dtype)))
            elif argument is not None or key in ("mean", "variance"):
                missing.append(key)
        return Layer(id=name, name=name, kind="batch_norm", epsilon=0.0, missing=tuple(missing), **vectors)

    def _frozen_calls(self, candidates: set[str]) -> Iterator[LayerCall]:
        """Chains of arithmetic on a layer's parameters that amount to the batch-norm formula."""
        chains: dict[str, list[list[Operation]]] = {layer: [] for layer in candidates}
        for operation in self._operations:
            used = {self._owners.get(key) for key in self._recorder.keys_read_by(operation)}
            for own in (chains[layer] for layer in candidates if layer in used):
                if own and own[-1][-1].outputs[0] in operation.inputs and not self._repeats(own[-1], operation):
                    own[-1].append(operation)
                else:
                    own.append([operation])
        for layer_id, own in chains.items():
            layer = replace(self.layers[layer_id], mode="inference", frozen=True)
            if own and (epsilon := self._added_epsilon(layer_id)) is not None:
                layer = replace(layer, epsilon=epsilon, epsilon_source="model")
            for chain in own:
                x = next(name for name in chain[0].inputs if name in self._recorder.variables)
                if self._is_batch_norm(layer, chain, x):
                    yield LayerCall(layer, chain, x)

    def _repeats(self, chain: list[Operation], operation: Operation) -> bool:
        """Whether the operation starts the same layer again, right after its last call."""
        first, this = ([self._origins(name) for name in call.inputs] for call in (chain[0], operation))
        return chain[0].op == operation.op and first == this

    def _added_epsilon(self, layer: str) -> float | None:
        variance = frozenset([self._keys[layer].get("variance")])
        for call in self._recorder.operations:
            if call.op == "add" and isinstance(call.args[1], int | float) and self._origins(call.inputs[0]) == variance:
                return float(call.args[1])
        return None

    def _is_batch_norm(self, layer: Layer, chain: list[Operation], x: str) -> bool:
        data = widen(self._recorder.values[x])
        if data.ndim < 2 or data.shape[1] != layer.channel_count:
            return False
        values = {x: data}
        try:
            for operation in chain:
                if not (set(operation.inputs) & self._recorder.variables) <= values.keys():
                    return False
                inputs = [values[name] if name in values else self._constant(name) for name in operation.inputs]
                values.update(zip(operation.outputs, operation.exact(inputs), strict=False))
        except Unsupported:
            return False
        scale, bias, mean, variance = (tensor.to(data) for tensor in batch_norm.vectors_of(layer.parameters))
        expected = batch_norm.centred(data, scale, bias, mean, variance, layer.epsilon)
        result = values[chain[-1].outputs[0]]
        if result.shape != expected.shape:
            return False
        judged = expected.isfinite() & result.isfinite()
        return bool((result - expected)[judged].norm() <= _SAME_FORMULA * expected[judged].norm())

    def _producer(self, x: str, layer: Layer, step_names: Mapping[str, str]) -> Producer | None:
        operation = self._producers.get(x)
        if operation is None or self._uses[x] > 1 or operation.op not in ("convolution", "_convolution", "addmm", "mm"):
            return None
        named = operation.named
        weight = named["weight" if "weight" in named else "mat2"].name
        if weight in self._recorder.variables or x not in step_names:
            return None
        if (peaks := self._peaks.get(step_names[x])) is None:
            array: Array = to_array(self._constant(weight))
            peaks = filter_peaks(array, transposed=named.get("transposed", True), groups=named.get("groups", 1))
            self._peaks[step_names[x]] = peaks
        return Producer(step_names[x], peaks) if peaks.size == layer.channel_count else None
