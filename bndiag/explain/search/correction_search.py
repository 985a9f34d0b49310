"""Searching a segment's steps for known corrections, alone or together.

This is a best-first beam search: each guess is added to the best hypothesis so far, and the few that lower the
leftover most are expanded in turn. A fault in a norm is left to the search for variants, once the steps are corrected.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bndiag.explain.causes.correction import Correction
from bndiag.explain.search import variant_search
from bndiag.explain.search.explanation import Explanation, all_edits
from bndiag.explain.search.fitting import Hypothesis, as_good, beyond_chance
from bndiag.explain.search.noise import FP32_NOISE
from bndiag.explain.search.segment import LARGE_RESIDUAL, Problem
from bndiag.explain.search.step_guesses import StepFit, StepFitter, StepGuess, Tiers, with_guess

_BUDGET, _BRIEF_BUDGET, _FEWEST_RUNS = 6e8, 5e7, 40
"""A thorough and a brief search may compute this many elements, or run the segment `_FEWEST_RUNS` times if more."""
_COMMON_RUNS = 24
"""So many runs cover the common mistakes, which even a brief search of a large model tries."""
_SLIGHT_GAIN, _CLEAR_GAIN = 0.97, 0.4
"""A guess is expanded if it shrinks the leftover by the first factor. By the second, the later tiers are put off."""
_GUESS_PENALTY, _FITTING_PENALTY = 1.3, 3
"""A hypothesis's score is its leftover, times the first for each guess and the second for each fitted one."""
_UNINFORMATIVE_LEFTOVER = 0.6
"""Any change that weakens the signal leaves a relative error near 1, so a leftover above this cannot guide a search."""
_BEAM_WIDTH, _FITS_PER_TIER, _MAX_DEPTH = 3, 3, 6
"""The depth is the number of guesses in a hypothesis. Only the best few of a tier have their numbers fitted."""
_PARTIAL_LEFTOVER = 0.01
"""Where an unknown cause remains, corrections are reported only if they leave at most this fraction of the residual."""
_USUAL_LEFTOVER, _FITTED_LEFTOVER = 0.1, 0.01
"""A correction must shrink the leftover by the first factor if it has a usual setting, and by the second if fitted."""
_VALUES_PER_NUMBER = 5
_DIGITS = (1, 2, 3, 4)


def explain_briefly(problem: Problem) -> list[Explanation]:
    """A small residual is only tested for the mistakes that were already found elsewhere."""
    segment = problem.segment
    if all(step.name in segment.replay.in_norms for step in segment.steps):
        return []
    return _CorrectionSearch(problem, is_brief=True).run() if problem.is_large or problem.corrected else []


def explain_large(problem: Problem) -> list[Explanation]:
    return _CorrectionSearch(problem).run() if problem.thorough and problem.is_large else []


def explain_small(problem: Problem) -> list[Explanation]:
    return _CorrectionSearch(problem).run() if problem.thorough and not problem.is_large else []


@dataclass(frozen=True)
class _OpenNode:
    """A hypothesis to expand, with the tiers of guesses that were not yet added to it. The lowest score goes first."""

    score: float
    fit: StepFit
    tiers: Sequence[Sequence[StepGuess]]


