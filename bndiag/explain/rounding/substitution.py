"""Confirming a suspect: put the exact output in its place, run the rest for real, and see what drift is left."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bndiag.exact.exact_run import exact_results, exact_run
from bndiag.graph.model import Layer
from bndiag.graph.steps import Step
from bndiag.measures.drift import Term, batch_drift
from bndiag.records import Substitution
from bndiag.runtimes.batch_norm import channel_first
from bndiag.runtimes.program import Program, Value, is_float

_MOST_LEFT = 0.5
"""A suspect is confirmed if it causes at least as much of the drift as all else together."""


@dataclass(frozen=True)
class JudgedBatch:
    """One batch with its `exact` values and its `drift`, against which another actual run of it is judged."""

    program: Program
    steps: Sequence[Step]
    terms: Sequence[Term]
    exact: Mapping[str, Value]
    given: Mapping[str, Value]
    drift: float

    def drift_of(self, values: Mapping[str, Value]) -> float:
        """Only the terms that the other run gives are judged. NaN or a wrong shape counts as an infinite drift."""
        terms = [term for term in self.terms if term.value in values]
        if any(values[term.value].shape != self.exact[term.value].shape for term in terms):
            return math.inf
        drift = batch_drift(terms, values, self.exact) if terms else 0.0
        return math.inf if math.isnan(drift) else drift

    def _calls(self, parts: Collection[str]) -> list[list[Step]]:
        """The steps of each call of these layers or steps, in running order."""
        steps = {step.name: step for step in self.steps}
        sites = {site.steps[-1]: site for site in self.program.sites}
        return [
            [steps[name] for name in sites[last].steps] if last in sites else [step]
            for last, step in steps.items()
            if (sites[last].layer if last in sites else last) in parts
        ]

    def _judge(self, parts: Sequence[str], replace: Mapping[str, Tensor], channels: Sequence[int] = ()) -> Substitution:
        after = self.program.run([term.value for term in self.terms], replace)
        left = batch_drift(self.terms, after, self.exact)
        return Substitution(
            layers=tuple(parts),
            channels=tuple(channels),
            drift_before=self.drift,
            drift_after=left,
            confirmed=left <= _MOST_LEFT * self.drift,
        )

    @torch.no_grad()
    def with_exact(self, parts: Sequence[str]) -> Substitution:
        """Each part computes exactly from the inputs that it really gets, so only its own error goes."""
        variables = self.program.graph.producers
        replace: dict[str, Tensor] = {}
        for call in self._calls(parts):
            names = {name for step in call for name in (*step.inputs, *step.outputs) if name in variables}
            actual = self.program.run(names, replace)
            values = {**actual, **self.program.inputs}
            for step in call:
                values.update(exact_results(self.program, step, values))
            outputs = (name for name in call[-1].outputs if is_float(actual[name]))
            replace |= {name: _like(actual[name], values[name]) for name in outputs}
        return self._judge(parts, replace)

    @torch.no_grad()
    def with_exact_channels(self, layer: Layer, channels: Sequence[int]) -> Substitution:
        """A few channels take their values from the exact run, so the error that they amplify goes too."""
        names = [call[-1].outputs[0] for call in self._calls([layer.id])]
        exact, replace = exact_run(self.program, self.steps, self.given, names), dict[str, Tensor]()
        for name in names:
            replace[name] = mixed = self.program.run([name], replace)[name].clone()
            channel_first(mixed, layer)[:, channels] = channel_first(exact[name], layer)[:, channels].to(mixed.dtype)
        return self._judge([layer.id], replace, channels)


def _like(actual: Tensor, exact: Tensor) -> Tensor:
    """The exact values take the actual dtype and memory layout, so that the same kernels run next."""
    return torch.empty_like(actual).copy_(exact)
