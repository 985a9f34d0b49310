"""Weights that were copied in another order than the step reads them, and a bias that only one side has."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import permutations
from typing import NamedTuple

import numpy as np
from torch import Tensor

from bndiag.explain.causes.correction import Correction, Place
from bndiag.graph.nodes import ARRANGING, Derived, Rewrite, link
from bndiag.graph.steps import channels_to_end, channels_to_front
from bndiag.runtimes.program import is_float

RULE = "weight-layout"
_MOST_PERMUTED = 4
"""A Concat of more tensors than this is only tried in reverse order."""
_MOST_FITTED_BIASES = 16
"""Each number costs a run per iteration. So a longer bias is found only where an anchor follows it."""
GATES = {"lstm": {"LSTM": "iofc", "lstm": "ifco"}, "gru": {"GRU": "zrh", "gru": "rzh"}}
"""The order in which ONNX and torch read the gates of each kind of layer."""


class _Layout(NamedTuple):
    """`how` completes "the other side has it ...", and `code` is `function` as an expression of w."""

    cause: str
    how: str
    code: str
    function: Callable[[Tensor], Tensor]
    common: bool = False


def corrections(place: Place) -> Iterator[Correction]:
    node = place.node
    if node.op in ("Conv", "ConvTranspose", "Gemm", "MatMul") and place.is_constant(node.operand(1)):
        yield from _rearranged(place)
        yield from _bias(place)
    elif node.op == "DepthToSpace":
        yield _pixel_shuffle(place)
    elif node.op == "Concat" and len(set(node.operands)) > 1 and len(place.variables) == len(node.operands):
        yield from _concat_orders(place)
    elif place.step.plain_op in GATES:
        yield from _gate_orders(place)
    elif place.step.role == "view":
        yield from _flatten_orders(place)


def _permuted(order: Sequence[int], cause: str, how: str, common: bool = False) -> _Layout:
    return _Layout(cause, how, f"w.permute{tuple(order)}", lambda w: w.permute(*order), common)


def _reshaped(shape: Sequence[int], order: Sequence[int]) -> Iterator[_Layout]:
    """One side has reshaped, and not transposed, a weight that was stored with its axes in this order."""
    stored, back = tuple(shape[axis] for axis in order), tuple(np.argsort(order).tolist())
    how = "with the same numbers in another order, as when a weight is reshaped instead of transposed"
    yield _Layout("reshaped", how, f"w.reshape{stored}.permute{back}", lambda w: w.reshape(stored).permute(back))
    code = f"w.permute{tuple(order)}.reshape(w.shape)"
    yield _Layout("reshaped", how, code, lambda w: w.permute(*order).reshape(w.shape))


def _kernel_layouts(shape: Sequence[int], groups: int) -> Iterator[_Layout]:
    spatial = tuple(range(2, len(shape)))
    turned, has_extent = spatial[::-1], max(shape[2:]) > 1
    if has_extent:
        if len(spatial) > 1 and shape[2:] == shape[2:][::-1]:
            yield _permuted((0, 1, *turned), "kernel-transposed", "with its spatial axes swapped", common=True)
        how = "flipped, as a true convolution has it"
        yield _Layout("kernel-flipped", how, f"w.flip{spatial}", lambda w: w.flip(spatial), common=True)
    if shape[0] == shape[1] > 1:
        yield _permuted((1, 0, *spatial), "channels-swapped", "with input and output channels swapped")
        if has_extent:
            how, code = "flipped, and with input and output channels swapped", f"w.transpose(0, 1).flip{spatial}"
            yield _Layout("channels-swapped", how, code, lambda w: w.transpose(0, 1).flip(spatial))
    for rows in dict.fromkeys((groups, shape[0] // groups)) if 1 < groups < shape[0] else ():
        code = f"w.unflatten(0, ({rows}, -1)).transpose(0, 1).flatten(0, 1)"
        how = "with the filters of its groups interleaved otherwise"
        yield _Layout("depthwise-order", how, code, partial(_interleaved, rows), common=True)
    orders = [(*spatial, 1, 0), (0, *spatial, 1), (*spatial, 0, 1)]  # Keras; TFLite; Keras's depthwise and transposed
    for order in orders if has_extent else orders[:1]:
        yield from _reshaped(shape, order)


def _interleaved(rows: int, weight: Tensor) -> Tensor:
    return weight.unflatten(0, (rows, -1)).transpose(0, 1).flatten(0, 1)


def _matrix_layouts(shape: Sequence[int]) -> Iterator[_Layout]:
    if len(shape) == 2 and shape[0] == shape[1] > 1:
        yield _Layout("transposed", "transposed", "w.T", lambda w: w.T, common=True)
    elif len(shape) == 2 and min(shape) > 1:
        code = "the original's weight.T, not its reshape"  # A recorded Linear reads its weight transposed.
        yield from (layout._replace(code=code) for layout in _reshaped(shape, (1, 0)))


def _rearranged(place: Place) -> Iterator[Correction]:
    node, weight = place.node, str(place.node.operands[1])
    shape, is_kernel = place.shape(weight), node.op.startswith("Conv")
    layouts = _kernel_layouts(shape, node.attributes.get("group", 1)) if is_kernel else _matrix_layouts(shape)
    for layout in layouts:
        yield Correction(
            RULE,
            layout.cause,
            place.part,
            f"reads its {'kernel' if is_kernel else 'matrix'} as stored",
            f"has it {layout.how}",
            f"replace its weight w by {layout.code}",
            (Rewrite(place.step.name, operands={1: Derived(weight, layout.function)}),),
            common=layout.common,
            groups=((layout.cause, layout.how, layout.code.partition("(")[0]),),
        )


def _bias(place: Place) -> Iterator[Correction]:
    """Before a norm, a missing bias cannot be told from another mean."""
    step, bias = place.step, place.node.operand(2)
    readers = place.replay.readers.get(step.outputs[0], ())
    if has_bias(place):
        rewrite = Rewrite(step.name, operands={2: Derived(str(bias), lambda values: 0 * values)})
        if place.is_constant(bias):
            yield Correction(
                RULE, "bias-added", place.part, "adds a bias", "has none", "use bias=False", (rewrite,), "bias"
            )
    elif not any(step.name in place.replay.part_of for step in readers):
        shape = place.shape(step.outputs[0])
        axis = 1 if step.role == "convolution" else len(shape) - 1
        if shape[axis] <= _MOST_FITTED_BIASES:
            yield dropped_bias(place, len(shape) - 1 - axis, [0.0] * shape[axis])


def has_bias(place: Place) -> bool:
    """Whether the step adds a bias, either itself or in an Add after it."""
    if place.step.op in ("FusedConv", "FusedGemm"):  # These have no `node` to ask.
        return True
    bias = place.value(place.node.operand(2))
    readers = place.replay.readers.get(place.step.outputs[0], ())
    adds = (step for step in readers if step.plain_op == "add")
    return bool(bias.any()) if bias is not None else any(any(map(place.is_constant, step.inputs)) for step in adds)


def dropped_bias(place: Place, later_axes: int, numbers: Sequence[float]) -> Correction:
    bias = np.reshape(numbers, (-1, *[1] * later_axes))
    return Correction(
        RULE,
        "bias-dropped",
        place.part,
        "has no bias",
        f"adds a bias of up to {np.abs(bias).max():.2g}",
        "use bias=True, and copy the original's bias",
        (Rewrite(place.step.name, after=(link("Add", bias),)),),
        aspect="bias",
        mistake="bias-dropped",
        groups=(),
        numbers=tuple(numbers),
        with_numbers=partial(dropped_bias, place, later_axes),
        must_fit=True,
    )


def _gate_orders(place: Place) -> Iterator[Correction]:
    """ONNX stacks a layer's directions on a first axis, and both its biases in one row."""
    step = place.step
    gates, is_onnx = GATES[step.plain_op][step.op], step.op.isupper()
    operands = place.node.operands[1:4] if is_onnx else [name for name in step.inputs if place.is_constant(name)]
    weights = [name for name in operands if isinstance(name, str) and place.is_constant(name)]
    weights = [name for name in weights if is_onnx or place.replay.program.stored_as(name)]

    def reordered(order: Sequence[int], w: Tensor) -> Tensor:
        axis = int(is_onnx)
        blocks = w.unflatten(axis, (2 if is_onnx and w.ndim == 2 else 1, len(order), -1))
        return blocks.index_select(axis + 1, w.new_tensor(order).long()).reshape(w.shape)

    for order in list(permutations(range(len(gates))))[1:] if weights else ():
        stored = ", ".join(gates[at] for at in np.argsort(order))
        yield Correction(
            RULE,
            "gate-order",
            place.part,
            f"reads its gates in the order {', '.join(gates)}",
            f"computes as if they were stored in the order {stored}",
            f"put the {len(gates)} blocks of each weight and bias in the order {[at + 1 for at in order]}",
            (Rewrite(step.name, constants={name: Derived(name, partial(reordered, order)) for name in weights}),),
            common=True,
        )


