"""Writing a model in mixed precision, and proving it against the float one."""

import math
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from torch import Tensor

from bndiag.engine import run
from bndiag.errors import BndiagError, CannotRun
from bndiag.explain.quantization.examination import follow
from bndiag.explain.quantization.scan import QuantizationScan
from bndiag.explain.quantization.trials import engine_for
from bndiag.formats import is_model_file, load_model
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.graphs import is_op
from bndiag.formats.onnx.quantized.restoring import with_unsigned_weights
from bndiag.graph.model import Model, batch_norms
from bndiag.job import Inputs, Job, SideSource
from bndiag.numerics.formats import BF16, FORMATS, FP16, FP32
from bndiag.options.settings import DEFAULT_TOLERANCES, INT8, Settings
from bndiag.records import Change, Cost, ModelReport, Repair
from bndiag.repair.file_check import check_file
from bndiag.repair.patching import NothingToRepair, nothing_proved, patched
from bndiag.repair.precision import converting, dequantizing
from bndiag.repair.precision.activations import check_random_inputs_suit
from bndiag.repair.precision.requantizing import CURES
from bndiag.repair.precision.selection import Plan
from bndiag.repair.repairs import centring, flushing, rescaling
from bndiag.repair.request import RANGE_ON_REAL_INPUTS, Copy, Disproved, Proof, Request
from bndiag.repair.unseen import real_inputs
from bndiag.runtimes.program import Target
from bndiag.sides.readers import read_side

_SAME_NODES = 0.9
"""A converter keeps at least this part of the nodes, under their names."""
_SAME_WEIGHTS = 0.01
"""Rounding changes the length of a weight by less than this."""
_REDRAWN_ROUNDING = 1.05
"""Any change draws the rounding errors anew, so a drift may grow by this factor without being worse."""
_HELPS = 0.9
"""A cure is kept if it leaves at most this part of the drift."""
_KEEP_THE_FUNCTION = (centring.KIND, rescaling.KIND, *flushing.KINDS)
_REPAIRED = "the repaired float32 model"
_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 3, 25, 1.0


def dequantized(model: Model, inputs: Inputs, request: Request, settings: Settings, file: Path) -> Copy:
    """Makes the usual repairs, and then puts tensors back in float if the reference is a float model."""
    settings = replace(settings, precision=INT8)
    theirs = None if request.reference is None else read_side(request.reference, "reference", model, settings)
    if theirs is None or not theirs.gives_outputs or theirs.is_quantized(model):
        if request.keep_float is not None or (theirs is None and not batch_norms(model.layers)):
            raise BndiagError(
                f"{model.path} is quantised; to put tensors back in float, pass the float model as --ref "
                "and real samples with --input"
            )
        return patched(model, inputs, request, settings, file)
    scan, compared = follow(model, inputs, theirs, settings)
    before, repaired = compared.outcomes[0].verdict.drift, None
    differs = not (scan.elsewhere or 0) <= DEFAULT_TOLERANCES[model.stored_format.name]
    if batch_norms(model.layers) or set(request.skip) - CURES.keys() or (differs and not scan.quantized.unknown):
        repaired = _repaired(model, inputs, request, replace(settings, ranking="never"), file)
    if repaired and repaired.record.changes:
        base = load_model(repaired.files[-1], settings)
        scan, _ = follow(base, inputs, read_side(request.reference, "reference", base, settings), settings)
    dequantizing.check(scan, request.keep_float)
    scan, cures = _cured(scan, inputs, request, settings, file) if request.keep_float is None else (scan, [])
    plan = dequantizing.plan(scan, before, request.keep_float, bool(cures))
    copy = _proved(replace(plan, changes=[*cures, *plan.changes]), repaired, model, inputs, request, settings, file)
    sources = {"input": model, "copy": load_model(file, settings), "reference": theirs.model}
    costs = {}
    for role, other in sources.items():
        if other and other.framework == "onnx":
            with suppress(CannotRun, KeyError):  # A reference may take other inputs.
                costs[role] = cost_of(other.source, scan.target, scan.samples[0].inputs)
    return replace(copy, record=replace(copy.record, mixed_precision=replace(plan.record, costs=costs)))


