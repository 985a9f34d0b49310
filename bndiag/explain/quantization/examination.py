"""Scanning a quantised model, and comparing it with a float one."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch

from bndiag.cases.batches import batches, in_small_batches, start_in_small_batches
from bndiag.errors import BndiagError
from bndiag.explain import comparison
from bndiag.explain.conclusion import beside, conclude
from bndiag.explain.examination import Examination
from bndiag.explain.loader_notes import with_loader_notes
from bndiag.explain.outcome import without_quantization
from bndiag.explain.quantization.diagnosis import diagnosed
from bndiag.explain.quantization.other_faults import other_faults, other_scales
from bndiag.explain.quantization.quantized_model import QuantizedModel
from bndiag.explain.quantization.scan import QuantizationScan
from bndiag.explain.rounding.measure import measure
from bndiag.formats import load_model
from bndiag.formats.onnx.graphs import all_nodes, attributes
from bndiag.formats.onnx.quantized.inventory import PRODUCTS
from bndiag.graph.model import Model, inner_steps
from bndiag.job import Inputs, Job, SideSource
from bndiag.measures.drift import wanted_outputs
from bndiag.options.settings import INT8, Settings
from bndiag.records import SEVERITIES, Finding, ModelReport, Run
from bndiag.rules import apply_rules, quantization_error, report_differences
from bndiag.rules.evidence import Evidence, Measurements
from bndiag.rules.ranking import model_report
from bndiag.sides.readers import read_side
from bndiag.sides.side import Side

_AT_ANY_TOLERANCE = ("labels", "shape", "order", "count")
"""The causes of `output-mismatch` that rest on no fit, which a large error of quantisation could mislead."""
_FOR_LABELS = "quantisation changes a label wherever two scores are close; judge the scores before it with --outputs"
_IN_FLOAT32 = 1
"""The highest `accuracy_level` at which MatMulNBits leaves its input as it is."""
_MAKE_NAN = ("precision-overflow", "non-finite-output")


@torch.inference_mode(False)
def measure_int8(model: Model, inputs: Inputs, settings: Settings) -> Measurements:
    """The model is judged against itself with its activations in float.

    If none is quantised, or the outputs hold NaN, the scan of a float model says more.
    """
    quantized = QuantizedModel(model, ())
    if all(tensor.is_constant for tensor in quantized.tensors):
        return _as_float(quantized, inputs, settings)
    try:
        scan = _scanned(quantized, inputs, settings)
    except BndiagError:
        if inputs is not None or settings.shapes:
            raise
        return _as_int8(measure(model, None, settings), settings)  # This says why, and checks the layers alone.
    measured = scan.measurements()
    if measured.drift and math.isnan(measured.drift.relative_error):
        return _as_float(quantized, inputs, settings)
    return diagnosed(scan, measured)


def _as_float(quantized: QuantizedModel, inputs: Inputs, settings: Settings) -> Measurements:
    """It is int8 if a kernel rounds its activations, as the file asks or as onnxruntime chooses when deployed."""
    model, as_int8 = quantized.model, replace(settings, tolerance=settings.tolerance_for(INT8))
    blocked = (node for node in all_nodes(model.source.proto.graph) if node.op_type == "MatMulNBits")
    measured = None
    if all(attributes(node).get("accuracy_level", 0) <= _IN_FLOAT32 for node in blocked):
        measured = measure(model, inputs, settings)
    outputs = measured.drift.outputs if measured and measured.drift else ()
    if measured is None or (
        measured.coverage.different and all(output.traced_error <= measured.run.tolerance for output in outputs)
    ):
        measured = _as_int8(measure(model, inputs, as_int8, "errors"), settings)
    return replace(measured, skipped=[*quantized.skipped(), *measured.skipped])


@torch.inference_mode(False)
def _scanned(quantized: QuantizedModel, inputs: Inputs, settings: Settings) -> QuantizationScan:
    scan = QuantizationScan(quantized, settings)
    scan.begin(start_in_small_batches(quantized.model, inputs, settings))
    for batch in batches(scan.started, settings.progress):
        if batch.first == 0:
            scan.metrics(batch, wanted_outputs(batch.program, settings.outputs))
        scan.add(batch, {})
    return scan


def _as_int8(measured: Measurements, settings: Settings) -> Measurements:
    return replace(measured, run=replace(measured.run, precision=INT8, tolerance=settings.tolerance_for(INT8)))


def compare(model: Model, job: Job) -> Examination:
    """The `differences` of the result are those that quantisation does not cause."""
    settings = job.settings
    theirs = None if job.reference is None else read_side(job.reference, "reference", model, settings)
    if theirs and job.actual is None and theirs.gives_outputs and not theirs.is_quantized(model):
        return _report_on(*follow(model, job.inputs, theirs, settings), job.reference)
    # Both sides round to levels, or one is not run. Quantisation is then no cause, and only blurs the others.
    compared = comparison.compare(model, replace(job, reference=theirs))
    model, inputs = compared.model, compared.inputs
    outcomes = [without_quantization(outcome, model.path) for outcome in compared.outcomes]
    main = outcomes[0]
    own = Measurements(main.verdict.layers or model.layers, main.verdict.run or Run(precision=INT8, tolerance=0))
    if theirs and theirs.gives_outputs and job.actual is None:
        own = replace(_scanned(QuantizedModel(model, ()), inputs, settings).measurements(), drift=None, skipped=())
    evidence = Evidence("onnx", None, with_loader_notes(model, _as_int8(own, settings)))
    report = conclude(model.path, evidence, outcomes, settings.layer)
    scales = other_scales(model, theirs.model) if theirs and theirs.model and theirs.model.is_quantized else ()
    report = replace(report, findings=_by_severity([*report.findings, *scales]))
    return Examination(report, model, main.differences, inputs, main.correspondence, inner_steps(model.layers, {}))


def _by_severity(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity)))


@torch.inference_mode(False)
def follow(
    model: Model, inputs: Inputs, reference: Side, settings: Settings
) -> tuple[QuantizationScan, comparison.Compared]:
    """Compares the model with a float reference, while a scan keeps what the ranking of its tensors needs."""
    others = [reference.model] if reference.model else []
    if not others and settings.source:
        others = [load_model(settings.source, settings)]
    scan = QuantizationScan(QuantizedModel(model, others), settings)
    own = settings if reference.is_saved else in_small_batches(model, inputs, settings)
    compared = comparison.compare(model, Job(model, inputs, own, reference), scan)
    scan.quantized.model = compared.model
    return scan, compared


@torch.inference_mode(False)
def _report_on(scan: QuantizationScan, compared: comparison.Compared, reference: SideSource) -> Examination:
    """`reference` is as the user gave it."""
    model, outcome, own = compared.model, compared.outcomes[0], scan.measurements()
    measured = replace(
        own,
        run=replace(
            own.run,
            assumptions=tuple(dict.fromkeys((*own.run.assumptions, *outcome.assumptions))),
            cases=outcome.verdict.run.cases if outcome.verdict.run else (),
        ),
        drift=outcome.verdict.drift,
        compared=outcome.verdict.compared,
        not_compared=outcome.verdict.not_compared,
        skipped=[*own.skipped, *(skipped for skipped in outcome.skipped if skipped.kind != "unmatched")],
    )
    measured = with_loader_notes(model, diagnosed(scan, measured))
    causes, skipped, differences = other_faults(scan, measured, reference, compared.inputs)
    if measured.drift and math.isnan(measured.drift.relative_error):
        in_float = Evidence("onnx", None, measure(model, compared.inputs, scan.settings))
        causes += [rule for rule in apply_rules(in_float) if rule.rule in _MAKE_NAN and rule.severity == "error"]
    if not any(finding.rule == "output-mismatch" for finding in causes):
        certain = (difference for difference in outcome.differences if difference.cause in _AT_ANY_TOLERANCE)
        found = report_differences(certain, Evidence("onnx", None, measured))
        causes += [replace(finding, remedy=_FOR_LABELS) if finding.cause == "labels" else finding for finding in found]
    report = _report(model, replace(measured, skipped=[*measured.skipped, *skipped]), causes, scan.settings)
    findings = [beside(finding, (), [outcome], measured.layers) for finding in report.findings]
    if differences and own.drift and not own.drift.differs(own.run.tolerance):  # Its quantisation alone would pass.
        findings = [replace(one, severity="note") if one.rule == quantization_error.NAME else one for one in findings]
    paired = replace(outcome.comparison, coverage=_coverage(scan.quantized, report))
    report = replace(report, findings=_by_severity(findings), comparisons=(paired,))
    return Examination(
        report, model, differences, compared.inputs, outcome.correspondence, inner_steps(model.layers, {})
    )


def _coverage(quantized: QuantizedModel, report: ModelReport) -> dict[str, tuple[int, int]]:
    """A product is checked alone if each quantised tensor that it reads has a share."""
    inventory, unranked = quantized.inventory, {result.name for result in report.tensors if result.share is None}
    products = [node for node in inventory.graph.node if node.op_type in PRODUCTS]
    tensors = ([inventory.by_value.get(name) for name in node.input] for node in products)
    ranked = sum(all(quantized.name(tensor) not in unranked for tensor in own if tensor) for own in tensors)
    is_ranked = products and len(unranked) < len(report.tensors)
    return {"products": (ranked, len(products) + len(inventory.lowered.unread))} if is_ranked else {}


def _report(model: Model, measured: Measurements, causes: list[Finding], settings: Settings) -> ModelReport:
    """The larger part of the drift is explained first."""
    stated = {(finding.rule, finding.cause) for finding in causes}
    findings = apply_rules(Evidence("onnx", None, measured, earlier=causes))
    findings = [finding for finding in findings if (finding.rule, finding.cause) not in stated]
    own = [finding for finding in findings if finding.rule == quantization_error.NAME and finding.severity == "error"]
    leads = not measured.drift or (measured.drift.explained or 0) > 1 / 2
    first = _by_severity([*own, *causes] if leads else [*causes, *own])
    return model_report(model.path, measured, [other for other in findings if other not in own], settings.layer, first)
