"""Pairing a dump's tensors with the values of a model.

Values decide, since names coincide by chance. Tensors that are close are paired at once and forced
into the run, which brings those after them close too. Where a fault is too large for that, the
likeliest pairs are tried one by one, and a pair is kept if it improves what comes after it.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor

from bndiag.errors import OptionError
from bndiag.exact.replay import Replay
from bndiag.formats.pytorch.module import to_tensor
from bndiag.numerics.filled_values import fill_pattern
from bndiag.numerics.formats import Array, is_float, resolution
from bndiag.runtimes.program import Program
from bndiag.sides.matching.candidates import Candidates, Match
from bndiag.sides.matching.sketches import Observation, array_sketch, inner_orientations, orient, sketch
from bndiag.support.wording import some, spell_shape

_SAME, _CLOSE, _NEAR = 1e-5, 1e-3, 0.05
"""These relative distances are float32's rounding, fp16's, and the most at which an unrivalled pair is accepted."""
_ALIKE, _RELATED = 0.05, 0.75
"""Below the first dissimilarity, tensors are equal up to a gain and a shift. Below the second, they correlate."""
_LEAST_DISSIMILARITY = 0.01
"""Forcing any tensor in before a norm makes its neighbours alike. This floor makes that count less than equality."""
_BETTER, _DECISIVE = math.log(2), math.log(1000)
"""A trial pair must lower the misfit by the first amount to be accepted, and by the second to end the trials."""
_BEYOND_CHANCE = math.log(20)
"""An uncorrelated pair must lower the misfit by this, since forcing any tensor in moves the later ones a little."""
_MOST_TRIALS, _BY_ORDER = 5, 3
"""Each trial pair costs a run, so only this many are tried in one place, and this many values are proposed by order."""
_NEAREST = 4
"""An output can equal other values, so it is looked for among this many of a tensor's nearest."""
_TIED, _SECOND_BEST, _DISTINCT = 1.5, 2, 4
"""These ratios of distances mark a tie, a second choice that is too much worse than the first, and a clear lead."""
_ROUNDING, _SAME_DISTANCE = 1e-7, 1e-6
"""Distances below the first are noise. Two that agree within the second are to one tensor under two names."""
_FEWEST_ELEMENTS, _SAME_IF_SMALL = 8, 1e-4
"""A smaller tensor is near many by chance, so it must be equal but for rounding."""
_LOST_DIGITS = 8
"""Two tensors that were saved with few digits, one computed from the other, differ by up to so many resolutions."""
_INPUT_RELATIVE, _INPUT_ABSOLUTE = 1e-2, 1e-3
"""A dump may hold its inputs in bf16, or as text."""
_MANY_STEPS, _LEAST_REACH, _TENSORS_AHEAD = 60, 12, 6
"""In a long model, only the steps just after a new pair run again: as many as hold a few of the dump's tensors."""
_LABELS_SAMPLED, _LARGEST_LABEL = 1000, 1e5
"""Whole numbers are labels, unless they are so large that floats have no fractions left."""


def dumped_tensor(replay: Replay, array: Array, match: Match) -> Tensor:
    oriented = orient(array, replay.shapes[match.value], match.orientation)
    return to_tensor(oriented, share=True).to(replay.actual[match.value].device)


def same_within(array: Array, text_error: float) -> float:
    """The distance up to which a dump's tensor equals one that is computed from the dump's earlier ones."""
    return max(_SAME_IF_SMALL, _LOST_DIGITS * resolution(array, text_error))


def copies_of_inputs(arrays: Mapping[str, Array], program: Program) -> set[str]:
    """Those of a dump's tensors that are one of the model's inputs."""
    found = set[str]()
    for given in program.inputs.values():
        shape, own = tuple(given.shape), sketch(given)
        readings = [(key, how) for key, array in arrays.items() for how in inner_orientations(array, shape)]
        if readings:
            dumped = np.stack([array_sketch(arrays[key], shape, how).ravel() for key, how in readings])
            limits = _INPUT_ABSOLUTE * np.abs(dumped).max(1, keepdims=True, initial=0)
            with np.errstate(invalid="ignore"):
                are_copies = np.isclose(dumped, own.ravel(), _INPUT_RELATIVE, limits).all(1)
            found.update(key for (key, _), is_copy in zip(readings, are_copies, strict=True) if is_copy)
    return found


def _of_first_values(matches: Sequence[Match]) -> list[Match]:
    """Keeps the matches of the first few values, in all their layouts."""
    values = list(dict.fromkeys(match.value for match in matches))[:_BY_ORDER]
    return [match for match in matches if match.value in values]


