"""From the causes in the regions to one explanation for each fault."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from bndiag.explain.causes.correction import Correction
from bndiag.explain.diff import listing
from bndiag.explain.diff.constants import NewWeight, weight_name
from bndiag.explain.diff.landmarks import Landmark, Weighted, float_constants
from bndiag.explain.diff.listing import Item
from bndiag.explain.diff.naming import Causes
from bndiag.explain.diff.trace import PairedRun, Region
from bndiag.explain.diff.values import gap
from bndiag.explain.search.explanation import Explanation, all_edits
from bndiag.explain.search.merging import joined
from bndiag.explain.weights import causes as weight_causes
from bndiag.explain.weights.causes import OTHER_CHECKPOINT, WrongWeight
from bndiag.explain.weights.differences import with_statistics_joined
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.steps import Step
from bndiag.runtimes.grafted import THE_OUTPUTS

RULE, FROZEN = "graph-mismatch", "frozen-value"
_EXACT_RULES = {"pad": "padding-mismatch", "resize": "resize-mismatch"} | dict.fromkeys(
    ("maxpool", "averagepool"), "pooling-mismatch"
)
"""The rule for two steps of one of these kinds with other settings."""


@dataclass(frozen=True, eq=False)
class _Fault:
    """Regions that share steps. `own` and `theirs` are the steps that differ."""

    regions: tuple[Region, ...]
    own: tuple[Step, ...]
    theirs: tuple[Step, ...]
    residual: float

    def __add__(self, other: "_Fault") -> "_Fault":
        own, theirs = (tuple(dict.fromkeys((*a, *b))) for a, b in ((self.own, other.own), (self.theirs, other.theirs)))
        return _Fault((*self.regions, *other.regions), own, theirs, max(self.residual, other.residual))

    def overlaps(self, other: "_Fault") -> bool:
        steps = {step for region in other.regions for step in (*region.steps, *other.own)}
        results = {region.graft.result.name for region in other.regions}
        return not (steps.isdisjoint(self.own) and set(other.theirs).isdisjoint(self.theirs)) or any(
            region.graft.result.name in results for region in self.regions
        )


class Faults:
    """`other` is what the other side is called."""

    def __init__(self, trace: PairedRun, landmarks: Mapping[str, Landmark], other: str) -> None:
        self._trace, self._replay, self._theirs = trace, trace.replay, trace.theirs.replay
        self._landmarks, self._other = landmarks, other

    def explanations(self, causes: Causes) -> list[Explanation]:
        known = with_statistics_joined(joined(causes.known, self._replay))
        of_weights, of_steps = list(self._of_weights(causes)), list(self._of_steps(causes))
        if checkpoint := next((fault for fault in of_weights if fault.cause == OTHER_CHECKPOINT), None):
            stored = [
                fault for fault in known if fault.rule in ("parameter-mismatch", "fold-mismatch") or fault.is_departure
            ]
            whole = replace(checkpoint, edits=all_edits(stored), place=checkpoint.parts[0])
            return [whole, *(fault for fault in known if fault not in stored), *of_steps]
        return [*known, *of_weights, *of_steps]

    def _of_weights(self, causes: Causes) -> Iterator[Explanation]:
        """One explanation for each cause; or one for all, if most layers differ."""
        found: list[tuple[list[WrongWeight], Explanation]] = []
        for _, weights, error in causes.weights:
            corrections = tuple(self._correction(weight) for weight in weights)
            wrong = [self._wrong(weight) for weight in weights]
            if all(weight.is_reordered for weight in weights) and not wrong[0].holder:
                yield replace(Explanation.of([self._reordering(weights)], 0.0), residual=error)
            else:
                found.append((wrong, Explanation("", "", residual=error, corrections=corrections)))
        for region, landmarks, error in causes.unrelated:
            wrong = [self._unrelated(landmark) for landmark in landmarks]
            parts = tuple(self._replay.owner(landmark.own.steps[0]) for landmark in landmarks)
            found.append((wrong, Explanation("", "", residual=error, parts=parts, grafts=(region.graft,))))
        for region, table, error in causes.tables:
            part, module = self._replay.part(region.value), table.name.rpartition(".")[0] or None
            explanation = Explanation("", "", residual=error, parts=(part,), grafts=(region.graft,), module_path=module)
            found.append(([table], explanation))
        products = {name for name, landmark in self._landmarks.items() if landmark.own.weight}
        steps = (step for region, *_ in (*causes.weights, *causes.unrelated) for step in region.open)
        layers = len(products.intersection(step.name for step in steps)), len(products)
        for cause, places in weight_causes.by_cause([wrong for wrong, _ in found], layers).items():
            group = [found[place] for place in places]
            how = weight_causes.in_words(cause, [weight for wrong, _ in group for weight in wrong], layers, self._other)
            first = next((fault.corrections[0].rewrites[0].step for _, fault in group if fault.corrections), None)
            yield Explanation(
                weight_causes.RULE,
                cause,
                how,
                parts=tuple(part for _, fault in group for part in fault.parts),
                residual=max(fault.residual or 0 for _, fault in group),
                corrections=tuple(correction for _, fault in group for correction in fault.corrections),
                grafts=tuple(graft for _, fault in group for graft in fault.grafts),
                module_path=self._module_of(first) if first else group[0][1].module_path,
            )

    def _module_of(self, step: str) -> str | None:
        """The other side's name for it goes first, since a folded step may have that of its norm."""
        landmark = self._landmarks.get(step)
        theirs = (
            self._theirs.program.provenance(landmark.aligned.steps[0]).module if landmark and landmark.aligned else None
        )
        return theirs or self._replay.program.provenance(self._replay.step(step)).module

    def _correction(self, weight: NewWeight) -> Correction:
        line = f"load {weight.source.name} again"
        return Correction(weight_causes.RULE, "", self._replay.owner(weight.step), "", "", line, (weight.rewrite,))

    def _reordering(self, weights: Sequence[NewWeight]) -> Correction:
        name, rewrites = weights[0].source.name, tuple(weight.rewrite for weight in weights)
        words = f"reads {name} as stored", "has the same numbers in another order", f"convert {name} again"
        return Correction("weight-layout", "reordered", weights[0].step.name, *words, rewrites, mistake="reordered")

    def _name(self, step: Weighted) -> str:
        return weight_name(self._theirs, step.steps[0], step.weight)

    def _wrong(self, weight: NewWeight) -> WrongWeight:
        landmark, holder = self._landmarks.get(weight.step.name), None
        # Of a fused weight, only the block that differs counts.
        is_block = weight.source.values.numel() < weight.old.numel()
        if landmark and landmark.own.weight == weight.name and not is_block:
            holder = next((name for name in map(self._name, landmark.parallel) if name != weight.source.name), None)
        changed = weight.old != weight.new
        old, new = (x[changed] if is_block else x for x in (weight.old, weight.new))
        return WrongWeight.of(weight.source.name, to_array(old), to_array(new), holder)

    def _unrelated(self, landmark: Landmark) -> WrongWeight:
        assert landmark.aligned is not None
        holder = self._name(landmark.parallel[0]) if landmark.parallel else None
        return WrongWeight.of(self._name(landmark.aligned), None, None, holder)

    def _of_steps(self, causes: Causes) -> Iterator[Explanation]:
        faults: list[_Fault] = []
        for region, error in causes.other_steps:
            fault = _Fault((region,), (*region.open, *self._left_unused(region)), region.graft.steps, error)
            for earlier in [known for known in faults if self._are_one(known, fault)]:
                faults.remove(earlier)
                fault = earlier + fault
            faults.append(fault)
        habits: dict[Hashable, list[Explanation]] = defaultdict(list)
        for fault in faults:
            frozen = next((causes.frozen[region] for region in fault.regions if region in causes.frozen), None)
            found = self._explanation(fault, frozen)
            shown = (tuple(step.computes for step in side) for side in (found.model_steps, found.other_steps))
            habits[(frozen,) if frozen else (found.cause, found.own, *shown)].append(found)
        for first, *others in habits.values():
            yield replace(
                first,
                parts=tuple(dict.fromkeys(part for fault in (first, *others) for part in fault.parts)),
                grafts=tuple(graft for fault in (first, *others) for graft in fault.grafts),
                suspects=tuple(step for fault in (first, *others) for step in fault.suspects),
            )

    def _are_one(self, earlier: _Fault, later: _Fault) -> bool:
        """Twins, such as the views before k and v, take their tensor from the one that a cut has put right."""
        cured = {name for region in earlier.regions for name in region.graft.readers or ()}
        starts = (start.value for region in later.regions if not region.graft.steps for start in region.graft.starts)
        views = (step for name in starts if (step := self._replay.producers.get(name)) and step.role == "view")
        return earlier.overlaps(later) or any(step.name in cured for step in views) or self._has_moved(earlier, later)

    def _left_unused(self, region: Region) -> list[Step]:
        """The steps before the region that nothing needs once its graft is in: a repeated block, for one."""
        replay, graft = self._replay, region.graft
        needed = {*(start.value for start in graft.starts), *replay.program.outputs.values()}
        gone = {*(step.name for step in region.steps), *(graft.readers or ())}
        needed -= (
            {graft.value}
            if THE_OUTPUTS in gone and all(start.value != graft.value for start in graft.starts)
            else set()
        )
        wanted, found = {graft.value, *region.given}, []
        last = replay.position(graft.value) if graft.value in replay.producers else -1
        for step in reversed(replay.steps[: last + 1]):
            readers = (reader.name for name in step.outputs for reader in replay.readers.get(name, ()))
            is_unused = needed.isdisjoint(step.outputs) and gone.issuperset(readers)
            if is_unused and step.name not in gone and not wanted.isdisjoint(step.outputs):
                found.append(step)
                gone.add(step.name)
                wanted.update(step.inputs)
        return found[::-1]

    def _items(self, fault: _Fault, with_views: bool = False) -> tuple[list[Item], list[Item]]:
        own, theirs = (
            listing.items(replay, sorted(steps, key=lambda step, replay=replay: replay.order[step.name]), with_views)  # type: ignore[misc]
            for replay, steps in ((self._replay, fault.own), (self._theirs, fault.theirs))
        )
        return own, theirs

    def _has_moved(self, first: _Fault, second: _Fault) -> bool:
        """Whether what one lacks is what the other has too much of, with the same weights or in the same module."""
        (a, b), (c, d) = self._items(first), self._items(second)
        extra, missing = (a, d) if not (b or c) else (c, b) if not (a or d) else ([], [])
        if any(item.has_weights for item in extra):  # Two frameworks spell the steps between weights differently.
            extra, missing = ([item for item in side if item.has_weights] for side in (extra, missing))
        if not extra or Counter(item.kind for item in extra) != Counter(item.kind for item in missing):
            return False
        if not any(item.has_weights for item in extra):
            ends = [self._replay.order.get(self._first_step(fault), 0) for fault in (first, second)]
            between = self._replay.steps[min(ends) : max(ends)]
            return sum(step.name in self._landmarks for step in between) <= 1
        own, theirs = (
            [x.flatten() for item in side for step in item.steps for _, x in float_constants(item.replay, step)]
            for side in (extra, missing)
        )
        landmarks = (self._landmarks.get(item.steps[0].name) for item in extra)
        names = {step.name for item in missing for step in item.steps}
        is_parallel = any(twin.steps[0].name in names for one in landmarks if one for twin in one.parallel)
        return is_parallel or any(
            gap(x, y.to(torch.float64)) <= self._trace.theirs.tolerance for x in own for y in theirs
        )

    def _first_step(self, fault: _Fault) -> str:
        """Where the model has no step at fault, the first that lacks its input stands in."""
        region, order = fault.regions[0], self._replay.order
        steps = [step.name for step in fault.own if step.role != "view"] or [step.name for step in fault.own]
        steps = steps or [name for name in region.graft.readers or () if name in order]
        last = self._replay.producers.get(region.value)
        return min(steps, key=order.__getitem__) if steps else last.name if last else region.value

    def _explanation(self, fault: _Fault, frozen: str | None) -> Explanation:
        own, theirs = self._items(fault)
        if listing.cause_of(own, theirs) == "other" and len(own) == len(theirs) and len(fault.regions) == 1:
            own, theirs = self._items(fault, with_views=True)
        cause, (model_steps, other_steps) = listing.cause_of(own, theirs), listing.side_by_side(own, theirs)
        look_alike = cause == "other" and [item.kind for item in own] == [item.kind for item in theirs]
        if frozen or look_alike:  # The fault may lie in the arithmetic on sizes, which is not shown otherwise.
            model_steps = (*listing.sizes_with_constants(self._replay, fault.regions[0].steps), *model_steps)
        kinds = {item.kind for item in (*own, *theirs)}
        is_exact = len(own) == len(theirs) == len(kinds) == 1
        step = own[0].steps[0].name if own else self._first_step(fault)
        graft, wiring = fault.regions[0].graft, ("", "")
        if not graft.steps and not own:
            cause, wiring = "order", (self._called(graft.value), self._called(graft.starts[0].value))
        elif len(fault.regions) > 1 and [item.kind for item in own] == [item.kind for item in theirs]:
            lacking = next((region for region in fault.regions if not region.steps), None)
            extra = next(
                (region for region in fault.regions if not region.graft.steps and region.given),
                None,
            )
            if lacking and extra:
                cause, wiring = "order", (self._called(next(iter(extra.given))), self._called(lacking.value))
        blamed = theirs if cause == "missing" or not own else own
        return Explanation(
            FROZEN if frozen else _EXACT_RULES.get(own[0].kind, RULE) if is_exact else RULE,
            frozen or cause,
            wiring[1],
            own=wiring[0],
            parts=(self._replay.part_of.get(step, step),),
            residual=fault.residual,
            grafts=tuple(region.graft for region in fault.regions),
            suspects=tuple(dict.fromkeys(self._replay.owner(step) for step in fault.own if not step.given)),
            module_path=listing.common_module(blamed) or listing.common_module([*own, *theirs]),
            model_steps=model_steps,
            other_steps=other_steps,
        )

    def _called(self, value: str) -> str:
        program, step = self._replay.program, self._replay.producers.get(value)
        if step is None:
            return f"the input {program.input_names.get(value, value)}"
        module = program.provenance(step).module
        return f"the result of {step.op.strip('_')} in {module}" if module else f"the result of {step.name}"
