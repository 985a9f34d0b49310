"""The corrections that the search can choose from in a segment, and the runs that try a choice of them."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from bndiag.errors import Unsupported
from bndiag.explain.causes.correction import Correction, Place, rewrites_of
from bndiag.explain.causes.layer import variants_for
from bndiag.explain.causes.layer.epsilon import EPSILON
from bndiag.explain.causes.step import corrections_at
from bndiag.explain.causes.variant import Variant, changes
from bndiag.explain.search.explanation import Guess, guessed_edits
from bndiag.explain.search.fitting import gauss_newton
from bndiag.explain.search.segment import Problem, Segment
from bndiag.graph.steps import Step, downstream
from bndiag.runtimes.program import Value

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
        return frozenset(correction.slot for correction in self.members)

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
        taken = {correction.slot for correction in problem.corrected}
        singles = [correction for correction in corrections_at(places) if correction.slot not in taken]
        options = [*_groups(singles), *(Option((correction,)) for correction in singles), *_of_layers(problem)]
        guesses = [replace(guess, layers=segment.layers) for guess in problem.earlier[-1:] if segment.layers]
        fixed = [option for option in options if not option.first.must_fit]
        families = {correction.family for correction in problem.corrected}
        return cls(
            [
                *(Option((_of_guess(problem, guess),)) for guess in guesses),
                *(each for each in fixed if each.first.family in families),
            ],
            [option for option in fixed if option.first.common],
            sorted((each for each in fixed if not each.first.common), key=lambda each: each.first.may_be_mispaired),
            [each for each in options if each.first.must_fit],
        )


def _groups(singles: Sequence[Correction]) -> Iterator[Option]:
    groups: dict[Hashable, dict[Hashable, Correction]] = defaultdict(dict)
    for correction in singles:
        for key in (correction.family,) if correction.groups is None else correction.groups:
            groups[correction.rule, key].setdefault(correction.slot, correction)
    return (Option(tuple(group.values())) for group in groups.values() if len(group) > 1)


def _of_layers(problem: Problem) -> Iterator[Option]:
    layers = problem.segment.layers
    groups = dict.fromkeys([layers, *((layer,) for layer in layers if len(layers) <= _SOME_LAYERS)]) if layers else {}
    for group in groups:
        guesses = [Guess(EPSILON, group, value) for value in _EPSILON_STARTS]
        if len(group) == 1 and len(layers) <= _FEW_LAYERS:
            variants = variants_for(problem.segment.replay.layers[group[0]], problem.originals[group[0]])
            guesses += [Guess(variant, group) for variant in variants if not variant.starts]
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


Chosen = tuple[Option, ...]
_FAILED = 1e6
"""The error of each element, where the steps do not run with a correction."""


@dataclass(frozen=True, eq=False)
class Trial:
    chosen: Chosen
    leftover: float

    @property
    def corrections(self) -> list[Correction]:
        """Without those of layers."""
        return [correction for option in self.chosen if not option.is_of_layers for correction in option.members]

    @property
    def numbers(self) -> list[float]:
        return [number for option in self.chosen for number in option.first.numbers]


def with_option(chosen: Chosen, option: Option) -> Chosen:
    """It takes the places that it needs from those that had them."""
    others = (tuple(correction for correction in old.members if correction.slot not in option.slots) for old in chosen)
    kept = (
        old if members == old.members else Option(members)
        for old, members in zip(chosen, others, strict=True)
        if members
    )
    return (*kept, option)


class Trials:
    """`work` counts the elements computed. A trial runs only the steps that it changes from the one last `based_on`."""

    def __init__(self, segment: Segment) -> None:
        self._segment, self.work = segment, 0
        self._base: set[Correction] = set()
        self._values: Mapping[str, Value] = segment.values

    def based_on(self, chosen: Chosen) -> bool:
        """False if the steps do not run with these."""
        members = {correction for option in chosen for correction in option.members}
        if members != self._base and (values := self._run(chosen, self._segment.values.keys())) is not None:
            self._values, self._base = values, members
        return members == self._base

    def _steps(self, members: Sequence[Correction]) -> list[Step]:
        segment, changed = self._segment, self._base.symmetric_difference(members)
        layers = {layer for correction in changed for layer in correction.edits}
        starts = {rewrite.step for correction in changed for rewrite in correction.rewrites}
        starts.update(step.name for step in segment.steps if layers and segment.replay.owner(step) in layers)
        return downstream(segment.steps, starts)

    def _run(self, chosen: Chosen, keep: Collection[str]) -> dict[str, Value] | None:
        segment, members = self._segment, [correction for option in chosen for correction in option.members]
        steps, edits = self._steps(members), {layer: edit for member in members for layer, edit in member.edits.items()}
        self.work += segment.work_of(steps)
        replay = segment.replay.changed(rewrites_of(members))
        try:
            return replay.run(
                keep, edits={**segment.accepted, **edits}, steps=steps, known=self._values, forced=segment.known
            )
        except torch.OutOfMemoryError:
            raise
        except (Unsupported, LookupError, RuntimeError):  # a later step cannot take what has changed
            return None

    def error(self, chosen: Chosen) -> Tensor:
        anchor = self._segment.anchor
        if (values := self._run(chosen, [anchor.value])) is None:
            return torch.full_like(anchor.target, _FAILED, dtype=torch.float64).flatten()
        return anchor.error(values[anchor.value]).flatten()

    def check(self, chosen: Chosen) -> Trial:
        leftover = self.error(chosen).norm().item()
        return Trial(chosen, leftover if leftover < _FAILED else math.inf)

    def fitted(self, trial: Trial) -> Trial:
        """With the numbers of all its options fitted together."""
        if not trial.numbers or math.isinf(trial.leftover):
            return trial
        ends = [0, *accumulate(len(option.first.numbers) for option in trial.chosen)]

        def at(numbers: np.ndarray) -> Chosen:
            shares = (numbers[start:end].tolist() for start, end in pairwise(ends))
            return tuple(option.with_numbers(share) for option, share in zip(trial.chosen, shares, strict=True))

        with np.errstate(all="ignore"):
            numbers, leftover = gauss_newton(lambda numbers: self.error(at(numbers)), np.array(trial.numbers, float))
        return Trial(at(numbers), leftover) if leftover < trial.leftover else trial
