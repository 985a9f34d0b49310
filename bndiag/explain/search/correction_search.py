"""Searching a segment's steps for known corrections, alone or together.

The search is best first: each option is tried on top of the best choice so far, and the few that help most are
followed up. A fault in a norm is left to the search for variants, once the steps are corrected.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bndiag.explain.causes.correction import Correction
from bndiag.explain.search import variant_search
from bndiag.explain.search.explanation import Explanation, all_edits
from bndiag.explain.search.fitting import AS_GOOD, beyond_chance
from bndiag.explain.search.noise import FP32_NOISE
from bndiag.explain.search.options import Option, Options, Trial, Trials, with_option
from bndiag.explain.search.segment import LARGE_RESIDUAL, Problem
from bndiag.numerics.formats import FP32

_WORK, _QUICK_WORK, _FEWEST_RUNS = 6e8, 5e7, 40
"""A thorough search ends after the first number of elements computed, and a quick one after the second; or after so
many runs, if that is more."""
_HELPS, _CLEAR = 0.97, 0.4
"""What an option must leave at most to be followed up, and to put off the rare options."""
_CHARGE, _FITTING_CHARGE = 1.3, 3
"""A choice is as promising as one that leaves so many times more with an option less, or with no number fitted."""
_UNRELATED = 0.6
"""Any change that weakens the signal leaves about 1, so down to this a leftover shows no way."""
_BEAM, _FITTED, _MOST_OPTIONS = 3, 3, 6
"""For each choice, the options that are followed up and those whose numbers are fitted; and the largest choice."""
_PARTIAL = 0.01
"""Where something unknown remains, each correction must shrink the difference to this part to be named."""
_USUAL_LEAVES, _FITTED_LEAVES = 0.1, 0.01
"""What each correction may leave of the difference without it: with a usual setting, and with a fitted number."""
_VALUES_PER_NUMBER = 5
_DIGITS = (1, 2, 3, 4)


def explain_briefly(problem: Problem) -> list[Explanation]:
    """A small difference only by the mistakes that were already found."""
    segment = problem.segment
    if all(step.name in segment.replay.in_norms for step in segment.steps):
        return []
    if problem.is_large:
        return _Search(problem, is_brief=True).run()
    return _Search(problem, is_brief=True, only_again=True).run() if problem.corrected else []


def explain_large(problem: Problem) -> list[Explanation]:
    return _Search(problem).run() if problem.thorough and problem.is_large else []


def explain_small(problem: Problem) -> list[Explanation]:
    return _Search(problem).run() if problem.thorough and not problem.is_large else []


@dataclass(frozen=True)
class _Open:
    """A choice to follow up, with the tiers of options that were not yet tried on it. The lowest `rank` goes first."""

    rank: float
    trial: Trial
    tiers: Sequence[Sequence[Option]]


class _Search:
    def __init__(self, problem: Problem, is_brief: bool = False, only_again: bool = False) -> None:
        self._problem, self._segment, self._goal = problem, problem.segment, problem.goal
        self._options = options = Options.of(problem)
        self._trials, self._usual = Trials(problem.segment), {member for option in options for member in option.members}
        self._tiers = [options.again] if only_again else [options.again, options.common, options.rare, options.to_fit]
        self._names_a_part, self._asked_variants = not is_brief, False
        self._budget = max(_WORK, _FEWEST_RUNS * self._segment.work)
        if is_brief:
            self._budget = min(max(_QUICK_WORK, _FEWEST_RUNS * self._segment.work), _WORK / 2)

    def run(self) -> list[Explanation]:
        target = self._segment.anchor.target
        says_little = target.min() == target.max() and (len(self._segment.steps) > 1 or not target.any())
        if not any(self._tiers) or says_little:  # too much fits a constant
            return []
        best = start = Trial((), self._segment.residual)
        pending, seen = [_Open(start.leftover, start, self._tiers)], set[frozenset[object]]()
        blind, epsilons = self._blind_starts(), self._epsilon_starts()
        while pending and self._trials.work < self._budget:
            is_late = self._trials.work > self._budget / 2  # then a single rare fault gets its turn
            pending.sort(key=lambda each: (is_late and bool(each.trial.chosen), each.rank))
            current = pending.pop(0)
            helpful, later_tiers = self._expand(current)
            pending += [replace(current, tiers=later_tiers)] if later_tiers else []
            if helpful and helpful[0].leftover <= self._goal:
                simplest = self._simplified(helpful.pop(0), self._goal)
                if not simplest.corrections:  # the layers alone are at fault
                    return []
                if found := self._confirmed(simplest):
                    return found
            if helpful and self._rank(helpful[0]) < self._rank(best):
                best = helpful[0]
                if best.leftover < LARGE_RESIDUAL * min(1, start.leftover) and (found := self._with_variants(best)):
                    return found
            for trial in helpful:
                key = frozenset((member.slot, member.family) for option in trial.chosen for member in option.members)
                if key not in seen and len(trial.chosen) < _MOST_OPTIONS:
                    seen.add(key)
                    pending.append(_Open(self._rank(trial), trial, self._tiers))
            if best.leftover > _UNRELATED:
                pending, epsilons = [*epsilons, *pending], []
            if not pending and best.leftover > LARGE_RESIDUAL:
                pending, blind = blind, []
        if self._names_a_part and best.leftover < _CLEAR * start.leftover:
            return self._with_variants(best) or self._in_part(best)
        return []

    def _blind_starts(self) -> list[_Open]:
        """Of two large faults, correcting one alone may bring the tensor no nearer. So common ones go in pairs."""
        common = [option for option in self._options.common if not option.is_of_layers and self._names_a_part]
        rank = self._segment.residual * _CHARGE
        return [
            _Open(rank, Trial((each,), self._segment.residual), [common[at + 1 :]]) for at, each in enumerate(common)
        ]

    def _epsilon_starts(self) -> list[_Open]:
        """Another epsilon in all layers is so usual that it is tried beside each common mistake, whatever it leaves."""
        others = [option for option in self._options.common if not option.is_of_layers]
        epsilons = (option for option in self._options.common if option.is_of_layers and self._names_a_part)
        return [_Open(_UNRELATED, Trial((option,), self._segment.residual), [others]) for option in epsilons]

    def _rank(self, trial: Trial) -> float:
        """The leftover, with a charge for each option, and another for its fitted numbers."""
        fitted = sum(not (option.is_of_layers or self._is_usual(option)) for option in trial.chosen)
        return trial.leftover * _CHARGE ** len(trial.chosen) * _FITTING_CHARGE**fitted

    def _expand(self, current: _Open) -> tuple[list[Trial], Sequence[Sequence[Option]]]:
        """The best few choices with one option more or another, and the tiers that could be put off."""
        base, tried, tiers = current.trial, list[Trial](), list(current.tiers)
        if not self._trials.based_on(base.chosen):
            return [], ()
        while tiers and not any(self._rank(each) < _CLEAR * current.rank for each in tried):
            trials = sorted(self._each(base, tiers.pop(0)), key=lambda each: each.leftover)
            numbered = _best_by_place([each for each in trials if each.chosen[-1].first.numbers])[:_FITTED]
            for trial in dict.fromkeys([*trials[:1], *numbered]):
                if trials[0].leftover > self._goal and not trial.chosen[-1].first.must_fit:
                    trials.append(self._trials.fitted(trial) if self._trials.work < self._budget else trial)
            tried += [each for each in trials if all(correction.credible for correction in each.corrections)]
            if reached := [each for each in tried if each.leftover <= self._goal]:
                return [min(reached, key=self._rank)], tiers
        helpful = [each for each in tried if each.leftover < _HELPS * base.leftover]
        return _best_by_place(sorted(helpful, key=self._rank))[:_BEAM], tiers

    def _each(self, base: Trial, options: Sequence[Option]) -> Iterator[Trial]:
        for option in (option for option in options if option not in base.chosen):
            if self._trials.work >= self._budget:
                return
            trial = self._trials.check(with_option(base.chosen, option))
            trial = self._trials.fitted(trial) if option.first.must_fit else trial
            yield trial
            if trial.leftover <= self._goal:
                return

    def _confirmed(self, trial: Trial) -> list[Explanation]:
        """For a choice that leaves only rounding. What it has guessed of the layers is found again by their search."""
        if not any(option.is_of_layers for option in trial.chosen):
            return self._explanations(trial)
        self._asked_variants = False
        return self._with_variants(trial) or self._in_part(trial)

    def _in_part(self, trial: Trial) -> list[Explanation]:
        """Usual corrections that remove nearly all of the difference, though something else remains."""
        most = _PARTIAL * self._segment.residual
        if not (self._names_a_part and trial.corrections and trial.leftover < most):
            return []
        trial = self._simplified(trial, min(most, trial.leftover / _PARTIAL))
        is_plain = all(self._is_usual(option) for option in trial.chosen if not option.is_of_layers)
        return self._explanations(trial) if is_plain else []

    def _is_convincing(self, trial: Trial) -> bool:
        """With few values, or much room for rounding, wrong corrections can add up to something near the right one."""
        options = [option for option in trial.chosen if not option.is_of_layers]
        fitted = [option for option in options if not self._is_usual(option)]
        values, numbers = self._segment.anchor.target.numel(), sum(len(option.first.numbers) for option in fitted)
        if numbers * _VALUES_PER_NUMBER > values or not all(correction.credible for correction in trial.corrections):
            return False
        for option in options:
            without = self._trials.check(tuple(each for each in trial.chosen if each is not option)).leftover
            if trial.leftover > (_FITTED_LEAVES if option in fitted else _USUAL_LEAVES) * without:
                return False
            if not beyond_chance(len(self._usual), values - numbers, trial.leftover, min(without, 1)):
                return False
        return True

    def _is_usual(self, option: Option) -> bool:
        return self._usual.issuperset(option.members)

    def _with_variants(self, trial: Trial) -> list[Explanation]:
        """The corrections that clearly help, if faults in the norms account for all that they leave."""
        if self._asked_variants or not (trial.corrections and self._segment.layers):
            return []
        self._asked_variants = True
        trial = self._simplified(trial, max(self._goal, trial.leftover / _CLEAR))
        if not trial.corrections or not all(correction.credible for correction in trial.corrections):
            return []
        variants = variant_search.explain(self._problem.with_corrections(trial.corrections))
        if not variants:
            return []
        of_layers = Option((Correction.of_layers(all_edits(variants)),))
        whole = self._trials.fitted(
            self._trials.check((*(option for option in trial.chosen if not option.is_of_layers), of_layers))
        )
        for index in range(len(whole.chosen)):
            whole = self._plainest(whole, index)
        found = self._explanations(whole)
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
        if self._trials.work > self._budget or (option in rivals and trial.leftover < FP32_NOISE):
            rivals = [] if option in rivals else sorted(rivals, key=lambda each: _distance(each, option))[:_BEAM]
        shorter = ([float(f"{number:.{digits}g}") for number in option.first.numbers] for digits in _DIGITS)
        rivals += [option.with_numbers(each) for each in shorter if each and option not in rivals]
        trials = [*(self._replacing(trial, index, option) for option in rivals), trial]
        least = min(each.leftover for each in trials)
        return next(each for each in trials if _as_good(each.leftover, least))

    def _thinned(self, trial: Trial, index: int) -> Trial:
        """Without the places in which the option shows no effect, while there is time to tell."""
        for member in trial.chosen[index].members[::-1]:
            others = tuple(correction for correction in trial.chosen[index].members if correction is not member)
            if others and self._trials.work < 2 * self._budget:
                without = self._replacing(trial, index, Option(others))
                trial = without if _as_good(without.leftover, trial.leftover) else trial
        return trial

    def _explanations(self, trial: Trial) -> list[Explanation]:
        return (
            [Explanation.of([each], trial.leftover) for each in trial.corrections] if self._is_convincing(trial) else []
        )


def _as_good(leftover: float, least: float) -> bool:
    return leftover <= AS_GOOD * least + FP32.unit_roundoff


def _distance(a: Option, b: Option) -> float:
    """Between their numbers."""
    own, other = a.first.numbers, b.first.numbers
    return math.dist(own, other) if own and len(own) == len(other) else math.inf


def _best_by_place(trials: Sequence[Trial]) -> list[Trial]:
    """The first of those whose last option changes the same places."""
    found: dict[frozenset[object], Trial] = {}
    for trial in trials:
        found.setdefault(trial.chosen[-1].slots, trial)
    return list(found.values())
