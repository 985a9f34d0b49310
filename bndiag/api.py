"""The functions that `bndiag` offers. docs/python.md shows them in use.

A model is a file or a live `nn.Module`, which is left unchanged. Inputs are an array or tensor, a
path, a tuple or dict of them, or a DataLoader; without them they are random. The other keywords are the command
line's options, and `progress(task, done, total)` is called as the work goes on. Each function
raises `BndiagError` if the job cannot be done.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bndiag.cases.feed import paths_in
from bndiag.cases.loaders import read_once
from bndiag.cases.processed import with_processor
from bndiag.commands.compare import run_compare
from bndiag.commands.fix import repair
from bndiag.commands.gate import run_gate
from bndiag.commands.job_files import writing_reports
from bndiag.commands.many import for_each
from bndiag.commands.trend import trend_report
from bndiag.engine import expand, run
from bndiag.errors import BndiagError
from bndiag.formats.hugging_face.pretrained import Pretrained
from bndiag.job import Job
from bndiag.options.configuration import find_configuration, settings_from
from bndiag.options.settings import Progress
from bndiag.records import ModelReport, Report
from bndiag.repair.request import Request
from bndiag.runtimes.backends.backend import Backend as Backend
from bndiag.supervise import shared_children

if TYPE_CHECKING:
    from torch.nn import Module


@writing_reports
def scan(model: Any, inputs: Any = None, *, trend: bool = False, **options: Any) -> Report:
    """Check a model's batch norms, and rank them by their share of the output's drift.

    `model` can also be a folder or a list. One that cannot be scanned then gets the status "error",
    and the others are still scanned. With `trend`, they are the checkpoints of one training run.
    """
    settings, inputs = settings_from(options), read_once(inputs, options.get("labels"))
    sources = list(expand(model if isinstance(model, list | tuple) else [model]))
    if not sources:
        raise BndiagError("no model was given")
    if trend:
        return trend_report(sources, inputs, settings)
    jobs = [with_processor(Job(source, inputs, settings)) for source in sources]
    if len(sources) == 1 and sources[0] is model:
        return Report(command="scan", models=(_scanned(jobs[0]),))
    return Report(command="scan", models=tuple(for_each([(_scanned, job) for job in jobs])))


def _scanned(job: Job) -> ModelReport:
    return run(job).report


@writing_reports
def compare(
    model: Any = None,
    inputs: Any = None,
    *,
    ref: Any = None,
    actual: Any = None,
    strict: bool | None = None,
    config: str | os.PathLike[str] | None = None,
    reproducer: str | os.PathLike[str] | None = None,
    all: bool = False,
    **options: Any,
) -> Report:
    """Say where, why and by how much a model differs from `ref`, or the dump `actual` from the model.

    `ref` is a dump (a path, or a dict of arrays) or another model. Both it and `actual` can be a live
    Keras model, or a Keras, SavedModel, TFLite or OpenVINO file. Without `inputs`, they are taken
    from the dump. Without `model`, it is looked for as `bndiag compare` does. The keywords override
    the configuration, which is read from `config` or else looked for. A new folder as `reproducer`
    gets the files for a bug report on each cause. With `all`, every layer is measured even if the outputs agree.
    """
    flags = {"input": read_once(inputs, options.get("labels")), "ref": ref, "actual": actual, "strict": strict}
    configuration = find_configuration(Path(config) if config else None)
    given = {key: value for key, value in flags.items() if value is not None}
    return run_compare(model, configuration, given, options, None if reproducer is None else Path(reproducer), all)


@writing_reports
def gate(
    model: Any = None,
    inputs: Any = None,
    *,
    ref: Any = None,
    actual: Any = None,
    fail_on: str | None = None,
    ignore: Sequence[str] = (),
    strict: bool | None = None,
    allow_no_batch_norm: bool | None = None,
    baseline: str | os.PathLike[str] | None = None,
    update_baseline: bool = False,
    config: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Report:
    """A verdict for each model: its status is "passed", "failed", or "error" if it could not be checked.

    `model` can also be a folder or a list, and by default is the configured models. The keywords
    override the configuration, which is read from `config` or else looked for.
    """
    flags = {
        "input": read_once(inputs, options.get("labels")),
        "ref": ref,
        "actual": actual,
        "fail-on": fail_on,
        "ignore": [ignore] if isinstance(ignore, str) else ignore,
        "strict": strict,
        "allow-no-batch-norm": allow_no_batch_norm,
        "baseline": baseline and Path(baseline),
    }
    configuration = find_configuration(Path(config) if config else None)
    given = {key: value for key, value in flags.items() if value is not None}
    with shared_children():
        return run_gate(model, configuration, given, options, update_baseline)


@writing_reports
def fix(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    inputs: Any = None,
    *,
    ref: Any = None,
    recalibrate: bool = False,
    force: bool = False,
    dry_run: bool = False,
    skip: Sequence[str] = (),
    keep_float: int | None = None,
    convert: bool = False,
    **options: Any,
) -> Report:
    """Write a repaired copy of an ONNX file or a PyTorch checkpoint, once it has been loaded again and verified.

    The report is on the copy, and its status is "failed" if errors remain. `skip` names repairs to leave
    out, each as "KIND" or "KIND:LAYER". A quantised or fp16 model gets the fewest tensors in float that bring it
    within tolerance of `ref`, or the best `keep_float`. With `convert`, the copy is in the given `precision`.
    """
    if not isinstance(model, str | os.PathLike):
        raise BndiagError("fix repairs a file; save the module's state dict first")
    protected = [
        *paths_in(inputs),
        *paths_in(ref),
        *paths_in([options.get(key) for key in ("source", "labels", "text")]),
    ]
    skipped = [skip] if isinstance(skip, str) else skip
    request = Request(Path(output), ref, recalibrate, force, dry_run, protected, skipped, keep_float, convert)
    if Pretrained.of(model):
        raise BndiagError(f"{model}: fix repairs one file; name an ONNX export, or a checkpoint with --factory")
    job = with_processor(Job(Path(model), read_once(inputs, options.get("labels")), settings_from(options), ref))
    return Report(command="fix", models=(repair(job, request),))


def recalibrate(module: "Module", inputs: Any, **options: Any) -> "Module":
    """A copy of a live module, with its stale running statistics estimated again from `inputs`.

    It is proved as `fix` proves a file, and raises `BndiagError` if it would be worse on held-back samples.
    """
    from bndiag.repair.making import recalibrated  # imports torch

    return recalibrated(module, read_once(inputs, options.get("labels")), settings_from(options))


def probe(
    *,
    kernel: str | None = None,
    check: str | os.PathLike[str] | None = None,
    device: str | None = None,
    backend: str | None = None,
    progress: Progress | None = None,
    provider: str | None = None,
    trust: bool | None = None,
) -> Report:
    """Test this machine's batch-norm kernels, or the function `kernel` ("package.module:function"), against mpmath.

    With `check`, judge the results in a folder from `bndiag probe --export` instead.
    """
    from bndiag.probing import (
        children,  # imports mpmath
        exchange,
    )

    if check is not None:
        return exchange.check(Path(check))
    options = {"device": device, "backend": backend, "provider": provider, "trust": trust, "progress": progress}
    return children.probe_kernels(kernel, settings_from(options))
