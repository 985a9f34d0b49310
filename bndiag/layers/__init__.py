"""The kinds of norm, one to a file."""

from bndiag.layers.batch_norm import BatchNorm
from bndiag.layers.norm import Norm

NORMS: list[type[Norm]] = [BatchNorm]


def norm_of_node(op_type: str) -> type[Norm] | None:
    return next((each for each in NORMS if each.onnx_operator == op_type), None)


def norm_of_call(op: str) -> type[Norm] | None:
    """aten has several operators for each. Others come with their namespace, as in "quantized::batch_norm"."""
    return next((each for each in NORMS if each.name in op and "::" not in op), None)
