"""What is wrong with a quantised model besides its quantisation: the search for causes, on the model in float."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bndiag.errors import describe, wants_traceback
from bndiag.explain.comparison import compare
from bndiag.explain.conclusion import conclude
from bndiag.explain.outcome import Outcome
from bndiag.explain.quantization.quantized_model import QuantizedModel
from bndiag.explain.quantization.scan import QuantizationScan
from bndiag.formats.onnx.file import model_of
from bndiag.graph.model import Model
from bndiag.job import Inputs, Job, SideSource
from bndiag.options.settings import DEFAULT_TOLERANCES
from bndiag.records import Finding, Run, Skipped
from bndiag.rules import quantization_error
from bndiag.rules.evidence import Difference, Evidence, Measurements
from bndiag.runtimes.devices import CPU
from bndiag.support.wording import count, some

_UNNAMED = ("unexplained-drift", "rounding-noise")
_OF_THE_TOLERANCE = 1 / 2
"""A smaller difference without a known cause is not what takes the drift over tolerance."""
_CONFIRMED = 0.7
"""The most of the difference that the causes may leave, where the rounding of some weights is part of it."""
_SAME = 1.01
"""Calibration on another machine gives scales that agree within this factor."""


def other_faults(
    scan: QuantizationScan, measured: Measurements, reference: SideSource, inputs: Inputs
) -> tuple[list[Finding], list[Skipped], Sequence[Difference]]:
    """Also returns the confirmed differences. Nothing is searched if the float twin matches the reference."""
    if measured.drift is None or scan.settings.verdict_only:
        return [], [], []
    quantized, elsewhere, tolerance = scan.quantized, scan.elsewhere or 0.0, measured.run.tolerance
    is_blurred = bool(quantized.unknown or quantized.inventory.lowered.unread)
    is_over = measured.drift.differs(tolerance)
    matters = is_over and elsewhere > _OF_THE_TOLERANCE * tolerance
    departs = any(layer.departure and layer.departure.is_certain for layer in measured.layers)
    unequal = any(output.mismatch for output in measured.drift.outputs)
    float_tolerance = DEFAULT_TOLERANCES[quantized.model.stored_format.name]
    if not (matters or departs or unequal or (elsewhere > float_tolerance and not is_blurred)):
        return [], [], []
    try:
        outcome, found = _searched(scan, reference, inputs, float_tolerance)
    except Exception as error:
        if wants_traceback(error):
            raise
        return [], [Skipped("the search for other causes", describe(error), "explanation")], []
    assumed = {tensor.node.name for tensor in quantized.assumed if tensor.node}
    assumed |= {f"{tensor.name}_activated_{op}" for tensor in quantized.assumed for op in ("Relu", "Clip")}
    named = [finding for finding in found if finding.rule not in _UNNAMED]
    named = [finding for finding in named if finding.rule != "activation-mismatch" or assumed.isdisjoint(finding.steps)]
    left = outcome.corrected_drift
    if is_blurred and left is not None and not left < _CONFIRMED * (outcome.exact_drift or elsewhere):
        named = [finding for finding in named if finding.rule == "output-mismatch"]
    if not matters:  # quantisers move gains and biases on purpose
        named = [replace(one, severity="warning") if one.rule == "fold-mismatch" else one for one in named]
    findings = [replace(finding, message=f"apart from quantisation, {finding.message}") for finding in named]
    if named and left is not None:
        elsewhere, matters = left, is_over and left > _OF_THE_TOLERANCE * tolerance
    if matters or (elsewhere > float_tolerance and not is_blurred):
        first = next((finding for finding in found if finding.rule == "unexplained-drift" and finding.layer), None)
        findings.append(_unexplained(scan, measured, elsewhere, None if is_blurred else first, matters))
    confirmed = {(finding.rule, finding.cause) for finding in named if finding.severity == "error"}
    return findings, [], [found for found in outcome.differences if (found.rule, found.cause) in confirmed]


def _searched(
    scan: QuantizationScan, reference: SideSource, inputs: Inputs, tolerance: float
) -> tuple[Outcome, list[Finding]]:
    quantized = scan.quantized
    model = replace(model_of(quantized.in_float(set(quantized.known))), inputs=quantized.model.inputs)
    settings = replace(scan.settings, precision=None, tolerance=None)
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
    if quantized.unknown:
        message += f"; it may be the rounding of the {count(len(quantized.unknown), 'weight')} without float values"
        remedy = "pass the very model that was quantised as --ref, so that the weights are ranked too"
    elif but:
        message += "; it may be their rounding"
        remedy = f"quantise again without {unread}, and compare that"
    elif first:
        message, remedy = f"{message}; {first.message}", first.remedy
    return Finding(
        rule="unexplained-drift",
        severity="error" if matters else "warning",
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
