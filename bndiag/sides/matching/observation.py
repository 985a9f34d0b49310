"""The sketches of a model's values, as more and more of the other side's tensors are forced into its run."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bndiag.exact.replay import Replay
from bndiag.graph.steps import downstream
from bndiag.numerics.formats import Array
from bndiag.runtimes.program import widen
from bndiag.sides.matching.sketches import sample_index


def sketch(value: Tensor) -> Array:
    index = tuple(torch.from_numpy(each).to(value.device) for each in sample_index(tuple(value.shape)))
    return torch.atleast_1d(value)[index].double().cpu().numpy()


@dataclass(frozen=True)
class Observation:
    """`stale` names the steps that have not been run since something before them was forced."""

    replay: Replay
    sketches: Mapping[str, Array]
    stale: frozenset[str] = frozenset()

    def forcing(self, values: Collection[str], forced: Collection[str]) -> "Observation":
        """Once these values are among the `forced` ones. Nothing runs yet."""
        readers = [step.name for value in values for step in self.replay.readers.get(value, ())]
        return replace(self, stale=self.stale | {step.name for step in downstream(self.replay.steps, readers, forced)})

    def refreshed(self, forced: Mapping[str, Tensor], start: int = 0, most: int | None = None) -> "Observation":
        """With the stale steps run again: at `most` so many, from the place `start` on."""
        replay, sketches = self.replay, dict(self.sketches)
        due = [step for step in replay.steps[start:] if step.name in self.stale][:most]
        wanted = {name for step in due for name in step.outputs if name in replay.shapes}
        steps = replay.upstream(wanted, forced)
        known = {name: widen(forced[name]) for step in steps for name in step.inputs if name in forced}

        def observe(name: str, value: Tensor) -> None:
            if name in wanted:
                sketches[name] = sketch(value)

        replay.run(forced=forced, steps=steps, known=known, observe=observe)
        return Observation(replay, sketches, self.stale - {step.name for step in due})
