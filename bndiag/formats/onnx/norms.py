"""The norms of an ONNX graph that take their statistics from their input: single nodes, and written-out ones."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from bndiag.formats.onnx.affine import WRITTEN_OUT, names_for
from bndiag.formats.onnx.constants import Scope
from bndiag.formats.onnx.graphs import (
    MICROSOFT,
    STANDARD_DOMAINS,
    Size,
    attributes,
    inferred_shapes,
    is_op,
    names_in,
    reads,
)
from bndiag.graph.model import Layer, Slot, layer_without_statistics
from bndiag.graph.patterns import ArithmeticStep, Count, Read, layout_of, written_norms
from bndiag.graph.steps import POSITIONS, Addend, Site
from bndiag.layers.group_norm import GroupNorm
from bndiag.layers.layer_norm import BERT_EPSILON, LayerNorm
from bndiag.layers.norm import Norm
from bndiag.numerics.batch_norm import MEAN_SQUARE
from bndiag.numerics.formats import Array, is_float

_EPSILON = float(np.float32(1e-5))
NORM_OPERATORS: Mapping[str, tuple[tuple[int, ...], float]] = {
    "LayerNormalization": ((1, 2), _EPSILON),
    "RMSNormalization": ((1,), _EPSILON),
    "SimplifiedLayerNormalization": ((1,), _EPSILON),
    "InstanceNormalization": ((1, 2), _EPSILON),
    "GroupNormalization": ((1, 2), _EPSILON),
    "GroupNorm": ((1, 2), _EPSILON),
    "SkipLayerNormalization": ((2, 3), BERT_EPSILON),
    "SkipSimplifiedLayerNormalization": ((2,), BERT_EPSILON),
    "EmbedLayerNormalization": ((5, 6), BERT_EPSILON),
}
"""Each operator has the places of its scale and bias, and its default epsilon. The last four are onnxruntime's."""
_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Sqrt", "Reciprocal", "Neg", "Abs", "Relu")


