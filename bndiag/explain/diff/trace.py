"""A run of the model that takes the other side's tensor wherever it has one that agrees.

So an error shows where it is made. A value that agrees is an anchor, and clears the steps before it. Where the values
part, a cut hands the model the other side's tensor, and the steps since the last anchors are a region.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from bndiag.errors import Unsupported
from bndiag.exact.replay import Replay
from bndiag.exact.rounding import WEIGHTED_ROLES
from bndiag.exact.spilling import evict
from bndiag.explain.diff.listing import kind_of
from bndiag.explain.diff.values import Found, TheirValues, gap
from bndiag.explain.search.noise import FP32_NOISE
from bndiag.graph.steps import Step
from bndiag.runtimes.grafted import THE_OUTPUTS, Counterpart, Graft, Start
from bndiag.runtimes.program import Value, is_float, widen

_RAW_KEPT = 8


@dataclass(frozen=True, eq=False)
class Region:
    """Where the model gives another tensor than the other side, from the same ones.

    `graft` has the other side's steps, and `steps` the model's, of which the `open` ones lead to no anchor. They read
    the tensors `given`. A region without steps lies on the way from an anchor to some of its readers. One that
    `is_cut` is beyond the tolerance.
    """

    graft: Graft
    steps: tuple[Step, ...]
    open: tuple[Step, ...]
    given: Mapping[str, Tensor]
    is_cut: bool

    @property
    def value(self) -> str:
        return self.graft.value


class PairedRun:
    """`anchors` has the counterparts of each value that agrees, and `gaps` how well it did.

    The `hidden` values are not looked up. Nor is anything computed by the `barred` steps, whose weights are known to be
    another step's: it would agree with the wrong tensor. Where a size may be frozen, the trace `keeps_shapes`: a
    Reshape agrees only if its shape does.
    """

    def __init__(
        self,
        replay: Replay,
        theirs: TheirValues,
        hidden: Collection[str],
        barred: Collection[str] = (),
        keeps_shapes: bool = False,
    ) -> None:
        self.replay, self.theirs, self.hidden = replay, theirs, hidden
        self.anchors: dict[str, tuple[Counterpart, ...]] = {}
        self.gaps: dict[str, float] = {}
        self.starts: dict[str, Start] = {}
        """For each value of the other side that the model has too."""
        self.cleared: set[str] = set()
        self.regions: dict[tuple[str, str], Region] = {}
        self.done = 0
        self._values: dict[str, Value] = {}
        self._raw: dict[str, Tensor] = {}
        self._detours: dict[tuple[str, str], Counterpart] = {}
        self._cuts: set[str] = set()
        self._keeps_shapes = keeps_shapes
        self._barred_steps, self._barred = barred, set[str]()
        self._last_use = {name: at for at, step in enumerate(replay.steps) for name in step.inputs}
        self._pair_inputs()

    def _pair_inputs(self) -> None:
        """Both sides got the same arrays. Of equal ones, that with the same name goes first, and then the earlier."""
        own, other = self.replay.program, self.theirs.replay.program
        free = dict(other.inputs)
        for by_name in (True, False):
            for value, x in own.inputs.items():
                names = (
                    name for name in free if not by_name or other.input_names.get(name) == own.input_names.get(value)
                )
                options = (
                    option for name in names for option in self.theirs.counterparts(name, x.to(free[name].dtype))
                )
                found = next((option for option in options if self.theirs.is_near(x, option)), None)
                if found and value not in self.anchors:
                    dtype = free.pop(found.name).dtype
                    self._anchor(value, [found if is_float(x) or dtype == x.dtype else replace(found, dtype=dtype)])

    def counterparts(self, reader: str, value: str) -> Sequence[Counterpart]:
        """What this step gets for the value, if it is the other side's."""
        detour = self._detours.get((reader, value))
        return [detour] if detour else self.anchors.get(value, ())

    def read(self, reader: str, value: str) -> Value:
        """None if the step that gives it has failed."""
        program = self.replay.program
        if value in program.inputs and (reader, value) not in self._detours:
            return program.inputs[value]
        if found := self.counterparts(reader, value):
            return self.theirs.laid_out(found[0])
        if value not in self.replay.producers:
            return program.constant(value)
        if value not in self._values:  # It was freed.
            self._values |= self.results(self.replay.producers[value], {})
        return self._values[value]

    def like(self, reader: str, value: str) -> Tensor | None:
        """A tensor of the value's shape and type."""
        found = self.read(reader, value)
        found = self.replay.actual.get(value) if found is None else found
        return found if isinstance(found, Tensor) else None

    def results(self, step: Step, changed: Mapping[str, Value]) -> dict[str, Value]:
        inputs = [changed[name] if name in changed else self.read(step.name, name) for name in step.inputs]
        found: Sequence[Value] = ()
        try:
            if not any(x is None for x in inputs):
                found = self.replay.program.exact(step, [widen(x) for x in inputs])
        except Unsupported:  # A step cannot take the shape that a fault has left.
            pass
        return dict.fromkeys(step.outputs) | dict(zip(step.outputs, found, strict=False))

    def trial(self, steps: Iterable[Step], given: Mapping[str, Value]) -> Iterator[tuple[Step, dict[str, Value]]]:
        """Runs those of the steps that other tensors for some values would change."""
        changed = dict(given)
        for step in steps:
            if not changed.keys().isdisjoint(step.inputs) and not given.keys() >= set(step.outputs):
                results = self.results(step, changed)
                changed |= {**results, **given}
                yield step, results

    def advance(self) -> Step:
        evict()
        self._run(step := self.replay.steps[self.done])
        self.done += 1
        return step

    def _run(self, step: Step) -> None:
        is_barred = step.name in self._barred_steps or not (step.given or self._barred.isdisjoint(step.inputs))
        for name, x in self.results(step, {}).items():
            if name in self._cuts:
                continue
            self._values[name] = x
            self._barred.update([name] if is_barred else ())
            found = None if step.given or is_barred or name in self.hidden else self.theirs.find(x)
            is_misshapen = found and self._keeps_shapes and step.role == "view" and found.equals[0].own_shape
            if found and not (is_misshapen or self._only_passes_on(step, found)):
                self.agree(name, self._past_a_small_bias(step, name, found))

    def _only_passes_on(self, step: Step, found: Found) -> bool:
        """A sum with a branch that has died is its other operand. That says nothing for the branch."""
        variables = [name for name in step.inputs if name in self.replay.computing]
        if len(variables) < 2 or not all(counterpart.name in self.starts for counterpart in found.equals):
            return False
        branches = (before for name in variables if not self.is_sound(name) for before in self.open_steps(name))
        return any(before.role in WEIGHTED_ROLES or before.name in self.replay.part_of for before in branches)

    def _past_a_small_bias(self, step: Step, name: str, found: Found) -> Found:
        """The value before a small bias is near the other side's after it. The nearer of the two is the anchor."""
        for before in (value for value in step.inputs if value in self._raw and step.role != "view"):
            if self.anchors[before][0].name in {equal.name for equal in found.equals}:
                result = self.results(step, {before: self._raw[before]})[name]
                if (size := gap(result, self.theirs.laid_out(found.equals[0]))) < self.gaps[before]:
                    raw = self._raw[before]
                    self._forget(before)
                    self._values |= {before: raw, name: result}
                    return Found(found.equals, size)
        return found

    def agree(self, value: str, found: Found) -> None:
        if found.gap > FP32_NOISE:
            self.regions[value, found.equals[0].name] = self._region(value, found.equals[0], None, is_cut=False)
            self._raw = dict(list(self._raw.items())[-_RAW_KEPT:]) | {value: self._values[value]}
        self.gaps[value] = found.gap
        self._anchor(value, found.equals)

    def _anchor(self, value: str, equals: Sequence[Counterpart]) -> None:
        self.anchors[value] = tuple(equals)
        self._barred.discard(value)
        twins = self._later_twins(value)
        for counterpart in [
            equals[0],
            *(equal for equal in equals[1:] if not (self._keeps_shapes and equal.own_shape)),
        ]:
            if counterpart.name not in self.starts or counterpart.name in twins:
                self.starts[counterpart.name] = Start(value, counterpart)
        self._values.pop(value, None)
        # The same indices or mask can come from other numbers.
        has_numbers = is_float(self.theirs.tensors[equals[0].name])
        for step in self.open_steps(value):
            if not has_numbers and any(is_float(self.replay.actual.get(name)) for name in step.outputs):
                continue
            self.cleared.add(step.name)
            for name in step.inputs:
                if self._last_use[name] <= self.done and name in self.replay.computing:
                    self._values.pop(name, None)

    def _later_twins(self, value: str) -> set[str]:
        """A mask of ones or a clip changes nothing on these inputs, so the values before and after it are equal.

        Their values after such a step then go with the model's after one of that kind, or a graft would cut it off.
        """
        own, twins = self.replay.producers.get(value), set[str]()
        names = [anchor.name for anchor in self.anchors[value] if anchor.name in self.starts]
        if own is None or own.role == "view" or not names:
            return twins
        before = {x for step in self.replay.upstream([value], self.anchors, with_sizes=True) for x in step.inputs}
        earlier = {name for name in names if self.starts[name].value in before}
        for name in sorted(earlier, key=self.theirs.position):
            if step := self.theirs.replay.producers.get(name):
                is_alike = kind_of(step) == kind_of(own) and not earlier.isdisjoint(step.inputs)
                twins.update([name] if is_alike or not twins.isdisjoint(step.inputs) else ())
        return twins

    def open_steps(self, value: str) -> list[Step]:
        """The steps before a value that nothing has cleared, in running order."""
        found, pending = dict[str, Step](), [value]
        while pending:
            step = self.replay.computing.get(pending.pop())
            if step and step.name not in found and step.name not in self.cleared:
                found[step.name] = step
                pending += [name for name in step.inputs if name not in self.anchors]
        return sorted(found.values(), key=lambda step: self.replay.order[step.name])

    def is_sound(self, value: str) -> bool:
        """Whether it is an anchor, or has led to one."""
        step = self.replay.producers.get(value)
        return value in self.anchors or step is None or (step.name in self.cleared and len(step.outputs) == 1)

    def _forget(self, value: str) -> None:
        for counterpart in self.anchors.pop(value, ()):
            self.regions.pop((value, counterpart.name), None)
            if counterpart.name in self.starts and self.starts[counterpart.name].value == value:
                del self.starts[counterpart.name]
        for table in (self.gaps, self._raw, self._values):
            table.pop(value, None)
        self._barred.discard(value)
        self.cleared.discard(self.replay.producers[value].name)

    @property
    def _settled(self) -> set[str]:
        """The `starts`, but for those behind an idle step of theirs, such as a mask that hides nothing on these inputs.

        The model has one value for both ends of such a step. Other inputs need the step, so a graft must bring it.
        """
        idle = set[str]()
        for name in sorted(self.starts, key=self.theirs.position):
            if step := self.theirs.replay.computing.get(name):
                same = [x for x in step.inputs if x in self.starts and self.starts[x].value == self.starts[name].value]
                # A join with constants that changes nothing, as with an empty cache, never does.
                variables = [x for x in step.inputs if not self.theirs.replay.is_constant(x)]
                only_moves = step.role == "view" or (step.role == "join" and len(variables) == 1)
                idle.update([name] if same and (not only_moves or idle.issuperset(same)) else ())
        return self.starts.keys() - idle

    def _region(self, value: str, result: Counterpart, readers: frozenset[str] | None, is_cut: bool) -> Region:
        other, donor = self.theirs.replay, self.theirs.replay.program
        known = self._settled if is_cut else self.starts.keys()
        theirs = () if result.name in known else other.upstream([result.name], known, with_sizes=True)
        read = dict.fromkeys([*(name for step in theirs for name in step.inputs), result.name])
        starts = tuple(self.starts[name] for name in read if name in known)
        own = self.read(THE_OUTPUTS, value)
        reshapes = isinstance(own, Tensor) and own.shape != self.theirs.laid_out(result).shape
        graft = Graft(value, result, readers, donor, tuple(theirs), starts, reshapes)
        steps = self.replay.upstream([value], self.anchors, with_sizes=True) if readers is None else []
        reads = ((step.name, name) for step in steps for name in step.inputs if name in self.anchors)
        given = {name: self.read(reader, name) for reader, name in reads}
        return Region(graft, tuple(steps), tuple(self.open_steps(value) if steps else ()), given, is_cut)

    def cut(self, value: str, readers: Collection[str], result: Counterpart) -> None:
        """Hands the model their tensor: to all readers if the value is at fault, and else to these alone."""
        is_sound = self.is_sound(value)
        steps = self.replay.steps[: self.done]
        stale, changed = [], set[str]()
        for step in steps:
            reads_it = value in step.inputs and (step.name in readers or not is_sound)
            if reads_it or not changed.isdisjoint(step.inputs):
                stale.append(step)
                changed.update(name for name in step.outputs if name not in self._cuts)
        for name in changed:
            self._forget(name)
        key = value, result.name
        if not is_sound:
            self.regions[key] = self._region(value, result, None, is_cut=True)
            self.gaps[value] = gap(self.read(THE_OUTPUTS, value), self.theirs.laid_out(result))
            self._cuts.add(value)
            self._anchor(value, [result])
        else:
            region = self.regions.get(key) or self._region(value, result, frozenset(), is_cut=True)
            readers = (region.graft.readers or frozenset()).union(readers)
            self.regions[key] = replace(region, graft=replace(region.graft, readers=readers))
            self._detours |= {(reader, value): result for reader in readers}
            self.starts.setdefault(result.name, Start(value, result))
        for step in stale:
            self._run(step)
