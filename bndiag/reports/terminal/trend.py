"""A training run's statistics over time, in the terminal."""

import math

from rich.console import Console

from bndiag.outcomes import spell_score
from bndiag.records import LayerTrend, Report, Trend
from bndiag.reports.phrases import figure, trend_verdict
from bndiag.reports.terminal.console import SEVERITY_STYLES, print_hint, print_labelled, print_table, sparkline, text
from bndiag.support.wording import count, some

_TOP_LAYERS, _GAP_BAR = 15, 20
_WIDE_TERMINAL = 110
"""From this many columns on, the longer sparklines fit."""
_LEAST_RANGE = 100
"""A sparkline spans at least this factor, or a variance that hardly moves would seem to collapse."""
_HEADERS = (
    "layer",
    "smallest\nvariance",
    "at the\nend",
    "dead\nchannels",
    "over\ntime",
    "first\ndead at",
    "first\nNaN at",
)


def show_trend(console: Console, report: Report, everything: bool) -> None:
    trend = report.trend
    assert trend is not None
    collapsed = [layer for layer in trend.layers if layer.first_collapse is not None]
    broken = [layer for layer in trend.layers if layer.first_non_finite is not None]
    colour = "red" if broken else "yellow" if collapsed or any(trend.stale) else "green"
    console.print(text(trend_verdict(trend), f"bold {colour}"))
    print_labelled(console, "order", f"by {trend.ordered_by}, from {trend.steps[0]:,} to {trend.steps[-1]:,}")
    for assumption in dict.fromkeys(note for model in report.models if model.run for note in model.run.assumptions):
        print_labelled(console, "assumed", assumption)
    if collapsed:
        first = min(collapsed, key=lambda trend: trend.first_collapse or 0)
        channels = f", channel {some(first.collapsed_channels)}" * bool(first.collapsed_channels)
        when = _checkpoint(trend, first.first_collapse)
        print_labelled(console, "first", f"dead channel: {when}, in {first.id}{channels}", "yellow")
    if broken:
        when = _checkpoint(trend, broken[0].first_non_finite)
        print_labelled(console, "first", f"NaN or Inf: {when}, in {broken[0].id}", "red")
    if any(trend.gaps):
        _show_gaps(console, report)
    shown = trend.layers if everything else trend.layers[: _TOP_LAYERS // (3 if any(trend.gaps) else 1)]
    console.print()
    print_table(console, _HEADERS, [_row(console, trend, layer) for layer in shown])
    if len(trend.layers) > len(shown):
        print_hint(console, f"{count(len(trend.layers) - len(shown), 'more layer')}: --all lists them")


def _show_gaps(console: Console, report: Report) -> None:
    """A row for each checkpoint, and the last one's finding."""
    trend = report.trend
    assert trend is not None
    widest = max((gap.relative_error for gap in trend.gaps if gap and gap.relative_error < math.inf), default=0) or 1
    rows = []
    for step, gap in zip(trend.steps, trend.gaps, strict=True):
        if gap:
            bar = "#" * round(_GAP_BAR * min(1, gap.relative_error / min(widest, 1)))
            scores = (
                [spell_score(gap.score, value) for value in (gap.score.model, gap.score.reference)] if gap.score else []
            )
            rows.append(
                (
                    f"{step:,}",
                    figure(gap.relative_error),
                    bar,
                    f"{gap.predictions.changed:,}" if gap.predictions else "-",
                    *scores,
                )
            )
    headers = ("step", "gap", "", "predictions\nchanged", "on stored\nstatistics", "on the\nsamples'")
    styles = ["yellow" * stale for stale, gap in zip(trend.stale, trend.gaps, strict=True) if gap]
    console.print()
    print_table(console, headers[: len(rows[0])], rows, styles)
    for finding in report.models[len(trend.paths) - 1].findings:
        if finding.rule == "stale-statistics":
            console.print()
            print_labelled(console, "last", finding.message, SEVERITY_STYLES[finding.severity])
            print_labelled(console, "fix", finding.remedy)


def _checkpoint(trend: Trend, index: int | None) -> str:
    return f"{trend.paths[index or 0]} (step {trend.steps[index or 0]:,}{', the earliest' * (not index)})"


def _row(console: Console, trend: Trend, layer: LayerTrend) -> tuple[str, ...]:
    variances = [variance for variance in layer.min_variance if variance is not None]
    dead = [channel for channel in layer.dead_channels if channel is not None]
    positive = [variance for variance in variances if 0 < variance < math.inf] or [1]
    width = 10 if console.width < _WIDE_TERMINAL else 24
    return (
        layer.id,
        sparkline(console, variances, width, max(positive), min(*positive, max(positive) / _LEAST_RANGE)),
        figure(variances[-1]),
        str(dead[-1]),
        sparkline(console, [number + 1 for number in dead], width, max(*dead, 1) + 1, 1),
        *("-" if at is None else str(trend.steps[at]) for at in (layer.first_collapse, layer.first_non_finite)),
    )
