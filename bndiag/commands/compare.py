"""One model against another side."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bndiag.commands.checks import Check, checked_job, find_model
from bndiag.commands.job_files import check_empty_folder
from bndiag.commands.supervision import supervised
from bndiag.engine import run
from bndiag.errors import BndiagError
from bndiag.formats.sniff import sniff
from bndiag.job import Job, ModelSource
from bndiag.judge.decision import decide
from bndiag.options.configuration import Configuration
from bndiag.records import ModelReport, Report

_SIDES = ("ref", "actual")


def run_compare(
    model: "ModelSource | None",
    configuration: Configuration,
    flags: Mapping[str, Any],
    options: Mapping[str, Any],
    reproducer: Path | None = None,
    measures_all: bool = False,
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
    if reproducer is not None:
        _check_reproducer(job, reproducer)
    job = replace(job, measures_all=measures_all)
    report = supervised(_judged, job, check, reproducer)
    if report.error:
        raise BndiagError(report.error)
    if chosen and report.run:
        report = replace(report, run=replace(report.run, assumptions=(chosen, *report.run.assumptions)))
    return Report(command="compare", models=(report,))


def _check_reproducer(job: Job, folder: Path) -> None:
    if not (isinstance(job.model, str | os.PathLike) and sniff(Path(job.model)) == "onnx"):
        raise BndiagError("--reproducer cuts steps out of an ONNX file, so give one as MODEL")
    if job.settings.static or job.settings.verdict_only:
        raise BndiagError("--reproducer needs the search for causes; drop --static and --verdict-only")
    check_empty_folder(folder)


def _judged(job: Job, check: Check, reproducer: Path | None) -> ModelReport:
    with check.blame.noted():
        examined = run(job)
    report = decide(examined.report, check.policy.with_whole_norms(examined.inner_steps))
    if reproducer is None or job.crash:
        return report
    from bndiag.commands.reproducer import with_reproducers  # imports onnx

    return with_reproducers(report, examined, job.settings, reproducer)