class OnnxNormFinder:
    """Finds the layer, group and RMS norms of one graph. `names` has the name that each node has in the file."""

    def __init__(self, graph: onnx.GraphProto, scope: Scope, names: Mapping[str, str]) -> None:
        self._graph, self._scope, self._names = graph, scope, names
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        self._of_shapes: set[str] = set()
        self._restoring: set[str] = set()
        for node in graph.node:
            for name in reads(node):
                self._readers[name].append(node)
            variables = {name for name in node.input if name and not scope.is_constant(name)}
            if is_op(node, "Shape", "Size") or (variables and variables <= self._of_shapes):
                self._of_shapes.update(node.output)
        self._outputs = names_in(graph.output)

    def layers(self) -> dict[str, Layer]:
        """Each layer is listed under the name of its last node."""
        found = [*self._written_out(), *filter(None, map(self._of_node, self._graph.node))]
        sites = [layer.site for layer in found if layer.site]
        long_names = iter(names_for([site.steps for site in sites if len(site.steps) > 1], self._graph))
        layers = {}
        for layer, site in zip(found, sites, strict=True):
            name = next(long_names) if len(site.steps) > 1 else site.steps[0]
            shown = name if len(site.steps) > 1 else self._names[name]
            layers[site.steps[-1]] = replace(layer, id=name, name=shown, site=replace(site, layer=name))
        return layers

    def _of_node(self, node: onnx.NodeProto) -> Layer | None:
        if node.op_type not in NORM_OPERATORS or node.domain not in (*STANDARD_DOMAINS, MICROSOFT):
            return None
        (places, default), options = NORM_OPERATORS[node.op_type], attributes(node)
        given = {role: at for role, at in zip(("scale", "bias"), places, strict=False) if any(node.input[at : at + 1])}
        vectors = {role: self._read(node, at) for role, at in given.items()}
        known = {role: [read] for role, read in vectors.items() if read}
        layouts = {layout_of(found[0].values) for found in known.values()}
        if options.get("activation") or len(known) < len(vectors) or len(layouts) > 1 or None in layouts:
            return None
        _, later_axes = next(filter(None, layouts), (1, 0))
        site = Site("", (node.name,), node.input[0], node.output[0], addends=_addends(node))
        norm = _norm_of(node, options, later_axes)
        layer = _layer(node.op_type, norm, float(options.get("epsilon", default)), site, known)
        return self._as_group_norm(node, layer) if node.op_type == "InstanceNormalization" else layer

    def _read(self, node: onnx.NodeProto, place: int) -> Read | None:
        values = self._scope.value(node.input[place])
        return Read(node.name, place, values) if values is not None and is_float(values) and values.size else None

    def _only_reader(self, node: onnx.NodeProto, op: str) -> onnx.NodeProto | None:
        """The one node that reads this node's result, if it is an `op`. Reading the shape does not count."""
        readers = [reader for reader in self._readers[node.output[0]] if not is_op(reader, "Shape")]
        is_alone = len(readers) == 1 and node.output[0] not in self._outputs
        return readers[0] if is_alone and is_op(readers[0], op) else None

    def _as_group_norm(self, node: onnx.NodeProto, layer: Layer) -> Layer:
        """Exporters give each group an axis of its own, normalise that, and scale and shift the channels afterwards."""
        before, after = self._scope.producer(node.input[0]), self._only_reader(node, "Reshape")
        shape = self._scope.value(before.input[1]) if is_op(before, "Reshape") else None
        is_plain = (layer.scale == 1).all() and not layer.bias.any()
        if not (before and after and is_plain and shape is not None and self._restores(before, after, shape)):
            return layer
        nodes, vectors = [before, node, after], dict[str, list[Read]]()
        for role, op in (("scale", "Mul"), ("bias", "Add")):
            step = self._only_reader(nodes[-1], op)
            read = self._read(step, 1 - list(step.input).index(nodes[-1].output[0])) if step else None
            sizes = {vector[0].values.size for vector in vectors.values()}
            if step and read and _is_per_channel(read.values, layer.channel_count) and sizes <= {read.values.size}:
                nodes.append(step)
                vectors[role] = [read]
        site = Site("", tuple(member.name for member in nodes), before.input[0], nodes[-1].output[0])
        return _layer(WRITTEN_OUT, GroupNorm(layer.channel_count), layer.epsilon, site, vectors)

    def _restores(self, before: onnx.NodeProto, after: onnx.NodeProto, shape: Array) -> bool:
        """Whether the first Reshape keeps the samples apart, and the second is known to give their shape back."""
        if len(shape) != 3 or (shape[0] != 0 and not self._keeps_the_batch(before, after)):
            return False
        source = self._scope.producer(after.input[1])
        if is_op(source, "Shape") and source.input[0] == before.input[0]:
            return attributes(source) in ({}, {"start": 0})
        own, back = self._shapes.get(before.input[0]), self._shapes.get(after.output[0])
        if own is None or back is None or len(own) != len(back):
            return False
        in_doubt = [a for a, b in zip(own, back, strict=True) if a is None or a != b]
        return len(in_doubt) <= 1  # the number of elements settles the last

    def _keeps_the_batch(self, before: onnx.NodeProto, after: onnx.NodeProto) -> bool:
        grouped, back = (self._shapes.get(node.output[0]) or [None] for node in (before, after))
        return grouped[0] is not None and grouped[0] == back[0]

    @cached_property
    def _shapes(self) -> Mapping[str, Sequence[Size]]:
        return inferred_shapes(self._graph, self._scope.opset)

    def _written_out(self) -> Iterator[Layer]:
        if not any(is_op(node, "ReduceMean", "ReduceSum") for node in self._graph.node):
            return
        steps = {node.name: found for node in self._graph.node if (found := self._arithmetic(node))}
        others = (node for node in self._graph.node if node.name not in steps and not is_op(node, "Shape"))
        others_read = self._outputs | {name for node in others for name in reads(node)}
        for norm in written_norms(list(steps.values()), others_read, self._count):
            site = Site("", norm.steps, norm.input, norm.output)
            layer = _layer(WRITTEN_OUT, norm.norm, norm.epsilon, site, norm.reads)
            yield replace(layer, frozen=True, one_pass=norm.one_pass)

    def _count(self, name: str, axes: tuple[int, ...]) -> int | None:
        shape = self._scope.shape(name) or ()
        sizes = [shape[axis] if -len(shape) <= axis < len(shape) else None for axis in axes]
        return math.prod(filter(None, sizes)) if all(sizes) else None

    def _arithmetic(self, node: onnx.NodeProto) -> ArithmeticStep | None:
        if node.domain not in STANDARD_DOMAINS or not node.output:
            return None
        if self._scope.is_constant(node.output[0]) or node.output[0] in self._of_shapes:
            return None
        options = attributes(node)
        step = ArithmeticStep(node.name, node.op_type, node.input[:1], node.output[0])
        if is_op(node, "ReduceMean", "ReduceSum"):
            axes = self._scope.value(node.input[1]) if any(node.input[1:]) else options.get("axes")
            if axes is None or not (options.get("keepdims", 1) or self._gets_its_axes_back(node)):
                return None
            return replace(step, axes=self._from_the_end(node.input[0], np.ravel(axes).tolist()))
        if is_op(node, "Identity", "CastLike") or (is_op(node, "Cast") and _gives_floats(options["to"])):
            return replace(step, op="Same")
        if is_op(node, "Unsqueeze", "Reshape"):
            return replace(step, op="Same") if node.name in self._restoring else None
        if is_op(node, "Expand"):
            source = self._scope.producer(node.input[0])
            spreads = source and (is_op(source, "ReduceMean", "ReduceSum", "Sqrt") or source.name in self._restoring)
            return replace(step, op="Same") if spreads else None
        names = node.input[:2] if is_op(node, "Clip") and not any(node.input[2:]) else node.input
        if not (is_op(node, *_ELEMENTWISE) or (is_op(node, "Clip") and len(names) == 2)) or len(names) > 2:
            return None
        operands = [found for name in names if (found := self._operand(name)) is not None]
        op = "Max" if node.op_type == "Clip" else node.op_type
        is_whole = len(operands) == len(names) and (op != "Max" or len(names) == 2)
        return replace(step, op=op, operands=operands) if is_whole else None

    def _from_the_end(self, name: str, axes: list[int]) -> tuple[int, ...]:
        """Where the rank is known, axes count from the end, so that each has one name. The batch axis stays 0."""
        rank = len(self._scope.shape(name) or ())
        return tuple(sorted(axis - rank if axis > 0 else axis for axis in axes))

    def _gets_its_axes_back(self, reduction: onnx.NodeProto) -> bool:
        """Notes the node that restores the reduced axes. A scaling may come first, as for an unbiased variance."""
        node = reduction
        while later := self._only_reader(node, "Mul") or self._only_reader(node, "Div"):
            node = later
        if last := self._only_reader(node, "Unsqueeze") or self._only_reader(node, "Reshape"):
            self._restoring.add(last.name)
        return last is not None

    def _operand(self, name: str) -> str | Array | Count | None:
        if name in self._of_shapes and not self._scope.is_constant(name):
            source = self._scope.producer(name)
            less = self._scope.value(source.input[1]) if is_op(source, "Sub") else None
            return Count(-float(less.item()) if less is not None and less.size == 1 else 0.0)
        return self._scope.value(name) if self._scope.is_constant(name) else name


