"""Searching a segment's layers for the known variants, alone or together."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, takewhile, zip_longest
from operator import is_not

from bndiag.explain.causes.layer import VARIANTS, variants_for
from bndiag.explain.causes.layer.own_statistics import OWN_EPSILON
from bndiag.explain.causes.variant import Variant, changes
from bndiag.explain.search.explanation import Explanation, Guess, guessed_edits
from bndiag.explain.search.fitting import PROGRESS, LayerFit, as_good, beyond_chance, simplest
from bndiag.explain.search.screening import Screen, is_screened
from bndiag.explain.search.segment import Problem

_BUDGET, _FEWEST_RUNS, _MOST_RUNS = 3e9, 60, 600
"""A round of the search may compute this many elements, but its number of runs stays within these bounds."""
_BRIEF_SHARE = 0.25
_PATIENCE = 4
"""This many more hypotheses are tried after the first that fits, since a simpler one may fit too."""
_MOST_CAUSES, _BEAM_WIDTH = 3, 2
"""These bound the time: a hypothesis has at most so many causes, and so many partial ones are expanded."""
_CONVINCING = 1 / 30
"""If the previous segment's cause leaves only this fraction of the residual, no other is looked for."""
_LINEAR_RANGE = 0.02
"""Up to this residual, the first-order ranking of the screen can be trusted."""


def explain(problem: Problem) -> list[Explanation]:
    return _explanations(problem, _VariantSearch(problem).run(problem.thorough))


def explain_briefly(problem: Problem) -> list[Explanation]:
    """Looks for a single cause of a large residual, before the long search among the other steps."""
    if not (problem.thorough and problem.is_large):
        return []
    return _explanations(problem, _VariantSearch(problem, _BRIEF_SHARE, most_causes=1).run(thorough=True))


def explain_by_epsilon(problem: Problem, only_usual: bool) -> list[Explanation]:
    """A norm divides out any gain before it, except against epsilon. So a step's gain can mimic an epsilon."""
    if all(edit.norm.stores_statistics for edit in problem.originals.values()):
        return []
    fit = _VariantSearch(problem, _BRIEF_SHARE, most_causes=1).run(thorough=True)
    guess = fit.guesses[0] if fit else None
    if guess is None or guess.variant is not OWN_EPSILON or (only_usual and guess.value not in OWN_EPSILON.usual):
        return []
    return _explanations(problem, fit)


def _explanations(problem: Problem, fit: LayerFit | None) -> list[Explanation]:
    if fit is None:
        return []
    return [replace(guess.explanation(problem.originals), leftover=fit.leftover) for guess in fit.guesses]


