"""A region in which the model holds fixed what the other side computes from its input.

A module shows that by taking other steps, or other numbers, for other inputs. An ONNX file shows it by the steps that
compute a size, or by a branch or a loop.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property

from torch import Tensor

from bndiag.cases.variations import Variation
from bndiag.exact.replay import Replay
from bndiag.explain.causes.step.written import ARITHMETIC
from bndiag.explain.diff import listing
from bndiag.explain.diff.trace import Region
from bndiag.graph.steps import Reads, Step
from bndiag.runtimes.program import Program

_CONTROL = {"If": "branch", "Loop": "loop", "Scan": "loop"}
_WHOLE = 1e-6


class Frozen:
    """`contrast` gives the other side's program for other inputs.

    If these are a `variation`, the model agreed on those.
    """

    def __init__(
        self, own: Replay, theirs: Replay, contrast: Callable[[], Program | None], variation: Variation | None
    ) -> None:
        self._own, self._theirs, self._contrast, self._was_right = own, theirs, contrast, variation is not None
        self._has_other_sizes = variation is not None and variation.is_resized

    @cached_property
    def _other(self) -> Program | None:
        return self._contrast() if self._theirs.program.call else None

    @cached_property
    def _lines(self) -> tuple[Counter[Hashable], Counter[Hashable]]:
        """How often each line of the module's source has run: for these inputs, and for the other ones."""
        assert self._other is not None
        here, there = (
            Counter(_line(program, step) for step in program.steps) for program in (self._theirs.program, self._other)
        )
        return here, there

    @cached_property
    def _numbers(self) -> set[Hashable]:
        assert self._other is not None
        return {(_line(self._other, step), _settings(self._other, step)) for step in self._other.steps}

    def cause(self, region: Region) -> str | None:
        """Where the model is wrong on all that was tried, only a number in like arithmetic is evidence enough."""
        if not self._was_right:
            own, theirs = listing.items(self._own, region.open), listing.items(self._theirs, region.graft.steps)
            kinds = [item.kind for item in own]
            if not kinds or kinds != [item.kind for item in theirs] or not set(kinds) <= set(ARITHMETIC):
                return None
        if any(step.given for step in region.steps) and not self._was_right:
            return None
        if self._makes_a_table(region):
            return None
        found = next(self._in_a_module(region), None) if self._other else None
        found = found if self._theirs.program.call else self._in_a_graph(region)
        return found or ("size" if self._has_other_sizes and self._holds_a_count(region) else None)

    def _holds_a_count(self, region: Region) -> bool:
        """Whether the model divides by a whole number where the other side takes a mean."""
        own, theirs = listing.items(self._own, region.open), listing.items(self._theirs, region.graft.steps)
        numbers = [text for item in own if item.kind == "div" for text in item.settings.values()]
        return any(map(str.isdecimal, numbers)) and any(item.kind == "averagepool" for item in theirs)

    def _in_a_graph(self, region: Region) -> str | None:
        own, theirs = ({step.op for step in steps} for steps in (region.steps, region.graft.steps))
        if control := next((cause for op, cause in _CONTROL.items() if op in theirs - own), None):
            return control
        sizes = [sum(step.given for step in steps) for steps in (region.steps, region.graft.steps)]
        return "size" if sizes[0] < sizes[1] else None

    def _in_a_module(self, region: Region) -> Iterator[str]:
        program, (here, there) = self._theirs.program, self._lines
        steps = [step for step in region.graft.steps if step.role != "view"] or region.graft.steps
        if self._was_right:
            lines = [_line(program, step) for step in steps]
            yield from ("branch" for line in lines if not there[line])
            yield from ("loop" for line in lines if there[line] < here[line] > 1)
        for step in (step for step in steps if not self._follows_the_sizes_too(region, step)):
            if (_line(program, step), _settings(program, step)) not in self._numbers:
                yield "size" if self._is_resized() and _is_from_a_size(_settings(program, step)) else "number"
        if self._was_right and region.open:  # The module now leaves out steps that it took before.
            assert self._other is not None
            kinds = {listing.kind_of(step) for step in region.open}
            gone = (_line(self._other, step) for step in self._other.steps if listing.kind_of(step) in kinds)
            yield from ("loop" if here[line] else "branch" for line in gone if here[line] < there[line])

    def _follows_the_sizes_too(self, region: Region, theirs: Step) -> bool:
        """Whether the model's step of that kind reads what it has computed from its sizes."""
        sized = self._own.producers.keys() - self._own.computing
        alike = (
            step for step in region.open if step.role != "view" and listing.kind_of(step) == listing.kind_of(theirs)
        )
        return any(not sized.isdisjoint(step.inputs) for step in alike)

    def _makes_a_table(self, region: Region) -> bool:
        """Whether the model computes a mask or positions from its sizes there, and so holds no size fixed."""
        results = (self._own.actual.get(name) for step in region.steps if step.given for name in step.outputs)
        return any(isinstance(x, Tensor) and x.squeeze().ndim > 1 for x in results)

    def _is_resized(self) -> bool:
        assert self._other is not None
        here, there = ([x.shape for x in program.inputs.values()] for program in (self._theirs.program, self._other))
        return here != there


def _line(program: Program, step: Step) -> Hashable:
    provenance = program.provenance(step)
    return provenance.module, provenance.source, step.op


def _settings(program: Program, step: Step) -> tuple[object, ...]:
    """Of a tensor that the run has made, such as a table of positions, its shape and its sum stand for it."""

    def plain(value: object) -> object:
        if isinstance(value, Reads):
            is_made = program.is_constant(value.value) and not program.stored_as(value.value)
            tensor = program.constant(value.value) if is_made else None
            return (tuple(tensor.shape), (tensor + 0).abs().sum().item()) if isinstance(tensor, Tensor) else "a tensor"
        if isinstance(value, Sequence) and not isinstance(value, str):
            return tuple(map(plain, value))
        return value if isinstance(value, int | float | str) else None

    return tuple(map(plain, program.provenance(step).settings.values()))


def _is_from_a_size(settings: Sequence[object]) -> bool:
    """Whether each number is a whole one, its root or their reciprocal."""
    numbers = [abs(value) for value in settings if isinstance(value, float) and value and math.isfinite(value)]
    forms = ([number**power for power in (1, -1, 2, -2)] for number in numbers)
    return all(any(x >= 1 and abs(x - round(x)) < _WHOLE * x for x in form) for form in forms)
