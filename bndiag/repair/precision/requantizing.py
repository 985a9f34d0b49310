"""The cures that leave a model in int8: a scale for each channel of a weight, and ranges from the given samples."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import torch
from torch import Tensor

from bndiag.explain.quantization.constants import product_of
from bndiag.explain.quantization.grids import Grid
from bndiag.explain.quantization.quantized_model import QuantizedModel
from bndiag.explain.quantization.scan import QuantizationScan
from bndiag.formats.onnx.building import Builder, drop_unused
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.graphs import attributes, copy_of, is_op
from bndiag.formats.onnx.quantized.inventory import Quantized
from bndiag.numerics.filled_values import masked_entries
from bndiag.numerics.formats import Array
from bndiag.records import Change
from bndiag.repair.precision.selection import split
from bndiag.runtimes.devices import CPU
from bndiag.support.wording import count

_PER_AXIS_SINCE = 13
_CLIPPED, _UNUSED = 0.1, 2
"""A range is set anew if the values go beyond it by this part of its width, or it is so many times as wide as theirs.
"""
_HEADROOM = 1.1
"""Other samples reach somewhat further than those that were seen."""
_LARGEST_BIAS = 2**30
"""A nearly empty filter gets a wider scale than it needs, or its bias would overflow int32."""


@dataclass(frozen=True)
class _Levels:
    """A tensor's new parameters. An activation stores no `levels`, and a scale for all of it has no `axis`."""

    scale: Array
    zero: Array
    levels: Array | None = None
    axis: int | None = None


@dataclass(frozen=True)
class Cure:
    source: OnnxSource
    change: Change


def per_channel(scan: QuantizationScan) -> Cure | None:
    """None if there is no weight with one scale whose float values are known."""
    quantized, found = scan.quantized, {}
    by_integers = {
        name for node in quantized.model.source.proto.graph.node if is_op(node, "ConvInteger") for name in node.input
    }
    for tensor in quantized.known if quantized.model.source.opset >= _PER_AXIS_SINCE else ():
        node = tensor.node
        if (
            node is None
            or tensor.quantizer
            or tensor.levels in by_integers
            or not product_of(tensor, quantized.inventory)
        ):
            continue
        grid = quantized.stored[tensor].grid
        if grid.granularity == "tensor" and grid.dtype.itemsize == 1 and len(quantized.inventory.users(tensor)) == 1:
            is_by_rows = node.op_type == "Conv" or attributes(node).get("transB")
            found[tensor] = _by_channel(quantized, tensor, 0 if is_by_rows else 1)
    description = f"gave {count(len(found), 'weight')} a scale for each channel"
    return _cure(quantized, found, "weights", "per-channel", description)


