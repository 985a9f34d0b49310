"""Running a model on all its batches, and measuring it."""

import gc
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

import mpmath
import torch

from bndiag.cases.batches import batches
from bndiag.cases.candidates import candidate_feeds
from bndiag.cases.feed import Feed
from bndiag.cases.footprint import is_worth_spilling
from bndiag.cases.starting import Started, failure_to_run, start
from bndiag.errors import BndiagError, CannotLoad, CannotRun, Unsupported
from bndiag.exact.spilling import spill, spilling
from bndiag.explain.rounding.error_paths import downstream_paths
from bndiag.explain.rounding.layer_checks import LayerChecks
from bndiag.explain.rounding.moments import add_moments, renormalized_moments
from bndiag.explain.rounding.reruns import with_reruns
from bndiag.explain.rounding.scan import FAKE_QUANTIZED, RoundingScan
from bndiag.explain.rounding.suspects import conclude
from bndiag.graph.model import Layer, Model
from bndiag.judge.verdict import tolerance_of
from bndiag.options.settings import Settings
from bndiag.records import Run, Skipped
from bndiag.rules.evidence import ALL_OUTPUTS, Measurements, Moments
from bndiag.runtimes.devices import batch_elements, device_name
from bndiag.runtimes.onnxruntime.providers import CUDA
from bndiag.runtimes.program import Target
from bndiag.runtimes.runtime import LAYOUTS, runtime_for
from bndiag.runtimes.targets import candidate_targets, close_runner
from bndiag.support.memory import release_memory
from bndiag.support.wording import some

_SHRINK = 4
"""Each attempt that runs out of memory costs a start, so batches shrink fast."""


def measure(model: Model, inputs: object, settings: Settings, blames_rounding: bool = True) -> Measurements:
    """Unless it `blames_rounding`, a drift of mere rounding is not split into shares."""
    try:
        with torch.inference_mode(False):
            return _measure(model, inputs, settings, blames_rounding)
    except torch.OutOfMemoryError:
        raise BndiagError(
            f"{model.path}: the GPU ran out of memory; pass a smaller --batch-size or --shape, or --device cpu"
        ) from None


