"""Other padding: where it goes, how much of it, what fills it, and the dilation that goes with it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bndiag.explain.causes.correction import Correction, Place
from bndiag.explain.causes.step.windows import POOLS, Window
from bndiag.graph.nodes import ARRANGING, Rewrite, link

RULE = "padding-mismatch"
_FILLS = {
    "constant": ("zeros", "constant"),
    "reflect": ("a reflection", "reflect"),
    "edge": ("copies of the edge", "replicate"),
    "wrap": ("the opposite edge", "circular"),
}
"""For each of ONNX's modes, this says what fills the padding, and PyTorch's name for that."""
_DILATIONS = (1, 2, 3, 4)
_AS_TENSORFLOW = ", as TensorFlow's `same` does"


def corrections(place: Place) -> Iterator[Correction]:
    if place.node.op == "Pad":
        yield from _explicit(place)
    elif place.node.op == "ConvTranspose":
        yield from _crops(place)
    elif place.node.op in ("Conv", *POOLS):
        window, source = Window.of(place), place.replay.producers.get(place.step.inputs[0])
        if source is None or Place(place.replay, source, place.values).node.op != "Pad" or any(window.pads):
            yield from _amounts(place, window)
            for other in dict.fromkeys([window, window.same()]):
                yield from _fills(place, other, window) if other.output == window.output else ()
        if place.node.op == "Conv":
            yield from _dilations(place, window)


def _spell(before: Sequence[int], after: Sequence[int]) -> str:
    pairs = [f"({first}, {last})" for first, last in zip(before, after, strict=True)]
    return pairs[0] if len(set(pairs)) == 1 else " by ".join(pairs)


def _for_torch(before: Sequence[int], after: Sequence[int]) -> tuple[int, ...]:
    """F.pad begins with the last axis."""
    return tuple(amount for pair in reversed(list(zip(before, after, strict=True))) for amount in pair)


def _argument(numbers: Sequence[int]) -> str:
    return str(numbers[0] if len(set(numbers)) == 1 else tuple(numbers))


def _padding_line(place: Place, window: Window) -> str:
    node = place.node
    fits_a_pool = all(2 * amount <= size for amount, size in zip(window.before, window.kernel, strict=True))
    if window.before == window.after and (node.op == "Conv" or fits_a_pool):
        return f"padding={_argument(window.before)}"
    fill = ", value=-math.inf" if node.op == "MaxPool" else ""
    line = f"F.pad(x, {_for_torch(window.before, window.after)}{fill}) and padding=0"
    if node.op == "AveragePool" and not node.attributes.get("count_include_pad"):
        line += "; then divide by the same pool of torch.ones_like(x), so that the padding does not count"
    return line


def _other_amounts(own: Window) -> Iterator[tuple[Window, str]]:
    """Yields each other padding with the name of its convention, which is also the finding's cause."""
    none, whole = tuple(0 for _ in own.sizes), tuple(span - 1 for span in own.spans)
    yield own.same(), "tensorflow-same"
    yield own.symmetric(), "symmetric"
    yield own.padded(none, none), "amount"
    yield own.same().mirrored(), "amount"
    yield own.padded(whole, none), "amount"  # causal
    yield own.padded(none, whole), "amount"
    for change in (-1, 1):
        yield own.padded(*(tuple(max(0, n + change) for n in side) for side in (own.before, own.after))), "amount"
        yield own.padded(tuple(n + change for n in own.before), tuple(n - change for n in own.after)), "amount"


def _amounts(place: Place, own: Window) -> Iterator[Correction]:
    seen = {(own.before, own.output)}
    for other, cause in _other_amounts(own) if max(own.spans) > 1 else ():
        if (other.before, other.output) in seen or min(other.pads) < 0 or min(other.output) < 1:
            continue
        seen.add((other.before, other.output))
        if other.before == other.after and cause == "tensorflow-same" and other.before == own.symmetric().before:
            cause = "symmetric"
        attributes: dict[str, object] = {"pads": other.pads, "auto_pad": None}
        if cause == "tensorflow-same" and other.suits_auto_pad:  # This holds for inputs of any size.
            attributes = {"pads": None, "auto_pad": "SAME_UPPER"}
        yield Correction(
            RULE,
            cause,
            place.part,
            f"pads {_spell(own.before, own.after)}",
            f"pads {_spell(other.before, other.after)}{_AS_TENSORFLOW if cause == 'tensorflow-same' else ''}",
            f"use {_padding_line(place, other)}",
            (Rewrite(place.step.name, attributes=attributes, reshapes=other.output != own.output),),
            common=cause != "amount",
            mistake=None if cause == "amount" else cause,
        )