def _by_channel(quantized: QuantizedModel, tensor: Quantized, axis: int) -> _Levels:
    """Symmetric, and with no more levels than the file uses, since a reduced range keeps a kernel from saturating."""
    stored, values = quantized.stored[tensor], np.moveaxis(quantized.floats.constants[tensor], axis, -1)
    (low, high), dtype = stored.grid.limits, stored.grid.dtype
    middle = (low + high + 1) // 2
    is_reduced = np.ptp(stored.levels) <= (high - low + 1) / 2 and np.abs(stored.levels).max() <= (high + 1) / 2
    zero, reach = (middle // 2, (high - middle) // 2) if is_reduced else (middle, high - middle)
    scale = np.abs(values).reshape(-1, values.shape[-1]).max(0) / reach
    if (bias := _bias_of(quantized, tensor)) and (step := _input_scale(quantized, bias, {})) is not None:
        scale = np.maximum(scale, np.abs(_float_bias(quantized, bias)) / (step * _LARGEST_BIAS))
    scale = np.where(
        scale > np.finfo(np.float32).tiny / np.finfo(np.float32).eps, scale, stored.grid.scale.item()
    ).astype(np.float32)
    levels = np.moveaxis(np.rint(values / scale) + zero, -1, axis).astype(dtype)
    return _Levels(scale, np.full(scale.shape, zero, dtype), levels, axis)


@torch.no_grad()
def ranges(scan: QuantizationScan) -> Cure | None:
    """From the samples that a ranking would use. None if all ranges suit them."""
    assert scan.twin is not None
    quantized, seen, filled = scan.quantized, dict[Quantized, tuple[float, float]](), set[Quantized]()

    def observe(tensor: Quantized, value: str, x: Tensor) -> Tensor:
        if not (tensor.is_constant or tensor.is_dynamic) and x.numel():
            low, high = seen.get(tensor, (0.0, 0.0))
            seen[tensor] = min(low, x.min().item()), max(high, x.max().item())
            filled.update([tensor] * (masked_entries(x, x) is not None or not x.isfinite().all()))
        return x

    for sample in split(scan.samples)[0]:
        scan.twin.run(sample.inputs, observe)
    inventory, found = quantized.inventory, dict[Quantized, _Levels]()
    ends = {value.name for value in (*inventory.graph.input, *inventory.graph.output)}
    for tensor in (tensor for tensor in seen if tensor not in filled and tensor not in inventory.origins):
        grid, copies = quantized.grids(tensor, CPU)[0], inventory.with_copies(tensor)
        bounds = quantized.floats.bounds.get(tensor, (-np.inf, np.inf))
        is_free = grid.granularity == "tensor" and ends.isdisjoint(copy.levels for copy in copies)
        if is_free and (levels := _for_range(grid, seen[tensor], bounds)):
            found |= dict.fromkeys(copies, levels)
    description = f"set the ranges of {count(len(found), 'activation')} from the given samples"
    return _cure(quantized, found, "activations", "ranges", description)


def _for_range(grid: Grid, seen: tuple[float, float], bounds: tuple[float, float]) -> _Levels | None:
    """A range that stands for a Relu or a Clip stays within its `bounds`."""
    (old_low, old_high), (least, most) = grid.covered, grid.limits
    width = old_high - old_low
    is_clipped = not max(old_low - seen[0], seen[1] - old_high) <= _CLIPPED * width
    is_symmetric = least < 0 and grid.zero.item() == 0
    low, high = max(_HEADROOM * seen[0], bounds[0]), min(_HEADROOM * seen[1], bounds[1])
    if is_symmetric:
        low, high = min(low, -high), max(high, -low)
    if high <= low or not (is_clipped or width > _UNUSED * (high - low)):
        return None
    scale = (high - low) / (most - least - is_symmetric)
    zero = 0 if is_symmetric else np.clip(round(least - low / scale), least, most)
    return _Levels(np.array(scale, np.float32), np.array(zero, grid.dtype))


CURES: Mapping[str, Callable[[QuantizationScan], Cure | None]] = {"per-channel": per_channel, "ranges": ranges}


def _bias_of(quantized: QuantizedModel, weight: Quantized) -> Quantized | None:
    bias = quantized.inventory.by_value.get(weight.node.input[2]) if weight.node and weight.node.input[2:] else None
    return bias if bias and bias.kind == "bias" else None


def _float_bias(quantized: QuantizedModel, bias: Quantized) -> Array:
    return quantized.floats.constants.get(bias, quantized.stored[bias].values).astype(np.float64)


def _input_scale(quantized: QuantizedModel, bias: Quantized, new: Mapping[Quantized, _Levels]) -> float | None:
    x = quantized.inventory.by_value.get(bias.node.input[0]) if bias.node else None
    if x is None or x.is_constant or x.is_dynamic:
        return None
    return float(new[x].scale) if x in new else quantized.grids(x, CPU)[0].scale.item()


def _biases(quantized: QuantizedModel, new: Mapping[Quantized, _Levels]) -> Iterator[tuple[Quantized, _Levels]]:
    """An integer kernel takes a bias in steps of its input's scale times its weight's."""
    by_value = quantized.inventory.by_value
    for bias in (tensor for tensor in quantized.tensors if tensor.kind == "bias" and not tensor.quantizer):
        assert bias.node is not None
        x, weight = (by_value.get(name) for name in bias.node.input[:2])
        if (x in new or weight in new) and weight in quantized.stored and (step := _input_scale(quantized, bias, new)):
            own = new[weight].scale if weight in new else quantized.stored[weight].grid.scale.numpy()
            scale = np.asarray(step * own * attributes(bias.node).get("alpha", 1), np.float32)
            levels = np.rint(_float_bias(quantized, bias) / scale).clip(-2 * _LARGEST_BIAS + 1, 2 * _LARGEST_BIAS - 1)
            yield (
                bias,
                _Levels(
                    scale,
                    np.zeros(scale.shape, np.int32),
                    levels.astype(np.int32),
                    levels.ndim - 1 if scale.size > 1 else None,
                ),
            )


def _cure(
    quantized: QuantizedModel, new: Mapping[Quantized, _Levels], what: str, kind: str, description: str
) -> Cure | None:
    """The file's nodes stay as they are, in any form, and read new constants."""
    if not new:
        return None
    inventory, new = quantized.inventory, {**new, **dict(_biases(quantized, new))}
    builder, nodes = Builder.on_copy(inventory.saved), list[onnx.NodeProto]()
    names = {
        tensor: [
            builder.constant(f"{tensor.name}_{role}", np.asarray(array)) if array is not None else tensor.levels
            for role, array in (("quantized", levels.levels), ("scale", levels.scale), ("zero_point", levels.zero))
        ]
        for tensor, levels in new.items()
    }
    of_node = {
        node.name: tensor for tensor in new for node in (*tensor.dequantizers, *filter(None, [tensor.quantizer]))
    }
    scaling: dict[str, dict[str, str]] = {}
    for part in inventory.lowered.parts[::-1]:
        instead: dict[str, str] = {}
        for node in (node for node in part.lowered if node.name in of_node):
            first = int(node.op_type == "QuantizeLinear")
            instead |= zip(node.input[first:], names[of_node[node.name]][first:], strict=False)
        for node in map(copy_of, part.saved):
            own = scaling.get(node.output[0], instead) if node.output else instead
            node.input[:] = [own.get(name, name) if name else name for name in node.input]
            if node.name in of_node and (axis := new[of_node[node.name]].axis) is not None:
                kept = [attribute for attribute in node.attribute if attribute.name != "axis"]
                node.ClearField("attribute")
                node.attribute.extend([*kept, onnx.helper.make_attribute("axis", axis)])
            if is_op(part.saved[0], "MatMulInteger") and is_op(node, "Mul"):  # An earlier node multiplies the scales.
                scaling |= dict.fromkeys(set(node.input) - {part.saved[1].output[0]}, instead)
            nodes.append(node)
    source = builder.with_nodes(nodes[::-1])
    drop_unused(source.proto.graph)
    return Cure(source, Change(layer=f"the {what}", kind=kind, channels=(), description=description))
