"""Convolutions and pooling."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from bndiag.errors import Unsupported
from bndiag.runtimes import float64_convolution
from bndiag.runtimes.onnx.operators.registry import Ints, along, at_least_float32, operator


@dataclass(frozen=True)
class _Window:
    """A sliding window, with an entry per spatial axis. `overhang` is what ceil mode adds at the end."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]
    overhang: list[int]

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations, strict=True)]

    def pad(self, x: Tensor, value: float = 0.0, overhang_value: float | None = None) -> Tensor:
        x = _pad(x, self.before, self.after, value)
        return _pad(x, [0] * len(self.kernel), self.overhang, value if overhang_value is None else overhang_value)

    def contents(self, padded: Tensor) -> Tensor:
        """The spatial axes count the windows, and as many new axes at the end run through each."""
        for axis, (span, stride, gap) in enumerate(zip(self.spans, self.strides, self.dilations, strict=True)):
            padded = padded.unfold(axis + 2, span, stride)[..., ::gap]
        return padded

    def sums(self, padded: Tensor) -> Tensor:
        return self.contents(padded).sum(list(range(-len(self.kernel), 0)))


def _pad(x: Tensor, before: Ints, after: Ints, value: float = 0.0) -> Tensor:
    amounts = [amount for pair in reversed(list(zip(before, after, strict=True))) for amount in pair]
    return functional.pad(x, amounts, value=value) if any(amounts) else x


def _halve(totals: Ints, auto_pad: str) -> tuple[list[int], list[int]]:
    """Split each padding between the two ends; the odd one goes last only for SAME_UPPER."""
    small, large = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (small, large) if auto_pad == "SAME_UPPER" else (large, small)


def _window(
    x: Tensor, kernel: Ints, auto_pad: str, pads: Ints, strides: Ints, dilations: Ints, ceil_mode: int = 0
) -> _Window:
    rank, sizes = len(kernel), x.shape[2:]
    strides, dilations, pads = (
        list(strides or [1] * rank),
        list(dilations or [1] * rank),
        list(pads or [0] * 2 * rank),
    )
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]
    before, after = pads[:rank], pads[rank:]
    if auto_pad.startswith("SAME"):
        needed = [(math.ceil(n / s) - 1) * s + span - n for n, s, span in zip(sizes, strides, spans, strict=True)]
        before, after = _halve([max(0, size) for size in needed], auto_pad)
    # onnxruntime lets a pool's one window hang over an input that is too small for it.
    overhang = [max(0, span - n - a - b) for span, n, a, b in zip(spans, sizes, before, after, strict=True)]
    for axis in range(rank) if ceil_mode else ():
        padded, stride = before[axis] + sizes[axis] + after[axis], strides[axis]
        last_start = math.ceil((padded - spans[axis]) / stride) * stride
        if last_start < before[axis] + sizes[axis]:  # a window that starts in the padding is dropped
            overhang[axis] = max(last_start, 0) + spans[axis] - padded
    return _Window(list(kernel), strides, dilations, before, after, overhang)


def _for_rank(name: str, rank: int) -> Callable[..., Tensor]:
    if not 1 <= rank <= 3:
        raise Unsupported(f"{rank} spatial axes are not covered")
    return getattr(functional, f"{name}{rank}d")


@operator("Conv")
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = _window(x, weight.shape[2:], auto_pad, pads, strides, dilations)
    padding = window.before
    if window.before != window.after:
        x, padding = _pad(x, window.before, window.after), [0] * len(padding)
    operands = x, weight, bias, window.strides, padding, window.dilations, group
    y = float64_convolution.convolve(*operands)
    return _for_rank("conv", x.ndim - 2)(*operands) if y is None else y


@operator("ConvTranspose")
def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    rank = x.ndim - 2
    window = _window(x, weight.shape[2:], "NOTSET", pads, strides, dilations)
    y = _for_rank("conv_transpose", rank)(x, weight, None, window.strides, 0, 0, group, window.dilations)
    y = _pad(y, [0] * rank, output_padding or [0] * rank)
    before, after = window.before, window.after
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] or [n * s for n, s in zip(x.shape[2:], window.strides, strict=True)]
        surplus = [size - target for size, target in zip(y.shape[2:], wanted, strict=True)]
        before, after = _halve([max(0, size) for size in surplus], auto_pad)
        after = [end + min(0, extra) for end, extra in zip(after, surplus, strict=True)]
    y = _pad(y, [-size for size in before], [-size for size in after])
    return y if bias is None else y + along(bias, 1, y.ndim)


@operator("Col2Im")
def columns_to_image(
    columns: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    """Each element of a block is added to the pixel from which a sliding window would have taken it."""
    sizes, block = image_shape.tolist(), block_shape.tolist()
    pixels = math.prod(sizes)
    numbered = torch.arange(1, pixels + 1, device=columns.device).reshape(1, 1, *sizes)  # number 0 is the padding
    window = _window(numbered, block, "NOTSET", pads, strides, dilations)
    targets = window.contents(window.pad(numbered)).reshape(-1, math.prod(block)).T.flatten()
    by_channel = at_least_float32(columns).unflatten(1, (-1, math.prod(block))).flatten(2)
    image = by_channel.new_zeros(*by_channel.shape[:2], pixels + 1).index_add(2, targets, by_channel)
    return image[..., 1:].unflatten(2, sizes).to(columns.dtype)


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> tuple[Tensor, Tensor]:
    window = _window(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    padded = window.pad(x if x.is_floating_point() else x.double(), -math.inf)
    pool = _for_rank("max_pool", x.ndim - 2)
    y, positions = pool(padded, window.kernel, window.strides, 0, window.dilations, return_indices=True)

    # torch counts within one padded channel, the standard within the whole unpadded tensor.
    sizes, spatial = x.shape[2:], range(x.ndim - 2)
    within = torch.arange(math.prod(sizes), device=x.device)
    within = within.reshape(sizes[::-1]).permute(*reversed(spatial)) if storage_order else within.reshape(sizes)
    starts = torch.arange(x.shape[0] * x.shape[1], device=x.device) * math.prod(sizes)
    indices = window.pad(within).flatten()[positions] + starts.reshape(*x.shape[:2], *[1 for _ in spatial])
    return y.to(x.dtype), indices


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = _window(x, kernel_shape, "NOTSET", pads, strides, ())
    axes = zip(x.shape[2:], window.strides, window.kernel, window.before, window.after, strict=True)
    shape = [*x.shape[:2], *((n - 1) * stride + size - before - after for n, stride, size, before, after in axes)]
    shape = shape if output_shape is None else output_shape.tolist()
    return x.new_zeros(math.prod(shape)).scatter(0, indices.flatten(), x.flatten()).reshape(shape)


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = _window(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))  # half-precision kernels sum in float32
    counts = window.sums(window.pad(torch.ones_like(wide[:1, :1]), float(count_include_pad), 0.0))
    return (window.sums(window.pad(wide)) / counts).to(x.dtype)


@operator("LpPool", since=2)
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = _window(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return window.sums(window.pad(x.abs() ** p)) ** (1 / p)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True)


@operator("GlobalLpPool", since=2)
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return torch.linalg.vector_norm(x, p, list(range(2, x.ndim)), keepdim=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), keepdim=True)
