"""Running a segment with some options chosen, and fitting their numbers."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from bndiag.errors import Unsupported
from bndiag.explain.causes.correction import Correction, rewrites_of
from bndiag.explain.search.fitting import gauss_newton
from bndiag.explain.search.options import Option
from bndiag.explain.search.segment import Segment
from bndiag.graph.steps import Step, downstream
from bndiag.runtimes.program import Value

Chosen = tuple[Option, ...]
_FAILED = 1e6
"""The error of each element, where the steps do not run with a correction."""


@dataclass(frozen=True, eq=False)
class Trial:
    chosen: Chosen
    leftover: float

    @property
    def corrections(self) -> list[Correction]:
        """Without those of layers."""
        return [each for option in self.chosen if not option.is_of_layers for each in option.members]

    @property
    def numbers(self) -> list[float]:
        return [number for option in self.chosen for number in option.first.numbers]


def with_option(chosen: Chosen, option: Option) -> Chosen:
    """It takes the places that it needs from those that had them."""
    others = (tuple(each for each in old.members if each.slot not in option.slots) for old in chosen)
    kept = (
        old if members == old.members else Option(members)
        for old, members in zip(chosen, others, strict=True)
        if members
    )
    return (*kept, option)


class Trials:
    """`work` counts the elements computed. A trial runs only the steps that it changes from the one last `based_on`."""

    def __init__(self, segment: Segment) -> None:
        self._segment, self.work = segment, 0
        self._base: set[Correction] = set()
        self._values: Mapping[str, Value] = segment.values

    def based_on(self, chosen: Chosen) -> bool:
        """False if the steps do not run with these."""
        members = {each for option in chosen for each in option.members}
        if members != self._base and (values := self._run(chosen, self._segment.values.keys())) is not None:
            self._values, self._base = values, members
        return members == self._base

    def _steps(self, members: Sequence[Correction]) -> list[Step]:
        segment, changed = self._segment, self._base.symmetric_difference(members)
        layers = {layer for each in changed for layer in each.edits}
        starts = {rewrite.step for each in changed for rewrite in each.rewrites}
        starts.update(step.name for step in segment.steps if layers and segment.replay.owner(step) in layers)
        return downstream(segment.steps, starts)

    def _run(self, chosen: Chosen, keep: Collection[str]) -> dict[str, Value] | None:
        segment, members = self._segment, [each for option in chosen for each in option.members]
        steps, edits = self._steps(members), {layer: edit for each in members for layer, edit in each.edits.items()}
        self.work += segment.work_of(steps)
        replay = segment.replay.changed(rewrites_of(members))
        try:
            return replay.run(
                keep, edits={**segment.accepted, **edits}, steps=steps, known=self._values, forced=segment.known
            )
        except torch.OutOfMemoryError:
            raise
        except (Unsupported, LookupError, RuntimeError):  # a later step cannot take what has changed
            return None

    def error(self, chosen: Chosen) -> Tensor:
        anchor = self._segment.anchor
        if (values := self._run(chosen, [anchor.value])) is None:
            return torch.full_like(anchor.target, _FAILED, dtype=torch.float64).flatten()
        return anchor.error(values[anchor.value]).flatten()

    def check(self, chosen: Chosen) -> Trial:
        leftover = self.error(chosen).norm().item()
        return Trial(chosen, leftover if leftover < _FAILED else math.inf)

    def fitted(self, trial: Trial) -> Trial:
        """With the numbers of all its options fitted together."""
        if not trial.numbers or math.isinf(trial.leftover):
            return trial
        ends = [0, *accumulate(len(each.first.numbers) for each in trial.chosen)]

        def at(numbers: np.ndarray) -> Chosen:
            shares = (numbers[start:end].tolist() for start, end in pairwise(ends))
            return tuple(option.with_numbers(share) for option, share in zip(trial.chosen, shares, strict=True))

        with np.errstate(all="ignore"):
            numbers, leftover = gauss_newton(lambda numbers: self.error(at(numbers)), np.array(trial.numbers, float))
        return Trial(at(numbers), leftover) if leftover < trial.leftover else trial
