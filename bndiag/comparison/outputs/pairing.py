"""Deciding which of the other side's tensors each output is to be compared with."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from bndiag.comparison.candidates import Match
from bndiag.comparison.outputs.distance import distance
from bndiag.comparison.sketches import Orientation, orient, orientations
from bndiag.inputs.fitting import plain_name
from bndiag.numerics.formats import Array, is_float

_OUTPUT_NAME = re.compile(r"out|results?|(outputs?|identity|statefulpartitionedcall)[_.:\[]?(?P<number>\d*)\]?")
_LIKELY_OUTPUT_NAME = re.compile(r"y|y_?pred|preds?|predictions?")
_GROUND_TRUTH_NAME = re.compile(r"y|y_?true|gt|.*(labels?|targets?|truth|classes|loss).*")
_CLOSE = 1e-3
"""A tensor this near to an output is that output, whatever it is called."""

By = Literal["name", "value", "shape", "order", "option"]


@dataclass(frozen=True)
class Theirs:
    """The other side's tensors for one batch, in its own order and without its inputs. `called` is for messages.

    `outputs` lists those that are known to be its outputs; of most dumps that must be inferred. With
    `any_layout`, a tensor may be channel-last, flat, or lack axes of size 1. `matches` pairs tensors with
    values of the model, as far as the search for causes got.
    """

    called: str
    arrays: Mapping[str, Array]
    samples: int
    outputs: Sequence[str] | None = None
    any_layout: bool = True
    matches: Mapping[str, Match] = field(default_factory=dict)

    def fit(self, key: str, computed: Array) -> tuple[float, Orientation | None]:
        """How far this tensor is from `computed` in its best layout; None for a layout if the shapes differ."""
        array, shape = self.arrays[key], computed.shape
        layouts: Iterable[Orientation] = (
            orientations(array, shape) if self.any_layout else ["same"] * (array.shape == shape)
        )
        fits = ((distance(computed, orient(array, shape, each)), each) for each in layouts)
        return min(fits, key=lambda fit: fit[0], default=(math.inf, None))

    def named_outputs(self, values: Collection[str]) -> list[str]:
        """The tensors named like outputs, unless the dump numbers its layers so. `values` are the model's outputs."""
        named = list(filter(is_output_name, self.arrays))
        inner = [key for key in named if key in self.matches and self.matches[key].value not in values]
        return [] if len(inner) > 1 and len(named) > len(values) else named

    def is_per_sample(self, key: str) -> bool:
        array = self.arrays[key]
        return array.ndim > 0 and array.size > 1 and len(array) % self.samples == 0


@dataclass(frozen=True)
class OutputPair:
    """`orientation` is None where the shapes differ."""

    key: str
    orientation: Orientation | None
    distance: float
    by: By


def is_output_name(key: str) -> bool:
    return bool(_OUTPUT_NAME.fullmatch(key.lower().removesuffix(":0")))


def output_number(key: str) -> int | None:
    """The place that a name such as "output_1" gives."""
    found = _OUTPUT_NAME.fullmatch(key.lower())
    return int(found["number"]) if found and found["number"] else None


def is_ground_truth(key: str) -> bool:
    return bool(_GROUND_TRUTH_NAME.fullmatch(key.lower()))


class _Pairing:
    def __init__(self, outputs: Mapping[str, Array], values: Mapping[str, str], theirs: Theirs) -> None:
        self._outputs, self._values, self._theirs = outputs, values, theirs
        self.pairs: dict[str, OutputPair] = {}

    @property
    def open(self) -> list[str]:
        return [label for label in self._outputs if label not in self.pairs]

    def free(self, keys: Iterable[str]) -> list[str]:
        taken = {each.key for each in self.pairs.values()}
        return [key for key in keys if key in self._theirs.arrays and key not in taken]

    def add(self, label: str, key: str, by: By) -> None:
        if label in self.open:
            found, orientation = self._theirs.fit(key, self._outputs[label])
            self.pairs[label] = OutputPair(key, orientation, found, by)

    def by_value(self, keys: Sequence[str], limit: float, by: By) -> None:
        """The nearest first; of equally near ones, the last. Only tensors of the output's shape take part."""
        options = []
        for label in self.open:
            for place, key in enumerate(self.free(keys)):
                found, orientation = self._theirs.fit(key, self._outputs[label])
                if orientation and found <= limit:
                    options.append((found, -place, label, key))
        for found, _, label, key in sorted(options):
            if self.free([key]):
                self.add(label, key, "value" if found <= _CLOSE else by)

    def by_matches(self, kinds: Collection[By]) -> None:
        for label in self.open:
            for key in self.free(self._theirs.matches):
                match = self._theirs.matches[key]
                if match.value == self._values[label] and match.by in kinds:
                    self.add(label, key, match.by)

    def by_order(self, keys: Sequence[str]) -> None:
        for label, key in zip(self.open, self.free(keys), strict=False):
            self.add(label, key, "order")