def _follows_a_norm(match: Match, rival: Match) -> bool:
    """A folded step has the name of the tensor before its batch norm, and values nearer to the one after."""
    both_alike = max(match.dissimilarity, rival.dissimilarity) < _ALIKE
    return match.value == rival.value and both_alike and _SECOND_BEST * match.distance < rival.distance


class Matcher:
    """`arrays` are without the dump's inputs. `unwritten` names those that hold a fill pattern."""

    def __init__(
        self,
        replay: Replay,
        sketches: Mapping[str, Array],
        arrays: Mapping[str, Array],
        channels_last: Mapping[str, bool],
        text_errors: Mapping[str, float],
    ) -> None:
        self._replay, self._text_errors = replay, text_errors
        self._arrays = {key: array for key, array in arrays.items() if is_float(array) and array.size}
        self.unwritten = {key: found for key, array in self._arrays.items() if (found := fill_pattern(array))}
        self._outputs = [value for value in replay.program.outputs.values() if value in replay.shapes]
        self._shortlist = Candidates(replay, self._arrays, channels_last)
        self.matches: dict[str, Match] = {}
        self._in_full: set[str] = set()
        self._taken: set[str] = set()
        self._forced: dict[str, Tensor] = {}
        self._unseen: list[str] = []
        self._stride = 1
        """The reach doubles for as long as each run brings more tensors close."""
        self._adopt(Observation(replay, sketches))
        self._reach: int | None = max(_LEAST_REACH, _TENSORS_AHEAD * len(replay.steps) // max(len(self._arrays), 1))
        if len(replay.steps) < _MANY_STEPS:
            self._reach = None

    def _adopt(self, seen: Observation) -> None:
        self._seen, self._candidates = seen, self._compared(seen)

    def _compared(self, seen: Observation) -> dict[str, list[Match]]:
        settled = {key: match for key, match in self.matches.items() if match.distance < _SAME}
        return self._shortlist.compare(seen.sketches, self._in_full, settled)

    def _refresh(self, start: int = 0, most: int | None = None) -> None:
        self._adopt(self._seen.forcing(self._unseen, self._forced).refreshed(self._forced, start, most))
        self._unseen = []

    def _accept(self, match: Match) -> None:
        self.matches[match.key] = match
        self._taken.add(match.value)
        if match.key not in self.unwritten:
            self._forced[match.value] = dumped_tensor(self._replay, self._arrays[match.key], match)
            self._unseen += [match.value] if match.distance > _SAME else []

    def _free(self, key: str, *, every: bool = False) -> list[Match]:
        """Returns the tensor's likely pairs whose values are not yet taken, or `every` such pair."""
        if key in self.matches:
            return []
        pairs = self._every(key) if every else self._candidates.get(key, [])
        free = (match for match in pairs if match.value not in self._taken)
        early = self._shortlist.is_a_step_early
        return [match for match in free if match.distance < _SAME or match.value in self._outputs or not early(match)]

    def _every(self, key: str) -> list[Match]:
        return self._shortlist.every(key, self._candidates.get(key, []))

    def impose(self, pairs: Mapping[str, str]) -> None:
        """Accepts the user's pairs, which map a dump's names to the model's."""
        for key, name in pairs.items():
            if key not in self._arrays:
                raise OptionError("map", f"--map: the dump has no activation {key!r}; it has {some(self._arrays)}")
            value = self._replay.program.value_named(name)
            if value not in self._replay.shapes:
                raise OptionError(
                    "map", f"--map: no tensor, layer or step of the model is named {name!r}; --all lists the pairs"
                )
            fitting = [match for match in self._every(key) if match.value == value]
            if not fitting:
                shapes = spell_shape(self._arrays[key].shape), spell_shape(self._replay.shapes[value])
                raise OptionError("map", f"--map: {key} is {shapes[0]}, which cannot be {name}, {shapes[1]}")
            self._accept(min(fitting, key=lambda match: match.dissimilarity)._replace(by="option"))

    def settle(self, matches: Sequence[Match]) -> None:
        """Accepts pairs that are already known, such as those of the outputs."""
        for match in matches:
            if match.key in self._arrays and match.key not in self.matches and match.value not in self._taken:
                self._accept(match)

    @property
    def unmatched(self) -> list[str]:
        return [key for key in self._arrays if key not in self.matches]

    @property
    def resemblance(self) -> int:
        """How many tensors are like some value, before any is paired."""
        return sum(
            any(m.distance < _NEAR or m.dissimilarity < _ALIKE for m in pairs) for pairs in self._candidates.values()
        )

    def match(self) -> None:
        outputs = {m.value for pairs in self._candidates.values() for m in pairs[:_NEAREST] if m.distance < _SAME}
        agrees = bool(self._outputs) and outputs.issuperset(self._outputs)  # Then what is left has no counterpart.
        for label, value in self._replay.program.outputs.items():  # Two outputs must not be swapped unseen.
            if named := [match for match in self._free(label) if match.value == value]:
                self._accept(named[0])
        refused: set[tuple[str, str]] = set()
        while self._advance(refused, named_only=agrees):
            pass
        for key in self.unwritten:
            if placed := [match for match in self._free(key) if match.by == "name"] or self._by_order(key):
                self._accept(placed[0])
        self._match_outputs()
        self._match_tail()

    def _advance(self, refused: set[tuple[str, str]], named_only: bool) -> bool:
        """Finds some more pairs, or rules some out. False when there is nothing left to do."""
        close = self._accept_close()
        if not close and not self._in_full and self._shortlist.are_shortlisted and self.unmatched:
            self._in_full = set(self.unmatched)  # After a large fault, the rough measures mislead.
            self._refresh()
            return True
        if not any(self._free(key, every=not self._in_full) for key in self.unmatched if key not in self.unwritten):
            return False
        if close:
            if self._unseen or self._seen.stale:
                start = min(self._replay.position(match.value) for match in close)
                self._refresh(start, self._reach and self._reach * self._stride)
                self._stride *= 2
            return True
        self._stride = 1
        trials = self._trials(refused, named_only)
        if trials and self._try(trials):
            return True
        if not trials and (self._seen.stale or self._unseen):
            self._refresh()
            return True
        refused.update((match.key, match.value) for match in trials)
        return bool(trials)

    def _accept_close(self) -> list[Match]:
        accepted = []
        nearest = {key: pairs[0].distance for key, pairs in self._candidates.items() if key not in self.matches}
        for key in sorted(nearest, key=nearest.__getitem__):
            free = self._free(key)
            if not free or key in self.unwritten or free[0].distance > _SECOND_BEST * nearest[key] + _ROUNDING:
                continue  # What it resembles is taken.
            least = free[0].distance
            tied = [match for match in free if match.distance <= _TIED * least + _ROUNDING]
            distinct = len(tied) == len(free) or free[len(tied)].distance > _DISTINCT * least
            same_tensor = all(math.isclose(match.distance, least, rel_tol=_SAME_DISTANCE) for match in tied)
            limit = _NEAR if distinct and same_tensor else _CLOSE
            if (array := self._arrays[key]).size < _FEWEST_ELEMENTS:
                limit = min(limit, same_within(array, self._text_errors.get(key, 0.0)))
            if least < limit:
                accepted.append(min(tied, key=self._preference))
                self._accept(accepted[-1])
        return accepted

    def _preference(self, match: Match) -> tuple[bool, bool, bool, int]:
        """Breaks ties between values: the named one comes first, then an output, a layer's, and the earliest."""
        is_layer = self._replay.part(match.value) in self._replay.layers
        return match.by != "name", match.value not in self._outputs, not is_layer, self._replay.position(match.value)

    def _trials(self, refused: set[tuple[str, str]], named_only: bool) -> list[Match]:
        """The pairs to try next, which are for the earliest place where the two sides part."""
        free = [m for key in self._arrays if key not in self.unwritten for m in self._free(key)]
        free = [match for match in free if (match.key, match.value) not in refused]
        named = [match for match in free if match.by == "name"]
        alike = [match for match in free if match.dissimilarity < _ALIKE]
        related = [match for match in free if match.dissimilarity < _RELATED or match.distance < _RELATED]
        if named_only:
            pool = named
        elif not (pool := alike + named):
            open_keys = {match.key for match in free}
            first = [key for key in self.unmatched if key in open_keys][:1]
            by_order = [
                m for key in first for m in _of_first_values(self._by_order(key)) if (m.key, m.value) not in refused
            ]
            best = {match.key: match for match in sorted(related, key=lambda pair: pair.unlikeness, reverse=True)}
            pool = [*best.values(), *by_order]
        if not pool:
            return []
        first_pair = min(pool, key=lambda match: self._replay.position(match.value))
        rivals = [
            match
            for match in pool + related * (not named_only)
            if first_pair.key == match.key or first_pair.value == match.value
        ]

        pooled, places = set(pool), {key: place for place, key in enumerate(self._arrays)}

        def rank(pair: Match) -> tuple[object, ...]:
            unlikeness = max(pair.unlikeness, _ALIKE)
            return (
                pair not in pooled,
                pair.by != "name",
                unlikeness,
                *self._preference(pair)[:-1],
                places[pair.key],
                pair.distance,
            )

        unique = {(match.key, match.value): match for match in sorted(rivals, key=rank, reverse=True)}
        return sorted(unique.values(), key=rank)[: _MOST_TRIALS if self._reach else 2 * _MOST_TRIALS]

    def _misfit(self, candidates: Mapping[str, Sequence[Match]], leave_out: str) -> float:
        """Sums the logarithms of the distances of the dump's other tensors from a run."""
        total = 0.0
        for key, pairs in candidates.items():
            if key != leave_out and key not in self.unwritten:
                value, nearest = self.matches[key].value if key in self.matches else None, min(pairs[0].distance, 1)
                best = next((m.distance for m in pairs if m.value == value), None) if value else None
                if best is None:
                    unlikeness = min(nearest, max(min(m.dissimilarity for m in pairs), _LEAST_DISSIMILARITY))
                    best = math.sqrt(unlikeness * nearest)
                total += math.log(min(max(best, _SAME), 1))
        return total

    def _try(self, trials: Sequence[Match]) -> bool:
        outcomes = []
        start, reach = min(self._replay.position(match.value) for match in trials), self._reach
        if self._seen.stale or self._unseen:
            self._refresh(start, reach)
        for trial in trials:
            forced = self._forced | {trial.value: dumped_tensor(self._replay, self._arrays[trial.key], trial)}
            seen = self._seen.forcing([trial.value], forced).refreshed(forced, start, reach)
            after = self._compared(seen)
            outcomes.append((self._misfit(self._candidates, trial.key) - self._misfit(after, trial.key), trial, seen))
            open_pairs = (
                pairs[0] for key, pairs in after.items() if pairs and key != trial.key and key not in self.matches
            )
            is_confirmed = any(match.distance < _CLOSE for match in open_pairs)
            if outcomes[-1][0] > _DECISIVE and is_confirmed and (trial.by == "name" or trial.unlikeness < _ALIKE):
                break
        most = max(gain for gain, _, _ in outcomes)
        tied = [outcome for outcome in outcomes if outcome[0] > most - _BETTER]
        gain, trial, seen = next((tie for tie in tied if _follows_a_norm(tie[1], tied[0][1])), tied[0])
        is_likely = trial.by == "name" or trial.unlikeness < _ALIKE
        if gain > (-_BETTER if is_likely else _BETTER if trial.unlikeness < _RELATED else _BEYOND_CHANCE):
            self._accept(trial)
            self._unseen = []
            self._adopt(seen)
            return True
        return False

    def _by_order(self, key: str) -> list[Match]:
        """Returns the values between those of the tensor's neighbours. The dump's usual kind and layout come first."""
        keys, position = list(self._arrays), self._replay.position
        before, after = (
            [position(self.matches[name].value) for name in side if name in self.matches]
            for side in (keys[: keys.index(key)], keys[keys.index(key) + 1 :])
        )
        low, high = before[-1] if before else -1, after[0] if after else math.inf
        roles = Counter(self._replay.producers[match.value].op for match in self.matches.values())
        layouts = Counter(match.orientation for match in self.matches.values())

        def rank(pair: Match) -> tuple[int, bool, int, int]:
            step = self._replay.producers[pair.value]
            return -min(roles[step.op], 2), step.role != "batch norm", position(pair.value), -layouts[pair.orientation]

        between = [match for match in self._free(key, every=True) if low < position(match.value) < high]
        return [match._replace(by="order") for match in sorted(between, key=rank)]

    def _output_options(self) -> Iterator[Match]:
        for key in reversed(self.unmatched):
            explained = any(match.distance < _SAME for match in self._candidates.get(key, ())[:1])  # a duplicate
            sample = self._arrays[key].reshape(-1)[:_LABELS_SAMPLED]
            labels = sample.any() and np.array_equal(sample, np.round(sample)) and np.abs(sample).max() < _LARGEST_LABEL
            yield from (
                match for match in self._free(key) if match.value in self._outputs and not (explained or labels)
            )

    def _match_tail(self) -> None:
        """Without an output, nothing comes after the last tensor to vouch for it. It must not just drop out."""
        if not self.matches or any(match.value in self._outputs for match in self.matches.values()):
            return
        kinds = {self._replay.producers[match.value].op for match in self.matches.values()}
        last = max(self._replay.position(match.value) for match in self.matches.values())
        keys = list(self._arrays)
        for key in keys[max(map(keys.index, self.matches)) + 1 :]:
            options = [match for match in self._by_order(key) if self._replay.position(match.value) > last]
            if fitting := [match for match in options if self._replay.producers[match.value].op in kinds]:
                self._accept(fitting[0])
                return

    def _match_outputs(self) -> None:
        """An output is compared with a tensor of its shape, however unlike: that is the drift."""
        while options := list(self._output_options()):
            best = min(options, key=lambda match: (match.by != "name", round(min(match.unlikeness, _RELATED), 1)))
            self._accept(best if best.by == "name" else best._replace(by="shape"))
