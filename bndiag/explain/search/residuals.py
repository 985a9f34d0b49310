"""Each anchor's own error: in a run with all the anchors forced in."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from bndiag.exact.replay import Replay
from bndiag.explain.search.anchors import Anchor
from bndiag.explain.search.explanation import Explanation, all_edits, all_rewrites
from bndiag.graph.steps import downstream
from bndiag.runtimes.program import widen


class Residuals:
    """They go by value. `own` has those with none but the `needed` explanations, without which the shapes differ."""

    def __init__(self, replay: Replay, anchors: Sequence[Anchor], needed: Sequence[Explanation]) -> None:
        self.replay, self._anchors = replay, {each.value: each for each in anchors}
        self.forced = {each.value: each.target for each in anchors}
        self.own = self._of(replay.changed(all_rewrites(needed)), list(self._anchors), ())

    def left_by(self, explanations: Sequence[Explanation]) -> dict[str, float]:
        return self.own | self.changed_by(explanations, explanations)

    def changed_by(self, changes: Sequence[Explanation], explanations: Sequence[Explanation]) -> dict[str, float]:
        """With all `explanations` made, those of the segments that the `changes` among them touch."""
        replay, edits = self.replay, all_edits(changes)
        starts = {step.name for step in replay.steps if replay.owner(step) in edits}
        starts.update(each.step for each in all_rewrites(changes))
        steps = downstream(replay.steps, starts, self._anchors)
        values = [name for step in steps for name in step.outputs if name in self._anchors]
        return self._of(replay.changed(all_rewrites(explanations)), values, explanations)

    def _of(self, replay: Replay, values: Sequence[str], explanations: Sequence[Explanation]) -> dict[str, float]:
        steps, found = replay.upstream(values, self._anchors), {}
        made = {name for step in steps for name in step.outputs}
        given = {name for step in steps for name in step.inputs if name in self.forced and name not in made}
        known: Mapping[str, Tensor] = {name: widen(self.forced[name]) for name in given}

        def observe(name: str, value: Tensor) -> None:
            if name in self._anchors:
                found[name] = self._anchors[name].residual(value)

        replay.run(edits=all_edits(explanations), forced=self.forced, steps=steps, known=known, observe=observe)
        return found