def pair_outputs(
    outputs: Mapping[str, Array],
    values: Mapping[str, str],
    inner: Collection[str],
    theirs: Theirs,
    imposed: Mapping[str, str],
) -> dict[str, OutputPair]:
    """By the user's choice, by name, among the other side's outputs, and last by value or shape.

    `values` names each output's value, `inner` lists those that are no output of the model but were asked for,
    and `imposed` maps the other side's names to values.
    """
    pairing, keys = _Pairing(outputs, values, theirs), list(theirs.arrays)
    for label in outputs:
        for key in pairing.free(key for key, value in imposed.items() if value == values[label]):
            pairing.add(label, key, "option")
    keys = [key for key in keys if key not in imposed]
    for label in outputs:
        known = keys if theirs.outputs is None or label in inner else theirs.outputs
        for key in pairing.free(key for key in known if plain_name(key) == plain_name(label)):
            pairing.add(label, key, "name")
    if inner:
        pairing.by_value(keys, _CLOSE, "value")
        pairing.by_matches(("name", "value", "order", "shape"))
        return pairing.pairs
    declared = pairing.free(theirs.named_outputs(values.values()) if theirs.outputs is None else theirs.outputs)
    declared = [key for key in declared if key not in imposed]
    if theirs.outputs is not None or len(declared) == len(pairing.open):
        pairing.by_value(declared, math.inf, "shape")
        pairing.by_order(declared)
        return pairing.pairs
    pairing.by_value(keys, _CLOSE, "value")
    pairing.by_value(declared, math.inf, "shape")
    pairing.by_matches(("name", "value", "order", "shape"))
    likely = [key for key in keys if _LIKELY_OUTPUT_NAME.fullmatch(key.lower()) and _has_fractions(theirs.arrays[key])]
    unmatched = [key for key in keys if key not in theirs.matches]
    for label in pairing.open:  # labels can only be labels, and scores only scores
        floats = is_float(outputs[label])
        fitting = [key for key in pairing.free([*unmatched, *likely]) if _has_fractions(theirs.arrays[key]) == floats]
        if fitting := [key for key in fitting if theirs.fit(key, outputs[label])[1]]:
            pairing.add(label, fitting[-1], "shape")
    pairing.by_order([*declared, *likely])
    if not pairing.pairs and len(outputs) == 1:  # an output of another shape, or a dump that stops early
        pairing.by_order(trailing(theirs, ())[-1:])
    return pairing.pairs


def trailing(theirs: Theirs, paired: Collection[str]) -> list[str]:
    """The per-sample tensors at the dump's end that are like nothing in the model, and repeat no other tensor."""
    found: list[str] = []
    known = [theirs.arrays[key] for key in (*paired, *theirs.matches) if key in theirs.arrays]
    for key in reversed(list(theirs.arrays)):
        if key in paired or key in theirs.matches:
            break
        array = theirs.arrays[key]
        if theirs.is_per_sample(key) and not is_ground_truth(key) and not repeats(array, known):
            found.insert(0, key)
    return found


def repeats(array: Array, others: Iterable[Array]) -> bool:
    return any(each.size == array.size and np.array_equal(each.ravel(), array.ravel()) for each in others)


def _has_fractions(array: Array) -> bool:
    with np.errstate(invalid="ignore"):
        return is_float(array) and bool((array % 1).any())
