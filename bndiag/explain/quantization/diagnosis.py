"""Ranking the tensors of a scanned quantised model, and finding the culprits among them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from bndiag.errors import Unsupported, describe, wants_traceback
from bndiag.explain.quantization import culprits
from bndiag.explain.quantization.scan import QuantizationScan
from bndiag.explain.quantization.shares import KERNEL, Blame, TensorShares
from bndiag.explain.quantization.trials import Sample, engine_for
from bndiag.graph.quantized import Quantization
from bndiag.records import Skipped, StepResult, TensorResult
from bndiag.rules.evidence import Measurements
from bndiag.runtimes.program import Value

_SUSPECT_KERNELS = 1.25
"""A deployed run that drifts this many times more than the traced one does more than round otherwise."""
_KERNELS_SHARE = 0.1


def diagnosed(scan: QuantizationScan, measured: Measurements) -> Measurements:
    """Adds the shares and their causes. Whatever goes wrong here leaves the verdict as it is."""
    shares, found = None, Quantization(tensors=(), elsewhere=scan.elsewhere)
    ranking = "never" if scan.settings.verdict_only else scan.settings.ranking
    is_wanted = ranking == "always" or (ranking == "on-failure" and measured.coverage.different)
    try:
        if scan.twin and measured.drift and is_wanted:
            blame = Blame(scan.twin, scan.judged, scan.samples)
            shares = _shares_as_run(scan, blame)
            found = _with_causes(found, scan, blame, shares, measured)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if wants_traceback(error) and not isinstance(error, Unsupported):
            raise
        reason = str(error) if isinstance(error, Unsupported) else describe(error)
        skipped = Skipped("the causes", reason, "explanation") if shares else Skipped("the shares", reason, "shares")
        measured = replace(measured, skipped=[*measured.skipped, skipped])
    tensors = list(culprits.results(scan, shares).values())
    measured = replace(measured, quantization=replace(found, tensors=tensors), parts=_parts(scan, tensors, measured))
    if not (shares and shares.total and measured.drift):
        return measured
    by_kind = _summed(("activations" if result.kind == "activation" else "weights", result) for result in tensors)
    drift = replace(measured.drift, explained=sum(by_kind.values()), shares=by_kind)
    return replace(measured, drift=drift)


def _shares_as_run(scan: QuantizationScan, blame: Blame) -> TensorShares:
    quantized, engine = scan.quantized, engine_for(scan.quantized.model.source, scan.target)
    made = {name for node in quantized.model.source.proto.graph.node for name in node.output}
    quantizers = (tensor.quantizer for tensor in quantized.tensors if tensor.quantizer and not tensor.is_constant)
    levels = [name for node in quantizers for name in node.output if name in made]

    def seen(sample: Sample) -> Mapping[str, Value]:
        return engine.run(sample.inputs, [*levels, *scan.judged], {}, optimize=False)

    return blame.as_run(seen, scan.sums, scan.settings.progress)


def _with_causes(
    found: Quantization, scan: QuantizationScan, blame: Blame, shares: TensorShares, measured: Measurements
) -> Quantization:
    assert measured.drift is not None
    trials = scan.trials(scan.samples)
    tolerance, elsewhere = measured.allowed_drift, found.elsewhere or 0.0
    results = culprits.results(scan, shares)
    traced = max(output.traced_error for output in measured.drift.outputs)
    by_kernels = sum(shares.of(tensor, KERNEL) for tensor in scan.quantized.tensors)
    if measured.drift.relative_error > _SUSPECT_KERNELS * traced or by_kernels > _KERNELS_SHARE:
        found = replace(found, unsigned=trials.try_unsigned())
        shares = blame.simulated(()) if found.unsigned and by_kernels > _KERNELS_SHARE else shares
    # Beside a difference that is over tolerance itself, quantisation is judged as if that had been put right.
    goal = tolerance if elsewhere > tolerance else math.sqrt(tolerance**2 - elsewhere**2)
    if not measured.drift.relative_error > tolerance or scan.own_drift <= goal:
        return found
    scan.settings.progress("confirming", 0, 1)
    groups = {}
    for cause, suspects in (("mask", culprits.masks(scan)), ("invalid-scale", culprits.with_invalid_scales(scan))):
        if group := culprits.together(trials, suspects, goal):
            trials.settled = [*trials.settled, *group[0]]
            groups[cause] = [results[tensor] for tensor in group[0]], group[1]
    if groups:
        shares = blame.simulated(trials.with_copies(trials.settled))
    guilty, latest = culprits.confirmed(trials, blame, shares, goal)
    facts, rest = culprits.Facts(scan, list(guilty)), culprits.spread(trials, latest, guilty, goal)
    return replace(
        found,
        groups=groups,
        culprits=[facts.culprit(tensor, results[tensor], *evidence) for tensor, evidence in guilty.items()],
        spread=([results[tensor] for tensor in rest[0]], rest[1]) if rest else None,
    )


def _summed(tensors: Iterable[tuple[str, TensorResult]]) -> dict[str, float]:
    """Adds up the shares by key, and puts the largest first."""
    sums: dict[str, float] = defaultdict(float)
    for key, result in tensors:
        if result.share is not None:
            sums[key] += result.share
    return dict(sorted(sums.items(), key=lambda pair: -pair[1]))


def _parts(scan: QuantizationScan, tensors: list[TensorResult], measured: Measurements) -> dict[str, StepResult]:
    """A step's share is that of its tensors, and a folded layer's is that of its steps."""
    quantized = scan.quantized
    layers = {step: layer.id for layer in measured.layers if layer.fold for step in layer.fold.steps}
    places = {node.name: place for place, node in enumerate(quantized.inventory.graph.node)}
    in_order = sorted(quantized.tensors, key=lambda tensor: places[tensor.node.name] if tensor.node else -1)
    ops = {quantized.step(tensor): tensor.node.op_type if tensor.node else "input" for tensor in in_order}
    shares = _summed((layers.get(result.step, result.step), result) for result in tensors)
    return {
        name: StepResult(name=name, op=op, local_error=None, accumulated_error=None, share=shares.get(name))
        for name, op in ((layers.get(step, step), op) for step, op in ops.items())
    }
