"""Finding a norm's numbers in steps that are no candidates.

An exporter can apply a norm in a form that is not recognised. InstanceNorm with running statistics becomes a batch norm
over samples times channels, with each vector repeated. Such a norm is neither folded nor lost.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from bndiag.formats.onnx.graphs import is_op, reads, subgraphs
from bndiag.formats.onnx.products import Arithmetic
from bndiag.graph.model import Layer, Model
from bndiag.numerics.formats import Array
from bndiag.rules.untrained_statistics import is_untrained

_SAME_VECTOR = 0.01
"""The relative difference that rounding to bf16, or another small epsilon, leaves."""
_VIEWS = ("Reshape", "Identity", "Cast", "Transpose", "Flatten", "Squeeze", "Unsqueeze")


class Traces:
    def __init__(self, model: Model, arithmetic: Arithmetic) -> None:
        self._model, self._nodes = model, arithmetic.graph.node

    @cached_property
    def _vectors(self) -> dict[str, list[Array]]:
        """The stored vectors that each step on the data reads, directly or through constant arithmetic."""
        stored = {name: array for name, array in self._model.weights() if array.size == max(array.shape)}
        origins: dict[str, set[str]] = defaultdict(set, {name: {name} for name in stored})
        data, found = {spec.name for spec in self._model.inputs}, {}
        for node in self._nodes:
            names = {name for value in reads(node) for name in origins[value]}
            names |= {attribute.t.name for attribute in node.attribute if attribute.HasField("t")}
            names |= {tensor.name for graph in subgraphs(node) for tensor in graph.initializer}
            if is_op(node, "Shape", "Size") or data.isdisjoint(reads(node)):
                origins.update(dict.fromkeys(node.output, names))
            else:
                data.update(node.output)
                found[node.name] = [stored[name].ravel().astype(float) for name in names & stored.keys()]
        return found

    def steps_with(self, layer: Layer) -> list[str]:
        """The steps that read this layer's variances or gains, perhaps repeated."""
        if is_untrained(layer):
            return []
        own = layer.parameters
        return [step for step in self._vectors if self._holds(step, own.variance) or self._holds(step, own.gain)]

    def has_all_parameters(self, step: str, layer: Layer) -> bool:
        own = layer.parameters
        vectors = (own.mean, own.variance, *(array for array in (own.scale, own.bias) if np.ptp(array)))
        return all(self._holds(step, vector) for vector in vectors)

    def _holds(self, step: str, vector: Array) -> bool:
        repeats = (array.reshape(-1, vector.size) for array in self._vectors[step] if array.size % vector.size == 0)
        return bool(np.ptp(vector)) and any(np.allclose(repeat, vector, _SAME_VECTOR, 0) for repeat in repeats)

    def next_steps(self, steps: Sequence[str]) -> set[str]:
        """The steps that read the result of the last of these `steps`, with nothing but views between."""
        values, found = set[str](), set[str]()
        for node in self._nodes:
            if node.name == steps[-1] or (is_op(node, *_VIEWS) and node.input[0] in values):
                values.update(node.output)
            elif values.intersection(reads(node)):
                found.add(node.name)
        return found
