"""Finding the optimisation that makes the deployed run drift, where the run step by step does not.

A runtime fuses nothing across a tensor that is an output. So the tensors from some place on are made outputs, and that
place is found by bisection. Where all may be outputs and the drift stays, the steps' own errors tell.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import torch

from bndiag.exact.exact_run import exact_run
from bndiag.explain.rounding.local_error import local_errors
from bndiag.graph.steps import Step
from bndiag.judge.exact_batch import ExactBatch
from bndiag.numerics.formats import nan_as_inf
from bndiag.records import Rerun
from bndiag.rules.evidence import DEPLOYED_MARGIN
from bndiag.runtimes.program import Value
from bndiag.support.wording import count, some

_MOST_GROUPS = 3
"""Each costs a bisection. A faulty fusion that recurs is known by its first few."""
_MOST_TENSORS = 16
"""Tried around a group, to find where it begins."""
_NOTICEABLE = 1 / 4
"""The search ends at the group with which the drift passes this part of the whole."""
_LIKE_THE_WORST = 1 / 10
"""Kernels whose own error is at least this part of the worst one's are named with it."""


class FusionSearch:
    """A drift up to `limit` is as good as the one step by step. Raises `CannotRun` and `Unsupported`."""

    def __init__(self, batch: ExactBatch, limit: float, progress: Callable[[int], None]) -> None:
        self._batch, self._limit, self._progress = batch, limit, progress
        self._drifts: dict[frozenset[str], float] = {}
        of_outputs = [term for term in batch.terms if term.value in batch.program.outputs.values()]
        if 0 < len(of_outputs) < len(batch.terms):  # asking for the logits may itself stop the fusion
            self._batch = replace(batch, terms=of_outputs)
            if self._drift(()) <= limit:
                self._batch, self._drifts = batch, {}
        self._judged = self._batch.judged
        computed = (name for step in batch.steps if not step.given for name in step.outputs)
        self._tensors = [name for name in computed if name not in self._judged]

    def _run(self, exposed: Collection[str]) -> dict[str, Value]:
        self._progress(len(self._drifts))
        program = self._batch.program
        return program.optimized([*program.outputs.values(), *self._batch.judged, *exposed])

    def _drift(self, exposed: Collection[str]) -> float:
        """Inf for NaN too, so that it compares as large."""
        if (key := frozenset(exposed)) not in self._drifts:
            self._drifts[key] = self._batch.drift_of(self._run(exposed))
        return self._drifts[key]

    def explain(self) -> tuple[list[Rerun], str]:
        """What it has found, and a sentence on that."""
        deployed = self._drift(())
        if deployed <= self._limit:
            return [], ""
        if self._drift(self._tensors) > self._limit:
            return self._kernels(), "Making every tensor an output does not stop that."
        exposed, groups = list[str](), list[Rerun]()
        while len(groups) < _MOST_GROUPS and self._drift(exposed) > self._limit:
            threshold = max(self._limit, _NOTICEABLE * min(self._drift(exposed), 1))
            place = self._last_that_cures(exposed, threshold)
            group = self._group(place, exposed, threshold)
            if not group.confirmed:
                break
            groups.append(group)
            exposed.append(self._tensors[place])
        if not groups:
            return [], ""
        left = self._drift(exposed)
        sentence = f"With {some(exposed)} among the outputs, the deployed drift goes from {deployed:.1e} to {left:.1e}"
        more = ", so there are more such groups" if left > self._limit else ""
        return groups, f"{sentence}{more} ({count(len(self._drifts), 'run')})."

    def _last_that_cures(self, exposed: Sequence[str], threshold: float) -> int:
        """The latest place from which on the tensors must be outputs for the drift to stay under the threshold."""
        cured, drifting = 0, len(self._tensors)
        while drifting - cured > 1:
            middle = (cured + drifting) // 2
            if self._drift([*exposed, *self._tensors[middle:]]) <= threshold:
                cured = middle
            else:
                drifting = middle
        return cured

    def _group(self, place: int, exposed: Sequence[str], threshold: float) -> Rerun:
        """The steps around the tensor at `place`, and around each one before it that cures as well."""
        graph, others = self._batch.program.graph, [*exposed, *self._tensors[place + 1 :]]
        untried, inner = set(self._tensors[:place]) - set(exposed), [self._tensors[place]]
        steps: dict[str, Step] = {}
        for name in inner:  # which grows
            around = [graph.producers[name], *graph.readers.get(name, ())]
            steps |= {step.name: step for step in around}
            for before in (name for step in around for name in step.inputs if name in untried):
                untried.remove(before)
                if len(inner) < _MOST_TENSORS and self._drift([*others, before]) <= threshold:
                    inner.append(before)
        alone, apart = (
            self._drift([tensor for tensor in self._tensors if tensor not in inner]),
            self._drift(self._tensors),
        )
        return Rerun(
            change="fusion",
            setting=inner[0],
            steps=tuple(sorted(steps, key=graph.order.__getitem__)),
            drift_before=alone,
            drift_after=apart,
            confirmed=alone > DEPLOYED_MARGIN * apart,
        )

    @torch.no_grad()
    def _kernels(self) -> list[Rerun]:
        """The steps that err most when optimised. Their errors alone, put into the exact run, must give the drift."""
        batch = self._batch
        optimized = self._run([name for step in batch.program.steps for name in step.outputs])
        local = local_errors(batch.program, optimized)
        errors = {step: nan_as_inf(total.relative_error) for step, total in local.sums.items()}
        worst = max(errors.values(), default=0)
        named = list(local.non_finite)[:1] or [step for step in errors if errors[step] >= _LIKE_THE_WORST * worst]

        def add_errors(step: Step, values: Mapping[str, Value], results: dict[str, Value]) -> None:
            if step.name in named:
                results.update({name: results[name] + local.tensors[name] for name in results if name in local.tensors})

        alone = batch.drift_of(exact_run(batch.program, batch.steps, batch.given, self._judged, add_errors))
        confirmed = alone > self._limit and alone >= min(self._drift(self._tensors), 1) / 2
        found = Rerun(
            change="kernel", steps=tuple(named), drift_before=alone, drift_after=batch.drift, confirmed=confirmed
        )
        return [found] if named else []
