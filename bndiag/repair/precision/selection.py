"""Choosing the fewest parts of a model to keep in float, and counting the work that stays narrow."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import onnx

from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.graphs import attributes, is_op
from bndiag.options.settings import Progress
from bndiag.records import Change, MixedPrecision

Part = TypeVar("Part")
Item = TypeVar("Item")
_FIRST_ROUND = 3
"""This many parts are chosen before the rest are ranked again. Each later round doubles the number."""
_MEMORY = 0.5
"""Earlier rankings keep this weight, since each is only one draw of the rounding errors."""
_DOMINANT, _HIDDEN = 0.5, 0.1
"""When one share exceeds the first number, shares below the second fraction of it are noise until it is in float."""
_MOST_PRUNED = 12
"""Trying to drop a chosen part costs a run."""
_HELD_BACK = 4
"""One batch in this many is held back from the ranking, to test the choice on."""


@dataclass(frozen=True)
class Plan:
    """`drift_before` is with nothing in float, and `tolerance` is the one that it was made for."""

    source: OnnxSource
    changes: Sequence[Change]
    record: MixedPrecision
    drift_before: float | None
    tolerance: float


class Choices(Protocol[Part]):
    def shares(self, chosen: Collection[Part]) -> Mapping[Part, float]:
        """Returns each candidate's share of the drift that is left with the `chosen` parts in float."""

    def cost(self, part: Part) -> int: ...

    def drift(self, chosen: Collection[Part]) -> float:
        """Returns the drift of a real run on all samples."""


def split(batches: Sequence[Item]) -> tuple[list[Item], list[Item]]:
    """Returns the batches to rank on and those to hold back. A lone batch is used for the ranking."""
    held = set(range(len(batches) - 1, 0, -_HELD_BACK))
    return [batch for at, batch in enumerate(batches) if at not in held], [batches[at] for at in sorted(held)]


def choose(choices: Choices[Part], goal: float | None, most: int | None, progress: Progress) -> list[Part]:
    """Searches greedily for the fewest parts that bring the drift to `goal`, at a cost of `most` or less."""
    chosen: list[Part] = []
    scores: dict[Part, float] = defaultdict(float)
    budget, round_ends = math.inf if most is None else most, [0]
    while budget > 0 and (goal is None or choices.drift(chosen) > goal):
        shares, start = choices.shares(chosen), len(chosen)
        progress("tensors in float", start, most or len(shares))
        for part, share in shares.items():
            scores[part] = _MEMORY * scores[part] + share / choices.cost(part)
        left = [part for part in shares if part not in chosen and choices.cost(part) <= budget]
        least = _HIDDEN * max((shares[part] for part in left), default=0)
        for part in sorted(left, key=lambda part: -scores[part]):
            if len(chosen) > start and shares[part] < least and least > _HIDDEN * _DOMINANT:
                break
            if len(chosen) < max(_FIRST_ROUND, 2 * start + 1) and choices.cost(part) <= budget:
                chosen.append(part)
                budget -= choices.cost(part)
        if len(chosen) == start:
            break
        if goal is not None and choices.drift(chosen) <= goal:
            return _fewest(choices, chosen, start, goal)
        round_ends.append(len(chosen))
    if choices.drift(chosen) > choices.drift([]):  # each choice draws the other rounding errors anew
        return min((chosen[:end] for end in round_ends), key=choices.drift)
    return chosen


def _fewest(choices: Choices[Part], chosen: Sequence[Part], too_few: int, goal: float) -> list[Part]:
    """Bisects for the shortest prefix of `chosen` that reaches the goal, and drops the parts that it does not need."""
    lengths = range(too_few + 1, len(chosen))
    kept = list(chosen[: too_few + 1 + bisect_left(lengths, True, key=lambda n: choices.drift(chosen[:n]) <= goal)])
    for part in kept[-2::-1][:_MOST_PRUNED]:
        if choices.drift(fewer := [other for other in kept if other != part]) <= goal:
            kept = fewer
    return kept


def multiply_adds(nodes: Iterable[onnx.NodeProto], shape_of: Callable[[str], Sequence[int] | None]) -> dict[str, int]:
    """Counts the multiply-adds of each convolution and matrix product whose shapes are known."""
    found = {}
    for node in (node for node in nodes if is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul")):
        x, weight, y = map(shape_of, (*node.input[:2], node.output[0]))
        if not (x and weight and y):
            continue
        if node.op_type.startswith("Conv"):
            found[node.name] = math.prod(y if node.op_type == "Conv" else x) * math.prod(weight[1:])
        else:
            found[node.name] = math.prod(y) * (x[0] if attributes(node).get("transA") else x[-1])
    return found


def fraction(sizes: Mapping[Item, int], narrow: Collection[Item]) -> float | None:
    total = sum(sizes.values())
    return sum(size for key, size in sizes.items() if key in narrow) / total if total else None
