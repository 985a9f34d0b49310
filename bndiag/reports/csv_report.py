"""The report as one CSV table. The column `record` says what each row is: model, finding, layer or skipped."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, fields

from bndiag.records import ModelReport, Probe, Report, Trend
from bndiag.reports.phrases import verdict
from bndiag.support.wording import printable

_FINDING_COLUMNS = ("layer", "rule", "severity", "suppressed", "message", "remedy", "cause", "fitted_epsilon")
_LAYER_COLUMNS = (
    "channel_count", "min_variance", "epsilon", "dead_channels", "subnormal_channels", "local_error",
    "accumulated_error", "share",
)  # fmt: skip
COLUMNS = ("model", "status", "record", "drift", *_FINDING_COLUMNS, "channels", *_LAYER_COLUMNS)


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)


def _rows(model: ModelReport) -> Iterator[Mapping[str, object]]:
    yield {"record": "model", "message": verdict(model), "drift": model.drift.relative_error if model.drift else None}
    for finding in model.findings:
        values = {name: getattr(finding, name) for name in _FINDING_COLUMNS}
        yield {"record": "finding", "channels": " ".join(map(str, finding.channels)), **values}
    for layer in (*model.layers, *model.layers_without_statistics):
        yield {"record": "layer", "layer": layer.id, **{name: getattr(layer, name) for name in _LAYER_COLUMNS}}
    yield from ({"record": "skipped", "message": f"{skipped.what}: {skipped.reason}"} for skipped in model.skipped)


def _trend_rows(trend: Trend) -> Iterator[list[object]]:
    yield ["checkpoint", "step", "layer", "min_variance", "dead_channels", "first_collapse", "first_non_finite"]
    for index, (path, step) in enumerate(zip(trend.paths, trend.steps, strict=True)):
        for layer in trend.layers:
            firsts = [int(layer.first_collapse == index), int(layer.first_non_finite == index)]
            yield [path, step, layer.id, layer.min_variance[index], layer.dead_channels[index], *firsts]


def to_csv(report: Report) -> str:
    """Probes have a table of their own, and so has a trend, with a row for each checkpoint and layer."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in _table(report))
    return text.getvalue()


def _table(report: Report) -> Iterator[Sequence[object]]:
    if report.probes:
        yield [field.name for field in fields(Probe)]
        yield from map(astuple, report.probes)
    elif report.trend:
        yield from _trend_rows(report.trend)
    else:
        yield COLUMNS
        for model in report.models:
            for row in _rows(model):
                cells = {"model": model.path, "status": model.status, **row}
                yield [cells.get(column) for column in COLUMNS]
