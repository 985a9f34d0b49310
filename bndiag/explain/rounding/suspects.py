"""Finding the parts that a scan makes suspect, confirming each by a run with its exact output, and summing up."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from bndiag.errors import CannotRun, Unsupported
from bndiag.exact.exact_run import exact_results, exact_run
from bndiag.explain.rounding.scan import FAKE_QUANTIZED, FLIPPED, RoundingScan
from bndiag.graph.model import Layer
from bndiag.graph.steps import Step
from bndiag.judge.exact_batch import ExactBatch
from bndiag.measures.drift import batch_drift
from bndiag.measures.error_sums import worst
from bndiag.numerics.formats import FP32
from bndiag.records import Drift, StepResult, Substitution
from bndiag.rules.evidence import DEPLOYED_MARGIN, shares_are_whole
from bndiag.rules.wording import kind_of_step
from bndiag.runtimes.batch_norm import channel_first
from bndiag.runtimes.program import is_float

_MOST_SUSPECTS = 3
"""Confirming a suspect costs an actual run."""
_LEAST_SHARE, _LEAST_JOINT_SHARE = 0.1, 0.5
"""Correcting a smaller share, of one part or of several together, would not show in the drift."""
_UNUSUAL_FOR_A_LAYER, _UNUSUAL_FOR_A_STEP, _UNUSUAL_ULPS = 16, 128, 32
"""Local errors in unit roundoffs, and in ulps. A sound batch norm has one or two; long sums have more."""
_ALWAYS_UNUSUAL = 0.1
"""This error is unusual in any format. In bf16, the limit in roundoffs would be half the value."""
_AS_GOOD = 2
"""One part is named in place of several if it leaves at most this multiple of their drift."""
_MOST, _CLEAR_LEAD = 0.5, 2
"""Multiplications are named as the cause if they have most of the drift, and this multiple of the layers' share."""
_BATCH_NORMS, _CONVOLUTIONS, _PRODUCTS = "batch norms", "convolutions", "matrix products"
_KIND_NAMES = {
    "batch norm": _BATCH_NORMS,
    "norm": "other norms",
    "convolution": _CONVOLUTIONS,
    "matrix product": _PRODUCTS,
    FAKE_QUANTIZED: "fake quantisers",
    FLIPPED: "flipped indices or levels",
}
_MOST_LEFT = 0.5
"""A suspect is confirmed if it causes at least as much of the drift as all else together."""


def find_suspects(scan: RoundingScan, parts: Mapping[str, StepResult], drift: float) -> list[str]:
    """A suspect has a large share, alone or with others, and errs beyond ordinary rounding. The largest leads."""
    above_rounding, recomputed = drift > scan.rounding_level, scan.checks.recomputed

    def unusual(part: StepResult) -> bool:
        error, roundoff = part.local_error or 0, scan.roundoff(part.name)
        layer_roundoff = FP32.unit_roundoff if scan.precision == "tf32" else roundoff
        if part.name not in recomputed:
            return above_rounding and error >= min(_UNUSUAL_FOR_A_STEP * roundoff, _ALWAYS_UNUSUAL)
        in_one_channel = above_rounding and recomputed[part.name].residuals.error_ulps.max() >= _UNUSUAL_ULPS
        return error >= _UNUSUAL_FOR_A_LAYER * layer_roundoff or in_one_channel

    candidates = [part for part in parts.values() if part.share and unusual(part)]
    found = [part for part in candidates if abs(part.share or 0) >= _LEAST_SHARE]
    if not found and above_rounding and sum(part.share or 0 for part in candidates) >= _LEAST_JOINT_SHARE:
        found = candidates
    return [part.name for part in sorted(found, key=lambda part: -abs(part.share or 0))[:_MOST_SUSPECTS]]


