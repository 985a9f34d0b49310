"""The nodes that scale or shift each channel by a constant, and the runs that they form."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import onnx

from bndiag.formats.onnx.constants import Scope
from bndiag.formats.onnx.graphs import count_uses, is_op
from bndiag.graph.steps import Site
from bndiag.numerics.formats import Array, is_float
from bndiag.support.wording import UniqueNames

WRITTEN_OUT = "written out"
"""The kind of a layer that the graph spells as arithmetic."""
_SEPARATORS = "([/._])"
_LONGEST_SPAN = 8
"""A batch norm takes four steps at most, and a converter may put casts between them."""


@dataclass(frozen=True, eq=False)
class AffineStep:
    """An Add, Sub, Mul or Div of the data and a `constant`, which is the operand at `place`. A cast has none."""

    node: onnx.NodeProto
    place: int = 1
    constant: Array | None = None

    @property
    def input(self) -> str:
        return self.node.input[1 - self.place]

    @property
    def scales(self) -> bool:
        return self.node.op_type in ("Mul", "Div")

    @property
    def layout(self) -> tuple[int, int] | None:
        """The number of channels, and of the axes after theirs. None if it treats all channels alike."""
        if self.constant is None or self.constant.size == 1:
            return None
        return self.constant.size, self.constant.ndim - 1 - self.constant.shape.index(self.constant.size)

    def line(self) -> tuple[Array, Array]:
        """The step computes x * gain + shift. Both are given in float64."""
        one, zero = np.ones(1), np.zeros(1)
        if self.constant is None:
            return one, zero
        values = self.constant.astype(np.float64).ravel()
        if self.scales:
            with np.errstate(divide="ignore"):
                return values if self.node.op_type == "Mul" else 1 / values, zero
        if self.node.op_type == "Add":
            return one, values
        return (one, -values) if self.place == 1 else (-one, values)


Run = Sequence[AffineStep]


def affine_runs(graph: onnx.GraphProto, scope: Scope) -> list[Run]:
    """Each step of a run is the only reader of the one before."""
    uses, runs = count_uses(graph), list[list[AffineStep]]()
    open_runs: dict[str, list[AffineStep]] = {}
    for step in filter(None, (_affine_step(node, scope) for node in graph.node)):
        if not (run := open_runs.pop(step.input, [])):
            runs.append(run)
        run.append(step)
        if uses[step.node.output[0]] == 1:
            open_runs[step.node.output[0]] = run
    return [run for run in runs if any(step.constant is not None for step in run)]


def _affine_step(node: onnx.NodeProto, scope: Scope) -> AffineStep | None:
    if is_op(node, "Identity") or (is_op(node, "Cast") and _casts_to_float(node)):
        return None if scope.is_constant(node.input[0]) else AffineStep(node)
    if not is_op(node, "Add", "Sub", "Mul", "Div") or len(node.input) != 2:
        return None
    places = [place for place, name in enumerate(node.input) if scope.is_constant(name)]
    if len(places) != 1 or (node.op_type == "Div" and places == [0]):
        return None
    constant = scope.value(node.input[places[0]])
    if constant is None or not is_float(constant) or not constant.size or constant.size not in (1, *constant.shape):
        return None
    return AffineStep(node, places[0], constant)


def _casts_to_float(node: onnx.NodeProto) -> bool:
    types = onnx.TensorProto
    floats = (types.FLOAT, types.DOUBLE, types.FLOAT16, types.BFLOAT16)
    return any(attribute.name == "to" and attribute.i in floats for attribute in node.attribute)


def layout_of(span: Run) -> tuple[int, int] | None:
    """The channel layout that the steps share, or None if they disagree."""
    layouts = {step.layout for step in span} - {None}
    return layouts.pop() if len(layouts) == 1 else None


def spans(run: Run) -> Iterator[Run]:
    """The parts of a run that could be one layer, longest first, then last first."""
    for length in range(min(len(run), _LONGEST_SPAN), 0, -1):
        for start in reversed(range(len(run) - length + 1)):
            span = run[start : start + length]
            if span[0].constant is not None and span[-1].constant is not None and layout_of(span):
                yield span


def site_of(layer: str, span: Run) -> Site:
    return Site(layer, tuple(step.node.name for step in span), span[0].input, span[-1].node.output[0])


def names_for(groups: Sequence[Sequence[str]], graph: onnx.GraphProto) -> list[str]:
    """A group of nodes is named by their common prefix if no other group has it, and else by its last node."""
    prefixes = [_common_start(group) for group in groups]
    uses, grouped = Counter(prefixes), {name for group in groups for name in group}
    taken = UniqueNames(node.name for node in graph.node if node.name not in grouped)
    names = []
    for group, prefix in zip(groups, prefixes, strict=True):
        says_something = prefix not in ("", "node") and uses[prefix] == 1  # torch starts every name with "node_"
        names.append(taken.claim(prefix if says_something and prefix not in grouped - {*group} else group[-1]))
    return names


def _common_start(names: Sequence[str]) -> str:
    """The common prefix consists of whole words. Between slashes, a word is not divided further."""
    separators = "(/)" if all("/" in name for name in names) else _SEPARATORS
    columns = zip(*(re.split(separators, name) for name in names), strict=False)
    shared = takewhile(lambda words: len(set(words)) == 1, columns)
    return "".join(words[0] for words in shared).rstrip("/._")
