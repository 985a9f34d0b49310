"""The guesses that the search for corrections chooses from in a segment, and the runs that evaluate them."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bndiag.errors import Unsupported
from bndiag.explain.causes.correction import Correction, Place, rewrites_of
from bndiag.explain.causes.layer import variants_for
from bndiag.explain.causes.layer.epsilon import EPSILON
from bndiag.explain.causes.step import corrections_at
from bndiag.explain.causes.variant import changes
from bndiag.explain.search.explanation import Guess, guessed_edits
from bndiag.explain.search.fitting import Hypothesis, gauss_newton
from bndiag.explain.search.segment import Problem, Segment
from bndiag.graph.steps import Step, downstream
from bndiag.runtimes.program import Value

_FEW_LAYERS, _SOME_LAYERS = 3, 12
"""Among few layers, every variant of each is a guess. Among somewhat more, only each one's epsilon is."""
_EPSILON_STARTS = (1e-3, 1e-5, 3e-2)
_LARGEST_LOGARITHM = 20
_FAILED = 1e6
"""This is the error of each element where the steps do not run with a correction."""


@dataclass(frozen=True, eq=False)
class StepGuess:
    """One correction, or the same correction in several steps. The `members` share their numbers."""

    members: tuple[Correction, ...]

    @cached_property
    def slots(self) -> frozenset[Hashable]:
        return frozenset(correction.slot for correction in self.members)

    @property
    def first(self) -> Correction:
        return self.members[0]

    @property
    def is_of_layers(self) -> bool:
        """Such a guess is never reported. It only keeps a fault in a norm from hiding the other faults."""
        return bool(self.first.edits)

    def with_numbers(self, numbers: Sequence[float]) -> "StepGuess":
        fitted = (
            member.with_numbers(numbers) if member.with_numbers and numbers else member for member in self.members
        )
        return StepGuess(tuple(fitted))

    def distance(self, other: "StepGuess") -> float:
        """The Euclidean distance between the two guesses' numbers; Inf if they cannot be compared."""
        own, theirs = self.first.numbers, other.first.numbers
        return math.dist(own, theirs) if own and len(own) == len(theirs) else math.inf


StepFit = Hypothesis[StepGuess]


class Tiers(NamedTuple):
    """The guesses in the order of the search.

    The `repeated` ones are mistakes that were found in earlier segments. Those `to_fit` have only starting values.
    """

    repeated: list[StepGuess]
    common: list[StepGuess]
    rare: list[StepGuess]
    to_fit: list[StepGuess]

    @classmethod
    def of(cls, problem: Problem) -> "Tiers":
        segment, last = problem.segment, problem.segment.steps[-1]
        steps = (step for step in segment.steps if not step.given and step.name not in problem.cleared)
        places = (Place(segment.replay, step, segment.values, step is last) for step in steps)
        taken = {correction.slot for correction in problem.corrected}
        singles = [correction for correction in corrections_at(places) if correction.slot not in taken]
        guesses = [*_groups(singles), *(StepGuess((correction,)) for correction in singles), *_of_layers(problem)]
        fixed = [guess for guess in guesses if not guess.first.must_fit]
        families = {correction.family for correction in problem.corrected}
        repeated = [StepGuess((_stand_in(problem, guess),)) for guess in problem.repeated]
        return cls(
            repeated + [guess for guess in fixed if guess.first.family in families],
            [guess for guess in fixed if guess.first.common],
            sorted(
                (guess for guess in fixed if not guess.first.common), key=lambda guess: guess.first.may_be_mispaired
            ),
            [guess for guess in guesses if guess.first.must_fit],
        )


def _groups(singles: Sequence[Correction]) -> Iterator[StepGuess]:
    groups: dict[Hashable, dict[Hashable, Correction]] = defaultdict(dict)
    for correction in singles:
        for key in (correction.family,) if correction.groups is None else correction.groups:
            groups[correction.rule, key].setdefault(correction.slot, correction)
    return (StepGuess(tuple(group.values())) for group in groups.values() if len(group) > 1)


def _of_layers(problem: Problem) -> Iterator[StepGuess]:
    layers = problem.segment.layers
    groups = dict.fromkeys([layers, *((layer,) for layer in layers if len(layers) <= _SOME_LAYERS)]) if layers else {}
    for group in groups:
        guesses = [Guess(EPSILON, group, value) for value in _EPSILON_STARTS]
        if len(group) == 1 and len(layers) <= _FEW_LAYERS:
            variants = variants_for(problem.segment.replay.layers[group[0]], problem.originals[group[0]])
            guesses += [Guess(variant, group) for variant in variants if not variant.starts]
        for guess in guesses:
            edits = guessed_edits([guess], problem.originals)
            if any(changes(problem.originals[layer], edit) for layer, edit in edits.items()):
                yield StepGuess((_stand_in(problem, guess, common=guess.variant is EPSILON and group == layers),))