def _cured(
    scan: QuantizationScan, inputs: Inputs, request: Request, settings: Settings, file: Path
) -> tuple[QuantizationScan, list[Change]]:
    """While the model fails, makes each cure in int8 that clearly helps. Returns the scan of the result."""
    changes, tolerance = [], scan.tolerance
    for kind, propose in CURES.items():
        trials = scan.trials(scan.reference_samples)
        if not trials.trial(()).outputs.differs(tolerance):
            break
        if kind in request.skip or (cure := propose(scan)) is None:
            continue
        trials.try_unsigned()  # Finer weights can saturate a kernel, which the plan then mends in the same way.
        after = math.inf
        for source in filter(None, (cure.source, with_unsigned_weights(cure.source))):
            with suppress(CannotRun):
                after = min(after, dequantizing.judged_drift(trials.run(source), tolerance))
        if after < _HELPS * dequantizing.judged_drift(trials.trial(()), tolerance) or after <= tolerance:
            path = cure.source.save(Path(tempfile.mkdtemp(dir=file.parent), file.name), all_outside=False)[-1]
            base = load_model(path, settings)
            scan, _ = follow(base, inputs, read_side(request.reference, "reference", base, settings), settings)
            changes.append(cure.change)
    return scan, changes


def _repaired(model: Model, inputs: Inputs, request: Request, settings: Settings, file: Path) -> Copy | None:
    """Writes a copy with the usual repairs into a new folder beside `file`, if there is anything to repair."""
    folder = Path(tempfile.mkdtemp(dir=file.parent))
    try:
        return patched(model, inputs, request, settings, folder / file.name)
    except NothingToRepair:
        return None


def converted(
    model: Model, inputs: Inputs, request: Request, settings: Settings, file: Path, ends: tuple[str, ...] = ()
) -> Copy:
    """Makes the usual repairs and converts. Without a reference, the proof is against the model itself."""
    assert settings.precision is not None
    if model.is_quantized or model.stored_format is not FP32:
        raise BndiagError(f"{model.path}: --convert takes a float32 model; pass the one that this was made from")
    samples = real_inputs(model, inputs, request.reference, settings)
    if samples is None and settings.precision == FP16.name:
        check_random_inputs_suit(model, settings)
    has_repairs = batch_norms(model.layers) or request.reference is not None
    repaired = _repaired(model, inputs, request, settings, file) if has_repairs else None
    base = load_model(repaired.files[-1], settings) if repaired else model
    plan = converting.plan(base, samples, settings, FORMATS[settings.precision], request.keep_float, ends)
    if repaired and repaired.record.changes:
        plan = replace(plan, drift_before=repaired.record.drift_before)
    if request.reference is not None:
        return _proved(plan, repaired, model, inputs, request, settings, file)
    if not repaired or all(change.kind in _KEEP_THE_FUNCTION for change in repaired.record.changes):
        return _proved(plan, repaired, model, inputs, replace(request, reference=Path(model.path)), settings, file)
    named = repaired.files[-1].rename(repaired.files[-1].with_name("repaired-float32.onnx"))
    return _proved(plan, repaired, model, inputs, replace(request, reference=named), settings, file, _REPAIRED)


def float32_original(model: Model, reference: SideSource, settings: Settings) -> Model | None:
    """Returns the reference if the model is its conversion to a narrow format."""
    if model.stored_format not in (FP16, BF16) or not isinstance(reference, str | Path):
        return None
    if Path(reference).suffix.lower() != ".onnx" or not is_model_file(Path(reference)):
        return None
    original = load_model(reference, settings)
    own, theirs = (
        {(node.name, node.op_type) for node in side.source.proto.graph.node if not is_op(node, "Cast", "Constant")}
        for side in (model, original)
    )
    is_alike = len(own & theirs) >= _SAME_NODES * len(own | theirs)
    if not is_alike or original.stored_format is not FP32 or original.is_quantized:
        return None
    lengths = _lengths(original)
    own_lengths = ((shape, length) for shape, group in _lengths(model).items() for length in group)
    found = [np.isclose(length, lengths.get(shape, []), _SAME_WEIGHTS).any() for shape, length in own_lengths]
    return original if sum(found) >= _SAME_NODES * len(found) else None


def _lengths(model: Model) -> dict[tuple[int, ...], list[float]]:
    """Returns the L2 norms of the model's matrices and filters, by their shape."""
    found = defaultdict(list)
    for _, weight in model.weights():
        if weight.ndim > 1:
            found[weight.shape].append(float(np.linalg.norm(weight.astype(np.float32))))
    return found


