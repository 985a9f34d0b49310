"""Deciding which of the other side's tensors each output is to be compared with, and what a dump leaves open."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from bndiag.cases.fitting import is_output_name, plain_name
from bndiag.measures.metric import distance
from bndiag.numerics.formats import Array, has_fractions, is_float
from bndiag.rules.wording import CALLED
from bndiag.sides.matching.candidates import Match
from bndiag.sides.matching.sketches import Orientation, orient, orientations
from bndiag.sides.side import Role

_LIKELY_OUTPUT_NAME = re.compile(r"y|y_?pred|preds?|predictions?")
_GROUND_TRUTH_NAME = re.compile(
    r"y|y_?true|gt|ground_?truth|truth|((true|gt|test|val|class)_?)?(labels?|targets?|classes)|(.*_)?loss"
)
_CLOSE = 1e-3
"""A tensor this near to an output is that output, whatever it is called."""
_EQUALLY_NEAR, _EQUALLY_FAR = 1e-5, 0.1
"""Beyond these, distances do not tell which output a tensor is, and its place does."""
_MOST_MEASURED = 32
_CLEARLY_NEARER = 2
"""Where a shape allows several layouts, another than the model's must fit this many times better."""

By = Literal["name", "value", "shape", "order", "option"]


@dataclass(frozen=True)
class Theirs:
    """The other side's tensors for one batch, in its own order and without its inputs.

    `outputs` lists those that are known to be its outputs; of most dumps that must be inferred. With
    `any_layout`, a tensor may be channel-last, flat, or lack axes of size 1. `find_matches` pairs tensors
    with values of the model, and gives None if the model cannot be followed. It is called only where the outputs cannot
    be paired without it. `find_inner` gives a model's inner tensors.
    """

    role: Role
    arrays: Mapping[str, Array]
    samples: int
    outputs: Sequence[str] | None
    any_layout: bool
    ordered: bool
    """Whether the order of its outputs means anything, which in a dict it does not."""
    find_matches: Callable[[], Mapping[str, Match] | None]
    find_inner: Callable[[], Mapping[str, Array]]
    written_in_order: bool = True
    """False for a folder, whose files are only sorted by name."""
    has_models_layout: bool = False
    """Whether it holds an input with channels and positions, just as the model takes it."""
    shapeless: Collection[str] = ()
    """The tensors from raw or text files."""
    has_spare_outputs: bool = False
    text_errors: Mapping[str, float] = field(default_factory=dict)

    @property
    def called(self) -> str:
        return CALLED[self.role]

    @cached_property
    def _matches(self) -> Mapping[str, Match] | None:
        return self.find_matches()

    @property
    def matches(self) -> Mapping[str, Match]:
        return self._matches or {}

    @property
    def searched(self) -> bool:
        return self._matches is not None

    def fit(self, key: str, computed: Array) -> tuple[float, Orientation | None]:
        """How far this tensor is from `computed` in its best layout; None for a layout if the shapes differ."""
        array, shape = self.arrays[key], computed.shape
        layouts: Iterable[Orientation] = (
            orientations(array, shape) if self.any_layout else ["same"] * (array.shape == shape)
        )
        fits = ((distance(computed, orient(array, shape, layout)), layout) for layout in layouts)
        return min(
            fits, key=lambda fit: fit[0] * (1 if fit[1] == "same" else _CLEARLY_NEARER), default=(math.inf, None)
        )

    def named_outputs(self, values: Collection[str]) -> list[str]:
        """The tensors named like outputs, unless the dump numbers its layers so. `values` are the model's outputs."""
        named = list(filter(is_output_name, self.arrays))
        inner = [key for key in named if key in self.matches and self.matches[key].value not in values]
        return [] if len(inner) > 1 and len(named) > len(values) else named

    def strays(self, paired: Collection[str]) -> list[str]:
        """The tensors that look like results, yet are like nothing in the model and repeat no other.

        Labels, weights and a number for each sample do not look so.
        """
        known = [self.arrays[key] for key in (*paired, *self.matches) if key in self.arrays]
        found = []
        for key, array in self.arrays.items():
            has_rows = array.size % self.samples == 0 if key in self.shapeless else array.shape[:1] == (self.samples,)
            per_sample = has_rows and array.size > self.samples
            unknown = key not in paired and key not in self.matches and not is_ground_truth(key)
            if unknown and per_sample and has_fractions(array) and not repeats(array, known):
                found.append(key)
        return found

    def after_all_known(self, keys: Iterable[str], paired: Collection[str]) -> list[str]:
        """Those of `keys` that the dump holds after all that was paired or matched."""
        order = list(self.arrays)
        last = max((place for place, key in enumerate(order) if key in paired or key in self.matches), default=-1)
        return [key for key in keys if order.index(key) > last]


