"""The recorded operators whose settings a port can get wrong, as ONNX nodes."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from bndiag.graph.nodes import Chain, Node, link
from bndiag.runtimes.pytorch.operations import Operation, TensorName

_PAD_MODES = {"constant": "constant", "reflection": "reflect", "replication": "edge"}


class _Call:
    """`named` has the arguments, with a value's name for each tensor. `x` is the first, and `shape` its shape."""

    def __init__(self, operation: Operation, values: Mapping[str, Tensor]) -> None:
        self.op = operation.op
        self.named: dict[str, Any] = {
            key: value.name if isinstance(value, TensorName) else value for key, value in operation.named.items()
        }
        self.x = operation.inputs[0]
        self.shape, self.result_shape = values[self.x].shape, values[operation.outputs[0]].shape

    def per_axis(self, name: str, default: Sequence[int]) -> list[int]:
        numbers = list(self.named.get(name) or default)
        return numbers * (len(self.shape) - 2) if len(numbers) == 1 else numbers


def described(operation: Operation, values: Mapping[str, Tensor]) -> Node | None:
    for pattern, describe in _FORMS.items():
        if re.fullmatch(pattern, operation.op):
            return describe(_Call(operation, values))
    return None


def translated(operation: Operation, values: Mapping[str, Tensor]) -> Chain:
    """Nodes that compute the same; none if they are not known. Only a pool with a divisor takes more than one."""
    if node := described(operation, values):
        return (_for_any_size(node, operation) if node.op == "Resize" else node,)
    if "batch_norm" in operation.op:
        return _batch_norm(_Call(operation, values))
    if not (operation.op.startswith("avg_pool") and (divisor := operation.named.get("divisor_override"))):
        return ()
    call = _Call(operation, values)
    call.named |= {"divisor_override": None, "count_include_pad": True}
    node = _pool(call)
    return (node, link("Mul", np.array(math.prod(node.attributes["kernel_shape"]) / divisor))) if node else ()


def _batch_norm(call: _Call) -> Chain:
    named, channels = call.named, call.shape[1]
    if named.get("training") or not named.get("running_mean"):
        return ()
    scale, bias = named.get("weight") or np.ones(channels), named.get("bias") or np.zeros(channels)
    operands = call.x, scale, bias, named["running_mean"], named["running_var"]
    return (Node("BatchNormalization", operands, {"epsilon": named.get("eps", named.get("epsilon"))}),)


def _for_any_size(resize: Node, operation: Operation) -> Node:
    """Only the positions are resized, and by the factors that the call was given, if it was."""
    x, *_, sizes = resize.operands
    scales = [value for name, value in operation.named.items() if name.startswith("scales")]
    operands = (x, None, np.array(scales, float)) if scales and all(scales) else (x, None, None, np.asarray(sizes)[2:])
    return Node("Resize", operands, {**resize.attributes, "axes": list(range(2, len(np.asarray(sizes))))})


def _convolution(call: _Call) -> Node:
    named = call.named
    options: dict[str, Any] = {
        "strides": call.per_axis("stride", [1]),
        "pads": 2 * call.per_axis("padding", [0]),
        "dilations": call.per_axis("dilation", [1]),
        "group": named["groups"],
    }
    if named["transposed"]:
        options["output_padding"] = call.per_axis("output_padding", [0])
    return Node("ConvTranspose" if named["transposed"] else "Conv", (call.x, named["weight"], named["bias"]), options)


def _pool(call: _Call) -> Node | None:
    kernel = call.per_axis("kernel_size", ())
    if call.named.get("divisor_override") or f"{len(call.shape) - 2}d" not in call.op:
        return None
    options = {
        "kernel_shape": kernel,
        "strides": call.per_axis("stride", kernel),
        "pads": 2 * call.per_axis("padding", [0]),
        "ceil_mode": int(call.named.get("ceil_mode", False)),
    }
    if call.op.startswith("max"):
        return Node("MaxPool", (call.x,), {**options, "dilations": call.per_axis("dilation", [1])})
    return Node("AveragePool", (call.x,), {**options, "count_include_pad": int(call.named.get("count_include_pad", 1))})


def _adaptive_pool(call: _Call) -> Node | None:
    is_global = set(call.result_shape[2:]) == {1}
    return Node("GlobalMaxPool" if "max" in call.op else "GlobalAveragePool", (call.x,)) if is_global else None


def _reduction(call: _Call) -> Node | None:
    if not call.named.get("dim"):
        return None
    operands = call.x, np.array(call.named["dim"])
    return Node(
        "ReduceMean" if call.op == "mean" else "ReduceMax", operands, {"keepdims": int(call.named.get("keepdim", 0))}
    )


def _resize(call: _Call) -> Node:
    options: dict[str, Any] = {
        "mode": "cubic" if "cubic" in call.op else "linear",
        "antialias": int(call.op.endswith("_aa")),
    }
    coordinates = "align_corners" if call.named.get("align_corners") else "half_pixel"
    if "exact" in call.op:
        options = {"mode": "nearest", "nearest_mode": "round_prefer_ceil"}
    elif "nearest" in call.op:
        options, coordinates = {"mode": "nearest", "nearest_mode": "floor"}, "asymmetric"
    elif options["antialias"]:
        options |= {"exclude_outside": 1} | ({"cubic_coeff_a": -0.5} if options["mode"] == "cubic" else {})
    sizes = np.array(call.result_shape)
    return Node("Resize", (call.x, None, None, sizes), {**options, "coordinate_transformation_mode": coordinates})


def _pad(call: _Call) -> Node:
    """torch lists both ends of each axis from the last on; ONNX all beginnings, then all ends."""
    amounts = call.named.get("pad") or call.named.get("padding") or ()
    pads = np.zeros((len(call.shape), 2), np.int64)
    pads[: len(amounts) // 2] = np.reshape(amounts, (-1, 2))
    operands = call.x, pads[::-1].T.flatten(), np.array(float(call.named.get("value", 0)))
    return Node("Pad", operands, {"mode": _PAD_MODES[call.op.partition("_")[0]]})


def _dense(call: _Call) -> Node:
    named = call.named
    factors: dict[str, float] = {key: float(named[key]) for key in ("alpha", "beta") if key in named}
    return Node("Gemm", (named["mat1"], named["mat2"], named["self"]), factors)


_FORMS: dict[str, Callable[[_Call], Node | None]] = {
    r"_?convolution": _convolution,
    r"(max|avg)_pool\dd(_with_indices)?": _pool,
    r"_?adaptive_(max|avg)_pool\dd": _adaptive_pool,
    r"mean|amax": _reduction,
    r"_?upsample_(nearest|linear|bilinear|trilinear|bicubic).*": _resize,
    r"constant_pad_nd|(reflection|replication)_pad\dd": _pad,
    r"addmm": _dense,
    r"mm": lambda call: Node("MatMul", (call.x, call.named["mat2"])),
    r"cat": lambda call: Node(
        "Concat", tuple(tensor.name for tensor in call.named["tensors"]), {"axis": call.named.get("dim", 0)}
    ),
    r"pixel_shuffle": lambda call: Node(
        "DepthToSpace", (call.x,), {"blocksize": call.named["upscale_factor"], "mode": "CRD"}
    ),
}
