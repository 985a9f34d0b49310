"""The corrections that the search can choose from in a segment, in the order in which to try them."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from bndiag.explain.causes.correction import Correction, Place
from bndiag.explain.causes.layer import variants_for
from bndiag.explain.causes.layer.epsilon import EPSILON
from bndiag.explain.causes.step import corrections_at
from bndiag.explain.causes.variant import Variant, changes
from bndiag.explain.search.explanation import Guess, guessed_edits
from bndiag.explain.search.problem import Problem

_FEW_LAYERS, _SOME_LAYERS = 3, 12
"""Up to the first, each layer's every variant is an option; up to the second, its epsilon."""
_EPSILON_STARTS = (1e-3, 1e-5, 3e-2)
_LARGEST_LOGARITHM = 20


@dataclass(frozen=True, eq=False)
class Option:
    """One correction, or the same in several places. They share their numbers."""

    members: tuple[Correction, ...]

    @cached_property
    def slots(self) -> frozenset[Hashable]:
        return frozenset(each.slot for each in self.members)

    @property
    def first(self) -> Correction:
        return self.members[0]

    @property
    def is_of_layers(self) -> bool:
        """Such an option is never reported. It only keeps a fault in a norm from hiding the others."""
        return bool(self.first.edits)

    def with_numbers(self, numbers: Sequence[float]) -> "Option":
        fitted = (each.with_numbers(numbers) if each.with_numbers and numbers else each for each in self.members)
        return Option(tuple(fitted))


@dataclass(frozen=True)
class Options:
    """`again` repeat a mistake that was found earlier. `to_fit` mean nothing until their numbers are fitted."""

    again: list[Option]
    common: list[Option]
    rare: list[Option]
    to_fit: list[Option]

    def __iter__(self) -> Iterator[Option]:
        return iter((*self.common, *self.rare))

    @classmethod
    def of(cls, problem: Problem) -> "Options":
        segment, last = problem.segment, problem.segment.steps[-1]
        steps = (step for step in segment.steps if not step.given and step.name not in problem.cleared)
        places = (Place(segment.replay, step, segment.values, step is last) for step in steps)
        taken = {each.slot for each in problem.corrected}
        singles = [each for each in corrections_at(places) if each.slot not in taken]
        options = [*_groups(singles), *(Option((each,)) for each in singles), *_of_layers(problem)]
        guesses = [replace(each, layers=segment.layers) for each in problem.earlier[-1:] if segment.layers]
        fixed = [each for each in options if not each.first.must_fit]
        families = {each.family for each in problem.corrected}
        return cls(
            [
                *(Option((_of_guess(problem, each),)) for each in guesses),
                *(each for each in fixed if each.first.family in families),
            ],
            [each for each in fixed if each.first.common],
            sorted((each for each in fixed if not each.first.common), key=lambda each: each.first.may_be_mispaired),
            [each for each in options if each.first.must_fit],
        )


def _groups(singles: Sequence[Correction]) -> Iterator[Option]:
    groups: dict[Hashable, dict[Hashable, Correction]] = defaultdict(dict)
    for each in singles:
        for key in (each.family,) if each.groups is None else each.groups:
            groups[each.rule, key].setdefault(each.slot, each)
    return (Option(tuple(each.values())) for each in groups.values() if len(each) > 1)


def _of_layers(problem: Problem) -> Iterator[Option]:
    layers = problem.segment.layers
    groups = dict.fromkeys([layers, *((each,) for each in layers if len(layers) <= _SOME_LAYERS)]) if layers else {}
    for group in groups:
        guesses = [Guess(EPSILON, group, value) for value in _EPSILON_STARTS]
        if len(group) == 1 and len(layers) <= _FEW_LAYERS:
            variants = variants_for(problem.segment.replay.layers[group[0]], problem.originals[group[0]])
            guesses += [Guess(each, group) for each in variants if not each.starts]
        for guess in guesses:
            correction = _of_guess(problem, guess, common=guess.variant is EPSILON and group == layers)
            if any(
                changes(problem.originals[layer], edit)
                for layer, edit in guessed_edits([guess], problem.originals).items()
            ):
                yield Option((correction,))


def _of_guess(problem: Problem, guess: Guess, common: bool = False) -> Correction:
    variant, edits = guess.variant, guessed_edits([guess], problem.originals)
    correction = replace(Correction.of_layers(edits, common), mistake=variant)
    if not (variant.starts and guess.value > 0):
        return correction
    return replace(
        correction, numbers=(math.log(guess.value),), with_numbers=partial(_refitted, problem, variant, guess.layers)
    )


def _refitted(problem: Problem, variant: Variant, layers: tuple[str, ...], numbers: Sequence[float]) -> Correction:
    return _of_guess(problem, Guess(variant, layers, math.exp(min(numbers[0], _LARGEST_LOGARITHM))))
