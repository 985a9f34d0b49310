"""The values of a model that each tensor of a dump could be, judged by their sketches."""

import math
import operator
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np

from bndiag.exact.replay import Replay
from bndiag.numerics.formats import Array
from bndiag.sides.matching.sketches import (
    Orientation,
    Patterns,
    Shape,
    array_sketch,
    dissimilarities,
    distances,
    inner_orientations,
    shortlists,
)

SHORTLIST = 24
"""If over twice this many values share a shape, a tensor is compared only with this many by each rough measure."""
Reading = tuple[str, Orientation]
_DISTANCE = operator.attrgetter("distance")
_CLIPS = ("relu", "clip", "hardtanh")
_MOST_PAIRS, _ROWS = 250_000, 32
"""These bound time and memory: the pairs that are compared in full, and the tensors that are compared at a time."""


class Match(NamedTuple):
    key: str
    value: str
    orientation: Orientation
    distance: float = math.inf
    dissimilarity: float = 1.0
    by: Literal["name", "value", "shape", "order", "option"] = "value"

    @property
    def unlikeness(self) -> float:
        return min(self.dissimilarity, self.distance)


class _Group(NamedTuple):
    """The model's values of one shape, the dump's tensors that could be one of them, and those tensors' sketches."""

    values: list[str]
    readings: list[Reading]
    dumped: Array


class _CachedComparison(NamedTuple):
    """A group's latest comparison, which holds until one of its `sketches` changes."""

    sketches: list[Array]
    in_full: int
    matches: dict[Reading, list[Match]]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.removesuffix(":0").lower())


