"""The sliding window of a convolution or a pool."""

import math
from dataclasses import dataclass, replace

from bndiag.explain.causes.correction import Place

POOLS = ("MaxPool", "AveragePool")
Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """Each field has an entry per spatial axis. `sizes` are those of the input."""

    sizes: Sizes
    kernel: Sizes
    strides: Sizes
    dilations: Sizes
    before: Sizes
    after: Sizes
    ceil_mode: bool = False

    @classmethod
    def of(cls, place: Place) -> "Window":
        node, sizes = place.node, place.shape(place.node.operands[0])[2:]
        options, rank = node.attributes, len(sizes)
        kernel = options["kernel_shape"] if node.op in POOLS else place.shape(node.operands[1])[2:]
        strides, dilations = (tuple(options.get(key) or [1] * rank) for key in ("strides", "dilations"))
        pads, auto_pad = tuple(options.get("pads") or [0] * 2 * rank), options.get("auto_pad", "")
        window = cls(sizes, tuple(kernel), strides, dilations, pads[:rank], pads[rank:], bool(options.get("ceil_mode")))
        if not auto_pad.startswith("SAME"):
            return window
        return window.same() if auto_pad == "SAME_UPPER" else window.same().mirrored()

    @property
    def spans(self) -> Sizes:
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations, strict=True))

    @property
    def pads(self) -> list[int]:
        return [*self.before, *self.after]

    @property
    def output(self) -> Sizes:
        found = []
        for size, span, stride, before, after in zip(
            self.sizes, self.spans, self.strides, self.before, self.after, strict=True
        ):
            moves = (math.ceil if self.ceil_mode else math.floor)((before + size + after - span) / stride)
            starts_in_padding = self.ceil_mode and moves * stride >= before + size
            found.append(moves + 1 - starts_in_padding)
        return tuple(found)

    @property
    def suits_auto_pad(self) -> bool:
        """onnxruntime refuses it with a dilation, and pads by less than nothing where the window skips inputs."""
        covers = all(size >= stride for size, stride in zip(self.kernel, self.strides, strict=True))
        return covers and max(self.dilations) == 1 and not self.ceil_mode

    def padded(self, before: Sizes, after: Sizes) -> "Window":
        return replace(self, before=before, after=after)

    def same(self) -> "Window":
        """Pads as TensorFlow does: just enough for size / stride results, with the odd element at the end."""
        axes = zip(self.sizes, self.spans, self.strides, strict=True)
        totals = [max(0, (math.ceil(size / stride) - 1) * stride + span - size) for size, span, stride in axes]
        return self.padded(tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals))

    def mirrored(self) -> "Window":
        return self.padded(self.after, self.before)

    def symmetric(self) -> "Window":
        half = tuple((span - 1) // 2 for span in self.spans)
        return self.padded(half, half)
