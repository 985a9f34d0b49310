"""The exact run of one batch, with edits made and with the other side's tensors forced in."""

import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from bndiag.errors import Unsupported
from bndiag.exact.edits import AffineEdit, Edits, LayerEdit
from bndiag.exact.exact_run import Visitor, exact_run, operands
from bndiag.graph.nodes import Rewrite
from bndiag.graph.steps import Graph, Site, Step, downstream
from bndiag.records import Skipped
from bndiag.runtimes.batch_norm import input_of, site_parameters, sum_before, unfolded, uses_batch_statistics
from bndiag.runtimes.grafted import Graft, GraftedProgram
from bndiag.runtimes.program import Program, Value, is_float, widen
from bndiag.runtimes.rewritten import RewrittenProgram
from bndiag.support.memory import release_memory

STEP_OVERHEAD = 20_000
"""Calling a step takes about as long as computing so many elements."""
_WITH_GRADIENTS = 4
"""Backward passes follow such a run, and make it count so many times."""
_STEPS_BETWEEN_RELEASES = 256
"""A first run fills caches with small objects. They land between its tensors, and keep the heap from being reused."""
Observer = Callable[[str, Tensor], None]
"""Sees each float value as its step computed it, before another is forced in."""


class _Spent(BaseException):
    """It passes the searches, which take any `Exception` for a guess that does not run."""


class Budget:
    """The work that a search may do, in elements computed. Unlike time, that is the same on every machine.

    `left` is unlimited until it is set. `has_run_out` says that some search was stopped.
    """

    def __init__(self) -> None:
        self.left, self.has_run_out = math.inf, False
        self._floor: float | None = None

    def spend(self, work: float) -> None:
        if self._floor is not None:
            self.left -= work
            if self.left < self._floor:
                self.has_run_out = True
                raise _Spent

    @contextmanager
    def limited(self, share: float, least: float) -> Iterator[None]:
        """The block ends early once it has spent this `share` of what is left, and the `least` that it always gets."""
        self._floor = self.left - max(share * self.left, least) if self.left < math.inf else None
        try:
            with suppress(_Spent):
                yield
        finally:
            self._floor = None