def _stand_in(problem: Problem, guess: Guess, common: bool = False) -> Correction:
    """Wraps a guess about layers as a correction. Its number is fitted by its logarithm."""
    variant, edits = guess.variant, guessed_edits([guess], problem.originals)
    correction = replace(Correction.of_layers(edits, common), mistake=variant)
    if not (variant.starts and guess.value > 0):
        return correction

    def with_numbers(numbers: Sequence[float]) -> Correction:
        return _stand_in(problem, Guess(variant, guess.layers, math.exp(min(numbers[0], _LARGEST_LOGARITHM))))

    return replace(correction, numbers=(math.log(guess.value),), with_numbers=with_numbers)


def with_guess(guesses: Sequence[StepGuess], new: StepGuess) -> tuple[StepGuess, ...]:
    """Corrections in one slot exclude each other, so the older guesses give up the slots that the new one needs."""
    kept = []
    for old in guesses:
        if members := tuple(correction for correction in old.members if correction.slot not in new.slots):
            kept.append(old if members == old.members else StepGuess(members))
    return *kept, new


@contextmanager
def _unless_it_fails() -> Iterator[None]:
    """A later step may not take what a guess has changed."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (Unsupported, LookupError, RuntimeError):
        return


class StepFitter:
    """Evaluates guesses about steps. `work` counts the elements computed.

    The values of one base hypothesis are cached, so a run repeats only the steps that differ from it.
    """

    def __init__(self, segment: Segment) -> None:
        self._segment, self.work = segment, 0
        self._base: set[Correction] = set()
        self._values: Mapping[str, Value] = segment.values

    def rebase(self, guesses: Sequence[StepGuess]) -> bool:
        """Caches the values of this hypothesis. Returns False if the steps do not run with it."""
        members = {correction for guess in guesses for correction in guess.members}
        if members != self._base:
            with _unless_it_fails():
                self._values, self._base = self._run(guesses, self._segment.values.keys()), members
        return members == self._base

    def _steps(self, members: Sequence[Correction]) -> list[Step]:
        segment, changed = self._segment, self._base.symmetric_difference(members)
        layers = {layer for correction in changed for layer in correction.edits}
        starts = {rewrite.step for correction in changed for rewrite in correction.rewrites}
        starts.update(step.name for step in segment.steps if layers and segment.replay.owner(step) in layers)
        return downstream(segment.steps, starts)

    def _run(self, guesses: Sequence[StepGuess], keep: Collection[str]) -> dict[str, Value]:
        segment, members = self._segment, [correction for guess in guesses for correction in guess.members]
        steps, edits = self._steps(members), {layer: edit for member in members for layer, edit in member.edits.items()}
        self.work += segment.replay.work_of(steps)
        replay = segment.replay.changed(rewrites_of(members))
        return replay.run(
            keep, edits={**segment.accepted, **edits}, steps=steps, known=self._values, forced=segment.known
        )

    def error(self, guesses: Sequence[StepGuess]) -> Tensor:
        anchor = self._segment.anchor
        with _unless_it_fails():
            return self._segment.trial(lambda: self._run(guesses, [anchor.value])).flatten()
        return torch.full_like(anchor.target, _FAILED, dtype=torch.float64).flatten()

    def check(self, guesses: Sequence[StepGuess]) -> StepFit:
        leftover = self.error(guesses).norm().item()
        return Hypothesis(tuple(guesses), leftover if leftover < _FAILED else math.inf)

    def refine(self, fit: StepFit) -> StepFit:
        """Fits the numbers of all guesses together, and keeps the result if it leaves less."""
        start = [number for guess in fit.guesses for number in guess.first.numbers]
        if not start or math.isinf(fit.leftover):
            return fit
        ends = [0, *accumulate(len(guess.first.numbers) for guess in fit.guesses)]

        def at(numbers: np.ndarray) -> tuple[StepGuess, ...]:
            shares = (numbers[begin:end].tolist() for begin, end in pairwise(ends))
            return tuple(guess.with_numbers(share) for guess, share in zip(fit.guesses, shares, strict=True))

        with np.errstate(all="ignore"):
            numbers, leftover = gauss_newton(lambda numbers: self.error(at(numbers)), np.array(start, float))
        return Hypothesis(at(numbers), leftover) if leftover < fit.leftover else fit
