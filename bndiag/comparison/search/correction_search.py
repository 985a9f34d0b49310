"""Searching a segment's steps for known corrections, alone or together.

The search is best first: each option is tried on top of the best choice so far, and the few that help most are
followed up. A fault in a norm is left to the search for variants, once the steps are corrected.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from bndiag.comparison.search import variant_search
from bndiag.comparison.search.explanation import Explanation
from bndiag.comparison.search.fitting import AS_GOOD, beyond_chance
from bndiag.comparison.search.options import Option, Options
from bndiag.comparison.search.problem import Problem
from bndiag.comparison.search.trials import Trial, Trials, with_option
from bndiag.numerics.formats import FP32

_WORK, _FEWEST_RUNS, _QUICK_SHARE = 8e8, 40, 0.5
"""The search ends after this many elements computed, or this many runs if that is more. A quick one gets a part."""
_LARGE = 0.02
"""Over this residual, a wrong step is likelier than a wrong norm."""
_HELPS, _CLEAR = 0.97, 0.3
"""What an option must leave at most to be followed up, and to put off the rare options."""
_BEAM, _FITTED, _MOST_OPTIONS = 3, 3, 6
"""For each choice, the options that are followed up and those whose numbers are fitted; and the largest choice."""
_PARTIAL = 0.01
"""Where something unknown remains, each correction must shrink the difference to this part to be named."""
_DIGITS = (1, 2, 3, 4)


def explain_quickly(problem: Problem) -> list[Explanation]:
    """By the mistakes already found and, for a large difference, by the common ones."""
    is_large = problem.segment.residual > _LARGE
    return _Search(problem, with_common=is_large, with_rare=False).run() if is_large or problem.corrected else []


def explain(problem: Problem) -> list[Explanation]:
    return _Search(problem, with_common=True, with_rare=True).run() if problem.thorough else []


@dataclass(order=True)
class _Open:
    """A choice to follow up, with the tiers of options that were not yet tried on it."""

    leftover: float
    trial: Trial = field(compare=False)
    tiers: Sequence[Sequence[Option]] = field(compare=False)


class _Search:
    def __init__(self, problem: Problem, with_common: bool, with_rare: bool) -> None:
        self._problem, self._segment, self._goal = problem, problem.segment, problem.goal
        self._options, self._trials = Options.of(problem), Trials(problem.segment)
        options = self._options
        self._tiers = [options.again, *[options.common] * with_common, *[options.rare, options.to_fit] * with_rare]
        self._budget = max(_WORK, _FEWEST_RUNS * self._segment.work) * (1 if with_rare else _QUICK_SHARE)
        self._asked_variants = False
        self._is_final = with_rare

    def run(self) -> list[Explanation]:
        target = self._segment.anchor.target
        if not any(self._tiers) or target.min() == target.max():  # too much fits a constant
            return []
        best = start = Trial((), self._segment.residual)
        pending, seen = [_Open(start.leftover, start, self._tiers)], set[frozenset[object]]()
        while pending and self._trials.work < self._budget:
            pending.sort()
            current = pending.pop(0)
            helpful, later_tiers = self._expand(current)
            best = min([best, *helpful], key=lambda each: each.leftover)
            if best.leftover <= self._goal:
                break
            if (
                best in helpful
                and best.leftover < _LARGE * min(1, start.leftover)
                and (found := self._with_variants(best))
            ):
                return found
            pending += [replace(current, tiers=later_tiers)] if later_tiers else []
            for each in helpful:
                key = frozenset((member.slot, member.family) for option in each.chosen for member in option.members)
                if key not in seen and len(each.chosen) < _MOST_OPTIONS:
                    seen.add(key)
                    pending.append(_Open(each.leftover, each, self._tiers))
        return self._concluded(best)

    def _expand(self, current: _Open) -> tuple[list[Trial], Sequence[Sequence[Option]]]:
        """The best few choices with one option more or another, and the tiers that could be put off."""
        base, tried, tiers = current.trial, list[Trial](), list(current.tiers)
        self._trials.based_on(base.chosen)
        while tiers and not any(each.leftover < _CLEAR * base.leftover for each in tried):
            trials = sorted(self._each(base, tiers.pop(0)), key=lambda each: each.leftover)
            if trials and trials[0].leftover <= self._goal:
                return trials[:1], ()
            numbered = _best_by_place([each for each in trials if each.chosen[-1].first.numbers])[:_FITTED]
            for each in dict.fromkeys([*trials[:1], *numbered]):
                if self._trials.work < self._budget and not each.chosen[-1].first.must_fit:
                    trials.append(self._trials.fitted(each))
            tried += trials
        helpful = [each for each in tried if each.leftover < _HELPS * base.leftover or each.leftover <= self._goal]
        return _best_by_place(sorted(helpful, key=lambda each: each.leftover))[:_BEAM], tiers

    def _each(self, base: Trial, options: Sequence[Option]) -> Iterator[Trial]:
        for option in (each for each in options if each not in base.chosen):
            if self._trials.work >= self._budget:
                return
            trial = self._trials.check(with_option(base.chosen, option))
            trial = self._trials.fitted(trial) if option.first.must_fit else trial
            yield trial
            if trial.leftover <= self._goal:
                return

    def _concluded(self, best: Trial) -> list[Explanation]:
        if not best.corrections:
            return []
        if best.leftover <= self._goal:
            best = self._simplified(best, self._goal)
            if len(best.corrections) == sum(len(each.members) for each in best.chosen):
                return self._explanations(best)
            self._asked_variants = False
        if found := self._with_variants(best):
            return found
        best = self._simplified(best, best.leftover / _PARTIAL / AS_GOOD)
        if not (self._is_final and best.leftover < _PARTIAL * self._segment.residual):
            return []
        usual = set(self._options)
        return self._explanations(best) if all(_is_among(each, usual) for each in best.corrections) else []

    def _with_variants(self, trial: Trial) -> list[Explanation]:
        """The corrections that clearly help, if faults in the norms account for all that they leave."""
        if self._asked_variants or not (trial.corrections and self._segment.layers):
            return []
        self._asked_variants = True
        trial = self._simplified(trial, max(self._goal, trial.leftover / _CLEAR))
        if not trial.corrections:
            return []
        variants = variant_search.explain(self._problem.with_corrections(trial.corrections))
        leftover = variants[0].leftover if variants else None
        found = [] if leftover is None else self._explanations(replace(trial, leftover=leftover))
        return found and [*found, *variants]

    def _simplified(self, trial: Trial, limit: float) -> Trial:
        """Without what is not needed to stay within `limit`, and with the plainest option for each place."""
        self._trials.based_on(trial.chosen)
        for option in reversed(trial.chosen):
            without = self._trials.fitted(
                self._trials.check(tuple(each for each in trial.chosen if each is not option))
            )
            if len(without.chosen) < len(trial.chosen) and without.leftover <= limit:
                return self._simplified(without, limit)
        for index in range(len(trial.chosen)):
            trial = self._plainest(trial, index)
        for index in range(len(trial.chosen)):
            trial = self._thinned(trial, index)
        return trial

    def _replacing(self, trial: Trial, index: int, option: Option) -> Trial:
        return self._trials.check((*trial.chosen[:index], option, *trial.chosen[index + 1 :]))

    def _plainest(self, trial: Trial, index: int) -> Trial:
        """A usual option, or else fewer digits, where that does as well."""
        option = trial.chosen[index]
        if option.is_of_layers:
            return trial
        rivals = [each for each in self._options if each.slots == option.slots]
        if self._trials.work > self._budget or (option in rivals and trial.leftover < _PARTIAL * self._goal):
            rivals = [] if option in rivals else sorted(rivals, key=lambda each: _distance(each, option))[:_BEAM]
        shorter = ([float(f"{each:.{digits}g}") for each in option.first.numbers] for digits in _DIGITS)
        rivals += [option.with_numbers(each) for each in shorter if each and option not in rivals]
        trials = [*(self._replacing(trial, index, each) for each in rivals), trial]
        least = min(each.leftover for each in trials)
        return next(each for each in trials if _as_good(each.leftover, least))

    def _thinned(self, trial: Trial, index: int) -> Trial:
        """Without the places in which the option shows no effect, while there is time to tell."""
        for member in trial.chosen[index].members[::-1]:
            others = tuple(each for each in trial.chosen[index].members if each is not member)
            if others and self._trials.work < 2 * self._budget:
                without = self._replacing(trial, index, Option(others))
                trial = without if _as_good(without.leftover, trial.leftover) else trial
        return trial

    def _explanations(self, trial: Trial) -> list[Explanation]:
        guesses = (len(self._options.common) + len(self._options.rare) + 1) ** len(trial.chosen)
        spare = self._segment.anchor.target.numel() - len(trial.numbers)
        if not beyond_chance(guesses, spare, trial.leftover, self._segment.residual):
            return []
        return [Explanation.of([each], trial.leftover) for each in trial.corrections]


def _as_good(leftover: float, least: float) -> bool:
    return leftover <= AS_GOOD * least + FP32.unit_roundoff


def _is_among(correction: object, options: set[Option]) -> bool:
    return any(correction in each.members for each in options)


def _distance(a: Option, b: Option) -> float:
    """Between their numbers."""
    own, other = a.first.numbers, b.first.numbers
    return math.dist(own, other) if own and len(own) == len(other) else math.inf


def _best_by_place(trials: Sequence[Trial]) -> list[Trial]:
    """The first of those whose last option changes the same places."""
    found: dict[frozenset[object], Trial] = {}
    for each in trials:
        found.setdefault(each.chosen[-1].slots, each)
    return list(found.values())