def _gives_floats(element_type: int) -> bool:
    return "FLOAT" in (name := onnx.TensorProto.DataType.Name(element_type)) or name == "DOUBLE"


def _is_per_channel(values: Array, groups: int) -> bool:
    return values.ndim > 1 and values.size % groups == 0 and values.size in values.shape[:2] and values.shape[-1] == 1


def _norm_of(node: onnx.NodeProto, options: Mapping[str, Any], later_axes: int) -> Norm:
    match node.op_type:
        case "InstanceNormalization":
            return GroupNorm()
        case "GroupNormalization":
            return GroupNorm(options["num_groups"])
        case "GroupNorm":
            return GroupNorm(options["groups"], bool(options.get("channels_last", 1)))
    norm = LayerNorm((options.get("axis", -1),), onward=True, later_axes=later_axes)
    return replace(norm, formula=MEAN_SQUARE) if "RMS" in node.op_type or "Simplified" in node.op_type else norm


def _addends(node: onnx.NodeProto) -> tuple[Addend, ...]:
    """What a fused node adds up before it normalises."""
    names = [*node.input, *[""] * 9]
    if node.op_type == "EmbedLayerNormalization":
        found = Addend(names[2], names[0]), Addend(names[3], names[8] or POSITIONS), Addend(names[4], names[1])
    elif node.op_type.startswith("Skip"):
        found = Addend(names[0]), Addend(names[1]), Addend(names[3 if "Simplified" in node.op_type else 4])
    else:
        return ()
    return tuple(addend for addend in found if addend.value)


def _layer(form: str, norm: Norm, epsilon: float, site: Site, constants: Mapping[str, Sequence[Read]]) -> Layer:
    slots = {
        role: tuple(Slot(step, place, values.shape, values.dtype) for step, place, values in found)
        for role, found in constants.items()
    }
    scale, bias = (constants[role][0].values if role in constants else None for role in ("scale", "bias"))
    return replace(layer_without_statistics("", form, norm, epsilon, scale, bias), site=site, slots=slots)
