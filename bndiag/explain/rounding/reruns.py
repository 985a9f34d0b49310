"""Running the worst batch again with one thing changed in how it is deployed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from bndiag.errors import CannotRun, Unsupported
from bndiag.explain.rounding.fusion import FusionSearch
from bndiag.explain.rounding.scan import RoundingScan
from bndiag.graph.model import Layer, batch_norms
from bndiag.judge.exact_batch import ExactBatch
from bndiag.numerics.formats import FORMATS, nan_as_inf
from bndiag.options.settings import Progress
from bndiag.records import Drift, Rerun
from bndiag.rules.evidence import DEPLOYED_MARGIN, FAR_WORSE, Recomputed
from bndiag.runtimes import batch_norm
from bndiag.runtimes.batch_norm import site_parameters, uses_batch_statistics
from bndiag.runtimes.program import Target
from bndiag.runtimes.runtime import LAYOUTS, Layout, runtime_for

_MOST_LAYERS = 3
"""Each layer that is tried in the other layout costs two actual runs."""
_RUNS_BESIDE_BISECTION = 8
"""This is a guess, which only the progress bar uses."""


def with_reruns(drift: Drift, scan: RoundingScan, layers: Sequence[Layer]) -> Drift:
    """Reruns only explain the drift, so one that fails is added to what the scan has skipped."""
    assert scan.worst_batch is not None
    reruns, sentence, target = list[Rerun](), "", scan.target
    try:
        reruns += _in_other_layouts(scan.worst_batch, target, layers, scan.checks.recomputed)
    except (CannotRun, Unsupported) as error:
        scan.check.skip("the drift in the other layout", str(error), "explanation")
    try:
        if target.narrowed_from:
            reruns.append(_in_precision_asked(scan.worst_deployed or scan.worst_batch, target))
        if scan.worst_deployed and scan.worst_deployed.program.has_optimizer:
            groups, sentence = _search(scan.worst_deployed, scan.rounding_level, scan.settings.progress)
            reruns += groups
    except (CannotRun, Unsupported) as error:
        scan.check.skip("the cause of the deployed run's drift", str(error), "explanation")
    return replace(drift, reruns=tuple(reruns), summary=f"{drift.summary} {sentence}".strip())


def _search(batch: ExactBatch, rounding_level: float, progress: Progress) -> tuple[list[Rerun], str]:
    task, expected = "optimised runs", math.ceil(math.log2(len(batch.steps))) + _RUNS_BESIDE_BISECTION
    limit = max(DEPLOYED_MARGIN * batch.drift, rounding_level)
    found = FusionSearch(batch, limit, lambda done: progress(task, min(done, expected - 1), expected)).explain()
    progress(task, expected, expected)
    return found


def _in_precision_asked(batch: ExactBatch, target: Target) -> Rerun:
    """The runtime has chosen a narrower precision by itself, so the batch is run again in the one asked for."""
    assert target.narrowed_from is not None
    wide = replace(target, precision=target.narrowed_from, converted=False, narrowed_from=None)
    judged = batch.judged
    before = max(batch.drift_of(batch.program.deployed(judged)), batch.drift_of(batch.program.run(judged)))
    after = batch.drift_of(batch.program.optimized(judged, wide))
    confirmed = DEPLOYED_MARGIN * after < before
    return Rerun(
        change="precision", setting=wide.precision, drift_before=before, drift_after=after, confirmed=confirmed
    )


def _in_other_layouts(
    batch: ExactBatch, target: Target, layers: Sequence[Layer], recomputed: Mapping[str, Recomputed]
) -> Iterator[Rerun]:
    """A layer is rerun if its kernel for the other memory layout errs far more than the one that ran."""
    other, roundoff = LAYOUTS[0 if target.channels_last else 1], FORMATS[target.precision].unit_roundoff
    fragile = []
    for layer in (layer for layer in batch_norms(layers) if not (layer.site or layer.fold)):
        found = recomputed.get(layer.id)
        if found and found.input_source == "run" and other in found.layouts:
            error, own = found.layouts[other][1].relative_error, found.residuals.relative_error
            if math.isfinite(own) and not error <= FAR_WORSE * max(own, roundoff):
                fragile.append((nan_as_inf(error), layer))
    for _, layer in sorted(fragile, key=lambda pair: -pair[0])[:_MOST_LAYERS]:
        after = _drift_in_layout(batch, target, layer, other)
        yield Rerun(
            change="layout",
            setting=other,
            steps=(layer.id,),
            drift_before=batch.drift,
            drift_after=after,
            confirmed=after > DEPLOYED_MARGIN * batch.drift,
        )


@torch.no_grad()
def _drift_in_layout(batch: ExactBatch, target: Target, layer: Layer, layout: Layout) -> float:
    program, runtime, changed = batch.program, runtime_for(target), dict[str, Tensor]()
    for site in (site for site in program.sites if site.layer == layer.id):
        actual = program.run([site.input, site.output, *filter(None, site.operands)], changed)
        y = actual[site.output].clone()
        x = batch_norm.channel_first(batch_norm.input_of(layer, site, actual, y), layer)
        parameters = site_parameters(program, site, layer, {**actual, **program.inputs})
        if x.shape[1] != parameters.scale.size:
            raise Unsupported(f"{layer.id} runs on a reshaped input")
        result = runtime.batch_norm(layer, parameters, x, layout, uses_batch_statistics(site, layer)).output
        batch_norm.channel_first(y, layer).copy_(result)
        changed[site.output] = y
    return batch.drift_of(program.run(batch.judged, changed))
