"""The sets of values whose channels can be scaled together without changing what a model computes.

That takes steps with f(s * x) = s * f(x) for s > 0, such as Relu and pooling, between weights that give the channels
and weights that read them.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from bndiag.formats.onnx.constants import Scope
from bndiag.formats.onnx.graphs import attributes, is_op, names_in, readers_in
from bndiag.formats.onnx.products import Product

_ELEMENTWISE = ("Relu", "LeakyRelu", "PRelu", "Identity", "Dropout", "Abs", "Neg")
_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Resize", "Upsample")
_VIEWS = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_SUMS = ("Add", "Sub", "Sum", "Max", "Min")
_GATES = ("Sigmoid", "HardSigmoid")

Shapes = Mapping[str, Sequence[int]]


@dataclass(eq=False)
class Group:
    """The values in `shapes`, with their channels along `axis`.

    The `givers` are products or batch norms, and the products `takers` read them. `terms` are the constants that are
    added on the way, each as a node and a place.
    """

    axis: int
    shapes: dict[str, Sequence[int]] = field(default_factory=dict)
    givers: list[onnx.NodeProto] = field(default_factory=list)
    takers: list[Product] = field(default_factory=list)
    terms: list[tuple[onnx.NodeProto, int]] = field(default_factory=list)


class ChannelGroups:
    """`shapes` are those of a run. The steps in `fixed` must keep their constants."""

    def __init__(
        self, graph: onnx.GraphProto, scope: Scope, products: Sequence[Product], shapes: Shapes, fixed: Collection[str]
    ) -> None:
        self._scope, self._shapes, self._fixed = scope, shapes, fixed
        plain = (product for product in products if not product.does_more and product.weight() is not None)
        self._products = {product.node.name: product for product in plain}
        self._outputs = names_in(graph.output)
        self._readers = readers_in(graph)
        self.found: list[Group] = []
        for node in graph.node:
            is_new = node.output and all(node.output[0] not in group.shapes for group in self.found)
            if is_new and (axis := self._axis_given_by(node)) is not None and (group := self._grown(node, axis)):
                self.found.append(group)

    def _axis_given_by(self, node: onnx.NodeProto) -> int | None:
        if node.name in self._fixed or node.output[0] not in self._shapes:
            return None
        constants_follow = all(self._scope.is_constant(name) for name in node.input[1:])
        if is_op(node, "BatchNormalization"):
            return 1 if constants_follow and len(node.output) == 1 else None
        if (product := self._products.get(node.name)) is None or not constants_follow:
            return None
        return 1 if product.is_convolution else len(self._shapes[node.output[0]]) - 1

    def _grown(self, first: onnx.NodeProto, axis: int) -> Group | None:
        """Grows a group from one node. There is none if a step that scaling would change touches its values."""
        group, pending, passed = Group(axis), [first.output[0]], set[str]()
        channels = self._shapes[first.output[0]][axis]
        while pending:
            if (name := pending.pop()) in group.shapes:
                continue
            producer, shape = self._scope.producer(name), self._shapes.get(name, ())
            if producer is None or name in self._outputs or len(shape) <= axis or shape[axis] != channels:
                return None
            group.shapes[name] = shape
            through = [node for node in self._readers[name] if not is_op(node, "Shape", "Size")]
            if self._axis_given_by(producer) == axis:
                group.givers.append(producer)
            else:
                through.append(producer)
            for node in through:
                if node is not producer and self._takes(node, name, axis):
                    group.takers.append(self._products[node.name])
                    continue
                operands = self._scaled_operands(node, axis)
                if operands is None or (node is not producer and name not in operands):
                    return None
                if node.name not in passed and is_op(node, *_SUMS):
                    group.terms += [(node, at) for at, operand in enumerate(node.input) if operand not in operands]
                passed.add(node.name)
                pending += [*operands, node.output[0]]
        return group if group.takers else None

    def _takes(self, node: onnx.NodeProto, name: str, axis: int) -> bool:
        product = self._products.get(node.name)
        if product is None or node.name in self._fixed or name in node.input[1:] or product.options.get("transA"):
            return False
        return axis == (1 if product.is_convolution else len(self._shapes[name]) - 1)

    def _scaled_operands(self, node: onnx.NodeProto, axis: int) -> Sequence[str] | None:
        """The operands whose scale passes through to the node's result. None if the node does not pass it on."""
        scope, x = self._scope, self._shapes.get(node.input[0] if node.input else "", ())
        y = self._shapes.get(node.output[0])
        variables = [name for name in node.input if name and not scope.is_constant(name)]
        if y is None or node.name in self._fixed:
            return None
        if is_op(node, *_SUMS):
            return variables if all(len(self._shapes.get(name, ())) == len(y) for name in variables) else None
        if is_op(node, "Mul"):
            gated = [name for name in variables if not self._is_a_gate(name)]
            return gated if len(gated) == 1 and len(self._shapes.get(gated[0], ())) == len(y) else None
        keeps_channels = axis == 1 and tuple(x[:2]) == tuple(y[:2])
        passes = (
            (is_op(node, *_ELEMENTWISE, "Div") and variables == node.input[:1] and len(x) == len(y))
            or (is_op(node, *_POOLS, *_VIEWS) and keeps_channels)
            or (is_op(node, "ReduceMean") and keeps_channels and self._spares_channels(node, len(x)))
            or (is_op(node, "Pad") and keeps_channels and self._pads_with_zeros(node))
        )
        return node.input[:1] if passes else None

    def _is_a_gate(self, name: str) -> bool:
        return is_op(self._scope.producer(name), *_GATES)

    def _spares_channels(self, node: onnx.NodeProto, rank: int) -> bool:
        axes = self._scope.value(node.input[1]) if any(node.input[1:]) else attributes(node).get("axes")
        return axes is not None and bool((np.asarray(axes) % rank > 1).all())

    def _pads_with_zeros(self, node: onnx.NodeProto) -> bool:
        value = self._scope.value(node.input[2]) if any(node.input[2:3]) else attributes(node).get("value", 0)
        return value is not None and not np.any(value)