class Candidates:
    def __init__(
        self,
        replay: Replay,
        arrays: Mapping[str, Array],
        channels_last: Mapping[str, bool],
    ) -> None:
        self._keys, self._outputs = list(arrays), set(replay.program.outputs.values())
        self._names: dict[str, set[str]] = defaultdict(set)
        by_shape: dict[Shape, list[str]] = defaultdict(list)
        for value, shape in replay.shapes.items():
            by_shape[shape].append(value)
            part = replay.part(value)  # An exporter names the node "/module/Operator".
            for name in (value, part, part.removesuffix(f"/{replay.producers[value].op}")):
                self._names[_plain(name)].add(value)
        for label, value in replay.program.outputs.items():
            self._names[_plain(label)].add(value)
        relus = [step for step in replay.steps if step.plain_op == "relu"]
        self._before_clips = {step.inputs[0] for step in replay.steps if step.plain_op in _CLIPS}
        self._rectified = {key for key, array in arrays.items() if array.min() == 0 < array.max()}
        self._around_relus = {step.inputs[0] for step in relus}, {step.outputs[0] for step in relus}
        self._groups = []
        self._last: dict[int, _CachedComparison] = {}
        for shape, values in by_shape.items():
            readings = [
                (key, orientation)
                for key, array in arrays.items()
                for orientation in inner_orientations(array, shape)
                if orientation != {True: "channels_first", False: "channels_last", None: ""}[channels_last.get(key)]
            ]
            if readings:
                with np.errstate(invalid="ignore"):  # Raw bytes in the wrong type can be a signalling NaN.
                    dumped = np.stack([array_sketch(arrays[key], shape, how) for key, how in readings])
                self._groups.append(_Group(values, readings, dumped))

    @property
    def are_shortlisted(self) -> bool:
        return any(len(group.values) > 2 * SHORTLIST for group in self._groups)

    def compare(
        self, sketches: Mapping[str, Array], in_full: Collection[str] = (), settled: Mapping[str, Match] | None = None
    ) -> dict[str, list[Match]]:
        """Returns each tensor's likely pairs, nearest first. Those `in_full` skip the shortlist, unless too many."""
        found: dict[str, list[Match]] = defaultdict(list)
        for number, group in enumerate(self._groups):
            own, last = [sketches[value] for value in group.values], self._last.get(number)
            if not (last and last.in_full == len(in_full) and all(map(operator.is_, own, last.sketches))):
                matches = self._renewed(group, own, last, in_full, settled or {})
                last = self._last[number] = _CachedComparison(own, len(in_full), matches)
            for (key, _), pairs in last.matches.items():
                found[key] += pairs
        return {key: sorted(found[key], key=_DISTANCE) for key in self._keys if key in found}

    def _renewed(
        self,
        group: _Group,
        own: list[Array],
        last: _CachedComparison | None,
        in_full: Collection[str],
        settled: Mapping[str, Match],
    ) -> dict[Reading, list[Match]]:
        """Among many values, most pairs are as they were. Many `settled` tensors also tell the layout of the rest."""
        if last is None or len(own) <= 2 * SHORTLIST:
            return self._compare(group, np.stack(own), in_full, {})
        same = {value for value, new, old in zip(group.values, own, last.sketches, strict=True) if new is old}
        layouts = [settled[key].orientation for key in dict(group.readings) if key in settled]
        known = set(layouts) if len(layouts) > SHORTLIST and len(set(layouts)) == 1 else None
        fitting = {key for key, how in group.readings if known and how in known}
        rows = [
            row
            for row, (key, how) in enumerate(group.readings)
            if key not in settled and (key not in fitting or how in (known or ()))
        ]
        rest = _Group(group.values, [group.readings[row] for row in rows], group.dumped[rows])
        earlier = {
            reading: {pair.value: pair for pair in last.matches.get(reading, ()) if pair.value in same}
            for reading in rest.readings
        }
        kept = {reading: pairs for reading, pairs in last.matches.items() if reading[0] in settled}
        return kept | self._compare(rest, np.stack(own), in_full, earlier)

    def _compare(
        self, group: _Group, computed: Array, in_full: Collection[str], earlier: Mapping[Reading, Mapping[str, Match]]
    ) -> dict[Reading, list[Match]]:
        """The `earlier` pairs still hold."""
        found: dict[Reading, list[Match]] = {}
        sides = [np.array([value in side for value in group.values]) for side in self._around_relus]
        dumped, own = Patterns.of(group.dumped), Patterns.of(computed, *sides)
        for rows, wanted in self._blocks(group, computed, in_full):
            readings = [group.readings[row] for row in rows]
            pairs = {reading: dict(earlier.get(reading, {})) for reading in readings}
            shared = set[str].intersection(*map(set, pairs.values()))
            if columns := [at for at in wanted if group.values[at] not in shared]:
                far = distances(group.dumped[rows], computed[columns]).tolist()
                unlike = dissimilarities(dumped.take(rows), own.take(columns))
                for (key, orientation), *figures in zip(readings, far, unlike.tolist(), strict=True):
                    named, values = self._names.get(_plain(key), ()), (group.values[at] for at in columns)
                    pairs[key, orientation] |= {
                        value: Match(
                            key, value, orientation, distance, dissimilarity, "name" if value in named else "value"
                        )
                        for value, distance, dissimilarity in zip(values, *figures, strict=True)
                    }
            found |= {reading: [known[group.values[at]] for at in wanted] for reading, known in pairs.items()}
        return found

    def _blocks(
        self, group: _Group, computed: Array, in_full: Collection[str]
    ) -> Iterator[tuple[list[int], list[int]]]:
        """Yields the readings with the values to compare them with. Outputs and named values always take part."""
        rows, columns = list(range(len(group.readings))), list(range(len(group.values)))
        if len(columns) <= 2 * SHORTLIST:
            yield rows, columns
            return
        whole = [row for row in rows if group.readings[row][0] in in_full]
        whole = whole if len(whole) * len(columns) <= _MOST_PAIRS else []
        yield from ((whole[first : first + _ROWS], columns) for first in range(0, len(whole), _ROWS))
        rows, places = sorted(set(rows) - set(whole)), {value: at for at, value in enumerate(group.values)}
        for row, likely in zip(rows, shortlists(group.dumped[rows], computed, SHORTLIST) if rows else (), strict=True):
            always = self._outputs | self._names.get(_plain(group.readings[row][0]), set())
            yield [row], sorted({*likely.tolist(), *(places[value] for value in always if value in places)})

    def is_a_step_early(self, match: Match) -> bool:
        """A ReLU's output fits in before a ReLU as well as after it, so a trial cannot tell."""
        return match.key in self._rectified and match.value in self._before_clips

    def every(self, key: str, compared: list[Match]) -> list[Match]:
        """The pairs that were `compared`, and after them all others that have the tensor's shape."""
        known = {(match.value, match.orientation) for match in compared}
        return compared + [
            Match(key, value, orientation)
            for group in self._groups
            for other, orientation in group.readings
            if other == key
            for value in group.values
            if (value, orientation) not in known
        ]