class _VariantSearch:
    def __init__(self, problem: Problem, share: float = 1, most_causes: int = _MOST_CAUSES) -> None:
        self._segment, self._fitter, self._goal = problem.segment, problem.fitter, problem.goal
        self._repeated, self._most_causes = problem.repeated, most_causes
        self._runs_per_round = share * min(max(_FEWEST_RUNS, _BUDGET / self._segment.work), _MOST_RUNS)

    def run(self, thorough: bool) -> LayerFit | None:
        layers = self._segment.layers
        fits = [self._fitter.check([guess]) for guess in self._repeated]
        if not any(fit.leftover <= min(self._goal, _CONVINCING * self._segment.residual) for fit in fits):
            if len(layers) == 1:
                fits += self._from_scratch([layers])
            elif layers and thorough:
                fits += self._pursue()
        if not fits or min(fit.leftover for fit in fits) > self._goal:
            return None
        best = self._pruned(self._fitter.tidy(self._with_usual_causes(simplest(fits))))
        return best if best and self._beyond_chance(best) else None

    def _with_usual_causes(self, fit: LayerFit) -> LayerFit:
        """The search may have ended before it reached a likelier cause, as where each form of epsilon is about 0."""
        for index, guess in enumerate(fit.guesses):
            likelier = takewhile(partial(is_not, guess.variant), self._variants(guess.layers[0]))
            rivals = (Guess(variant, guess.layers, value) for variant in likelier for value in variant.usual)
            trials = (self._fitter.check(fit.replacing(index, rival)) for rival in rivals if guess.variant.starts)
            fit = next((trial for trial in trials if as_good(trial.leftover, fit.leftover)), fit)
        return fit

    def _beyond_chance(self, fit: LayerFit) -> bool:
        segment = self._segment
        freedom = segment.anchor.target.numel() - sum(guess.variant.has_number for guess in fit.guesses)
        guesses = (len(VARIANTS) * len(segment.layers)) ** len(fit.guesses)
        return beyond_chance(guesses, freedom, fit.leftover, segment.residual)

    def _from_scratch(self, groups: Sequence[tuple[str, ...]]) -> Iterator[LayerFit]:
        for layers in groups:
            yield from (self._fitter.from_scratch(variant, layers) for variant in self._variants(layers[0]))

    def _variants(self, layer: str) -> list[Variant]:
        replay = self._segment.replay
        output = next(site.output for site in self._segment.sites if site.layer == layer)
        return variants_for(replay.layers[layer], self._fitter.originals[layer], replay.actual[output].ndim)

    def _unscreened(self) -> Iterator[LayerFit]:
        """Derivatives cannot rank the variants that take other statistics. So they run in all layers, then in each."""
        originals, places = self._fitter.originals, defaultdict(list)
        for layer in (name for name, edit in originals.items() if not edit.norm.stores_statistics):
            for variant in self._variants(layer):
                if not is_screened(originals[layer], variant.edit(originals[layer], 1.0)) and not variant.starts:
                    places[variant].append(layer)
        yield from (self._fitter.from_scratch(variant, tuple(layers)) for variant, layers in places.items())
        for variant, layers in (item for item in places.items() if len(item[1]) > 1):
            yield from (self._fitter.from_scratch(variant, (layer,)) for layer in layers)

    def _round(self, tries: Iterator[LayerFit], share: float = 1.0) -> list[LayerFit]:
        """Evaluates hypotheses until a few after the first that reaches the goal, or until the budget is spent."""
        fits, patience, end = [], _PATIENCE, self._fitter.runs + share * self._runs_per_round
        for fit in tries:
            fits.append(fit)
            patience -= self._reached(fits)
            if patience < 0 or self._fitter.runs > end:
                break
        return fits

    def _reached(self, fits: Sequence[LayerFit]) -> bool:
        return any(fit.leftover <= self._goal for fit in fits)

    def _pursue(self) -> list[LayerFit]:
        """Tries single causes first. If none reaches the goal, a beam search adds causes to the best partial fits."""
        segment = self._segment
        broken = [site.layer for site in segment.sites if site.layer in segment.layers and segment.makes_nan(site)]
        if broken or not segment.anchor.target.isfinite().all():  # A NaN has no derivative.
            groups = [(layer,) for layer in broken[:1] or segment.layers]
            fits = self._round(self._from_scratch([*groups[:1], segment.layers, *groups[1:]]), share=2)
        else:
            fits = self._round(self._screened(()))
        if not self._reached(fits):
            fits += self._round(self._unscreened(), share=2)
        if not self._reached(fits) and segment.residual > _LINEAR_RANGE:
            norms = [edit.norm for edit in self._fitter.originals.values()]
            suited = (variant for variant in VARIANTS if any(map(variant.suits, norms)))
            variants = sorted(suited, key=lambda variant: (not variant.usually_everywhere, not variant.starts))
            fits += self._round(self._fitter.from_scratch(variant, segment.layers) for variant in variants)
        left = segment.residual
        for size in range(1, self._most_causes):
            helpful = [fit for fit in fits if len(fit.guesses) == size and fit.leftover < PROGRESS * left]
            starts = {fit.guesses[-1].layers: fit for fit in sorted(helpful, key=lambda fit: -fit.leftover)}
            for start in sorted(starts.values(), key=lambda fit: fit.leftover)[:_BEAM_WIDTH]:
                if not self._reached(fits):
                    fits += self._round(self._screened(start.guesses), share=0.5)
            left = min((fit.leftover for fit in helpful), default=0)
        return fits

    def _screened(self, base: tuple[Guess, ...]) -> Iterator[LayerFit]:
        taken = guessed_edits(base, self._fitter.originals)
        others = {layer: edit for layer, edit in self._fitter.originals.items() if layer not in taken}
        if not others:
            return
        try:
            screen = Screen(self._segment, others, taken)
            guesses, blind = screen.guesses(), screen.blind
        except (RuntimeError, NotImplementedError):  # A step has no derivative.
            guesses, blind = [], list(others)
        yield from (self._fitter.refine((*base, *chosen)) for chosen in guesses[:_PATIENCE])
        if blind and not base:  # The first variants are the likeliest, so each is tried in every layer in turn.
            rounds = zip_longest(*(self._from_scratch([(layer,)]) for layer in blind))
            yield from filter(None, chain.from_iterable(rounds))
        yield from (self._fitter.refine((*base, *chosen)) for chosen in guesses[_PATIENCE:])

    def _pruned(self, fit: LayerFit) -> LayerFit | None:
        """Drops the layers that a cause does not change, and the causes that are not needed to reach the goal."""
        originals = self._fitter.originals

        def changed(guess: Guess) -> Guess:
            edits = guessed_edits([guess], originals)
            return replace(guess, layers=tuple(name for name in guess.layers if changes(originals[name], edits[name])))

        fit = self._fitter.check([guess for guess in map(changed, fit.guesses) if guess.layers])
        for guess in fit.guesses if len(fit.guesses) > 1 else ():
            without = self._fitter.check(fit.without(guess))
            if without.leftover <= self._goal:
                fit = without
        return fit if fit.guesses and fit.leftover <= self._goal and math.isfinite(fit.leftover) else None