def _fills(place: Place, window: Window, own: Window) -> Iterator[Correction]:
    """A MaxPool ignores its padding, but not that of a ZeroPadding layer before it."""
    if not any(window.pads) or place.node.op == "AveragePool":
        return
    is_pool, x = place.node.op == "MaxPool", place.step.inputs[0]
    pads = np.array([0, 0, *window.before, 0, 0, *window.after])
    for mode in ["constant"] if is_pool else [fill for fill in _FILLS if fill != "constant"]:
        fill, torch_name = _FILLS[mode]
        line = f'F.pad(x, {_for_torch(window.before, window.after)}, mode="{torch_name}") and padding=0'
        where, own_where = (f" {_spell(side.before, side.after)}" * (window != own) for side in (window, own))
        rewrite = Rewrite(
            place.step.name,
            attributes={"pads": [0] * len(window.pads), "auto_pad": None},
            before={x: (link("Pad", pads, mode=mode),)},
            stage=ARRANGING,
        )
        yield Correction(
            RULE,
            "mode",
            place.part,
            f"leaves its padding{own_where} out of the maximum" if is_pool else f"pads{own_where} with zeros",
            f"pads{where} with {fill}",
            f"use {line}" if is_pool or window != own else f'use padding_mode="{torch_name}"',
            (rewrite,),
            common=is_pool,
        )


def _dilations(place: Place, own: Window) -> Iterator[Correction]:
    """The padding grows or shrinks with the dilation, so that the output keeps its size."""
    for dilation in _DILATIONS if max(own.kernel) > 1 else ():
        other = replace(own, dilations=tuple(dilation if size > 1 else 1 for size in own.kernel))
        growth = [new - old for new, old in zip(other.spans, own.spans, strict=True)]
        before = tuple(amount + more // 2 for amount, more in zip(own.before, growth, strict=True))
        after = tuple(amount + more - more // 2 for amount, more in zip(own.after, growth, strict=True))
        if any(growth) and min(*before, *after) >= 0:
            attributes = {"dilations": list(other.dilations), "pads": [*before, *after], "auto_pad": None}
            yield Correction(
                RULE,
                "dilation",
                place.part,
                f"has dilation {max(own.dilations)}",
                f"has dilation {dilation}",
                f"use dilation={_argument(other.dilations)} and {_padding_line(place, other.padded(before, after))}",
                (Rewrite(place.step.name, attributes=attributes),),
            )


def _explicit(place: Place) -> Iterator[Correction]:
    node, correction = place.node, partial(Correction, RULE)
    if node.operand(3) is not None or (amounts := place.value(node.operand(1))) is None:
        return
    own = np.reshape(amounts.tolist(), (2, -1))
    padded = np.flatnonzero(own.any(0))
    if not padded.size:
        return
    mode, (before, after) = node.attributes.get("mode", "constant"), own[:, padded].tolist()
    value = place.value(node.operand(2))
    number = float(value.flatten()[0]) if mode == "constant" and value is not None and value.flatten().shape[0] else 0
    fill, options = _FILLS[mode][0], "" if mode == "constant" else f', mode="{_FILLS[mode][1]}"'
    if number:
        fill, options = f"{number:.4g}", f", value={number:.6g}"
    for other in (fill for fill in _FILLS if fill != mode or number):
        rewrite, name = Rewrite(place.step.name, attributes={"mode": other}, operands={2: None}), _FILLS[other][1]
        line = f'use mode="{name}" in F.pad, or padding_mode="{name.replace("constant", "zeros")}" in a convolution'
        words = f"pads with {fill}", f"pads with {_FILLS[other][0]}", line
        yield correction("mode", place.part, *words, (rewrite,), aspect="mode", common=True)
    for shift in (1, -1, 2, -2, 3, -3):
        moved = own.copy()
        moved[:, padded] += [[shift], [-shift]]
        if moved.min() >= 0:
            line = f"use F.pad(x, {_for_torch(*moved[:, padded[0] :].tolist())}{options})"
            words = f"pads {_spell(before, after)}", f"pads {_spell(*moved[:, padded].tolist())}", line
            rewrite = Rewrite(place.step.name, operands={1: moved.flatten()})
            yield correction("amount", place.part, *words, (rewrite,), common=abs(shift) == 1)


def _crops(place: Place) -> Iterator[Correction]:
    """A transposed convolution's padding is what it cuts off its full result."""
    window, result = Window.of(place), place.shape(place.step.outputs[0])[2:]
    axes = zip(window.sizes, window.strides, window.spans, result, strict=True)
    totals = [(size - 1) * stride + span - kept for size, stride, span, kept in axes]
    options = place.node.attributes
    own, halves = list(window.before), [total // 2 for total in totals]
    if options.get("auto_pad", "").startswith("SAME") or options.get("output_shape"):
        own = halves if options.get("auto_pad") == "SAME_UPPER" else [total - total // 2 for total in totals]
    starts = [halves, *([min(start, total) for total in totals] for start in range(max(totals) + 1))]
    for before in map(list, dict.fromkeys(map(tuple, starts))):
        if before == own or min(totals) < 0:
            continue
        after, own_after = ([total - cut for total, cut in zip(totals, side, strict=True)] for side in (before, own))
        attributes = {"pads": [*before, *after], "auto_pad": None, "output_padding": None, "output_shape": None}
        cut = _for_torch([-amount for amount in before], [-amount for amount in after])
        yield Correction(
            RULE,
            "tensorflow-same" if before == halves else "amount",
            place.part,
            f"crops {_spell(own, own_after)} from its full result",
            f"crops {_spell(before, after)}{_AS_TENSORFLOW if before == halves else ''}",
            f"use padding=0 and output_padding=0, then F.pad(y, {cut})",
            (Rewrite(place.step.name, attributes=attributes),),
            common=True,
        )
