"""Every kind of quantised file in QDQ form: float operators between DequantizeLinear and QuantizeLinear nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx

from bndiag.formats.onnx.building import Builder
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.graphs import MICROSOFT, attributes, copy_of, count_uses, is_op, subgraphs
from bndiag.formats.onnx.quantized import computes_on_integers, is_quantized
from bndiag.numerics.formats import Array

MOVERS = (
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Concat", "Gather"),
    *("Pad", "Expand", "Tile", "DepthToSpace", "SpaceToDepth", "MaxPool", "Resize"),
)
"""These operators pick or move values, so they work on levels as well as on real numbers."""
_PER_AXIS_SINCE = 13
_SOFTMAX_ON_ONE_AXIS_SINCE = 13
_ELEMENTWISE = {
    **dict.fromkeys(("Sigmoid", "LeakyRelu", "GlobalAveragePool", "AveragePool", "ReduceMean"), 1),
    **dict.fromkeys(("Add", "Mul"), 2),
}
"""The operators without weights that have a QLinear form, with the number of their operands."""
_OF_THE_INTEGER_FORM = ("channels_last", "opset")


class Operand(NamedTuple):
    """The names of some levels, their scale and their zero point."""

    levels: str
    scale: str
    zero: str = ""


@dataclass(frozen=True)
class Part:
    """Nodes of the file, and the same in QDQ form. Integer tensors have the same names in both."""

    saved: Sequence[onnx.NodeProto]
    lowered: Sequence[onnx.NodeProto]


@dataclass(frozen=True, eq=False)
class Lowered:
    """`source` is in QDQ form, but for the `unread` nodes. Its float nodes are named as before quantisation."""

    source: OnnxSource
    parts: Sequence[Part]
    unread: Sequence[onnx.NodeProto]


def lower(source: OnnxSource) -> Lowered:
    return _Lowering(source).result()


def _inputs(node: onnx.NodeProto, count: int) -> list[str]:
    return [*node.input, *[""] * count][:count]


def _operands(names: Sequence[str]) -> list[Operand]:
    return [Operand(*names[first : first + 3]) for first in range(0, len(names), 3)]


def _unpacked(packed: Array, bits: int, count: int) -> Array:
    """The first `count` numbers along the last axis. The first of a byte is in its lowest bits."""
    numbers = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return numbers.reshape(*packed.shape[:-1], -1)[..., :count].astype(np.uint8)


class _Lowering:
    def __init__(self, source: OnnxSource) -> None:
        self._source, self._graph = source, source.proto.graph
        self._scope, self._builder, self._uses = source.scope(), Builder.on_copy(source), count_uses(self._graph)
        self._reader = {name: node for node in self._graph.node for name in node.input}
        self._grids: dict[str, Operand] = {}
        self._absorbed: list[onnx.NodeProto] = []

    def result(self) -> Lowered:
        """Works from the last node back, since only a later node tells the scale of the integers that a mover gives."""
        parts: dict[str, Part] = {}
        unread = []
        for node in reversed(self._graph.node):
            self._absorbed = []
            if not self._lower(node):
                self._builder.pending = [node]
                if computes_on_integers(node) or any(map(is_quantized, subgraphs(node))):
                    unread.append(node)
            for absorbed in self._absorbed:
                del parts[absorbed.name]
            parts[node.name] = Part([node, *self._absorbed], self._builder.take_pending())
        ordered = list(parts.values())[::-1]
        source = self._builder.with_nodes([node for part in ordered for node in part.lowered])
        return Lowered(source, ordered, unread[::-1])

    def _lower(self, node: onnx.NodeProto) -> bool:
        op = node.op_type.removeprefix("QLinear")
        if node.op_type == "DequantizeLinear":
            self._note_grid(Operand(*_inputs(node, 3)))
            return False
        if is_op(node, *MOVERS):
            return self._mover(node)
        if not computes_on_integers(node) or attributes(node).get("channels_last"):
            return False
        if op in _ELEMENTWISE:
            *operands, scale, zero = _inputs(node, 3 * _ELEMENTWISE[op] + 2)
            return self._between(node, op, [self._real(operand) for operand in _operands(operands)], scale, zero)
        methods = {
            "QLinearConv": self._convolution,
            "QLinearMatMul": self._matmul,
            "QGemm": self._gemm,
            "QLinearSoftmax": self._softmax,
            "QLinearConcat": self._concat,
            "QLinearWhere": self._where,
            "ConvInteger": self._integer_product,
            "MatMulInteger": self._integer_product,
            "MatMulIntegerToFloat": self._fused_matmul,
            "DynamicQuantizeMatMul": self._dynamic_matmul,
            "MatMulNBits": self._blocked_matmul,
        }
        return node.op_type in methods and methods[node.op_type](node)

    def _note_grid(self, operand: Operand) -> None:
        scale = self._scope.value(operand.scale)
        if scale is None or scale.size == 1:
            self._grids[operand.levels] = operand

    def _real(self, operand: Operand, axis: int = 1) -> str:
        """The name of the real numbers that these levels stand for."""
        self._note_grid(operand)
        return self._dequantized(operand, self._scope.value(operand.scale), axis)

    def _dequantized(self, operand: Operand, scale: Array | None, axis: int) -> str:
        options: dict[str, Any] = {}
        if scale is not None and scale.size > 1:
            options = {"axis": axis, "domain": MICROSOFT if self._source.opset < _PER_AXIS_SINCE else None}
        return self._builder.add("DequantizeLinear", operand, self._builder.value(f"{operand.levels}_real"), **options)

    def _in_float(self, node: onnx.NodeProto, op: str, inputs: Sequence[str], output: str, **options: Any) -> str:
        return self._builder.add(op, inputs, output, node.name.removesuffix("_quant"), **options)

    def _between(self, node: onnx.NodeProto, op: str, inputs: Sequence[str], scale: str, zero: str) -> bool:
        """Adds the float operator, and a quantiser for its result if there is a `scale`."""
        options = {name: value for name, value in attributes(node).items() if name not in _OF_THE_INTEGER_FORM}
        result = self._builder.value(node.output[0].removesuffix("_quantized")) if scale else node.output[0]
        self._in_float(node, op, inputs, result, **options)
        if scale:
            self._builder.add("QuantizeLinear", [result, scale, zero], node.output[0])
        return True

    def _bias(self, levels: str, x: Operand, weight: Operand, factor: float = 1.0) -> str | None:
        """A bias's scale is the product of the input's and the weight's. Returns None if those are not constant."""
        if not levels:
            return ""
        x_scale, weight_scale = self._scope.value(x.scale), self._scope.value(weight.scale)
        if x_scale is None or weight_scale is None:
            return None
        scale = np.asarray(x_scale.reshape(()) * weight_scale * factor)
        return self._dequantized(Operand(levels, self._builder.constant(f"{levels}_step", scale)), scale, 0)

    def _convolution(self, node: onnx.NodeProto) -> bool:
        *operands, scale, zero, levels = _inputs(node, 9)
        x, weight = _operands(operands)
        if (bias := self._bias(levels, x, weight)) is None:
            return False
        return self._between(node, "Conv", [self._real(x), self._real(weight, 0), bias], scale, zero)

    def _matmul(self, node: onnx.NodeProto) -> bool:
        *operands, scale, zero = _inputs(node, 8)
        a, b = _operands(operands)
        return self._between(node, "MatMul", [self._real(a, -2), self._real(b, -1)], scale, zero)

    def _gemm(self, node: onnx.NodeProto) -> bool:
        *operands, levels, scale, zero = _inputs(node, 9)
        (a, b), options = _operands(operands), attributes(node)
        bias = self._bias(levels, a, b, options.get("alpha", 1.0))
        inputs = [self._real(a), self._real(b, 0 if options.get("transB") else 1)]
        return bias is not None and self._between(node, "Gemm", [*inputs, bias], scale, zero)

    def _softmax(self, node: onnx.NodeProto) -> bool:
        """QLinearSoftmax has an opset of its own, and by default the last axis, on which all opsets agree."""
        *operand, scale, zero = _inputs(node, 5)
        options = attributes(node)
        opsets = (options.get("opset", self._source.opset), self._source.opset)
        if options.get("axis", -1) != -1 and min(opsets) < _SOFTMAX_ON_ONE_AXIS_SINCE <= max(opsets):
            return False
        explicit = copy_of(node)
        if "axis" not in options:
            explicit.attribute.append(onnx.helper.make_attribute("axis", -1))
        return self._between(explicit, "Softmax", [self._real(Operand(*operand))], scale, zero)

    def _concat(self, node: onnx.NodeProto) -> bool:
        scale, zero, *operands = node.input
        return self._between(node, "Concat", [self._real(operand) for operand in _operands(operands)], scale, zero)

    def _where(self, node: onnx.NodeProto) -> bool:
        condition, *operands, scale, zero = _inputs(node, 9)
        return self._between(node, "Where", [condition, *map(self._real, _operands(operands))], scale, zero)

    def _sole_reader(self, node: onnx.NodeProto | None, op: str) -> onnx.NodeProto | None:
        reader = self._reader.get(node.output[0]) if node and self._uses[node.output[0]] == 1 else None
        return reader if is_op(reader, op) else None

    def _integer_product(self, node: onnx.NodeProto) -> bool:
        """Dynamic quantisation casts the integer sums, and multiplies them by the product of two scales."""
        cast = self._sole_reader(node, "Cast")
        scaling = self._sole_reader(cast, "Mul")
        if cast is None or scaling is None:
            return False
        product = self._scope.producer(next(name for name in scaling.input if name != cast.output[0]))
        a, b, a_zero, b_zero = _inputs(node, 4)
        quantizer = self._scope.producer(a)
        if not is_op(product, "Mul"):
            return False
        a_scale = quantizer.output[1] if is_op(quantizer, "DynamicQuantizeLinear") else product.input[0]
        if a_scale not in product.input:
            return False
        b_scale = product.input[1 - list(product.input).index(a_scale)]
        is_convolution = node.op_type == "ConvInteger"
        inputs = [self._real(Operand(a, a_scale, a_zero))]
        inputs.append(self._real(Operand(b, b_scale, b_zero), 0 if is_convolution else -1))
        self._in_float(node, node.op_type.removesuffix("Integer"), inputs, scaling.output[0], **attributes(node))
        self._absorbed = [cast, scaling]
        return True

    def _with_bias(self, node: onnx.NodeProto, inputs: Sequence[str], bias: str) -> bool:
        product = self._builder.value(f"{node.output[0]}_product") if bias else node.output[0]
        self._in_float(node, "MatMul", inputs, product)
        if bias:
            self._builder.add("Add", [product, bias], node.output[0])
        return True

    def _fused_matmul(self, node: onnx.NodeProto) -> bool:
        a, b, a_scale, b_scale, a_zero, b_zero, bias = _inputs(node, 7)
        inputs = [self._real(Operand(a, a_scale, a_zero)), self._real(Operand(b, b_scale, b_zero), -1)]
        return self._with_bias(node, inputs, bias)

    def _dynamic_matmul(self, node: onnx.NodeProto) -> bool:
        x, b, b_scale, b_zero, bias = _inputs(node, 5)
        a = Operand(*(self._builder.value(f"{x}_{suffix}") for suffix in ("quantized", "scale", "zero_point")))
        self._builder.add("DynamicQuantizeLinear", [x], a.levels)
        self._builder.pending[-1].output.extend(a[1:])
        return self._with_bias(node, [self._real(a), self._real(Operand(b, b_scale, b_zero), -1)], bias)

    def _blocked_matmul(self, node: onnx.NodeProto) -> bool:
        """Each column is stored as a row of blocks, with several levels in a byte."""
        x, name, scale_name, zero_name, reordering, bias = _inputs(node, 6)
        options = attributes(node)
        rows, columns, bits = options["K"], options["N"], options.get("bits", 4)
        packed, scales = self._scope.value(name), self._scope.value(scale_name)
        zeros = self._scope.value(zero_name) if zero_name else None
        if reordering or packed is None or scales is None or 8 % bits:
            return False
        if options.get("weight_prepacked") or (zero_name and zeros is None):
            return False
        scales = scales.reshape(columns, -1)
        if zeros is None:
            zeros = np.full(scales.shape, 2 ** (bits - 1), np.uint8)
        elif zeros.dtype == np.uint8:
            zeros = _unpacked(zeros.reshape(columns, -1), bits, scales.shape[1])
        levels = _unpacked(packed.reshape(columns, -1), bits, rows)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(f"UINT{max(bits, 2)}"))
        arrays = levels.T.astype(dtype), scales.T, zeros.reshape(scales.shape).T
        stem = name.removesuffix(f"_Q{bits}")
        names = (f"{stem}_{suffix}" for suffix in ("quantized", "scale", "zero_point"))
        weight = list(map(self._builder.constant, names, arrays))
        real = self._builder.value(f"{stem}_real")
        self._builder.add("DequantizeLinear", weight, real, axis=0, block_size=options["block_size"])
        named = copy_of(node)
        named.name = node.name.removesuffix(f"_Q{bits}")
        return self._with_bias(named, [x, real], bias)

    def _mover(self, node: onnx.NodeProto) -> bool:
        grid = next((self._grids[name] for name in node.output if name in self._grids), None)
        if grid is None or self._scope.is_constant(node.output[0]):
            return False
        moved = copy_of(node)
        places = range(len(node.input)) if node.op_type == "Concat" else (0, 2) if node.op_type == "Pad" else (0,)
        if node.op_type == "Pad" and not _inputs(node, 3)[2] and attributes(node).get("mode") in (None, b"constant"):
            zero = self._scope.value(grid.zero) if grid.zero else None
            if zero is not None and zero.any():  # the default is the level 0, not the real number
                moved.input[2:3] = [self._builder.constant(f"{node.name}_level", np.zeros((), zero.dtype))]
        for place in (place for place in places if _inputs(moved, place + 1)[place]):
            moved.input[place] = self._real(grid._replace(levels=moved.input[place]))
        self._builder.pending.append(moved)
        for place, levels in enumerate(node.output[:1] if node.op_type == "MaxPool" else node.output):
            moved.output[place] = self._builder.value(levels.removesuffix("_quantized"))
            self._builder.add("QuantizeLinear", [moved.output[place], grid.scale, grid.zero], levels)
        return True
