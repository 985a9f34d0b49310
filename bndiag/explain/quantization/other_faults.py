"""What is wrong with a quantised model besides its quantisation: the search for causes, on the model in float."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from bndiag.errors import describe, wants_traceback
from bndiag.explain.comparison import compare
from bndiag.explain.conclusion import conclude
from bndiag.explain.outcome import Outcome
from bndiag.explain.quantization.quantized_model import QuantizedModel
from bndiag.explain.quantization.scan import QuantizationScan
from bndiag.explain.quantization.trials import TermSums
from bndiag.formats.onnx.file import model_of
from bndiag.formats.onnx.quantized.inventory import Quantized
from bndiag.graph.model import Model
from bndiag.job import Inputs, Job, SideSource
from bndiag.options.settings import DEFAULT_TOLERANCES, no_progress
from bndiag.records import Finding, OutputDrift, Run, Skipped
from bndiag.rules import quantization_error
from bndiag.rules.evidence import Difference, Evidence, Measurements
from bndiag.runtimes.devices import CPU
from bndiag.support.wording import count, some

_UNNAMED = ("unexplained-drift", "rounding-noise")
_OF_WEIGHTS = ("weight-mismatch", "weight-layout")
_QUANTIZE_AGAIN = "check the weights of the float model that was quantised, and quantise the right ones"
_OF_THE_TOLERANCE = 1 / 2
"""A smaller difference without a known cause is not what takes the drift over tolerance."""
_LEAST_FAULT, _ROUNDING_MARGIN = 5e-3, 5
"""A quantiser's own rewrites stay below the first drift.

