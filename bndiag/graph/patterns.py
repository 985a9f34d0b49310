"""Finding the norms that a model writes out as arithmetic on the statistics of their own input.

From a value x on, each step's result is multiplied out in x, its mean, its mean square and one divisor. So the order in
which the steps were written does not matter: they are a norm if that gives (x - mean) / divisor * scale + bias.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bndiag.graph.polynomials import MEAN, ONE, SQUARES, Monomial, NotANorm, Polynomial, X
from bndiag.layers.layer_norm import LayerNorm
from bndiag.numerics.batch_norm import Formula
from bndiag.numerics.formats import Array

_ANY_COUNT = 1021
"""This stands for the number of values in a group, where only a run would show it."""
_SAME = 1e-3
"""A factor such as n / (n - 1) may be stored in fp16."""
_LONGEST_WAY_BACK = 8


class Count(NamedTuple):
    """An operand that is the number of values in a group, plus `offset`."""

    offset: float = 0.0


@dataclass(frozen=True, eq=False)
class ArithmeticStep:
    """A step under ONNX's name for it, or as Rsqrt, Variance or Same. `axes` are those of a reduction.

    An operand that depends on the model's inputs is a value's name.
    """

    name: str
    op: str
    operands: Sequence[str | Array | Count]
    output: str
    axes: tuple[int, ...] = ()
    unbiased: bool = False


class Read(NamedTuple):
    """A constant, as the operand of a step."""

    step: str
    place: int
    values: Array


@dataclass(frozen=True)
class WrittenNorm:
    """`reads` has the "scale", "bias" and "epsilon" that it has. With `one_pass`, its variance is E[x^2] - E[x]^2."""

    steps: tuple[str, ...]
    input: str
    output: str
    norm: LayerNorm
    epsilon: float
    reads: Mapping[str, Sequence[Read]]
    one_pass: bool


CountOf = Callable[[str, tuple[int, ...]], int | None]
"""How many values of the named one lie along these axes, if that is known."""


def written_norms(steps: Sequence[ArithmeticStep], others_read: set[str], count_of: CountOf) -> Iterator[WrittenNorm]:
    """`steps` are in running order. `others_read` has the values that are outputs, or that any other step reads."""
    graph = _Steps(steps, others_read)
    for root in filter(_is_a_root, steps):
        found = (_Expansion(graph, root, x, count_of).norm() for x in graph.possible_inputs(root))
        if norm := next(filter(None, found), None):
            yield norm


def _exponent(step: ArithmeticStep) -> float | None:
    if step.op == "Pow":
        exponent = step.operands[1]
        return float(exponent.item()) if isinstance(exponent, np.ndarray) and exponent.size == 1 else None
    return {"Sqrt": 0.5, "Rsqrt": -0.5, "Reciprocal": -1.0}.get(step.op)


def _is_a_root(step: ArithmeticStep) -> bool:
    return _exponent(step) in (0.5, -0.5) and isinstance(step.operands[0], str)


def _variables(step: ArithmeticStep) -> list[str]:
    return [operand for operand in step.operands if isinstance(operand, str)]


class _Steps:
    def __init__(self, steps: Sequence[ArithmeticStep], others_read: set[str]) -> None:
        self.steps, self.others_read = steps, others_read
        self.producers = {step.output: step for step in steps}
        self.readers: dict[str, list[int]] = defaultdict(list)
        for place, step in enumerate(steps):
            for name in _variables(step):
                self.readers[name].append(place)

    def _behind(self, name: str, *ops: str) -> str:
        while (step := self.producers.get(name)) and step.op in ops and len(set(_variables(step))) == 1:
            if step.op == "Mul" and len(_variables(step)) == 1:
                break
            name = _variables(step)[0]
        return name

    def possible_inputs(self, root: ArithmeticStep) -> list[str]:
        """The operand of the last reduction before the root may be the input: before its centring, or after."""
        step: ArithmeticStep | None = root
        for _ in range(_LONGEST_WAY_BACK):
            step = self.producers.get(_variables(step)[0]) if step and _variables(step) else None
            if step and step.axes:
                squared = self._behind(_variables(step)[0], "Same", "Pow", "Mul", "Abs")
                centring = self.producers.get(squared)
                centred = _variables(centring) if centring and centring.op == "Sub" else []
                return [*(self._behind(name, "Same") for name in centred[:1]), squared]
        return []


class _Expansion:
    """Expands the steps after `x` into polynomials, in which the result of `root` is the divisor."""

    def __init__(self, graph: _Steps, root: ArithmeticStep, x: str, count_of: CountOf) -> None:
        self._graph, self._root, self._x, self._count_of = graph, root, x, count_of
        self._values = {x: Polynomial({X: 1.0})}
        self._axes: tuple[int, ...] = ()
        self._constants: dict[bytes, list[Read]] = defaultdict(list)
        self._formula, self._epsilon = Formula(), 0.0
        self._epsilon_reads: list[Read] = []
        self._centres_first = False

    def norm(self) -> WrittenNorm | None:
        """The longest norm that the steps form. It ends early where another step reads a value within it."""
        found, pending, seen = None, list(self._graph.readers[self._x]), set[int]()
        heapq.heapify(pending)
        while pending:
            step = self._graph.steps[place := heapq.heappop(pending)]
            if place in seen or not self._values.keys() >= set(_variables(step)):
                continue
            seen.add(place)
            try:
                self._values[step.output] = self._result(step)
            except NotANorm:
                continue
            if step.op != "Same" and (longer := self._ending_with(step)):
                if found and not self._continues(found, longer):
                    break
                found = longer
            for reader in self._graph.readers[step.output]:
                heapq.heappush(pending, reader)
        return found

    def _continues(self, shorter: WrittenNorm, longer: WrittenNorm) -> bool:
        added = {
            step.name: step for step in self._graph.steps if step.name in longer.steps[len(shorter.steps) - 1 : -1]
        }
        outputs = [step.output for step in added.values()]
        readers = {self._graph.steps[place].name for name in outputs for place in self._graph.readers[name]}
        return readers <= set(longer.steps) and self._graph.others_read.isdisjoint(outputs)

    @property
    def _count(self) -> int | None:
        return self._count_of(self._x, self._axes) if self._axes else None

    def _operand(self, step: ArithmeticStep, place: int) -> Polynomial:
        operand = step.operands[place]
        if isinstance(operand, str):
            return self._values[operand]
        if isinstance(operand, Count):
            return Polynomial({ONE: (self._count or _ANY_COUNT) + operand.offset})
        if operand.size == 1:
            return Polynomial({ONE: float(operand.item())})
        key = repr(operand.shape).encode() + operand.tobytes()
        self._constants[key].append(Read(step.name, place, operand))
        return Polynomial({Monomial(vectors=(key,)): 1.0})

    def _result(self, step: ArithmeticStep) -> Polynomial:
        first, *others = (self._operand(step, place) for place in range(len(step.operands)))
        if step is self._root:
            self._take_root(first)
            return Polynomial({Monomial(divisor=1 if _exponent(step) == 0.5 else -1): 1.0})
        if step.axes:
            return self._reduced(step, first)
        if step.op in ("Add", "Max") and (guarded := self._with_epsilon(step, first, others[0])):
            return guarded
        match step.op:
            case "Same":
                return first
            case "Abs" if self._is_squared(step):
                return first
            case "Relu" if first.is_a_statistic:
                return first
            case "Neg":
                return first * -1.0
            case "Add" | "Sub":
                return first + others[0] * (1.0 if step.op == "Add" else -1.0)
            case "Mul" | "Div":
                return first * (others[0] if step.op == "Mul" else others[0].inverse())
            case "Pow" | "Reciprocal" if _exponent(step) in (2, -1):
                return first * first if _exponent(step) == 2 else first.inverse()
        raise NotANorm

    def _is_squared(self, step: ArithmeticStep) -> bool:
        readers = (self._graph.steps[place] for place in self._graph.readers[step.output])
        return all(_exponent(reader) == 2 for reader in readers)

    def _reduced(self, step: ArithmeticStep, operand: Polynomial) -> Polynomial:
        if self._axes not in ((), step.axes) or 0 in step.axes:
            raise NotANorm
        self._axes = step.axes
        if step.op == "Variance":
            count, self._centres_first = self._count or _ANY_COUNT, True
            variance = (operand * operand).mean() + operand.mean() * operand.mean() * -1.0
            return variance * (count / (count - 1) if step.unbiased and count > 1 else 1.0)
        if step.op == "ReduceSum" and self._count is None:
            raise NotANorm
        self._centres_first |= X * MEAN in operand.terms
        return operand.mean() * (self._count or 1.0 if step.op == "ReduceSum" else 1.0)

    def _with_epsilon(self, step: ArithmeticStep, first: Polynomial, second: Polynomial) -> Polynomial | None:
        """If the step guards a variance or its root with a scalar, this records epsilon and returns that operand."""
        is_scalar = [isinstance(operand, np.ndarray) and operand.size == 1 for operand in step.operands]
        if not any(is_scalar):
            return None
        place = is_scalar.index(True)
        guarded = second if place == 0 else first
        is_divisor = guarded.terms == {Monomial(divisor=1): 1.0}
        if not (is_divisor or guarded.is_a_statistic) or not self._leads_to_a_division(step, is_divisor):
            return None
        read = Read(step.name, place, np.asarray(step.operands[place]))
        if step.op == "Max" and read.values.item() == 0:
            return guarded
        if self._epsilon_reads:
            raise NotANorm
        self._epsilon = float(read.values.item()) ** (2 if is_divisor and step.op == "Max" else 1)
        self._epsilon_reads = [read]
        where = "clamped" if step.op == "Max" else "outside" if is_divisor else "inside"
        self._formula = replace(self._formula, epsilon_place=where)  # type: ignore[arg-type]
        return guarded

    def _leads_to_a_division(self, step: ArithmeticStep, is_divisor: bool) -> bool:
        """A number that is added for another purpose, or for another norm, must not be taken for epsilon."""
        name = _variables(self._root)[0]
        while name != step.output and (before := self._graph.producers.get(name)) and before.op == "Same":
            name = _variables(before)[0]
        return is_divisor or name == step.output

    def _take_root(self, variance: Polynomial) -> None:
        factor = variance.terms.get(SQUARES, 0.0)
        centred = variance.terms == {SQUARES: factor, MEAN * MEAN: -factor}
        if not factor > 0 or not (centred or variance.terms == {SQUARES: factor}):
            raise NotANorm
        unbiased = not math.isclose(factor, 1, rel_tol=1e-6)
        count = self._count or (round(factor / (factor - 1)) if factor > 1 else 0)
        if unbiased and not (count > 1 and math.isclose(factor - 1, 1 / (count - 1), rel_tol=_SAME)):
            raise NotANorm
        self._formula = replace(self._formula, centred=centred, unbiased=unbiased)

    def _ending_with(self, last: ArithmeticStep) -> WrittenNorm | None:
        terms = dict(self._values[last.output].terms)
        data = next((term for term in terms if term.x), None)
        if data is None or (data.x, data.mean, data.squares, data.divisor) != (1, 0, 0, -1) or terms.pop(data) != 1:
            return None
        subtracted = terms.pop(replace(data, x=0, mean=1), 0.0)
        bias = next(iter(terms), ONE)
        is_a_bias = not terms or (terms == {Monomial(vectors=bias.vectors): 1.0} and len(bias.vectors) == 1)
        is_centred_right = subtracted == 0 or (subtracted == -1 and self._formula.centred)
        if len(data.vectors) > 1 or not (is_a_bias and is_centred_right):
            return None
        steps = self._steps_before(last)
        reads = {
            role: [read for read in self._constants[key] if read.step in steps]
            for role, term in (("scale", data), ("bias", bias))
            for key in term.vectors
        }
        layouts = {layout_of(read[0].values) for read in reads.values()}
        is_guarded = not self._epsilon_reads or self._epsilon_reads[0].step in steps
        if len(layouts) > 1 or None in layouts or not is_guarded:
            return None
        if "scale" not in reads and any(read[0].values.squeeze().ndim > len(self._axes) for read in reads.values()):
            return None  # The addend is no bias, but perhaps a position embedding.
        later_axes = next(filter(None, layouts), (1, 0))[1]
        formula = replace(self._formula, subtracts_mean=bool(subtracted))
        norm = LayerNorm(self._axes, later_axes=later_axes, formula=formula)
        if self._epsilon_reads and self._epsilon == self._epsilon_reads[0].values.item():
            reads["epsilon"] = self._epsilon_reads
        one_pass = formula.centred and not self._centres_first
        norm = replace(norm, called=_kind(norm, reads))
        return WrittenNorm(steps, self._x, last.output, norm, self._epsilon, reads, one_pass)

    def _steps_before(self, last: ArithmeticStep) -> tuple[str, ...]:
        needed, pending = {last.output}, _variables(last)
        while pending:
            if (name := pending.pop()) != self._x and name not in needed:
                needed.add(name)
                pending += _variables(self._graph.producers[name])
        return tuple(self._graph.producers[name].name for name in self._values if name in needed)


def layout_of(vector: Array) -> tuple[int, int] | None:
    """The vector's size, and the number of axes after its own. None if an axis of size 1 splits its own."""
    axes = [axis for axis, size in enumerate(vector.shape) if size > 1]
    if not axes:
        return 1, 0
    return (vector.size, vector.ndim - 1 - axes[-1]) if axes == list(range(axes[0], axes[-1] + 1)) else None


def _kind(norm: LayerNorm, reads: Mapping[str, Sequence[Read]]) -> str:
    """The kind of norm that the axes show. It is empty for a layer norm or an RMS norm."""
    axes = sorted(norm.axes)
    if not norm.formula.centred:
        return ""
    if axes != list(range(axes[0], axes[-1] + 1)) and (axes[0] >= 0) == (axes[-1] >= 0):
        return "group_norm"
    if "scale" not in reads:
        return "instance_norm" if len(axes) > 1 and axes[0] == 2 else ""
    scale = reads["scale"][0].values
    if axes[0] < 0:
        return "instance_norm" if -1 - norm.later_axes not in axes else ""
    if norm.later_axes:  # The input is channel-first.
        return "instance_norm" if 1 not in axes else ""
    if scale.ndim > axes[-1]:  # The scale has the input's rank.
        return "instance_norm" if scale.ndim - 1 not in axes else ""
    # Axes from 1 on with a plain vector are taken for the positions of a channel-last image.
    return "instance_norm" if len(axes) > 1 and axes[0] == 1 and scale.ndim == 1 else ""
