"""The scan of a float model: starting it, running all its batches, and collecting the measurements."""

import gc
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch

from bndiag.cases.batches import batches
from bndiag.cases.candidates import candidate_feeds
from bndiag.cases.feed import Feed
from bndiag.cases.starting import Started, failure_to_run, is_worth_spilling, start
from bndiag.errors import BndiagError, CannotLoad, CannotRun, Unsupported
from bndiag.exact.spilling import spill, spilling
from bndiag.explain.rounding.error_paths import downstream_paths
from bndiag.explain.rounding.layer_checks import LayerChecks
from bndiag.explain.rounding.moments import add_moments
from bndiag.explain.rounding.reruns import with_reruns
from bndiag.explain.rounding.scan import FAKE_QUANTIZED, Depth, RoundingScan
from bndiag.explain.rounding.suspects import conclude
from bndiag.explain.statistics.gap import FEWEST_SAMPLES, Gap, stored_layers
from bndiag.graph.model import Layer, Model
from bndiag.job import Inputs
from bndiag.judge.exact_check import ExactCheck
from bndiag.numerics.batch_norm import CANCELLATION_LIMIT
from bndiag.options.settings import Settings
from bndiag.records import Drift, Run, Skipped
from bndiag.rules.evidence import ALL_OUTPUTS, Measurements, Moments
from bndiag.runtimes.devices import batch_elements
from bndiag.runtimes.program import Target
from bndiag.runtimes.targets import candidate_targets, close_runner
from bndiag.support.wording import some

_SHRINK = 4
"""Each attempt that runs out of memory costs a start, so batches shrink fast."""


def measure(model: Model, inputs: Inputs, settings: Settings, depth: Depth = "shares") -> Measurements:
    try:
        with torch.inference_mode(False):
            return _measure(model, inputs, settings, depth)
    except torch.OutOfMemoryError:
        raise BndiagError(
            f"{model.path}: the GPU ran out of memory; pass a smaller --batch-size or --shape, or --device cpu"
        ) from None