class Replay(Graph):
    """`steps` are those that the exact run reaches, and `shapes` the float values that they give.

    `part_of` has the layer of each step that belongs to one. The steps `in_norms` do nothing else, as a folded
    layer's do. A first run shows what is reached, unless the exact run is known to be `is_whole`.
    """

    def __init__(
        self,
        program: Program,
        actual: Mapping[str, Value],
        first_observer: Observer | None = None,
        is_whole: bool = False,
    ) -> None:
        self.program, self.actual = program, actual
        self.layers = program.layer_by_id
        self.sites = {site.steps[-1]: site for site in program.sites}
        self.part_of = program.part_of
        self.in_norms = {step for site in program.sites if not site.folded for step in site.steps}
        self.skipped: list[Skipped] = []
        self.budget, self.shapes = Budget(), dict[str, tuple[int, ...]]()
        self._standing: Edits = {}
        self._origin: Replay | None = None
        self._plain: dict[str, Value] = {}
        super().__init__(program.steps if is_whole else self._reachable(first_observer))
        inner = program.inner_steps
        self.shapes = {
            name: tuple(actual[name].shape)
            for name, step in self.producers.items()
            if not step.given and step.name not in inner and is_float(actual.get(name)) and actual[name].numel()
        }

    def _reachable(self, observe: Observer | None) -> list[Step]:
        steps, done, outputs = list(self.program.steps), set[str](), set(self.program.outputs.values())

        def note(step: Step, *_: object) -> None:
            done.add(step.name)
            if len(done) % _STEPS_BETWEEN_RELEASES == 0:
                release_memory()

        while True:
            try:
                self._plain = self.run(outputs, steps=steps, observe=observe, also=note)
            except Unsupported as reason:
                stop = next(step for step in steps if step.name not in done and not step.given)
                self.skipped.append(Skipped(f"the comparison from {stop.name} on", str(reason), "exact-run"))
                lost = {step.name for step in downstream(steps, [stop.name])}
                steps = [step for step in steps if step.name not in lost]
            else:
                return steps

    def changed(self, rewrites: Sequence[Rewrite], edits: Edits | None = None) -> "Replay":
        """Returns the replay of the model with these rewrites, which makes these edits in every run."""
        if not (rewrites or edits):
            return self
        other = copy.copy(self)
        other.program, other._plain = RewrittenProgram(self.program, rewrites), {}
        other._origin = self.as_stored
        other._standing = {**self._standing, **(edits or {})}
        return other

    def grafted(self, grafts: Sequence[Graft]) -> "Replay":
        """Returns the replay of the model with these grafts. It can only be run. Raises `Unsupported`."""
        if not grafts:
            return self
        other = copy.copy(self)
        other.program, other._plain, other._origin = GraftedProgram(self.program, grafts), {}, self.as_stored
        lost = {step.name for step in self.program.steps}.difference(self.order)
        Graph.__init__(other, [step for step in other.program.steps if step.name not in lost])
        other.sites = {site.steps[-1]: site for site in other.program.sites}
        return other

    def with_shapes(self, shapes: dict[str, tuple[int, ...]]) -> "Replay":
        """Returns a copy for a model whose rewrites have changed the shapes of its values."""
        other = copy.copy(self)
        other.shapes, other._origin = shapes, self.as_stored
        return other

    @property
    def as_stored(self) -> "Replay":
        """The replay before any rewrite or standing edit."""
        return self._origin or self

    def forget_run(self, borrowed: Mapping[str, Value]) -> None:
        """Frees the actual run, but for the values that an exact run has `borrowed` from it."""
        self.as_stored.actual = self.actual = borrowed
        self.as_stored.program.forget_run()

    def plain(self, keep: Collection[str]) -> dict[str, Value]:
        """The run without edits."""
        return self._plain if self._plain.keys() >= set(keep) else self.run(keep)

    def work_of(self, steps: Sequence[Step]) -> int:
        """Estimates the time of one run, in elements computed."""
        return sum(STEP_OVERHEAD + math.prod(self.shapes.get(step.outputs[0], ())) for step in steps)

    def is_constant(self, value: str) -> bool:
        return value not in self.producers and value not in self.program.inputs

    def owner(self, step: Step) -> str:
        """The layer that the step belongs to, or else the step itself."""
        return self.part_of.get(step.name, step.name)

    def part(self, value: str) -> str:
        """The layer or step that gives this value."""
        return self.owner(self.producers[value])

    def position(self, value: str) -> int:
        return self.order[self.producers[value].name]

    def as_it_is(self, layer: str, values: Mapping[str, Value]) -> LayerEdit:
        """The edit that changes nothing."""
        site = next(site for site in self.sites.values() if site.layer == layer)
        stored = self.layers[layer]
        parameters = site_parameters(self.program, site, stored, values) if stored.missing else stored.computed
        return LayerEdit(parameters, uses_batch_statistics(site, stored), stored.norm)

    def layer_input(self, site: Site, values: Mapping[str, Value], results: Mapping[str, Value]) -> Tensor:
        """This works only while the site's last step is being visited."""
        first, last = (self.step(site.steps[place]) for place in (0, -1))
        if site.addends:
            return sum_before(self.program, site, values)
        if not site.folded:
            x = self.program.operand(first, site.input, values[site.input])
            return input_of(self.layers[site.layer], site, {site.input: x}, results[site.output])
        y = self.program.unfinished(last, lambda: operands(self.program, last, values), results[site.output])
        return unfolded(self.layers[site.layer], y)

    def run(
        self,
        keep: Collection[str] = (),
        *,
        edits: Edits | None = None,
        forced: Mapping[str, Tensor] | None = None,
        steps: Sequence[Step] | None = None,
        known: Mapping[str, Value] | None = None,
        observe: Observer | None = None,
        also: Visitor | None = None,
        gradients: bool = False,
    ) -> dict[str, Value]:
        """`also` visits each step after its edit, and may change its results too."""
        edits = {**self._standing, **(edits or {})}
        if self.budget.left < math.inf:
            self.budget.spend(
                self.work_of(self.steps if steps is None else steps) * (_WITH_GRADIENTS if gradients else 1)
            )

        def visit(step: Step, values: Mapping[str, Value], results: dict[str, Value]) -> None:
            site = self.sites.get(step.name)
            edit = edits.get(site.layer if site else step.name)
            if isinstance(edit, AffineEdit):
                results[step.outputs[0]] = edit.apply(results[step.outputs[0]])
            elif edit is not None and site is not None:
                x = self.layer_input(site, values, results)
                results[site.output] = self.program.finished(step, edit.apply(x))
            if also:
                also(step, values, results)
            for name, value in results.items():
                if observe and is_float(value):
                    observe(name, value)
                if forced and name in forced:
                    results[name] = widen(forced[name])

        with torch.set_grad_enabled(gradients):
            return exact_run(self.program, self.steps if steps is None else steps, self.actual, keep, visit, known)
