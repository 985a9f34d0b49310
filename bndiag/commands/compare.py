"""One model against another side."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bndiag.commands.checks import Check, checked_job, find_model
from bndiag.commands.supervision import supervised
from bndiag.engine import run
from bndiag.errors import BndiagError
from bndiag.job import Job, ModelSource
from bndiag.judge.decision import decide
from bndiag.options.configuration import Configuration
from bndiag.records import ModelReport, Report

_SIDES = ("ref", "actual")


def run_compare(
    model: "ModelSource | None", configuration: Configuration, flags: Mapping[str, Any], options: Mapping[str, Any]
) -> Report:
    """`flags` and `options` override the configuration. Raises `BndiagError` if there is no verdict."""
    chosen = None
    if model is None:
        others = [Path(flags[key]) for key in _SIDES if isinstance(flags.get(key), str | os.PathLike)]
        model, chosen = find_model(configuration, others)
    entries = configuration.options_for(model)
    configured = next((entry for entry in entries if entry.keys() & _SIDES), entries[0])
    if flags.keys() & _SIDES:
        configured = {key: value for key, value in configured.items() if key not in _SIDES or key in flags}
    job, check = checked_job(model, configured, flags, options, configuration.path)
    if not job.has_other_side:
        raise BndiagError("there is nothing to compare with; pass --ref or --actual, or use `bndiag scan`")
    report = supervised(_judged, job, check)
    if report.error:
        raise BndiagError(report.error)
    if chosen and report.run:
        report = replace(report, run=replace(report.run, assumptions=(chosen, *report.run.assumptions)))
    return Report(command="compare", models=(report,))


def _judged(job: Job, check: Check) -> ModelReport:
    with check.blame.noted():
        examined = run(job)
    return decide(examined.report, check.policy.with_whole_norms(examined.inner_steps))
