"""A layer, convolution or matrix multiplication whose channels are off by a gain and a shift, for no known reason."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from bndiag.exact.edits import AffineEdit
from bndiag.explain.causes.correction import Place
from bndiag.explain.causes.step.weight_layout import dropped_bias, has_bias
from bndiag.explain.search.explanation import Explanation
from bndiag.explain.search.fitting import ITERATIONS, PROGRESS, SINGULAR
from bndiag.explain.search.noise import FP32_NOISE
from bndiag.explain.search.segment import Problem, Segment
from bndiag.graph.steps import Step, downstream
from bndiag.sides.matching.sketches import channel_axis

SCALING_OPS = ("add", "sub", "mul", "div")
_MOST_PARTS = 3
"""Each fit takes dozens of runs, and a part further back is seldom told apart."""
_CLEARLY_BETTER = 16
"""A channel differs if the fit divides its squared error by this."""
_ALMOST_AS_GOOD = 2
"""A gain or a shift alone is named if it leaves at most this multiple of what both leave."""
_FEWEST_FOR_A_GAIN = 4
"""With fewer values in a channel, two numbers would fit anything, so only the shift is fitted."""
_CONSTANT = 1e-7
"""A channel whose spread is this small beside its mean varies by rounding alone."""
_NUDGE = 1e-6
"""This is the relative step of the finite differences."""


def explain(problem: Problem) -> list[Explanation]:
    segment, target = problem.segment, problem.segment.anchor.target
    if target.min() == target.max():  # A gain of 0 would fit, and say nothing.
        return []
    for part in [part for part in _last_parts(segment) if part not in segment.accepted][:_MOST_PARTS]:
        step = segment.last_step(part)
        y = segment.values.get(step.outputs[0])
        if y is None or y.ndim < 2 or target.ndim < 2 or not y.isfinite().all():
            continue
        if part in problem.originals:
            axis = problem.originals[part].norm.channel_axis(y.ndim)
        elif step.role == "convolution":
            axis = 1
        else:
            axis = -1 if step.role == "matrix product" else _scaled_axis(segment, step, y)
        target_axis = _axis_at_the_end(segment, step, axis, y.ndim)
        if target_axis >= target.ndim or y.shape[axis] != target.shape[target_axis]:
            continue
        edit, leftover = fit_affine(segment, part, y, axis, target_axis)
        if leftover <= problem.goal:
            return [_describe(problem, part, edit, leftover, target_axis)]
    return []


def _scaled_axis(segment: Segment, step: Step, y: Tensor) -> int:
    """Returns the axis of the result along which the step's constant varies."""
    place = Place(segment.replay, step, segment.values)
    for shape in (place.shape(name) for name in step.inputs if place.is_constant(name)):
        if len(axes := [axis for axis, size in enumerate(shape) if size > 1]) == 1:
            return y.ndim - len(shape) + axes[0]
    return channel_axis(tuple(y.shape))


def _axis_at_the_end(segment: Segment, step: Step, axis: int, rank: int) -> int:
    """Follows an axis of this step's result through the later Transposes of the segment."""
    for later in downstream(segment.steps, [step.name]):
        node = segment.replay.program.node(later) if later.role == "view" else None
        if node and node.op == "Transpose" and len(order := list(node.attributes.get("perm", ()))) == rank:
            axis = order.index(axis % rank)
    return axis


def _last_parts(segment: Segment) -> Iterator[str]:
    """The last layer, convolution, matrix multiplication or Mul + Add on each path to the anchor."""
    replay, inside = segment.replay, {step.name for step in segment.steps}
    pending, seen = [segment.anchor.value], set()
    while pending:
        value = pending.pop(0)
        step = replay.producers.get(value)
        if step is None or step.name not in inside or step.given or value in seen or value in segment.known:
            continue
        seen.add(value)
        variables = [name for name in step.inputs if name in segment.values]
        has_weights = step.name in replay.part_of or step.is_product
        if has_weights or (step.plain_op in SCALING_OPS and len(variables) == 1):
            yield replay.part(value)
        if not has_weights:
            pending += variables