def _in_batches_that_fit(
    model: Model, targets: Sequence[Target], feeds: Sequence[Feed], settings: Settings, blames_rounding: bool
) -> Measurements:
    """Out of GPU memory, it starts again with smaller batches, unless the user has chosen their size."""
    feed, elements, notes = feeds[0], batch_elements(targets[0].exact_device), tuple[str, ...]()
    while True:
        try:
            with ExitStack() as stack:
                started = start(model, targets, feeds, settings.seed, elements)
                return _follow(started, settings, notes, stack, blames_rounding)
        except torch.OutOfMemoryError:
            samples = min(feed.samples, elements // feed.sample_elements)
            if settings.batch_size or feed.sample_elements == 1 or samples <= 1:
                raise
        samples = max(1, samples // _SHRINK)
        elements, notes = samples * feed.sample_elements, (f"the GPU ran out of memory, so batches hold {samples}",)
        close_runner(model)
        gc.collect()
        torch.cuda.empty_cache()


def _measure(model: Model, inputs: object, settings: Settings, blames_rounding: bool) -> Measurements:
    targets = candidate_targets(model, settings)
    if model.source is None:
        unused = Skipped("the given inputs", "the model cannot be run from this file", "not-run")
        return _drawn_only(model, targets, settings, [unused] if inputs is not None else [])
    if inputs is None and (unset := [layer.id for layer in model.layers if _takes_statistics(layer)]):
        reason = f"the parameters of {some(unset, 2)} come from the model's inputs; pass those with --input"
    else:
        try:
            return _in_batches_that_fit(
                model, targets, candidate_feeds(model, inputs, settings), settings, blames_rounding
            )
        except CannotRun as error:
            if inputs is not None or settings.shapes:
                raise failure_to_run(model, error, settings, inputs) from error
            reason = f"the model does not run on random inputs; pass --input or --shape ({error})"
            reason = f"the model does not load ({error})" if isinstance(error, CannotLoad) else reason
    measured = _drawn_only(model, targets, settings, [Skipped("drift and shares", reason, "not-run")])
    return replace(measured, not_compared={ALL_OUTPUTS: reason})


def _takes_statistics(layer: Layer) -> bool:
    """A random variance would be negative half the time."""
    return "variance" in layer.missing and layer.mode == "inference"


def _drawn_only(model: Model, targets: Sequence[Target], settings: Settings, skipped: list[Skipped]) -> Measurements:
    """For a model that cannot run: each layer alone, on the first target that has a kernel for it."""
    failures: list[Skipped] = []
    for target in targets:
        checks = LayerChecks(target, settings)
        checks.add_drawn([layer for layer in model.layers if not layer.fold])
        if checks.recomputed:
            notes = [f"{targets[0].backend} on {targets[0].device} failed: {each.reason}" for each in failures[:1]]
            run = describe_run(target, checks, settings, (*notes, *target.assumptions))
            run = replace(run, input_source="statistics", inputs="drawn from each layer's stored statistics")
            return Measurements(model.layers, run, checks.recomputed, skipped=skipped + checks.skipped)
        failures = failures or checks.skipped
    if settings.device.startswith("cuda") and failures:
        raise BndiagError(f"{model.path} cannot run on --device {settings.device}: {failures[0].reason}")
    precision = targets[0].precision
    run = Run(precision=precision, tolerance=settings.tolerance_for(precision))
    return Measurements(model.layers, run, skipped=skipped + failures)


def _follow(
    started: Started, settings: Settings, notes: tuple[str, ...], stack: ExitStack, blames_rounding: bool
) -> Measurements:
    target, feed = started.runner.target, started.feed
    checks, scan = LayerChecks(target, settings), RoundingScan(target.precision, settings, blames_rounding)
    in_runtime: dict[str, str] = {}
    layers: dict[str, Layer] = {}
    seen: dict[str, Moments] = {}
    renormalized: dict[str, Moments] = {}
    guessed, explains = set[str](), not settings.verdict_only
    for batch in batches(started):
        program, actual, samples = batch.program, batch.actual, batch.samples
        settings.progress("samples", batch.first, batch.total)
        if not batch.first and is_worth_spilling(program, actual):
            stack.enter_context(spilling())
        spill(actual.values())
        if samples == batch.total:  # Otherwise the peak of memory has been reached already.
            started.runner.rest()
            release_memory()
        layers |= {layer.id: layer for layer in program.layers if layer.id not in checks.recomputed}
        if explains:
            checks.add_run(program, actual)
        if explains and feed.source == "given":
            add_moments(seen, program, actual, samples)
        if program.opaque:
            scan.skip("drift and shares", f"the module cannot be followed: {program.opaque}", "exact-run")
        else:
            guessed |= {layer.id for layer in program.layers if layer.is_guessed}
            trace = scan.add(program, actual)
            if explains and feed.source == "given" and not batch.first:
                try:
                    renormalized = renormalized_moments(trace, samples)
                except Unsupported as error:
                    scan.skip("the run with batch statistics", str(error), "statistics")
            del trace
        scan.skipped |= dict.fromkeys(program.skipped)
        in_runtime |= {step.name: step.op for step in program.steps if step.name in program.in_runtime}
        del batch, program, actual  # Only one batch is in memory at a time.
    settings.progress("samples", feed.samples, feed.samples)

    layers = {name: layer for name, layer in layers.items() if name in checks.recomputed or name not in guessed}
    parts = scan.parts(checks.recomputed)
    tolerance = tolerance_of(scan.expected, target, settings)
    drift, suspects = conclude(scan, list(layers.values()), parts, checks.recomputed, tolerance)
    if drift and explains:
        drift = with_reruns(drift, scan, target, list(layers.values()), checks.recomputed, settings.progress)
    not_compared = scan.not_compared
    if drift is None and not not_compared:
        not_compared = {ALL_OUTPUTS: next(skipped.reason for skipped in scan.skipped if skipped.kind == "exact-run")}
    assumptions = (*started.assumptions, *notes, *scan.expected.assumptions, *scan.assumptions)
    if in_runtime:
        operators = some(dict.fromkeys(in_runtime.values()))
        assumptions += (f"the runtime's own result is taken as exact for {operators}, which bndiag cannot recompute",)
    paths: Mapping[str, Sequence[str]] = {}
    if worst := scan.worst_batch:
        paths = downstream_paths(worst.steps, worst.program.sites, worst.exact, scan.part_of)
    skipped = list(scan.skipped)
    if idle := [
        layer for layer in layers.values() if layer.id not in checks.recomputed and not layer.fold and explains
    ]:
        checks.add_drawn(idle)
        reason = "no step of the run is this layer alone, so its inputs were drawn from its statistics"
        skipped.append(
            Skipped(f"the real inputs and share of {some((layer.id for layer in idle), 2)}", reason, "shares")
        )
    run = describe_run(target, checks, settings, assumptions)
    run = replace(run, precision=scan.expected.name, tolerance=tolerance, placement=dict(started.runner.placement))
    return Measurements(
        layers=list(layers.values()),
        run=replace(run, input_source=feed.source, inputs=feed.description, samples=feed.samples),
        recomputed=checks.recomputed,
        parts=parts,
        paths=paths,
        drift=drift,
        suspects=suspects,
        non_finite=scan.non_finite,
        overflowed=scan.overflowed,
        part_of=scan.part_of,
        fake_quantized=[part for part, kind in scan.kinds.items() if kind == FAKE_QUANTIZED],
        peaks=scan.peaks,
        seen=seen,
        seen_renormalized=renormalized,
        skipped=skipped + checks.skipped,
        compared="outputs",
        not_compared=not_compared,
    )


def describe_run(target: Target, checks: LayerChecks, settings: Settings, assumptions: tuple[str, ...]) -> Run:
    versions = {"torch": str(torch.__version__), "mpmath": mpmath.__version__}
    runtime, provider = runtime_for(target), target.provider
    versions[target.backend] = runtime.version()
    if target.device.type == "cuda":
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
        if target.precision == "fp32" and (provider is None or provider.name == CUDA):
            assumptions += ("TF32 is off, unlike the runtime's default; see its effect with --precision tf32",)
    return Run(
        backend=target.backend,
        device=runtime.place(),
        device_name=device_name(target.device),
        exact_device=str(target.exact_device),
        precision=target.precision,
        simulated=target.simulated,
        tolerance=settings.tolerance_for(target.precision),
        elements=sum(result.elements for result in checks.recomputed.values()),
        mpmath_checked=sum(each.mpmath_checked for each in checks.recomputed.values()),
        versions=versions,
        assumptions=assumptions,
        layout=LAYOUTS[1 if target.channels_last else 0],
        provider=provider.name if provider else None,
    )
