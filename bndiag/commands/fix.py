"""One run of fix, from the diagnosis to the file in its place."""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from bndiag.commands.job_files import JobFiles
from bndiag.commands.supervision import supervised
from bndiag.formats.originals.files import preparing
from bndiag.job import Job
from bndiag.judge.decision import Policy, decide
from bndiag.records import ModelReport
from bndiag.repair.request import Copy, Request


def repair(job: Job, request: Request) -> ModelReport:
    """The report on the repaired file, under the original's path."""
    files = JobFiles([Path(job.label), *request.protected], force=request.force or request.dry_run)
    files.claim(request.output)
    with tempfile.TemporaryDirectory(prefix="bndiag-") as folder:
        copy = supervised(_copy, job, request, Path(folder, request.output.name), has_verdict=False)
        if not request.dry_run:
            _install(copy.files, request.output, files)
    is_mixed = copy.record.mixed_precision is not None  # then the tolerance is what it was made for
    report = replace(copy.report, repair=copy.record)
    return decide(report, Policy(drift_accepted=not is_mixed, needs_outputs=False))


def _copy(job: Job, request: Request, file: Path) -> Copy:
    with preparing(job.reference):
        from bndiag.repair.making import make_copy  # imports torch

        return make_copy(job.model, job.inputs, request, job.settings, file)


def _install(copies: Sequence[Path], output: Path, files: JobFiles) -> None:
    """The model is the last of the `copies`. If it cannot take its place, no new file is left beside it."""
    targets = [output.with_name(copy.name) for copy in copies]
    for target in targets:
        files.claim(target)
    with ExitStack() as undo:
        for copy, target in zip(copies, targets, strict=True):
            is_new = not target.exists()
            with copy.open("rb") as source, files.open(target) as file:
                shutil.copyfileobj(source, file)
            if is_new:
                undo.callback(target.unlink)
        undo.pop_all()
