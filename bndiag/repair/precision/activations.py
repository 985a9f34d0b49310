"""What the float32 model computes on the user's samples, inside its branches and loops too."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
import torch
from torch import Tensor

from bndiag.cases.batches import Batch, batches, start_model
from bndiag.errors import BndiagError, Unsupported
from bndiag.explain.rounding.moments import add_moments
from bndiag.formats.onnx.graphs import is_op, reads, subgraphs
from bndiag.graph.model import Model
from bndiag.measures.error_sums import peak
from bndiag.options.settings import Settings
from bndiag.rules.evidence import Moments
from bndiag.rules.stale_statistics import distance, distance_limit, spread
from bndiag.rules.untrained_statistics import is_untrained
from bndiag.runtimes.devices import CPU
from bndiag.runtimes.onnx.interpreter import Constants, Interpreter
from bndiag.runtimes.onnx.program import graph_steps
from bndiag.runtimes.onnxruntime.node import NodeRuntime
from bndiag.runtimes.program import Value

_FEWEST_VALUES = 16
"""Fewer values in a channel say too little of its spread."""


class ActivationRanges:
    """`shapes` and `peaks` are those of the float32 values that depend on the inputs.

    A branch that no sample takes has none, so nothing is known of its range.
    """

    def __init__(self, model: Model) -> None:
        source = model.source
        self.shapes: dict[str, torch.Size] = {}
        self.peaks: dict[str, float] = {}
        self._branching = {node.name: node for node in source.proto.graph.node if any(subgraphs(node))}
        self._on_data = _nodes_on_data(source.proto.graph, [spec.name for spec in model.inputs])
        self._ran: set[str] = set()
        self._interpreter = Interpreter(source, CPU, runtime=NodeRuntime(source, CPU), observe=self._observe)
        self._constants = Constants(replace(self._interpreter, observe=None))

    @property
    def nodes(self) -> set[str]:
        """The nodes that ran, and that compute on data or read its shape."""
        return self._ran & self._on_data

    def add(self, batch: Batch) -> None:
        self._ran.update(step.name for step in batch.program.steps)
        self._note(batch.actual, batch.actual)
        for node in (node for name, node in self._branching.items() if name in self._on_data):
            with suppress(Unsupported):  # It then stays in float32 from there on.
                operands = [
                    batch.actual[name] if name in batch.actual else self._constants[name] for name in reads(node)
                ]
                self._interpreter.node(node, [x.cpu() if isinstance(x, Tensor) else x for x in operands])

    def _observe(self, node: onnx.NodeProto, values: Mapping[str, Value]) -> None:
        self._ran.add(node.name)
        if node.name in self._on_data:
            self._note([*node.input, *node.output], values)

    def _note(self, names: Iterable[str], values: Mapping[str, Value]) -> None:
        for name in names:
            if isinstance(x := values.get(name), Tensor) and x.dtype == torch.float32:
                self.shapes.setdefault(name, x.shape)
                self.peaks[name] = max(self.peaks.get(name, 0.0), peak(x.nan_to_num(0, 0, 0)))


def _nodes_on_data(graph: onnx.GraphProto, data: Collection[str]) -> set[str]:
    """Finds the nodes that depend on the data, in subgraphs too. Arithmetic on shapes does not count."""
    steps = [step for step in graph_steps(graph, data) if not step.given or step.op in ("Shape", "Size")]
    found = {step.name for step in steps}
    values = {*data, *(name for step in steps if not step.given for name in step.outputs)}
    for node in (node for node in graph.node if node.name in found):
        for inner in subgraphs(node):
            counters = 2 if is_op(node, "Loop") else 0
            found |= _nodes_on_data(inner, values | {value.name for value in inner.input[counters:]})
    return found


def check_random_inputs_suit(model: Model, settings: Settings) -> None:
    """Refuses N(0,1) as the judge of a range, where the first batch norm's statistics show other inputs."""
    batch, seen = next(batches(start_model(model, None, replace(settings, precision=None))[0])), dict[str, Moments]()
    add_moments(seen, batch.program, batch.actual, batch.samples)
    layers = batch.program.layer_by_id
    for name in [name for name in seen if not is_untrained(layers[name]) and seen[name].count >= _FEWEST_VALUES][:1]:
        with np.errstate(all="ignore"):
            width, far = spread(layers[name], seen[name]), distance(layers[name], seen[name])
        if far > distance_limit(1) or width < 1 / distance_limit(1):
            raise BndiagError(
                f"{model.path}: N(0,1) is not its input, since there the input of {name} spreads {width:.2g} times as "
                f"widely as its statistics say, {far:.2g} deviations from their mean; fp16's range must be checked on "
                "real samples, so pass them with --input"
            )
