"""Recognising an output that is the other side's but for its last step."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from bndiag.exact.rounding import WEIGHTED_ROLES
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.nodes import LAST, Node, Rewrite, link
from bndiag.graph.steps import Role, Step
from bndiag.measures.metric import class_axis, distance, in_float64
from bndiag.numerics.formats import FP32, Array, has_fractions
from bndiag.numerics.formats import is_float as holds_floats
from bndiag.runtimes.program import Program, Value, is_float
from bndiag.runtimes.rewritten import run_chain
from bndiag.sides.matching.sketches import Orientation, orient, orientations

_LONGEST_TAIL = 4
_FITS, _IMPROVES = 0.05, 20
"""Another ending counts if it leaves this little, which may be further faults, and this many times less."""
_FEWEST_LABELS = 2


@dataclass(frozen=True)
class LastStep:
    """`code` is the step in PyTorch, applied to y."""

    name: str
    node: Node
    code: str
    role: Role = "other"

    def function(self, x: Tensor) -> Tensor:
        return run_chain((self.node,), x)


@dataclass(frozen=True)
class Ending:
    """The other side's output is the model's `value`, and then `step` if there is one.

    `dropped` are the model's steps after that value, and `left` is the drift with this ending.
    """

    value: str
    dropped: tuple[Step, ...]
    step: LastStep | None
    orientation: Orientation
    left: float

    def rewrites(self, last: Step) -> tuple[Rewrite, ...]:
        """Those that give the model this ending; none if its output would get another type or shape."""
        added = (self.step.node,) if self.step else ()
        curves = [step for step in self.dropped if step.role != "view"]
        if any(step.role == "ranking" for step in curves) or (self.step and self.step.role == "ranking"):
            return ()
        if len(curves) < len(self.dropped) and (added or not curves):
            return ()
        sources = [self.value, *(step.outputs[0] for step in self.dropped)]
        passing = [
            Rewrite(step.name, source=x) for step, x in zip(self.dropped, sources, strict=False) if step in curves
        ]
        return *passing, *([Rewrite(last.name, after=added, stage=LAST)] if added else [])


def last_steps(rank: int) -> Iterator[LastStep]:
    """Those that a model often has on one side only."""
    yield LastStep("Sigmoid", link("Sigmoid"), "y.sigmoid()", "sigmoid")
    for axis in reversed(range(rank)):
        along = f" over axis {axis}" if rank > 2 or axis < rank - 1 else ""
        from_end = axis - rank
        yield LastStep(f"Softmax{along}", link("Softmax", axis=from_end), f"y.softmax({axis})", "softmax")
        yield LastStep(f"LogSoftmax{along}", link("LogSoftmax", axis=from_end), f"y.log_softmax({axis})")
        yield LastStep(f"ArgMax{along}", link("ArgMax", axis=axis), f"y.argmax({axis})", "ranking")
    yield LastStep("Tanh", link("Tanh"), "y.tanh()")
    yield LastStep("Relu", link("Relu"), "y.relu()")


def tail(program: Program, output: str) -> Iterator[tuple[str, tuple[Step, ...]]]:
    """The output and the values just before it, each with the steps after it. None of those has weights."""
    producers = program.graph.computing
    value, after = output, tuple[Step, ...]()
    while True:
        yield value, after
        step = producers.get(value)
        if step is None or step.role in WEIGHTED_ROLES or step.name in program.part_of or len(after) == _LONGEST_TAIL:
            return
        if len(data := {name for name in step.inputs if name in producers}) != 1:
            return
        value, after = data.pop(), (step, *after)


def find_ending(
    candidates: Sequence[tuple[str, tuple[Step, ...]]],
    values: Mapping[str, Value],
    expected: Array,
    drift: float,
    any_layout: bool = True,
) -> Ending | None:
    """The simplest ending that gives `expected`, from which the model's own is `drift` away."""
    found = [
        ending
        for value, dropped in candidates
        if is_float(values.get(value))
        for ending in _endings(value, dropped, values[value].double(), expected, any_layout)
    ]
    least = min((ending.left for ending in found), default=drift)
    if least < min(_FITS, drift / _IMPROVES):
        best = min((ending for ending in found if ending.left <= 2 * least + FP32.unit_roundoff), key=_complexity)
        return best if best.dropped or best.step else None
    # Another fault may hide the fit, but probabilities on one side alone still show a Softmax.
    own = values.get(candidates[0][0])
    if is_float(own) and holds_floats(expected) and _only_theirs_sum_to_one(to_array(own), expected):
        softmaxes = [ending for ending in found if ending.step and ending.step.role == "softmax" and not ending.dropped]
        return min(
            (ending for ending in softmaxes if ending.left < drift), key=lambda ending: ending.left, default=None
        )
    return None


def _endings(value: str, dropped: tuple[Step, ...], x: Tensor, expected: Array, any_layout: bool) -> Iterator[Ending]:
    for step in (None, *last_steps(x.ndim)):
        if step and step.role == "ranking" and (expected.size < _FEWEST_LABELS or has_fractions(expected)):
            continue
        computed = to_array(step.function(x) if step else x)
        layouts = (how for how in orientations(expected, computed.shape) if any_layout or how == "same")
        fits = ((distance(computed, orient(expected, computed.shape, how)), how) for how in layouts)
        if best := min(fits, key=lambda fit: fit[0], default=None):
            yield Ending(value, dropped, step, best[1], best[0])


def _only_theirs_sum_to_one(own: Array, expected: Array) -> bool:
    return (
        class_axis(in_float64(expected)) is not None and has_fractions(expected) and bool(((own < 0) | (own > 1)).any())
    )


def _complexity(ending: Ending) -> tuple[int, int]:
    return bool(ending.dropped) + bool(ending.step), len(ending.dropped)
