"""The gate over many models."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bndiag.commands.checks import Check, checked_job, find_model
from bndiag.commands.job_files import check_place
from bndiag.commands.many import for_each
from bndiag.commands.snapshot_check import SnapshotCheck
from bndiag.engine import expand, load_for, run
from bndiag.errors import BndiagError, NoWeights
from bndiag.explain.examination import Examination
from bndiag.graph.model import Model
from bndiag.job import Job
from bndiag.judge.baseline import Baseline
from bndiag.judge.baseline_file import Entry, Key
from bndiag.judge.decision import decide
from bndiag.numerics.formats import FP32
from bndiag.options.configuration import Configuration
from bndiag.options.settings import Settings
from bndiag.records import ModelReport, Report, Skipped
from bndiag.supervise import shared_children


def run_gate(
    model: object, configuration: Configuration, flags: Mapping[str, Any], options: Mapping[str, Any], update: bool
) -> Report:
    """`flags` and `options` override the configuration. All is validated before any model runs."""
    checks = [
        checked_job(source, own, flags, options, configuration.path)
        for source, own in _entries(model, configuration, flags)
    ]
    path = flags.get("baseline") or configuration.defaults.get("baseline")
    if update and path is None:
        raise BndiagError("--update-baseline needs --baseline FILE, or a baseline in the configuration")
    if update and path:
        check_place(Path(path))
    baseline = Baseline(path, must_exist=not update) if path else None
    reports, recorded = [], dict[Key, Entry]()
    for result in for_each([(partial(_verdict, check, baseline, update), job) for job, check in checks]):
        report, entries = (result, {}) if isinstance(result, ModelReport) else result
        reports.append(report)
        recorded |= entries
    if baseline and recorded:
        baseline.write(recorded)
    return Report(command="gate", models=tuple(reports))


def _verdict(check: Check, baseline: Baseline | None, update: bool, job: Job) -> tuple[ModelReport, dict[Key, Entry]]:
    """With the entries to record, since a worker has only a copy of the baseline."""
    with check.blame.noted(), shared_children():
        return _judged(job, check, baseline, update), dict(baseline.recorded) if baseline else {}


def _judged(job: Job, check: Check, baseline: Baseline | None, update: bool) -> ModelReport:
    try:
        model, settings = load_for(job), job.settings
    except NoWeights:
        if job.has_other_side or not (job.settings.static and check.allows_no_batch_norm):
            raise
        # A hook passes on every file with a model's extension.
        model, settings = Model(job.label, "pytorch", (), FP32, assumptions=("it holds no model",)), job.settings
    examined = _examine(replace(job, model=model), check)
    report, policy = examined.report, check.policy.with_whole_norms(examined.inner_steps)
    has_no_layer = not (report.comparisons or _has_its_norms(report, model))
    if has_no_layer:
        report = _without_batch_norm(report, model, check, settings, _has_snapshot(report, settings, baseline, update))
    assert report.coverage is not None
    if baseline is None:
        return decide(report, policy)
    snapshots, recorded = SnapshotCheck(model, examined.inputs, settings), baseline.snapshot_for(report)
    if update and not report.coverage.not_compared:
        recorded = snapshots.to_record(recorded)
        baseline.record(report, settings, recorded)
    report, movement = snapshots.compare(report, recorded, baseline.path)
    assert report.coverage is not None
    if has_no_layer and movement is None and not (check.allows_no_batch_norm or report.coverage.not_compared):
        raise _nothing_to_check(report, model)
    return decide(*baseline.apply(report, policy, settings, movement))


def _has_its_norms(report: ModelReport, model: Model) -> bool:
    """Other kinds of norm do not make up for batch norms that were folded away."""
    kinds = {result.kind for result in (*report.layers, *report.layers_without_statistics)}
    return "batch_norm" in kinds if model.origin.had_batch_norms else bool(kinds)


def _entries(
    model: object, configuration: Configuration, flags: Mapping[str, Any]
) -> list[tuple[Any, Mapping[str, Any]]]:
    """Each model to check, with its configured options. A model can be listed more than once."""
    models = list(model) if isinstance(model, list | tuple) else [] if model is None else [model]
    if models:
        return [(source, own) for source in expand(models) for own in configuration.options_for(source)]
    if configuration.models:
        return [(source, configuration.merged(own)) for path, own in configuration.models for source in expand([path])]
    others = [Path(flags[key]) for key in ("ref", "actual") if isinstance(flags.get(key), str | os.PathLike)]
    return [(find_model(configuration, others)[0], configuration.merged({}))]


def _examine(job: Job, check: Check) -> Examination:
    """--static leaves out a configured reference, and compares the weights of one that a flag names."""
    if check.has_flagged_side or not (job.has_other_side and job.settings.static):
        return run(job)
    examined = run(replace(job, reference=None, actual=None))
    skipped = (*examined.report.skipped, Skipped("the comparison", "--static runs nothing", "static"))
    return replace(examined, report=replace(examined.report, skipped=skipped))


def _has_snapshot(report: ModelReport, settings: Settings, baseline: Baseline | None, update: bool) -> bool:
    """Whether the outputs will be recorded, or compared with recorded ones."""
    return bool(baseline and report.drift and not settings.static and (update or baseline.snapshot_for(report)))


def _nothing_to_check(report: ModelReport, model: Model) -> BndiagError:
    problem = "no batch norm is left to check, as after folding; give its checkpoint with --source,"
    if model.origin.had_batch_norms is False:
        problem = "there is no batch norm to check; to judge its outputs alone, give"
    return BndiagError(f"{report.path}: {problem} a dump with --ref or a --baseline, or pass --allow-no-batch-norm")


def _without_batch_norm(
    report: ModelReport, model: Model, check: Check, settings: Settings, has_snapshot: bool
) -> ModelReport:
    if report.drift is None and not settings.static and (check.allows_no_batch_norm or model.source is not None):
        why = "".join(f"; skipped {skipped.what}: {skipped.reason}" for skipped in report.skipped[:1])
        raise BndiagError(f"{report.path}: nothing was checked, since it has no batch norm and was not run{why}")
    if not (check.allows_no_batch_norm or has_snapshot):
        raise _nothing_to_check(report, model)
    reason = "by --allow-no-batch-norm" if check.allows_no_batch_norm else "the baseline holds its outputs"
    allowed = (
        replace(finding, suppressed=reason) if finding.rule == "no-batch-norm" else finding
        for finding in report.findings
    )
    return replace(report, findings=tuple(allowed))