def _concat_orders(place: Place) -> Iterator[Correction]:
    operands = place.node.operands
    own = tuple(range(len(operands)))
    for order in list(permutations(own))[1:] if len(own) <= _MOST_PERMUTED else [own[::-1]]:
        rewrite = Rewrite(place.step.name, operands={at: operands[index] for at, index in enumerate(order)})
        spelt = ", ".join(str(index + 1) for index in order)
        words = "joins its inputs as they come", f"joins them in the order {spelt}", f"give torch.cat the order {spelt}"
        yield Correction(RULE, "concat-order", place.part, *words, (rewrite,))


def _pixel_shuffle(place: Place) -> Correction:
    own = place.node.attributes.get("mode", "DCR")
    other = "CRD" if own == "DCR" else "DCR"
    names = {"DCR": "TensorFlow's depth_to_space", "CRD": "PyTorch's PixelShuffle"}
    rows = place.node.attributes["blocksize"] ** 2
    reordered = f"x.unflatten(1, ({rows}, -1)).transpose(1, 2).flatten(1, 2)"
    return Correction(
        RULE,
        "pixel-shuffle",
        place.part,
        f"takes its channels as {names[own]} does",
        f"takes them as {names[other]} does",
        f"pass it {reordered}" if other == "DCR" else "use nn.PixelShuffle",
        (Rewrite(place.step.name, attributes={"mode": other}),),
        common=True,
    )


def _flatten_orders(place: Place) -> Iterator[Correction]:
    """A step that flattens an image's channels and positions into one axis may take them in another order."""
    x, result = place.step.inputs[0], place.value(place.step.outputs[0])
    if not (is_float(place.value(x)) and is_float(result)):
        return
    shape = place.shape(x)
    if result.ndim != 2 or sum(size > 1 for size in shape[1:]) < 2 or result.shape[1] != math.prod(shape[1:]):
        return
    rank = len(shape)
    last, first = channels_to_end(rank), channels_to_front(rank)
    orders = {first: "with its last axis first", last: "with axis 1 last, as Keras has the channels"}
    for order, how in reversed(orders.items()):
        rewrite = Rewrite(place.step.name, before={x: (link("Transpose", perm=list(order)),)}, stage=ARRANGING)
        words = "flattens its input as it is", f"flattens it {how}", f"use x.permute{order}.flatten(1)"
        yield Correction(RULE, "flatten-order", place.part, *words, (rewrite,), common=True)