def repaired_or_converted_again(
    model: Model, original: Model, inputs: Inputs, request: Request, settings: Settings, file: Path
) -> Copy:
    """A narrow model has lost its weights' digits, so nodes in float32 come from the `original`."""
    if request.keep_float is None:
        try:
            copy = patched(model, inputs, request, settings, file)
            if copy.report.coverage and not copy.report.coverage.different:
                return copy
        except NothingToRepair:
            pass
    graph = model.source.proto.graph
    narrow = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
    ends = tuple(end.name for end in (*graph.input, *graph.output) if end.type.tensor_type.elem_type in narrow)
    before = run(Job(model, inputs, settings, request.reference)).report.drift
    settings = replace(settings, precision=model.stored_format.name)
    copy = converted(original, inputs, replace(request, reference=None), settings, file, ends)
    description = f"converted {original.path} again, with the same types of inputs and outputs"
    change = Change(layer="all steps", kind="conversion", channels=(), description=description)
    changes, drift = (change, *copy.record.changes), before.relative_error if before else None
    _check_no_worse(drift, copy.report)
    return replace(copy, record=replace(copy.record, changes=changes, drift_before=drift))


def _check_no_worse(before: float | None, report: ModelReport) -> None:
    """This applies only to a model that is narrow already, since a first conversion is meant to cost some digits."""
    after = report.drift.relative_error if report.drift else math.nan
    if before is not None and math.isfinite(before) and not after <= before * _REDRAWN_ROUNDING:
        raise nothing_proved(f"the drift would go from {before:.1e} to {after:.1e}")


def _proved(
    plan: Plan,
    repaired: Copy | None,
    model: Model,
    inputs: Inputs,
    request: Request,
    settings: Settings,
    file: Path,
    against: str | None = None,
) -> Copy:
    """Writes and checks the planned model. `against` names a reference whose file is only temporary."""
    proof, mixed = Proof(), plan.record
    files = plan.source.save(file, all_outside=bool(model.source.data_files() - {model.source.path}))
    settings = replace(settings, precision=None, tolerance=plan.tolerance, source=None, ranking="on-failure")
    try:
        check_file(model, proof, file, must_load=mixed.precision != BF16.name)
        copy = load_model(file, settings)
        if mixed.precision != INT8:  # It needs that format's kernels, even if most of its weights stay in float32.
            copy = replace(copy, stored_format=FORMATS[mixed.precision])
        report = run(Job(copy, inputs, settings, request.reference)).report
    except (Disproved, BndiagError) as reason:
        raise nothing_proved(str(reason)) from reason
    assert report.coverage is not None
    if report.drift is None or report.coverage.not_compared:
        raise nothing_proved(next(iter(report.coverage.not_compared.values()), "its outputs were not compared"))
    if mixed.precision == INT8:
        _check_no_worse(plan.drift_before, report)
    elif not math.isfinite(report.drift.relative_error):
        raise nothing_proved(f"in {mixed.precision}, its outputs would not be finite; bndiag scan --precision says why")
    if mixed.precision == FP16.name and report.run and report.run.input_source != "given":
        proof.not_proved.append(RANGE_ON_REAL_INPUTS)
    drift = replace(report.drift, against=against or report.drift.against)
    if not report.coverage.different:
        proof.proved.append(f"it is within {plan.tolerance:.2g} of {drift.against}")
    if mixed.precision == BF16.name:
        proof.not_proved.append("that onnxruntime loads it (its CPU provider has few bf16 kernels)")
    if mixed.in_float and (mixed.unseen_drift is None or mixed.unseen_drift > plan.tolerance):
        proof.not_proved.append("that it is within tolerance on other samples (pass more with --input)")
    record = Repair(
        output=str(request.output),
        written=not request.dry_run,
        changes=(*(repaired.record.changes if repaired else ()), *plan.changes),
        source_changes=(),
        keep_in_fp32=() if mixed.precision == INT8 else mixed.in_float,
        drift_before=plan.drift_before,
        drift_after=drift.relative_error,
        function_change=None,
        proved=tuple(proof.proved),
        not_proved=tuple(proof.not_proved),
        mixed_precision=mixed,
    )
    left = [skipped for skipped in repaired.report.skipped if skipped.kind == "repair"] if repaired else []
    comparisons = () if against else report.comparisons
    return Copy(files, replace(report, drift=drift, comparisons=comparisons, skipped=(*report.skipped, *left)), record)


def cost_of(source: OnnxSource, target: Target, inputs: Mapping[str, Tensor]) -> Cost:
    """The latency is the median of some runs as deployed, after one that loads the model. Raises `CannotRun`."""
    engine, outputs, seconds = (
        engine_for(source, target),
        [value.name for value in source.proto.graph.output],
        list[float](),
    )
    engine.run(inputs, outputs, {}, optimize=True)
    while len(seconds) < _FEWEST_RUNS or (len(seconds) < _MOST_RUNS and sum(seconds) < _SECONDS):
        start = time.perf_counter()
        engine.run(inputs, outputs, {}, optimize=True)
        seconds.append(time.perf_counter() - start)
    size = sum(path.stat().st_size for path in {source.path, *source.data_files()})
    return Cost(bytes=size, latency=statistics.median(seconds))