class _CorrectionSearch:
    def __init__(self, problem: Problem, is_brief: bool = False) -> None:
        self._problem, self._segment, self._goal = problem, problem.segment, problem.goal
        tiers, self._fitter = Tiers.of(problem), StepFitter(problem.segment)
        self._common, self._usual = tiers.common, [*tiers.common, *tiers.rare]
        self._usual_corrections = {correction for guess in self._usual for correction in guess.members}
        self._tiers = [tiers.repeated] if is_brief and not problem.is_large else list(tiers)
        self._is_brief, self._asked_variants = is_brief, False
        self._budget = max(problem.effort * _BUDGET, _FEWEST_RUNS * self._segment.work)
        if is_brief:
            self._budget = min(max(problem.effort * _BRIEF_BUDGET, _FEWEST_RUNS * self._segment.work), _BUDGET / 2)
            self._budget = max(self._budget, _COMMON_RUNS * self._segment.work)

    def run(self) -> list[Explanation]:
        target = self._segment.anchor.target
        says_little = target.min() == target.max() and (len(self._segment.steps) > 1 or not target.any())
        if not any(self._tiers) or says_little:  # Too many hypotheses fit a constant.
            return []
        best = start = Hypothesis[StepGuess]((), self._segment.residual)
        pending, seen = [_OpenNode(start.leftover, start, self._tiers)], set[frozenset[object]]()
        blind, epsilons = ([], []) if self._is_brief else self._restarts()
        while pending and self._fitter.work < self._budget:
            is_late = self._fitter.work > self._budget / 2  # From then on, a single rare fault gets its turn.
            pending.sort(key=lambda node: (is_late and bool(node.fit.guesses), node.score))
            current = pending.pop(0)
            helpful, later_tiers = self._expand(current)
            pending += [replace(current, tiers=later_tiers)] if later_tiers else []
            if helpful and helpful[0].leftover <= self._goal:
                simplest = self._simplified(helpful.pop(0), self._goal)
                if not _corrections(simplest):  # The layers alone are at fault.
                    return []
                if found := self._confirmed(simplest):
                    return found
            if helpful and self._score(helpful[0]) < self._score(best):
                best = helpful[0]
                if best.leftover < LARGE_RESIDUAL * min(1, start.leftover) and (found := self._with_variants(best)):
                    return found
            for fit in helpful:
                key = frozenset((member.slot, member.family) for guess in fit.guesses for member in guess.members)
                if key not in seen and len(fit.guesses) < _MAX_DEPTH:
                    seen.add(key)
                    pending.append(_OpenNode(self._score(fit), fit, self._tiers))
            if best.leftover > _UNINFORMATIVE_LEFTOVER:
                pending, epsilons = [*epsilons, *pending], []
            if not pending and best.leftover > LARGE_RESIDUAL:
                pending, blind = blind, []
        if not self._is_brief and best.leftover < _CLEAR_GAIN * start.leftover:
            return self._with_variants(best) or self._in_part(best)
        return []

    def _restarts(self) -> tuple[list[_OpenNode], list[_OpenNode]]:
        """Of two large faults, correcting one alone may not lower the leftover, so likely pairs are tried blindly.

        The first list pairs the common mistakes with each other, and the second with another epsilon in all layers.
        """
        residual, mistakes = self._segment.residual, [guess for guess in self._common if not guess.is_of_layers]
        epsilons = (guess for guess in self._common if guess.is_of_layers)
        pairs = [
            _OpenNode(residual * _GUESS_PENALTY, Hypothesis((guess,), residual), [mistakes[index + 1 :]])
            for index, guess in enumerate(mistakes)
        ]
        return pairs, [
            _OpenNode(_UNINFORMATIVE_LEFTOVER, Hypothesis((guess,), residual), [mistakes]) for guess in epsilons
        ]

    def _score(self, fit: StepFit) -> float:
        return fit.leftover * _GUESS_PENALTY ** len(fit.guesses) * _FITTING_PENALTY ** len(self._fitted_guesses(fit))

    def _fitted_guesses(self, fit: StepFit) -> list[StepGuess]:
        """The guesses about steps that have fitted numbers in place of a usual setting."""
        return [guess for guess in _of_steps(fit) if not self._usual_corrections.issuperset(guess.members)]

    def _expand(self, node: _OpenNode) -> tuple[list[StepFit], Sequence[Sequence[StepGuess]]]:
        """Returns the best few hypotheses with one guess added or exchanged, and the tiers that were put off."""
        base, tried, tiers = node.fit, list[StepFit](), list(node.tiers)
        if not self._fitter.rebase(base.guesses):
            return [], ()
        while tiers and not any(self._score(fit) < _CLEAR_GAIN * node.score for fit in tried):
            fits = sorted(self._successors(base, tiers.pop(0)), key=lambda fit: fit.leftover)
            numbered = _first_by_slots([fit for fit in fits if fit.guesses[-1].first.numbers])[:_FITS_PER_TIER]
            for fit in dict.fromkeys([*fits[:1], *numbered]):
                if fits[0].leftover > self._goal and not fit.guesses[-1].first.must_fit:
                    fits.append(self._fitter.refine(fit) if self._fitter.work < self._budget else fit)
            tried += filter(_is_credible, fits)
            if reached := [fit for fit in tried if fit.leftover <= self._goal]:
                return [min(reached, key=self._score)], tiers
        helpful = [fit for fit in tried if fit.leftover < _SLIGHT_GAIN * base.leftover]
        return _first_by_slots(sorted(helpful, key=self._score))[:_BEAM_WIDTH], tiers

    def _successors(self, base: StepFit, tier: Sequence[StepGuess]) -> Iterator[StepFit]:
        for guess in (guess for guess in tier if guess not in base.guesses):
            if self._fitter.work >= self._budget:
                return
            fit = self._fitter.check(with_guess(base.guesses, guess))
            fit = self._fitter.refine(fit) if guess.first.must_fit else fit
            yield fit
            if fit.leftover <= self._goal:
                return

    def _confirmed(self, fit: StepFit) -> list[Explanation]:
        """The hypothesis leaves only rounding, but the search for variants must confirm its guesses about layers."""
        if not any(guess.is_of_layers for guess in fit.guesses):
            return self._explanations(fit)
        self._asked_variants = False
        return self._with_variants(fit) or self._in_part(fit)

    def _in_part(self, fit: StepFit) -> list[Explanation]:
        """Corrections with usual settings are reported if they remove nearly all of the residual."""
        most = _PARTIAL_LEFTOVER * self._segment.residual
        if self._is_brief or not (_corrections(fit) and fit.leftover < most):
            return []
        fit = self._simplified(fit, min(most, fit.leftover / _PARTIAL_LEFTOVER))
        return [] if self._fitted_guesses(fit) else self._explanations(fit)

    def _explanations(self, fit: StepFit) -> list[Explanation]:
        """With few values or much noise, wrong corrections can overfit. So every one must pass an ablation."""
        fitted = self._fitted_guesses(fit)
        values, numbers = self._segment.anchor.target.numel(), sum(len(guess.first.numbers) for guess in fitted)
        if numbers * _VALUES_PER_NUMBER > values or not _is_credible(fit):
            return []
        for guess in _of_steps(fit):
            without = self._fitter.check(fit.without(guess)).leftover
            if fit.leftover > (_FITTED_LEFTOVER if guess in fitted else _USUAL_LEFTOVER) * without:
                return []
            if not beyond_chance(len(self._usual_corrections), values - numbers, fit.leftover, min(without, 1)):
                return []
        return [Explanation.of([correction], fit.leftover) for correction in _corrections(fit)]

    def _with_variants(self, fit: StepFit) -> list[Explanation]:
        """The corrections that clearly help are reported if faults in the norms account for all that they leave."""
        if self._asked_variants or not (_corrections(fit) and self._segment.layers):
            return []
        self._asked_variants = True
        fit = self._simplified(fit, max(self._goal, fit.leftover / _CLEAR_GAIN))
        if not (_corrections(fit) and _is_credible(fit)):
            return []
        variants = variant_search.explain(self._problem.with_corrections(_corrections(fit)))
        if not variants:
            return []
        of_layers = StepGuess((Correction.of_layers(all_edits(variants)),))
        found = self._explanations(self._tidied(self._fitter.refine(self._fitter.check((*_of_steps(fit), of_layers)))))
        return found and [*found, *variants]

    def _simplified(self, fit: StepFit, limit: float) -> StepFit:
        """Drops the guesses that are not needed to keep the leftover within `limit`, and simplifies the others."""
        self._fitter.rebase(fit.guesses)
        for guess in reversed(fit.guesses):
            without = self._fitter.refine(self._fitter.check(fit.without(guess)))
            if without.leftover <= limit:
                return self._simplified(without, limit)
        fit = self._tidied(fit)
        for index in range(len(fit.guesses)):
            fit = self._thinned(fit, index)
        return fit

    def _tidied(self, fit: StepFit) -> StepFit:
        """Gives each guess a usual setting, or else fewer digits, where that fits as well."""
        for index, guess in enumerate(fit.guesses):
            if guess.is_of_layers:
                continue
            rivals = [rival for rival in self._usual if rival.slots == guess.slots]
            if self._fitter.work > self._budget or (guess in rivals and fit.leftover < FP32_NOISE):
                rivals = [] if guess in rivals else sorted(rivals, key=guess.distance)[:_BEAM_WIDTH]
            shorter = ([float(f"{number:.{digits}g}") for number in guess.first.numbers] for digits in _DIGITS)
            rivals += [guess.with_numbers(numbers) for numbers in shorter if numbers and guess not in rivals]
            fits = [*(self._fitter.check(fit.replacing(index, rival)) for rival in rivals), fit]
            least = min(other.leftover for other in fits)
            fit = next(other for other in fits if as_good(other.leftover, least))
        return fit

    def _thinned(self, fit: StepFit, index: int) -> StepFit:
        """Drops the steps in which this guess has no effect, until twice the budget is spent."""
        for member in fit.guesses[index].members[::-1]:
            others = tuple(correction for correction in fit.guesses[index].members if correction is not member)
            if others and self._fitter.work < 2 * self._budget:
                without = self._fitter.check(fit.replacing(index, StepGuess(others)))
                fit = without if as_good(without.leftover, fit.leftover) else fit
        return fit


def _of_steps(fit: StepFit) -> list[StepGuess]:
    return [guess for guess in fit.guesses if not guess.is_of_layers]


def _corrections(fit: StepFit) -> list[Correction]:
    return [correction for guess in _of_steps(fit) for correction in guess.members]


def _is_credible(fit: StepFit) -> bool:
    return all(correction.credible for correction in _corrections(fit))


def _first_by_slots(fits: Sequence[StepFit]) -> list[StepFit]:
    """Of the hypotheses whose last guesses change the same slots, only the first is kept. So the beam stays diverse."""
    found: dict[frozenset[object], StepFit] = {}
    for fit in fits:
        found.setdefault(fit.guesses[-1].slots, fit)
    return list(found.values())
