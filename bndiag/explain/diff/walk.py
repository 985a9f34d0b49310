"""Going through a model beside the other one, and finding the way back to it wherever their values part.

The next landmark says which tensor the model should have had. The steps that both sides share are then trimmed off,
from there backwards: a step is shared if it gives that tensor from one of the other side's earlier ones.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations, islice, product
from typing import NamedTuple

from bndiag.explain.diff.landmarks import Landmark, Weighted
from bndiag.explain.diff.trace import PairedRun
from bndiag.explain.diff.values import Found, gap
from bndiag.graph.steps import Step, downstream
from bndiag.runtimes.grafted import THE_OUTPUTS, Counterpart

_LOOKAHEAD = 3
"""The values may differ for so many landmarks and then agree again, as where a factor has moved to the next layer."""
_CONFIRMING_STEPS = 6
"""A landmark's result, or one of so many after it, must agree. A bias or an activation can come between."""
_MOST_CANDIDATES = 4
_NEAREST, _NEAREST_IN_PAIRS = 8, 4
"""So many of the other side's tensors are tried for a value alone, and for each of two values."""
_JOINS = 3
_MOST_STEPS = 3000
"""Trimming one region may run so many steps."""
_CLEARLY_NEARER = 4


class Cut(NamedTuple):
    """The `readers` should get the other side's `result` for this value."""

    value: str
    readers: frozenset[str]
    result: Counterpart


def walk(trace: PairedRun, landmarks: Mapping[str, Landmark], targets: Mapping[str, Counterpart]) -> None:
    """Runs the trace to its end. `targets` are the values whose counterparts are known, such as the outputs."""
    pending: list[Landmark] = []
    by_last_step = {landmark.own.steps[-1].name: landmark for landmark in landmarks.values()}

    def settle(most: int) -> None:
        while len(left := [mark for mark in pending if mark.own.steps[-1].name not in trace.cleared]) > most:
            first, *pending[:] = left
            if wanted := _wanted(trace, first):
                _Trimming(trace, landmarks).cut(Cut(first.own.value, first.own.readers, wanted))

    while trace.done < len(trace.replay.steps):
        if landmark := by_last_step.get(trace.advance().name):
            pending = [*(mark for mark in pending if mark.own.steps[-1].name not in trace.cleared), landmark]
            settle(_LOOKAHEAD)
    settle(0)
    for value, wanted in targets.items():
        if not _agrees(trace, THE_OUTPUTS, value, wanted):
            _Trimming(trace, landmarks).cut(Cut(value, frozenset([THE_OUTPUTS]), wanted))


def _agrees(trace: PairedRun, reader: str, value: str, wanted: Counterpart) -> bool:
    """If so, the value becomes an anchor."""
    own = trace.read(reader, value)
    if not trace.theirs.is_near(own, wanted):
        return False
    if value not in trace.anchors and value in trace.replay.producers:
        trace.agree(value, Found((wanted,), gap(own, trace.theirs.laid_out(wanted))))
    return True


def _views_of(trace: PairedRun, name: str) -> list[str]:
    """A value of the other side, and those that it is only a view of."""
    found = [name]
    while (step := trace.theirs.replay.computing.get(found[-1])) and step.role == "view":
        found.append(step.inputs[0])
    return found


def _wanted(trace: PairedRun, landmark: Landmark) -> Counterpart | None:
    """What the landmark should read, if that is known and is not what it does read."""
    own, theirs = landmark.own, trace.theirs
    reader = min(own.readers)
    if (like := trace.like(reader, own.value)) is None:
        return None

    def inputs_of(step: Weighted, any_size: bool = False) -> list[Counterpart]:
        found = [
            counterpart
            for name in _views_of(trace, step.value)
            for counterpart in theirs.counterparts(name, like, any_size)
        ]
        return sorted(found, key=lambda counterpart: (counterpart.own_shape is not None, counterpart.order is not None))

    in_place = inputs_of(landmark.aligned) if landmark.aligned else []
    if in_place and _agrees(trace, reader, own.value, in_place[0]):
        return None
    # A step of theirs that the model has had already is no guide: this one repeats it, or comes too late.
    passed = {step for region in trace.regions.values() for step in region.graft.steps}
    candidates = [
        candidate
        for candidate in landmark.candidates
        if candidate.end not in trace.starts and candidate.steps[0] not in passed
    ]
    for candidate in candidates[:_MOST_CANDIDATES]:
        for counterpart in inputs_of(candidate, any_size=True):
            if _confirms(trace, own, candidate, counterpart):
                return counterpart
    # The step is at fault itself, or lies in a run of faulty ones.
    is_likely = not own.layer or landmark.aligned in landmark.parallel or not landmark.parallel
    return (
        in_place[0]
        if in_place and is_likely and landmark.aligned in candidates and not trace.is_sound(own.value)
        else None
    )


