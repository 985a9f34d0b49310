"""Quantised ONNX files: QDQ, QOperator and dynamic quantisation."""

import onnx

from bndiag.formats.onnx.graphs import all_nodes, all_tensors, fed_inputs, names_in

QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")
_ON_INTEGERS = (
    *("QGemm", "QAttention", "QEmbedLayerNormalization", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"),
    *("ConvInteger", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits", "GatherBlockQuantized"),
    *("MatMulBnb4", "MatMulFpQ4", "QMoE"),
)


def computes_on_integers(node: onnx.NodeProto) -> bool:
    return node.op_type.startswith(("QLinear", "QOrdered")) or node.op_type in _ON_INTEGERS


def is_quantized(graph: onnx.GraphProto) -> bool:
    """Turning an integer input into floats is no quantisation, and float8 is not read as one."""
    inputs = names_in(fed_inputs(graph))
    nodes = all_nodes(graph)
    if any(map(computes_on_integers, nodes)):
        return True
    for node in (node for node in nodes if node.op_type not in QUANTIZERS and node.input):
        inputs.update(node.output if node.input[0] in inputs else ())
    if not any(node.op_type == "DequantizeLinear" and inputs.isdisjoint(node.input[:1]) for node in nodes):
        return False
    types = {onnx.TensorProto.DataType.Name(tensor.data_type) for tensor in all_tensors(graph)}
    return not any(name.startswith(("FLOAT8", "FLOAT4")) for name in types)