@dataclass(frozen=True)
class OutputPair:
    """`orientation` is None where the shapes differ."""

    key: str
    orientation: Orientation | None
    distance: float
    by: By


def is_ground_truth(key: str) -> bool:
    return bool(_GROUND_TRUTH_NAME.fullmatch(key.lower()))


def repeats(array: Array, others: Iterable[Array]) -> bool:
    return any(other.size == array.size and np.array_equal(other.ravel(), array.ravel()) for other in others)


def _length(array: Array) -> float:
    """It is the same in every layout."""
    return float(np.linalg.norm(np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0).ravel()))


class _Pairing:
    def __init__(self, outputs: Mapping[str, Array], values: Mapping[str, str], theirs: Theirs) -> None:
        self._outputs, self._values, self._theirs = outputs, values, theirs
        self.pairs: dict[str, OutputPair] = {}
        self._taken: set[str] = set()

    @property
    def open(self) -> list[str]:
        return [label for label in self._outputs if label not in self.pairs]

    def free(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if key in self._theirs.arrays and key not in self._taken]

    def add(self, label: str, key: str, by: By) -> None:
        if label not in self.pairs:
            self._taken.add(key)
            found, orientation = self._theirs.fit(key, self._outputs[label])
            self.pairs[label] = OutputPair(key, orientation, found, by)

    def by_value(self, keys: Sequence[str], limit: float, by: By) -> None:
        """The nearest first; of equally near ones, the one in the same place from the end. Shapes must fit."""
        for label, key in zip(reversed(self.open), reversed(self.free(keys)), strict=False):
            found, orientation = self._theirs.fit(key, self._outputs[label])
            if orientation and found <= _EQUALLY_NEAR:  # No pair is better, so the others need not be measured.
                self.add(label, key, "value")
        options, free = [], self.free(keys)
        for own_place, label in enumerate(reversed(self.open)):
            for place, key in self._likeliest(free[::-1], own_place, self._outputs[label]):
                found, orientation = self._theirs.fit(key, self._outputs[label])
                if orientation and found <= limit:
                    options.append((min(max(found, _EQUALLY_NEAR), _EQUALLY_FAR), abs(place - own_place), label, key))
        for found, _, label, key in sorted(options):
            if label not in self.pairs and key not in self._taken:
                self.add(label, key, "value" if found <= _CLOSE else by)

    def _likeliest(self, keys: Sequence[str], own_place: int, output: Array) -> list[tuple[int, str]]:
        """With their places. Of many, only the one in the output's place, and those of the nearest lengths."""
        if len(keys) <= _MOST_MEASURED:
            return list(enumerate(keys))
        gaps = np.abs(np.array([self._lengths[key] for key in keys]) - _length(output))
        places = {*np.argsort(gaps)[:_MOST_MEASURED].tolist(), min(own_place, len(keys) - 1)}
        return [(place, keys[place]) for place in sorted(places)]

    @cached_property
    def _lengths(self) -> dict[str, float]:
        return {key: _length(array) for key, array in self._theirs.arrays.items()}

    def by_matches(self) -> None:
        for label in self.open:
            for key in self.free(self._theirs.matches):
                match = self._theirs.matches[key]
                if match.value == self._values[label] and match.by != "option":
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
    plain = {key: plain_name(key) for key in (*theirs.arrays, *(theirs.outputs or ()), *outputs)}
    for label in outputs:
        known = keys if theirs.outputs is None or label in inner else theirs.outputs
        for key in pairing.free(key for key in known if plain[key] == plain[label]):
            pairing.add(label, key, "name")
    if inner:
        pairing.by_value(keys, _CLOSE, "value")
        pairing.by_matches()
        return pairing.pairs
    declared = pairing.free(theirs.named_outputs(values.values()) if theirs.outputs is None else theirs.outputs)
    declared = [key for key in declared if key not in imposed]
    if theirs.outputs is not None or len(declared) == len(pairing.open):
        pairing.by_value(declared, math.inf, "shape")
        pairing.by_order(declared)
        return pairing.pairs
    pairing.by_value(keys, _CLOSE, "value")
    pairing.by_value(declared, math.inf, "shape")
    pairing.by_matches()
    likely = [key for key in keys if _LIKELY_OUTPUT_NAME.fullmatch(key.lower()) and has_fractions(theirs.arrays[key])]
    unmatched = [key for key in keys if key not in theirs.matches and not is_ground_truth(key)]
    for label in pairing.open:  # labels can only be labels, and scores only scores
        floats = is_float(outputs[label])
        fitting = [key for key in pairing.free([*unmatched, *likely]) if has_fractions(theirs.arrays[key]) == floats]
        if fitting := [key for key in fitting if theirs.fit(key, outputs[label])[1]]:
            pairing.add(label, fitting[-1], "shape")
    pairing.by_order([*declared, *likely])
    if not pairing.pairs and len(outputs) == 1:  # an output of another shape, or a dump that stops early
        alone = [key for key in unmatched if len(keys) == 1 and theirs.arrays[key].shape[:1] == (theirs.samples,)]
        indices = [key for key in alone if not has_fractions(theirs.arrays[key])]
        pairing.by_order(theirs.after_all_known([*theirs.strays(()), *indices], ())[-1:])
    return pairing.pairs


