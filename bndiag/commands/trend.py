"""The statistics of a training run over time, from its checkpoints."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bndiag.commands.many import for_each
from bndiag.engine import run
from bndiag.errors import BndiagError
from bndiag.formats import load_model
from bndiag.formats.sniff import natural_order
from bndiag.graph.model import TRAINING_COUNTERS
from bndiag.job import Inputs, Job
from bndiag.options.settings import Settings
from bndiag.records import LayerTrend, ModelReport, Report, Trend


def trend_report(sources: Sequence[Any], inputs: Inputs, settings: Settings) -> Report:
    """Only one checkpoint is in memory at a time: of each, its report is kept. Without inputs, nothing runs."""
    every = for_each([(_read, Job(source, inputs, settings)) for source in sources], "checkpoints")
    failed = [result for result in every if isinstance(result, ModelReport)]
    read = [result for result in every if not isinstance(result, ModelReport)]
    if len(read) < 2:
        reason = f" ({failed[0].error})" if failed else ""
        raise BndiagError(f"--trend needs two or more readable checkpoints of one training run{reason}")
    read.sort(key=lambda entry: natural_order(entry[0].path))
    ordered_by, steps = _steps([report.path for report, _ in read], [counters for _, counters in read])
    order = sorted(range(len(read)), key=steps.__getitem__)
    reports = [read[index][0] for index in order]
    ids = [{layer.id for layer in report.layers} for report in reports]
    if not set.intersection(*ids):
        raise BndiagError("these checkpoints have no batch norm in common; pass those of one training run")
    layers = sorted((_layer(name, reports) for name in sorted(set.union(*ids), key=natural_order)), key=_urgency)
    paths = tuple(report.path for report in reports)
    trend = Trend(ordered_by=ordered_by, paths=paths, steps=tuple(sorted(steps)), layers=tuple(layers))
    if inputs is not None:
        gaps = (gap.on(gap.better or "fresh") if gap else None for gap in (report.statistics for report in reports))
        stale = (any(finding.rule == "stale-statistics" for finding in report.findings) for report in reports)
        trend = replace(trend, gaps=tuple(gaps), stale=tuple(stale))
    return Report(command="scan", models=(*reports, *failed), trend=trend)


def _read(job: Job) -> tuple[ModelReport, Mapping[str, int]]:
    settings = replace(job.settings, static=job.settings.static or job.inputs is None, exact=False, vary=False)
    model = load_model(job.model, job.settings if job.settings.factory else settings)
    return run(Job(model, job.inputs, settings)).report, model.counters


def _steps(paths: Sequence[str], counters: Sequence[Mapping[str, int]]) -> tuple[str, list[int]]:
    """The first measure of progress that every checkpoint has, and that is not the same in all."""
    for key in TRAINING_COUNTERS:
        if all(key in counter for counter in counters) and len({counter[key] for counter in counters}) > 1:
            return key, [counter[key] for counter in counters]
    numbers = [[int(digits) for digits in re.findall("[0-9]{1,18}", str(Path(path).with_suffix("")))] for path in paths]
    if len({len(number) for number in numbers}) == 1:
        for column in zip(*numbers, strict=True):
            if len(set(column)) == len(paths):
                return "the number in the file name", list(column)
    return "file name", list(range(len(paths)))


def _layer(layer_id: str, reports: Sequence[ModelReport]) -> LayerTrend:
    def first(rule: str) -> tuple[int | None, tuple[int, ...]]:
        found = (
            (at, f.channels)
            for at, report in enumerate(reports)
            for f in report.findings
            if (f.rule, f.layer) == (rule, layer_id)
        )
        return next(found, (None, ()))

    states = [next((layer for layer in report.layers if layer.id == layer_id), None) for report in reports]
    collapse = next((at for at, state in enumerate(states) if state and state.dead_channels), None)
    listed_at, channels = first("dead-channel")
    return LayerTrend(
        id=layer_id,
        min_variance=tuple(result.min_variance if result else None for result in states),
        dead_channels=tuple(state.dead_channels if state else None for state in states),
        first_collapse=collapse,
        collapsed_channels=channels if listed_at == collapse else (),
        first_non_finite=first("non-finite-statistics")[0],
    )


def _urgency(layer: LayerTrend) -> tuple[float, ...]:
    firsts = (
        len(layer.min_variance) if first is None else first for first in (layer.first_non_finite, layer.first_collapse)
    )
    return *firsts, min(
        (value for value in layer.min_variance if value is not None and not math.isnan(value)), default=0
    )
