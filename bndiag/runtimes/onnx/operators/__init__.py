"""The ONNX operators in torch, one function each. Importing a module registers its operators."""

from bndiag.runtimes.onnx.operators import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    control_flow,
    convolution,
    deformable,
    fused,
    indexing,
    noise,
    normalization,
    quantization,
    recurrent,
    reductions,
    regions,
    resampling,
    shapes,
    spectral,
)
from bndiag.runtimes.onnx.operators.registry import NEWEST_OPSET, OPERATORS, Context, find_operator, full_name

__all__ = ["NEWEST_OPSET", "OPERATORS", "Context", "find_operator", "full_name"]