def _confirms(trace: PairedRun, own: Weighted, other: Weighted, counterpart: Counterpart) -> bool:
    theirs, replay = trace.theirs, trace.replay
    later = downstream(replay.steps[replay.order[own.steps[0].name] : trace.done], own.readers)
    steps, given = later[: len(own.steps) + _CONFIRMING_STEPS], {own.value: theirs.laid_out(counterpart)}
    first = theirs.replay.order[other.steps[0].name]
    results = (x for _, results in trace.trial(steps, given) for x in results.values())
    return any(found and theirs.position(found.equals[0].name) >= first for found in map(theirs.find, results))


class _Trimming:
    def __init__(self, trace: PairedRun, landmarks: Mapping[str, Landmark]) -> None:
        self._trace, self._landmarks, self._work = trace, landmarks, 0
        self._tried: set[str] = set()

    def cut(self, wanted: Cut) -> None:
        """Makes the earliest cuts with which the model gives the tensor that is `wanted`."""
        trace, pending = self._trace, [wanted]
        while pending:
            cut = pending.pop()
            if trace.theirs.is_near(trace.read(min(cut.readers), cut.value), cut.result):
                _agrees(trace, min(cut.readers), cut.value, cut.result)
            elif earlier := self._earlier(cut):
                pending += sorted(earlier, key=lambda start: -trace.replay.order.get(self._step_of(start.value), -1))
            elif certain := self._after_other_weights(cut):
                pending += [cut, certain]
            else:
                trace.cut(*cut)

    def _after_other_weights(self, cut: Cut) -> Cut | None:
        """A step with an unrelated weight is at fault by itself, even if another fault behind it denies the proof."""
        trace = self._trace
        steps = [] if trace.is_sound(cut.value) else trace.open_steps(cut.value)
        suspects = [step for step in steps if (found := self._landmarks.get(step.name)) and not found.parallel]
        for step in suspects:
            for value, result in self._ends_of_weights(cut, [step], steps):
                if value not in self._tried and result.name in self._their_ancestors(cut.result.name)[1:]:
                    self._tried.add(value)
                    return Cut(value, frozenset(reader.name for reader in trace.replay.readers[value]), result)
        return None

    def _step_of(self, value: str) -> str:
        step = self._trace.replay.producers.get(value)
        return step.name if step else ""

    def _earlier(self, cut: Cut) -> list[Cut]:
        trace, theirs = self._trace, self._trace.theirs
        steps, wanted = self._steps(cut), theirs.laid_out(cut.result)
        before = gap(trace.read(min(cut.readers), cut.value), wanted)
        goal = min(theirs.tolerance, before / _CLEARLY_NEARER) if wanted.is_floating_point() else 0
        same = _views_of(trace, cut.result.name)
        for chosen in self._trials(cut, steps):
            if self._work > _MOST_STEPS:
                break
            reached = downstream(steps, {step.name for step in steps if not chosen.keys().isdisjoint(step.inputs)})
            # A ReLU gives its own result again, which does not show that the other side has one.
            if any(counterpart.name in same for counterpart in chosen.values()) and any(
                step.role != "view" for step in reached
            ):
                continue
            given = {value: theirs.laid_out(counterpart) for value, counterpart in chosen.items()}
            results = [found for _, found in trace.trial(steps, given)]
            self._work += len(results)
            if results and gap(results[-1].get(cut.value), wanted) <= goal:
                return [
                    Cut(value, frozenset(step.name for step in steps if value in step.inputs), counterpart)
                    for value, counterpart in chosen.items()
                ]
        return []

    def _steps(self, cut: Cut) -> list[Step]:
        """The steps that may be trimmed off.

        Before missing steps, the model's next ones can agree with the first of those by chance. They are trimmed too,
        unless their module is that of the steps which they agree with.
        """
        trace, replay = self._trace, self._trace.replay
        if cut.value not in replay.computing:
            return []
        steps = replay.upstream([cut.value], trace.anchors, with_sizes=True)
        if not trace.is_sound(cut.value):
            return steps
        readers = {step.name for name in steps[-1].outputs for step in replay.readers.get(name, ())}
        is_needed = not trace.cleared.isdisjoint(readers - cut.readers)
        other = trace.theirs.replay
        twins = (other.producers.get(counterpart.name) for counterpart in trace.anchors.get(cut.value, ()))
        modules = {other.program.provenance(step).module for step in twins if step} - {None}
        is_rightly_paired = replay.program.provenance(steps[-1]).module in modules
        return [] if is_needed or is_rightly_paired or cut.result.name in trace.starts else steps

    def _trials(self, cut: Cut, steps: Sequence[Step]) -> Iterator[dict[str, Counterpart]]:
        """The results of all steps with weights at once; then each value alone, latest first; then two that join."""
        trace, replay = self._trace, self._trace.replay
        slides = trace.is_sound(cut.value)
        if not slides and (ends := dict(self._ends_of_weights(cut, steps, steps))):
            yield ends
        suspects = [step for step in reversed(steps) if not step.given and (slides or step.name not in trace.cleared)]
        readers = {name: step.name for step in suspects for name in step.inputs if name not in trace.hidden}
        theirs = self._their_ancestors(cut.result.name)
        own = trace.like(min(cut.readers), cut.value)
        any_size = own is None or own.shape != trace.theirs.laid_out(cut.result).shape

        def options(value: str, most: int) -> list[Counterpart]:
            is_variable = value in readers and (value in replay.computing or value in replay.program.inputs)
            if not is_variable or (like := trace.like(readers[value], value)) is None:
                return []
            has = {counterpart.name for counterpart in trace.counterparts(readers[value], value)}
            names = [name for name in theirs if name not in has]
            names = [name for name in names if not slides or name not in trace.starts or (value, name) in trace.regions]
            found = [counterpart for name in names for counterpart in trace.theirs.counterparts(name, like, any_size)]
            return sorted(found, key=lambda counterpart: counterpart.own_shape is not None)[:most]

        for value in readers:
            yield from ({value: counterpart} for counterpart in options(value, _NEAREST))
        joins = (pair for step in suspects for pair in combinations(dict.fromkeys(step.inputs), 2))
        for a, b in islice((pair for pair in joins if not all(map(trace.is_sound, pair)) and self._vary(pair)), _JOINS):
            yield from ({a: x, b: y} for x, y in product(options(a, _NEAREST_IN_PAIRS), options(b, _NEAREST_IN_PAIRS)))

    def _vary(self, values: Collection[str]) -> bool:
        replay = self._trace.replay
        return all(value in replay.computing or value in replay.program.inputs for value in values)

    def _ends_of_weights(
        self, cut: Cut, chosen: Sequence[Step], steps: Sequence[Step]
    ) -> Iterator[tuple[str, Counterpart]]:
        trace, inside = self._trace, {name for step in steps for name in step.outputs} - {cut.value}
        for step in (step for step in chosen if step.name not in trace.cleared):
            landmark = self._landmarks.get(step.name)
            if landmark and landmark.aligned and landmark.own.weight and (end := landmark.own.end) in inside:
                like = trace.like(step.name, end)
                found = () if like is None else trace.theirs.counterparts(landmark.aligned.end, like)
                yield from ((end, counterpart) for counterpart in islice(found, 1))

    def _their_ancestors(self, name: str) -> list[str]:
        """Nearest first, back to those that the model has too."""
        trace, found = self._trace, [name]
        for value in found:
            step = trace.theirs.replay.computing.get(value)
            if step and (value not in trace.starts or step.role == "view"):
                found += [operand for operand in dict.fromkeys(step.inputs) if operand not in found]
        return [value for value in found if value in trace.theirs.tensors and value not in trace.theirs.hidden]