def _describe(problem: Problem, part: str, edit: AffineEdit, leftover: float, target_axis: int) -> Explanation:
    """Names the channels that differ, and whether by a gain, a shift or both."""
    segment, layer = problem.segment, problem.originals.get(part)
    one, zero = torch.ones_like(edit.gain), torch.zeros_like(edit.gain)

    def squares(edit: AffineEdit) -> Tensor:
        return segment.error({part: edit}).movedim(target_axis, 0).flatten(1).square().sum(1)

    def left(edit: AffineEdit) -> float:
        return squares(edit).sum().sqrt().item()

    shifts = edit.shift
    before, after = squares(AffineEdit(one, zero, edit.axis)), squares(edit)
    differs = before > _CLEARLY_BETTER * torch.maximum(after, after.mean())
    edit = AffineEdit(torch.where(differs, edit.gain, 1), torch.where(differs, edit.shift, 0), edit.axis)
    enough = max(_ALMOST_AS_GOOD * max(leftover, left(edit)), min(problem.goal, FP32_NOISE))
    has_channels = layer is not None and layer.parameters.bias.size == len(one)
    bias = torch.from_numpy(layer.parameters.bias).to(one) if layer and has_channels else zero
    gain, shift = (edit.gain - 1).abs().max().item(), edit.shift.abs().max().item()
    if left(replace(edit, gain=one)) <= enough:
        cause, how = "shift", f"a shift of up to {shift:.2g}"
    elif left(replace(edit, shift=bias * (1 - edit.gain))) <= enough:
        cause, how = "gain", f"a gain that is off by up to {gain:.2%}"
    else:
        cause, how = "gain-and-shift", f"a gain off by up to {gain:.2%} and a shift of up to {shift:.2g}"
    input_is_known = any(site.layer == part and site.input in segment.known for site in segment.sites)
    if layer is not None and not input_is_known:
        how += "; the bias or scale of the step before it would show in the same way"
    place = Place(segment.replay, step := segment.last_step(part), segment.values)
    if cause == "shift" and layer is None and step.is_product and not has_bias(place):
        later_axes = len(place.shape(step.outputs[0])) - 2 if step.role == "convolution" else 0
        return Explanation.of([dropped_bias(place, later_axes, shifts.tolist())], leftover)
    rule = "fold-mismatch" if layer is None else "parameter-mismatch"
    channels = tuple(differs.nonzero().flatten().tolist())
    return Explanation(rule, cause, how, {part: edit}, channels=channels, leftover=leftover)


def fit_affine(segment: Segment, part: str, y: Tensor, axis: int, target_axis: int) -> tuple[AffineEdit, float]:
    """Fits a gain and a shift to `y`, the output of `part`, and returns the edit and its leftover.

    The channels are fitted independently, so each channel's error must depend on that channel alone.
    """
    target = segment.anchor.target

    def rows(x: Tensor) -> Tensor:
        return x.movedim(axis if x is y else target_axis, 0).flatten(1) if x.ndim > 1 else x[:, None]

    def error(gain: Tensor, shift: Tensor) -> Tensor:
        return rows(segment.error({part: AffineEdit(gain, shift, axis)}))

    one, zero = torch.ones_like(rows(y)[:, 0]), torch.zeros_like(rows(y)[:, 0])
    with_gain = rows(target).shape[1] >= _FEWEST_FOR_A_GAIN
    centre, spread = rows(y).mean(1), rows(y).std(1, correction=0)
    varies, unit = spread > _CONSTANT * centre.abs(), _NUDGE * (rows(y).abs().amax(1) + _NUDGE)
    gain, shift, current = one, zero, error(one, zero)

    def consider(new_gain: Tensor, new_shift: Tensor) -> None:
        nonlocal gain, shift, current
        trial = error(new_gain, new_shift)
        better = trial.norm(dim=1) < current.norm(dim=1)
        gain, shift = torch.where(better, new_gain, gain), torch.where(better, new_shift, shift)
        current = torch.where(better[:, None], trial, current)

    if y.shape == target.shape and axis == target_axis:  # From this start, a ReLU lets errors through.
        weights = (rows(target) != 0).double()
        slope, offset = _solve(
            weights * (rows(y) - centre[:, None]), weights, rows(target).double(), varies & with_gain
        )
        if with_gain:
            consider(torch.where(varies, slope, 1), offset - torch.where(varies, slope, 1) * centre)
    for _ in range(ITERATIONS):
        before = current.norm()
        by_gain = (error(gain + _NUDGE, shift - _NUDGE * centre) - current) / _NUDGE
        by_shift = (error(gain, shift + unit) - current) / unit[:, None]
        more_gain, more_shift = _solve(by_gain, by_shift, -current, varies & with_gain)
        consider(gain + more_gain, shift + more_shift - more_gain * centre)
        if not current.norm() < PROGRESS * before:
            break
    return AffineEdit(gain, shift, axis), current.norm().item() if rows(target).shape[1] > 1 else math.inf


def _solve(a: Tensor, b: Tensor, target: Tensor, use_a: Tensor) -> tuple[Tensor, Tensor]:
    """Solves least squares for each row: the multiples of `a` and `b` whose sum is nearest to `target`."""
    aa, ab, bb = (a * a).sum(1), (a * b).sum(1), (b * b).sum(1)
    at, bt = (a * target).sum(1), (b * target).sum(1)
    determinant = aa * bb - ab * ab
    first = torch.where(use_a & (determinant > SINGULAR * aa * bb), (at * bb - bt * ab) / determinant, 0)
    return first.nan_to_num(0, 0, 0), ((bt - first * ab) / bb).nan_to_num(0, 0, 0)
