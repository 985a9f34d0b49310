"""Confirming a suspect: put the exact output in its place, run the rest for real, and see what drift is left."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from bndiag.exact.exact_run import exact_results, exact_run
from bndiag.graph.model import Layer
from bndiag.graph.steps import Step
from bndiag.judge.exact_batch import ExactBatch
from bndiag.measures.drift import batch_drift
from bndiag.records import Substitution
from bndiag.runtimes.batch_norm import channel_first
from bndiag.runtimes.program import is_float

_MOST_LEFT = 0.5
"""A suspect is confirmed if it causes at least as much of the drift as all else together."""


def _calls(batch: ExactBatch, parts: Collection[str]) -> list[list[Step]]:
    """The steps of each call of these layers or steps, in running order."""
    steps = {step.name: step for step in batch.steps}
    sites = {site.steps[-1]: site for site in batch.program.sites}
    return [
        [steps[name] for name in sites[last].steps] if last in sites else [step]
        for last, step in steps.items()
        if (sites[last].layer if last in sites else last) in parts
    ]


def _judge(
    batch: ExactBatch, parts: Sequence[str], replace: Mapping[str, Tensor], channels: Sequence[int] = ()
) -> Substitution:
    left = batch_drift(batch.terms, batch.program.run(batch.judged, replace), batch.exact)
    return Substitution(
        layers=tuple(parts),
        channels=tuple(channels),
        drift_before=batch.drift,
        drift_after=left,
        confirmed=left <= _MOST_LEFT * batch.drift,
    )


@torch.no_grad()
def with_exact(batch: ExactBatch, parts: Sequence[str]) -> Substitution:
    """Each part computes exactly from the inputs that it really gets, so only its own error goes."""
    program, replace = batch.program, dict[str, Tensor]()
    for call in _calls(batch, parts):
        names = {name for step in call for name in (*step.inputs, *step.outputs) if name in program.graph.producers}
        actual = program.run(names, replace)
        values = {**actual, **program.inputs}
        for step in call:
            values.update(exact_results(program, step, values))
        outputs = (name for name in call[-1].outputs if is_float(actual[name]))
        replace |= {name: _like(actual[name], values[name]) for name in outputs}
    return _judge(batch, parts, replace)


@torch.no_grad()
def with_exact_channels(batch: ExactBatch, layer: Layer, channels: Sequence[int]) -> Substitution:
    """A few channels take their values from the exact run, so the error that they amplify goes too."""
    names = [call[-1].outputs[0] for call in _calls(batch, [layer.id])]
    exact, replace = exact_run(batch.program, batch.steps, batch.given, names), dict[str, Tensor]()
    for name in names:
        replace[name] = mixed = batch.program.run([name], replace)[name].clone()
        channel_first(mixed, layer)[:, channels] = channel_first(exact[name], layer)[:, channels].to(mixed.dtype)
    return _judge(batch, [layer.id], replace, channels)


def _like(actual: Tensor, exact: Tensor) -> Tensor:
    """The exact values take the actual dtype and memory layout, so that the same kernels run next."""
    return torch.empty_like(actual).copy_(exact)