The second is how much one draw of rounding errors can vary.
"""
_CONFIRMED = 0.7
"""The most of the difference that the causes may leave, where the rounding of some weights is part of it."""
_MANY_LABELS = 0.1
_SAME = 1.01
"""Calibration on another machine gives scales that agree within this factor."""


def other_faults(
    scan: QuantizationScan, measured: Measurements, reference: SideSource, inputs: Inputs
) -> tuple[list[Finding], list[Skipped], Sequence[Difference]]:
    """Also returns the confirmed differences. Nothing is searched if the float twin matches the reference."""
    if measured.drift is None or scan.settings.verdict_only:
        return [], [], []
    quantized, elsewhere, tolerance = scan.quantized, scan.elsewhere or 0.0, measured.allowed_drift
    is_blurred = bool(quantized.unknown or quantized.inventory.lowered.unread)
    # With every tensor in float, the two models should compute the same, whatever int8 allows.
    limit = max(_LEAST_FAULT, _ROUNDING_MARGIN * _unknown_rounding(scan)) if elsewhere > _LEAST_FAULT else _LEAST_FAULT
    if measured.drift.differs(tolerance):
        limit = min(limit, _OF_THE_TOLERANCE * tolerance)
    matters = elsewhere > limit
    departs = any(layer.departure and layer.departure.is_certain for layer in measured.layers)
    has_other_rows = any(original.has_other_rows for original in quantized.originals.values())
    unequal = any(output.mismatch or _has_other_labels(output) for output in measured.drift.outputs)
    float_tolerance = DEFAULT_TOLERANCES[quantized.model.stored_format.name]
    if not (matters or departs or unequal or has_other_rows or (elsewhere > float_tolerance and not is_blurred)):
        return [], [], []
    try:
        outcome, found = _searched(scan, reference, inputs, float_tolerance)
    except Exception as error:
        if wants_traceback(error):
            raise
        return [], [Skipped("the search for other causes", describe(error), "explanation")], []
    if any(finding.rule == "rounding-noise" for finding in found) and not measured.drift.differs(tolerance):
        limit, matters = math.inf, False
    assumed = {tensor.node.name for tensor in quantized.assumed if tensor.node}
    assumed |= {f"{tensor.name}_activated_{op}" for tensor in quantized.assumed for op in ("Relu", "Clip")}
    named = [finding for finding in found if finding.rule not in _UNNAMED]
    named = [finding for finding in named if finding.rule != "activation-mismatch" or assumed.isdisjoint(finding.steps)]
    left = outcome.corrected_drift
    if is_blurred and left is not None and not left < _CONFIRMED * (outcome.exact_drift or elsewhere):
        named = [finding for finding in named if finding.rule == "output-mismatch"]
    if not matters:  # quantisers move gains and biases on purpose
        named = [replace(one, severity="warning") if one.rule == "fold-mismatch" else one for one in named]
    if has_other_rows:
        named = [replace(one, remedy=_QUANTIZE_AGAIN) if one.rule in _OF_WEIGHTS else one for one in named]
    findings = [replace(finding, message=f"apart from quantisation, {finding.message}") for finding in named]
    if named and left is not None:
        elsewhere, matters = left, left > limit
    if matters or (elsewhere > float_tolerance and not is_blurred):
        first = next((finding for finding in found if finding.rule == "unexplained-drift" and finding.layer), None)
        findings.append(_unexplained(scan, measured, elsewhere, None if is_blurred else first, matters))
    confirmed = {(finding.rule, finding.cause) for finding in named if finding.severity == "error"}
    return findings, [], [found for found in outcome.differences if (found.rule, found.cause) in confirmed]


def _has_other_labels(output: OutputDrift) -> bool:
    """Labels that all hang on ties have no drift, whatever is wrong before them."""
    found = output.predictions
    return found is not None and found.kind == "labels" and found.changed > _MANY_LABELS * found.total


@torch.no_grad()
def _unknown_rounding(scan: QuantizationScan) -> float:
    """The drift that rounding can cause in the weights whose float values are not known, by rounding them anew.

    It is infinite where part of the quantisation is not read, or a reference's weights are mostly others, as after
    quantisation-aware training.
    """
    quantized, random = scan.quantized, torch.Generator().manual_seed(0)
    is_retrained = quantized.others and len(quantized.unknown) > len(quantized.originals)
    if scan.twin is None or quantized.inventory.lowered.unread or is_retrained:
        return math.inf

    def rounded_anew(tensor: Quantized, value: str, x: Tensor) -> Tensor:
        if tensor not in quantized.unknown:
            return x
        return x + quantized.stored[tensor].grid.step(x) * (torch.rand(x.shape, generator=random).to(x) - 0.5)

    sums = TermSums()
    for sample in scan.samples if quantized.unknown else ():
        sums.merge(sample.error_sums({"rounded": scan.twin.run(sample.inputs, rounded_anew)}, scan.judged))
    return sums.worst_drift()


def _searched(
    scan: QuantizationScan, reference: SideSource, inputs: Inputs, tolerance: float
) -> tuple[Outcome, list[Finding]]:
    quantized = scan.quantized
    model = replace(model_of(quantized.in_float(set(quantized.known))), inputs=quantized.model.inputs)
    settings = replace(
        scan.settings, precision=None, tolerance=None, progress=no_progress
    )  # It has no verdict to tell.
    compared = compare(model, Job(model, inputs, settings, reference))
    model, outcomes = compared.model, compared.outcomes
    run = Run(precision=model.stored_format.name, tolerance=tolerance)
    evidence = Evidence("onnx", None, Measurements(model.layers, run, origin=model.origin))
    rules = {difference.rule for difference in outcomes[0].differences}
    findings = conclude(model.path, evidence, outcomes, None).findings
    return outcomes[0], [finding for finding in findings if finding.rule in rules and finding.severity != "note"]


def _unexplained(
    scan: QuantizationScan, measured: Measurements, drift: float, first: Finding | None, matters: bool
) -> Finding:
    assert measured.drift is not None
    quantized = scan.quantized
    what = "activation" if quantized.unknown and not quantized.originals else "tensor"
    unread = some((node.name for node in quantized.inventory.lowered.unread), 2)
    but = f" but those within {unread}" if quantized.inventory.lowered.unread else ""
    message = f"with every {what} in float{but}, a drift of {drift:.1e} from {measured.drift.against} is left"
    remedy = "check that the reference is the model that was quantised"
    if quantized.unknown and drift > _ROUNDING_MARGIN * _unknown_rounding(scan):
        message += f", far more than the rounding of its {count(len(quantized.unknown), 'weight')} can cause"
    elif quantized.unknown:
        message += f"; it may be the rounding of the {count(len(quantized.unknown), 'weight')} without float values"
        remedy = "pass the very model that was quantised as --ref, so that the weights are ranked too"
    elif but:
        message += "; it may be their rounding"
        remedy = f"quantise again without {unread}, and compare that"
    elif first:
        message, remedy = f"{message}; {first.message}", first.remedy
    return Finding(
        rule="unexplained-drift",
        severity="error" if matters else "note",
        layer=first.layer if first else None,
        message=message,
        remedy=remedy,
        cause="unexplained",
    )


def _ranges(model: Model) -> dict[str, float]:
    """The width of each static activation's range, by the step that computes it."""
    quantized = QuantizedModel(model, ())
    static = (tensor for tensor in quantized.tensors if not (tensor.is_constant or tensor.is_dynamic))
    ends = {quantized.step(tensor): quantized.grids(tensor, CPU)[0].covered for tensor in static}
    return {step: high - low for step, (low, high) in ends.items() if high > low}


def other_scales(model: Model, reference: Model) -> Iterator[Finding]:
    own, theirs = _ranges(model), _ranges(reference)
    ratios = {step: own[step] / theirs[step] for step in own if step in theirs}
    gaps = {step: max(ratio, 1 / ratio) for step, ratio in ratios.items() if max(ratio, 1 / ratio) > _SAME}
    if steps := sorted(gaps, key=lambda step: -gaps[step]):
        yield Finding(
            rule=quantization_error.NAME,
            severity="warning",
            layer=steps[0],
            message=f"the range of {count(len(steps), 'activation')} is not as in {reference.path}; "
            f"this one is {ratios[steps[0]]:.3g} times as wide",
            remedy="compare each with the float model, to see which calibration is better",
            cause="other-scales",
            steps=tuple(steps),
        )