def open_questions(outputs: Mapping[str, Array], pairs: Mapping[str, OutputPair], theirs: Theirs) -> dict[str, str]:
    """For each output whose pair rests on a guess that could hide a fault: the guess, and how to settle it.

    Pairing by value decides in the model's favour, so the user is asked instead.
    """
    pairs = {label: pairs[label] for label in outputs if label in pairs}
    found = {}
    for label, pair in pairs.items():
        if pair.by != "option" and _is_laid_out_otherwise(outputs[label], pair, theirs):
            found[label] = (
                f"it is {theirs.called}'s {pair.key} only in another layout, though its input is in the model's; "
                f"if that is meant, pass --map {pair.key}={label}"
            )
    guessed = {label: pair.key for label, pair in pairs.items() if not _is_settled(label, pair)}
    if len(outputs) > 1 and guessed and (reason := _doubt(guessed, pairs, theirs)):
        maps = " ".join(f"--map {key}={label}" for label, key in guessed.items())
        found |= dict.fromkeys(guessed, f"{reason}; if the pairs are right, pass {maps}")
    return found


def _is_settled(label: str, pair: OutputPair) -> bool:
    return pair.by == "option" or plain_name(pair.key) == plain_name(label) or is_output_name(pair.key)


def _doubt(guessed: Mapping[str, str], pairs: Mapping[str, OutputPair], theirs: Theirs) -> str | None:
    """Unnamed outputs are told by their place: they come last, and in the model's order."""
    keys = [pair.key for pair in pairs.values()]
    if any(map(is_output_name, keys)):
        return f"{theirs.called} names its outputs, and this equals another of its tensors"
    if not theirs.written_in_order:
        return f"the files of {theirs.called} have no order, so they do not say which output is which"
    known = [key for key in theirs.arrays if key in keys or key in theirs.matches]
    if set(known[-len(keys) :]) != set(keys):
        return f"{theirs.called} does not say which of its tensors are outputs"
    if known[-len(keys) :] != keys:
        return f"by their values, the outputs are those of {theirs.called} in another order"
    return None


def _is_laid_out_otherwise(own: Array, pair: OutputPair, theirs: Theirs) -> bool:
    if not theirs.has_models_layout or pair.orientation is None or pair.key in theirs.shapeless:
        return False
    return pair.orientation != "same" or theirs.arrays[pair.key].squeeze().shape != own.squeeze().shape
