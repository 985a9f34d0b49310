"""Changing an ONNX file."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bndiag.errors import Unsupported
from bndiag.formats.onnx import rewriting
from bndiag.formats.onnx.building import Builder
from bndiag.formats.onnx.constants import Scope
from bndiag.formats.onnx.external_data import save
from bndiag.formats.onnx.file import OnnxSource, inline_functions
from bndiag.formats.onnx.graphs import all_graphs, all_nodes, attributes, is_op
from bndiag.formats.onnx.norms import NORM_OPERATORS
from bndiag.formats.onnx.pieces import Splice, apply_splices
from bndiag.formats.onnx.products import Arithmetic, refolded
from bndiag.graph.model import Layer, Model
from bndiag.graph.nodes import Rewrite, by_step
from bndiag.numerics.batch_norm import PARAMETER_NAMES
from bndiag.numerics.formats import Array


class OnnxEditor:
    """Edits the file as it was saved, not the loader's tidied graph. Their nodes are paired by their outputs."""

    def __init__(self, model: Model) -> None:
        self._model, self._source = model, cast(OnnxSource, model.source)
        self._refolded: set[str] = set()
        self._operands: dict[tuple[str, int], Array] = {}
        proto = onnx.load(model.path, format="protobuf", load_external_data=False)
        roots = ("Sqrt", "Pow") if any(layer.slots for layer in model.layers) else ()
        inner = (node for function in proto.functions for node in function.node)
        in_functions = any(is_op(node, "BatchNormalization", *NORM_OPERATORS, *roots) for node in inner)
        proto = inline_functions(proto) if in_functions else proto
        self._builder, self._graphs = Builder(replace(self._source, proto=proto)), list(all_graphs(proto.graph))
        saved: dict[str, list[tuple[onnx.GraphProto, onnx.NodeProto]]] = {}
        for graph in self._graphs:
            for node in graph.node:
                saved.setdefault(node.output[0] if node.output else "", []).append((graph, node))
        self._nodes: dict[str, onnx.NodeProto] = {}
        self._graph_of: dict[str, onnx.GraphProto] = {}
        for node in all_nodes(self._source.proto.graph):
            if node.output and saved.get(node.output[0]):
                self._graph_of[node.name], self._nodes[node.name] = saved[node.output[0]].pop(0)
        nodes = all_nodes(proto.graph)
        self._uses = Counter(name for node in nodes for name in node.input)
        self._uses.update(value.name for graph in self._graphs for value in graph.output)
        self._node_names = Counter(node.name for node in nodes)
        self._rewrites: list[Rewrite] = []
        self._splices: list[Splice] = []
        self._used_before = rewriting.used_values(proto.graph)

    def set_operand(self, step: str, place: int, values: Array) -> None:
        """A stored tensor is overwritten if this step alone reads it. Otherwise the step gets a copy of its own."""
        node = self._nodes[step]
        name = node.input[place] if place < len(node.input) else ""
        self._operands[node.output[0], place] = values
        stored = [tensor for graph in self._graphs for tensor in graph.initializer if tensor.name == name]
        constants = (other for graph in self._graphs for other in graph.node if is_op(other, "Constant"))
        stored += [a.t for other in constants if other.output[0] == name for a in other.attribute if a.HasField("t")]
        fits = bool(stored) and math.prod(stored[0].dims) == values.size
        if fits:
            values = values.reshape(tuple(stored[0].dims))
        if fits and len(stored) == 1 and self._uses[name] == 1:
            replacement = numpy_helper.from_array(values, stored[0].name)
            if stored[0].doc_string:
                replacement.doc_string = stored[0].doc_string
            replacement.metadata_props.extend(stored[0].metadata_props)
            stored[0].CopyFrom(replacement)
            return
        self._uses[name] -= 1
        copy = self._builder.constant(f"{name or node.output[0] + '.bias'}.fixed", values)
        self._uses[copy] = 1
        node.input[:] = [*node.input[:place], copy, *node.input[place + 1 :]]

    @cached_property
    def _scope(self) -> Scope:
        return self._source.scope()

    def operand(self, step: str, place: int) -> Array | None:
        """A constant that the step reads, as the changes so far have left it. None if there is none to change."""
        if step not in self._nodes:
            return None
        node = self._nodes[step]
        if (node.output[0], place) in self._operands:
            return self._operands[node.output[0], place]
        return self._scope.value(node.input[place]) if any(node.input[place : place + 1]) else None

    def scale_operand(self, step: str, place: int, factors: Array) -> None:
        if (values := self.operand(step, place)) is not None:
            self.set_operand(step, place, (values * factors).astype(values.dtype))

    def can_hold(self, layer: Layer, name: str) -> bool:
        return self._has_slots(layer, name) if layer.site else name not in layer.missing

    def _has_slots(self, layer: Layer, name: str) -> bool:
        return name in layer.slots and all(slot.node in self._nodes for slot in layer.slots[name])

    def _set_slots(self, layer: Layer, name: str, values: Array) -> None:
        for slot in layer.slots[name]:
            signed = -values if slot.negated else values
            self.set_operand(slot.node, slot.place, signed.astype(slot.dtype).reshape(slot.shape))

    def _first_node(self, layer: Layer) -> tuple[onnx.GraphProto, onnx.NodeProto, int]:
        """The layer's first node comes with its graph, and with the place of the data among its inputs."""
        step = layer.site.steps[0] if layer.site else layer.id
        node = self._nodes[step]
        return self._graph_of[step], node, list(node.input).index(layer.site.input) if layer.site else 0

    def set_parameter(self, layer: Layer, name: str, values: Array) -> None:
        if layer.site:
            self._set_slots(layer, name, values)
        else:
            self.set_operand(layer.id, 1 + PARAMETER_NAMES.index(name), values)

    def _set_attribute(self, node: onnx.NodeProto, name: str, value: float) -> None:
        existing = next((attribute for attribute in node.attribute if attribute.name == name), None)
        (existing or node.attribute.add()).CopyFrom(helper.make_attribute(name, value))

    def set_epsilon(self, layer: Layer, epsilon: float) -> bool:
        nodes = (self._nodes[step] for step in (layer.site.steps if layer.site else [layer.id]) if step in self._nodes)
        if holder := next((node for node in nodes if "Norm" in node.op_type), None):
            self._set_attribute(holder, "epsilon", float(epsilon))
        elif self._has_slots(layer, "epsilon"):
            self._set_slots(layer, "epsilon", np.array(epsilon))
        else:
            return False
        return True

    def set_inference(self, layer: Layer) -> bool:
        node = self._nodes[layer.id]
        if layer.missing or any(self._uses[name] for name in node.output[1:] if name):
            return False
        del node.output[1:]
        if "training_mode" in attributes(node):
            self._set_attribute(node, "training_mode", 0)
        return True

    def producer_bias(self, layer: Layer) -> Array | None:
        graph, node, place = self._first_node(layer)
        if layer.producer is None or layer.producer.name not in self._nodes or graph is not self._graphs[0]:
            return None
        producer = self._nodes[layer.producer.name]
        direct = producer.output[0] == node.input[place] and self._uses[node.input[place]] == 1
        if not direct or is_op(producer, "MatMul") or attributes(producer).get("beta", 1.0) != 1:
            return None
        scope = self._scope
        if len(producer.input) < 3 or not producer.input[2]:
            weight = scope.value(producer.input[1])
            return None if weight is None else np.zeros(layer.channel_count, weight.dtype)
        bias = scope.value(producer.input[2])
        return bias if bias is not None and bias.shape == (layer.channel_count,) else None

    def set_producer_bias(self, layer: Layer, values: Array) -> None:
        assert layer.producer is not None
        self.set_operand(layer.producer.name, 2, values)

    def subtract_before(self, layer: Layer, values: Array, rank: int) -> bool:
        graph, node, place = self._first_node(layer)
        if not attributes(node).get("spatial", 1):
            return False
        stem, builder = node.name or node.output[0], self._builder
        shape = -1, *[1] * (rank - 1 - layer.norm.channel_axis(rank))
        operands = node.input[place], builder.constant(f"{stem}.centre", values.reshape(shape))
        subtraction = builder.node("Sub", operands, builder.value(f"{stem}.centred"), f"{stem}.subtract")
        graph.node.insert(next(at for at, other in enumerate(graph.node) if other.output == node.output), subtraction)
        node.input[place] = subtraction.output[0]
        return True

    @cached_property
    def _arithmetic(self) -> Arithmetic:
        return Arithmetic(self._model)

    def refold(self, step: str, gain: Array, shift: Array, later_axes: int) -> bool:
        """Folding starts from the file's own constants, so it is refused if another change has touched them."""
        with np.errstate(all="ignore"):
            operands = refolded(self._arithmetic, step, gain, shift, later_axes) or []
        nodes = {operand.node for operand in operands}
        changed = self._refolded | {rewrite.step for rewrite in self._rewrites if rewrite.operands or rewrite.source}
        if not (nodes and nodes.isdisjoint(changed) and nodes <= self._nodes.keys()):
            return False
        for operand in operands:
            self.set_operand(*operand)
        self._refolded |= nodes
        return True

    def rewrite(self, rewrites: Sequence[Rewrite]) -> None:
        for rewrite in rewrites:
            if self._graph_of.get(rewrite.step) is not self._graphs[0]:
                raise Unsupported("the step lies within a function")
            rewriting.check(rewrite, self._nodes[rewrite.step], self._source.opset)
            if not rewrite.constants.keys() <= set(self._nodes[rewrite.step].input):
                raise Unsupported("the file does not hold that weight in float; quantise the repaired float model")
        for rewrite in rewrites:
            for place, name in enumerate(self._nodes[rewrite.step].input):
                if isinstance(values := rewrite.constants.get(name), np.ndarray):
                    self.set_operand(rewrite.step, place, values)
        self._rewrites += [
            rewrite for rewrite in rewrites if rewrite.changes_node or rewrite.source or rewrite.before or rewrite.after
        ]

    def splice(self, splices: Sequence[Splice]) -> None:
        """All or none of them. Raises `Unsupported`."""
        known = rewriting.used_values(self._graphs[0]) | {name for node in self._graphs[0].node for name in node.output}
        values = {value for splice in splices for value in (splice.value, *splice.inputs) if isinstance(value, str)}
        readers = [reader for splice in splices for reader in splice.readers or ()]
        if not known >= values or any(self._graph_of.get(reader) is not self._graphs[0] for reader in readers):
            raise Unsupported("the steps lie within a function")
        for reader in readers:
            self.step_name(reader)
        self._splices += splices

    def step_name(self, part: str) -> str:
        """A converter's block list goes by name, so a node without one of its own gets one."""
        if part not in self._nodes:
            return part
        node = self._nodes[part]
        if not node.name or self._node_names[node.name] > 1:
            node.name = part
        return node.name

    def write(self, path: Path) -> list[Path]:
        if self._rewrites:  # They have waited until now, since those of one step are made together.
            by_output = {self._nodes[step].output[0]: rewrite for step, rewrite in by_step(self._rewrites).items()}
            rewriting.apply_rewrites(self._builder, by_output)
        if self._splices:
            apply_splices(self._builder, self._splices)
        rewriting.drop_orphans(self._builder.graph, self._used_before)
        return save(self._builder.source.proto, self._source.folder, path)