def _substitutions(
    batch: ExactBatch,
    suspects: Sequence[str],
    layers: Sequence[Layer],
    parts: Mapping[str, StepResult],
    too_large: bool,
) -> Iterator[Substitution]:
    confirmed = False
    for group in [[suspect] for suspect in suspects] + ([list(suspects)] if len(suspects) > 1 else []):
        result = with_exact(batch, group)
        confirmed |= result.confirmed
        yield result
    if confirmed or not too_large:
        return
    # A cancelling channel also magnifies the rounding of its input, which is the step before's error.
    fragile = [layer for layer in layers if not layer.missing and layer.cancelling.size]
    ran = [layer for layer in fragile if layer.id in parts and parts[layer.id].share is not None]
    for layer in sorted(ran, key=lambda layer: -layer.cancellation.max())[:_MOST_SUSPECTS]:
        yield with_exact_channels(batch, layer, layer.cancelling.tolist())


def conclude(
    measured: Drift, scan: RoundingScan, layers: Sequence[Layer], parts: Mapping[str, StepResult]
) -> tuple[Drift, list[str]]:
    """Returns the drift with its shares, and the suspects. What cannot be confirmed is listed as skipped."""
    assert scan.worst_batch is not None
    outputs, drift, tolerance = measured.outputs, measured.relative_error, scan.check.criteria.tolerance
    traced = worst(*(output.traced_error for output in outputs))
    suspects, substitutions = find_suspects(scan, parts, traced), list[Substitution]()
    try:
        too_large = math.isfinite(traced) and traced > max(tolerance, scan.rounding_level)
        substitutions += _substitutions(scan.worst_batch, suspects, layers, parts, too_large)
    except (CannotRun, Unsupported) as error:
        scan.check.skip("confirmation by substitution", str(error), "explanation")
    shares: dict[str, float] = defaultdict(float)
    for part in parts.values():
        if part.share is not None:
            shares[_KIND_NAMES.get(scan.kinds[part.name], "other steps")] += part.share
    sentences = [_cause(scan, suspects, substitutions, shares)]
    if not drift <= max(DEPLOYED_MARGIN * traced, scan.rounding_level) and math.isfinite(traced):
        sentences = sentences[: traced > tolerance]  # The shares of a smaller drift do not matter.
        if not any(output.mismatch for output in outputs):
            sentences.append(
                f"Step by step the drift is only {traced:.1e}; the runtime's optimisations cause the rest."
            )
    found = replace(
        measured,
        explained=sum(shares.values()) if shares else None,
        shares=dict(sorted(shares.items(), key=lambda item: -item[1])),
        substitutions=tuple(substitutions),
        first_non_finite=scan.non_finite.part if scan.non_finite else None,
        summary=" ".join(filter(None, sentences)),
    )
    return found, suspects


def _cause(
    scan: RoundingScan, suspects: Sequence[str], substitutions: Sequence[Substitution], shares: Mapping[str, float]
) -> str:
    if scan.non_finite:
        return f"The first NaN or Inf came from {scan.non_finite.part} ({scan.non_finite.op})."
    if confirmed := [substitution for substitution in substitutions if substitution.confirmed]:
        # Single parts come first, so one is named if it will do.
        least = min(substitution.drift_after for substitution in confirmed)
        best = next(tried for tried in confirmed if tried.drift_after <= _AS_GOOD * least)
        what = ("the cancelling channels of " if best.channels else "") + " and ".join(best.layers)
        return f"With {what} computed exactly, the drift falls from {best.drift_before:.1e} to {best.drift_after:.1e}."
    if not shares:
        return ""
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    if not shares_are_whole(total := sum(shares.values())):
        return f"The errors of the single steps add up to {total:.0%} of the drift, so no cause is named."
    largest, smallest = kind_of_step(ranked[0][0]), kind_of_step(ranked[-1][0])
    if ranked[-1][1] < -1:
        return f"Larger errors in {largest} and {smallest} happen to cancel, so no cause is named."
    if suspects:
        return f"{' and '.join(suspects)} stood out, but computing that exactly did not halve the drift."
    multiplying = [kind for kind, _ in ranked if kind in (_CONVOLUTIONS, _PRODUCTS)]
    if sum(shares[kind] for kind in multiplying) > max(_MOST, _CLEAR_LEAD * shares.get(_BATCH_NORMS, 0)):
        rounding = "Rounding to TF32" if scan.precision == "tf32" else "Rounding"
        return f"{rounding} in {kind_of_step(multiplying[0])} causes most of the drift, not batch norm."
    return f"No step rounds worse than usual. The largest share of the drift comes from {largest}."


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