def _in_batches_that_fit(
    model: Model, targets: Sequence[Target], feeds: Sequence[Feed], settings: Settings, depth: Depth
) -> Measurements:
    """When the GPU runs out of memory, the scan restarts with smaller batches, unless the user chose their size."""
    feed, elements, notes = feeds[0], batch_elements(targets[0].exact_device), tuple[str, ...]()
    while True:
        try:
            with ExitStack() as stack:
                started = start(model, targets, feeds, settings.seed, elements)
                started.assumptions += notes
                return _scanned(model, started, settings, depth, stack)
        except torch.OutOfMemoryError:
            samples = min(feed.samples, elements // feed.sample_elements)
            if settings.batch_size or feed.sample_elements == 1 or samples <= 1:
                raise
        samples = max(1, samples // _SHRINK)
        elements, notes = samples * feed.sample_elements, (f"the GPU ran out of memory, so batches hold {samples}",)
        close_runner(model)
        gc.collect()
        torch.cuda.empty_cache()


def _measure(model: Model, inputs: Inputs, settings: Settings, depth: Depth) -> Measurements:
    targets = candidate_targets(model, settings)
    if model.source is None:
        unused = Skipped("the given inputs", "the model cannot be run from this file", "not-run")
        return _drawn_only(model, targets, settings, [unused] if inputs is not None else [])
    if inputs is None and (unset := [layer.id for layer in model.layers if _takes_statistics(layer)]):
        reason = f"the parameters of {some(unset, 2)} come from the model's inputs; pass those with --input"
    else:
        try:
            return _in_batches_that_fit(model, targets, candidate_feeds(model, inputs, settings), settings, depth)
        except CannotRun as error:
            if inputs is not None or settings.shapes:
                raise failure_to_run(model, error, settings, inputs) from error
            reason = f"the model does not run on random inputs; pass --input or --shape ({error})"
            reason = f"the model does not load ({error})" if isinstance(error, CannotLoad) else reason
    measured = _drawn_only(model, targets, settings, [Skipped("drift and shares", reason, "not-run")])
    return replace(measured, not_compared={ALL_OUTPUTS: reason})


def _takes_statistics(layer: Layer) -> bool:
    """A layer whose variance is an input cannot get random values, since half of them would be negative."""
    return "variance" in layer.missing and layer.mode == "inference"


def _drawn_only(model: Model, targets: Sequence[Target], settings: Settings, skipped: list[Skipped]) -> Measurements:
    """A model that cannot run has each layer checked alone, on the first target that has a kernel for it."""
    failures: list[Skipped] = []
    for target in targets:
        checks = LayerChecks(target, settings)
        checks.add_drawn([layer for layer in model.layers if not layer.fold])
        if checks.recomputed:
            notes = [f"{targets[0].backend} on {targets[0].device} failed: {first.reason}" for first in failures[:1]]
            run = checks.describe((*notes, *target.assumptions))
            run = replace(run, input_source="statistics", inputs="drawn from each layer's stored statistics")
            return Measurements(model.layers, run, checks.recomputed, skipped=skipped + checks.skipped)
        failures = failures or checks.skipped
    if settings.device.startswith("cuda") and failures:
        raise BndiagError(f"{model.path} cannot run on --device {settings.device}: {failures[0].reason}")
    precision = targets[0].precision
    run = Run(precision=precision, tolerance=settings.tolerance_for(precision))
    return Measurements(model.layers, run, skipped=skipped + failures)


def _is_suspect(layer: Layer) -> bool:
    """Whether its stored statistics can make it lose digits, in this runtime or in another."""
    return layer.norm.stores_statistics and not layer.missing and bool((layer.cancellation >= CANCELLATION_LIMIT).any())


def _scanned(model: Model, started: Started, settings: Settings, depth: Depth, stack: ExitStack) -> Measurements:
    feed, target = started.feed, started.runner.target
    in_runtime: dict[str, str] = {}
    layers: dict[str, Layer] = {}
    seen: dict[str, Moments] = {}
    gap: Gap | None = None
    guessed, explains = set[str](), not settings.verdict_only
    for batch in batches(started, settings.progress):
        program, actual = batch.program, batch.actual
        if not batch.first and is_worth_spilling(program, actual):
            stack.enter_context(spilling())
        spill(actual.values())
        if batch.samples == batch.total:  # Otherwise the peak of memory has been reached already.
            started.runner.rest()
        if not batch.first:
            check = ExactCheck(started, batch, settings)
            scan = RoundingScan(check, target, settings, depth)
            # In a comparison, both sides have the same statistics, or the difference is the finding.
            is_asked = explains and depth == "shares" and feed.source == "given" and feed.samples >= FEWEST_SAMPLES
            if is_asked and not program.opaque and stored_layers(program.layers):
                gap = Gap(model, started, batch, check.criteria, settings)
        layers |= {layer.id: layer for layer in program.layers if layer.id not in scan.checks.recomputed}
        if explains and feed.source == "given":
            add_moments(seen, program, actual, batch.samples)
        if depth == "suspects" and not batch.first and not any(map(_is_suspect, program.layers)):
            stored = [layer for layer in layers.values() if not layer.is_guessed]
            run, seen = (
                scan.checks.describe_run(started, check.criteria, ()),
                seen if batch.samples == batch.total else {},
            )
            return Measurements(stored, run, seen=seen, skipped=program.skipped, compared="outputs")
        if explains:
            scan.checks.add_run(program, actual)
        if program.opaque:
            check.skip("drift and shares", f"the module cannot be followed: {program.opaque}", "exact-run")
        else:
            guessed |= {layer.id for layer in program.layers if layer.is_guessed}
            scan.add(batch)
        check.skipped |= dict.fromkeys(program.skipped)
        in_runtime |= {step.name: step.op for step in program.steps if step.name in program.in_runtime}
        del batch, program, actual  # Only one batch is in memory at a time.
    settings.progress("samples", feed.samples, feed.samples)
    if in_runtime:
        operators = some(dict.fromkeys(in_runtime.values()))
        note = f"the runtime's own result is taken as exact for {operators}, which bndiag cannot recompute"
        check.assumptions[note] = None
    found = [layer for name, layer in layers.items() if name in scan.checks.recomputed or name not in guessed]
    return replace(_explained(check.drift(), scan, started, found, gap), seen=seen)


def _explained(
    drift: Drift | None, scan: RoundingScan, started: Started, layers: Sequence[Layer], gap: Gap | None
) -> Measurements:
    check, checks, feed, explains = scan.check, scan.checks, started.feed, not scan.settings.verdict_only
    parts, suspects, statistics = scan.parts(), list[str](), None
    if drift and explains:
        drift, suspects = conclude(drift, scan, layers, parts)
        drift = with_reruns(drift, scan, layers)
    try:
        statistics = gap.measured(is_sound=not drift.differs(check.criteria.tolerance)) if gap and drift else None
    except (Unsupported, CannotRun) as error:
        check.skip("the outputs on fresh statistics", str(error), "statistics")
    if drift and feed.labels is not None and not drift.score:
        check.skip("the DataLoader's labels", "they suit no output; score them with a metric", "statistics")
    if explains and (idle := [layer for layer in layers if layer.id not in checks.recomputed and not layer.fold]):
        checks.add_drawn(idle)
        reason = "no step of the run is this layer alone, so its inputs were drawn from its statistics"
        check.skip(f"the real inputs and share of {some((layer.id for layer in idle), 2)}", reason, "shares")
    if 0 < scan.traced_samples < feed.samples:
        note = f"the steps' errors and shares are those of {scan.traced_samples:,} samples; the others drift alike"
        check.assumptions[note] = None
    worst = scan.worst_batch
    return Measurements(
        layers=layers,
        run=checks.describe_run(started, check.criteria, check.assumptions),
        recomputed=checks.recomputed,
        parts=parts,
        paths=downstream_paths(worst.steps, worst.program.sites, worst.exact, scan.part_of) if worst else {},
        drift=drift,
        suspects=suspects,
        non_finite=scan.non_finite,
        overflowed=scan.overflowed,
        part_of=scan.part_of,
        fake_quantized=[part for part, kind in scan.kinds.items() if kind == FAKE_QUANTIZED],
        peaks=scan.peaks,
        seen_fresh=gap.seen if gap else {},
        statistics=statistics,
        skipped=[*check.skipped, *checks.skipped],
        compared="outputs",
        not_compared=check.not_compared,
    )
