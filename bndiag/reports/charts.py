"""The charts of the HTML report. One that would have nothing to show is left out."""

import io
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter

from bndiag.numerics.formats import FP16, FP32, Array
from bndiag.records import LayerResult, ModelReport, StaleLayer, StepResult, Trend
from bndiag.reports.phrases import percent
from bndiag.support.wording import count, printable

BLUE, ORANGE, RED, GREY, INK = "#2563a8", "#d9822b", "#c62f2f", "#98a2ad", "#20262d"
_STYLE = {
    "svg.fonttype": "none", "svg.hashsalt": "bndiag", "text.parse_math": False, "font.size": 9,
    "font.family": "sans-serif", "font.sans-serif": ["DejaVu Sans", "Verdana"], "axes.spines.top": False,
    "axes.spines.right": False, "axes.edgecolor": GREY, "grid.color": "#e8ebee", "axes.axisbelow": True,
    "legend.frameon": False, "text.color": INK, "axes.unicode_minus": False,
}  # fmt: skip
_USUAL_DECADES, _SQUEEZE = (-9, 6), 12
_MOST_NAMES = 12
_MOST_LABELS, _MOST_BARS, _MOST_LINES = 4, 10, 6
_STALE_LAYERS = 3
_LEAST_BAR = 0.005
"""A smaller share would be labelled 0%."""
_CROWDED_LAYERS, _CROWDED_POINTS = 100, 30
"""From so many on, markers would overlap."""
Point = tuple[str, float | None, float | None]
"""A step's name, its own error and its accumulated one."""


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    svg: Markup


def chart(title: str, caption: str, draw: Callable[[Axes], None], height: float = 3.3) -> Chart:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of glyphs that its own font lacks; the browser draws the text
        figure = Figure((10.5, height), layout="constrained")
        draw(axes := figure.add_subplot())
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside upper left", ncols=5)
        content, no_metadata = io.StringIO(), dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(content, format="svg", metadata=no_metadata)
    svg = content.getvalue()
    return Chart(title, caption, Markup(svg[svg.index("<svg") :]))  # matplotlib escapes text


def label(name: str, width: int = 44) -> str:
    name = printable(name).removesuffix("/BatchNormalization")
    return name if len(name) <= width else ".." + name[2 - width :]


def drawable(values: Iterable[float | None]) -> Array:
    """With a gap wherever a log axis has no place."""
    return np.array([value if value is not None and 0 < value < math.inf else math.nan for value in values])


def layer_axis(axes: Axes, places: Mapping[str, float], layers: Sequence[str]) -> None:
    """A few layers are named. Many are numbered, as in the table."""
    axes.set_xlabel("BN layers in running order (# in the table)" if layers else "steps in running order")
    axes.set_xlim(min(0.5, *places.values()) - 0.1, max(len(layers) + 0.5, *places.values()) + 0.1)
    if 0 < len(layers) <= _MOST_NAMES:
        width = 130 // len(layers) if len(layers) > 3 else 40
        axes.set_xticks(range(1, len(layers) + 1), [label(layer, width) for layer in layers])
    else:
        axes.xaxis.set_major_locator(MaxNLocator(12, integer=True, steps=[1, 2, 5, 10]))


def _power(value: float, _: object) -> str:
    return f"1e{round(math.log10(value))}" if value != 1 else "1"


def error_axis(axes: Axes, values: Array, title: str) -> None:
    """It ends eight decades below the largest value, or at float32's rounding if that is lower."""
    top = min(float(np.nanmax(values)), 1e100)
    axes.set_yscale("log")
    axes.set_ylim(max(float(np.nanmin(values)), min(top / 1e8, 1e-9)) / 3, top * 30)
    axes.yaxis.set_major_locator(LogLocator(numticks=9))
    axes.yaxis.set_major_formatter(FuncFormatter(_power))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.set_ylabel(title)
    axes.grid(axis="y")


def variance_height(values: Iterable[float | None]) -> Array:
    """A log scale that is squeezed outside the usual decades, so that it reaches float32's limits."""
    decades = np.log10(drawable(values)).clip(-46, 39)
    usual = decades.clip(*_USUAL_DECADES)
    return usual + (decades - usual) / _SQUEEZE


def variance_axis(axes: Axes) -> float:
    """Draws the formats' limits. Returns the height at which to mark what is 0, negative or not finite."""
    ticks = [1e-9, 1e-6, 1e-3, 1, 1e3, 1e6, 1e-24, 1e24]
    floor = float(variance_height([1e-46])[0]) - 1
    axes.set_yticks(variance_height(ticks), [_power(tick, None) for tick in ticks])
    axes.set_ylim(floor - 0.7, float(variance_height([1e39])[0]) + 0.5)
    axes.set_ylabel("variance")
    for fmt, colour in ((FP16, ORANGE), (FP32, GREY)):
        for limit, name in ((fmt.largest, "largest"), (fmt.smallest_normal, "least normal")):
            (height,) = variance_height([limit])
            axes.axhline(height, color=colour, linewidth=0.9, linestyle="--")
            axes.text(1.005, height, f"{fmt.name} {name}", transform=axes.get_yaxis_transform(), va="center", size=8)
    return floor


def of_model(model: ModelReport) -> Iterator[Chart]:
    layers = sorted((*model.layers, *model.layers_without_statistics), key=lambda result: result.position or 0)
    for stale in model.statistics.layers[:_STALE_LAYERS] if model.statistics else ():
        title = f"Stored against seen statistics: {label(stale.module_path or stale.id)}"
        caption = f"It has {percent(stale.share)} of the gap. The layers before it have fresh statistics."
        yield chart(title, caption, partial(_draw_statistics, stale), 2.4)
    for comparison in model.comparisons:
        points = [(pair.model, pair.residual, pair.accumulated_error) for pair in comparison.pairs]
        caption = "A step's own error is what it adds when its inputs are taken from the other side."
        yield from _errors(f"Error against {label(comparison.path, 80)}", caption, model, layers, points)
    points = [(result.name, result.local_error, result.accumulated_error) for result in model.trace]
    caption = "A step's own error is on the inputs that it really got. Its total error includes all that it inherits."
    drawn = [(result.id, result.local_error, None) for result in layers]
    yield from _errors("Error against exact arithmetic", caption, model, layers, points or drawn)
    steps = [result for result in model.trace if result.share is not None and math.isfinite(result.share)]
    if steps := sorted(steps, key=lambda result: -abs(result.share or 0)):
        caption = "The signed part of the output's error that starts at each step."
        shown = [result for result in steps[:_MOST_BARS] if abs(result.share or 0) >= _LEAST_BAR]
        draw = partial(_draw_shares, shown, steps[len(shown) :], {result.id for result in layers}, _suspects(model))
        yield chart("Shares of the drift", caption, draw, 1.1 + 0.24 * len(shown))
    if model.layers:
        caption = (
            "Each layer's range, middle half and median. Below epsilon a channel is dead, and above a format's largest "
            "number it overflows. The axis is squeezed below 1e-9 and above 1e6."
        )
        yield chart("Variances", caption, partial(_draw_variances, layers, _suspects(model)), 4)


def _suspects(model: ModelReport) -> list[str]:
    """The places of the errors, what a substitution confirmed, then the places of the warnings."""
    errors, warnings = (
        [finding.layer for finding in model.findings if finding.layer and finding.severity == severity]
        for severity in ("error", "warning")
    )
    tried = model.drift.substitutions if model.drift else ()
    confirmed = [name for substitution in tried if substitution.confirmed for name in substitution.layers]
    return list(dict.fromkeys([*errors, *confirmed, *warnings]))


def _places(names: Sequence[str], layers: Sequence[LayerResult]) -> dict[str, float]:
    """A layer stands at its number, and the other steps evenly between two layers."""
    numbers, places, last = {result.id: float(result.position or 0) for result in layers}, {}, 0.0
    for is_layer, run in groupby(dict.fromkeys(names), numbers.__contains__):
        steps = list(run)
        for index, name in enumerate(steps, 1):
            places[name] = numbers[name] if is_layer else last + index / (len(steps) + 1) if layers else index
        last = places[steps[-1]]
    return places


def _mark(axes: Axes, suspects: Sequence[tuple[str, float]]) -> None:
    """A line at each, and the names of the first few."""
    for index, (name, x) in enumerate(suspects):
        axes.axvline(x, color=RED, linewidth=1, alpha=0.5, zorder=1, label=None if index else "suspect")
        if index < _MOST_LABELS:
            left = x > sum(axes.get_xlim()) / 2
            axes.annotate(
                label(name), (x, 1), (-4 if left else 4, -1 - 11 * index), axes.get_xaxis_transform(), "offset points",
                color=RED, ha="right" if left else "left", va="top", bbox={"color": "white", "alpha": 0.8, "pad": 0.5},
            )  # fmt: skip


def _errors(
    title: str, caption: str, model: ModelReport, layers: Sequence[LayerResult], points: Sequence[Point]
) -> Iterator[Chart]:
    local, accumulated = drawable(point[1] for point in points), drawable(point[2] for point in points)
    broken = np.array([any(number is not None and not number < math.inf for number in point[1:]) for point in points])
    if not (np.isfinite([local, accumulated]).any() or broken.any()):
        return
    names, ids = [name for name, _, _ in points], [result.id for result in layers]
    whole = [result.name for result in model.trace]
    places = _places(whole if set(whole) >= set(names) else names, layers)
    xs, is_layer = np.array([places[name] for name in names]), np.isin(names, ids)
    order, size = np.argsort(xs, kind="stable"), 18 if len(ids) < _CROWDED_LAYERS else 6

    def draw(axes: Axes) -> None:
        tolerance = model.run.tolerance if model.run and model.drift and model.run.tolerance else math.nan
        values = np.concatenate([local, accumulated, [tolerance]])
        error_axis(axes, values if np.isfinite(values).any() else np.ones(1), "relative error")
        layer_axis(axes, places, ids)
        if shown := [at for at in order if np.isfinite(accumulated[at])]:
            style = ".-" if len(shown) < _CROWDED_POINTS else "-"
            axes.plot(xs[shown], accumulated[shown], style, color=BLUE, linewidth=size / 12, label="total error")
        for mask, colour, name, area in ((~is_layer, GREY, "other step", size / 2), (is_layer, ORANGE, "BN", size)):
            if np.isfinite(local[mask]).any():
                axes.scatter(xs[mask], local[mask], area, colour, linewidths=0, zorder=3, label=f"own error, {name}")
        if broken.any():
            top = np.full(broken.sum(), axes.get_ylim()[1])
            axes.scatter(xs[broken], top, size, INK, marker="x", clip_on=False, label="NaN or Inf")
        if math.isfinite(tolerance):
            axes.axhline(tolerance, color=GREY, linewidth=0.9, linestyle="--")
            axes.text(1.005, tolerance, "output tolerance", transform=axes.get_yaxis_transform(), va="center", size=8)
        suspect = np.isin(names, _suspects(model))
        axes.scatter(xs[suspect], local[suspect], 36, RED, linewidths=0, zorder=4)
        _mark(axes, [(name, places[name]) for name in _suspects(model) if name in places])

    yield chart(title, caption, draw)


def _draw_shares(
    shown: Sequence[StepResult], rest: Sequence[StepResult], layers: set[str], suspects: Sequence[str], axes: Axes
) -> None:
    names, shares = [label(result.name) for result in shown], [result.share or 0 for result in shown]
    kinds = ["suspect" if part.name in suspects else "BN" if part.name in layers else "other step" for part in shown]
    if rest:
        names, kinds = [*names, f"the other {count(len(rest), 'step')}"], [*kinds, "the rest together"]
        shares.append(sum(result.share or 0 for result in rest))
    for kind, colour in (("suspect", RED), ("BN", ORANGE), ("other step", GREY), ("the rest together", "#d3d9df")):
        if rows := [row for row, other in enumerate(kinds) if other == kind]:
            axes.barh(rows, [shares[row] for row in rows], 0.7, color=colour, label=kind)
    for row, share in enumerate(shares):
        axes.annotate(percent(share), (max(share, 0), row), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.margins(x=0.08)
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def _draw_variances(layers: Sequence[LayerResult], suspects: Sequence[str], axes: Axes) -> None:
    floor, places = variance_axis(axes), {result.id: float(result.position or 0) for result in layers}
    layer_axis(axes, places, list(places))
    xs, width = np.array(list(places.values())), min(10, 420 / len(layers))
    least, lower, median, upper, largest = (
        variance_height(result.variance_quartiles[at] if result.variance_quartiles else None for result in layers)
        for at in range(5)
    )
    axes.vlines(xs, least, largest, BLUE, linewidth=min(1, width / 2), alpha=0.6, label="variances")
    axes.vlines(xs, lower, upper, BLUE, linewidth=width)
    axes.scatter(xs, median, max(width, 1.5) ** 2, INK, marker="_", zorder=3)
    epsilons = np.nan_to_num(variance_height(result.epsilon for result in layers), nan=floor)
    axes.stairs(
        epsilons, np.append(xs, xs[-1] + 1) - 0.5, baseline=None, color="#2e8b57", linewidth=1.4, label="epsilon"
    )
    odd = [places[result.id] for result in layers if result.min_variance is not None and result.max_variance is not None
           and not (result.min_variance > 0 and result.max_variance < math.inf)]  # fmt: skip
    if odd:
        axes.scatter(odd, [floor] * len(odd), 18, INK, marker="x", label="a variance is 0, negative, NaN or Inf")
    _mark(axes, [(name, places[name]) for name in suspects if name in places])


def _draw_statistics(layer: StaleLayer, axes: Axes) -> None:
    order = np.argsort(layer.seen_mean)
    sides = (
        ("stored", layer.stored_mean, layer.stored_variance, ORANGE),
        ("seen", layer.seen_mean, layer.seen_variance, BLUE),
    )
    for name, mean, variance, colour in sides:
        middle, deviation = np.array(mean)[order], np.sqrt(np.abs(variance))[order]
        axes.plot(middle, color=colour, drawstyle="steps-mid", label=f"{name} mean and deviation")
        axes.fill_between(
            range(len(order)), middle - deviation, middle + deviation, step="mid", color=colour, alpha=0.2, linewidth=0
        )
    axes.set_xlabel("channels, by their seen mean")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _draw_gaps(trend: Trend, axes: Axes) -> None:
    if scores := {step: gap.score for step, gap in zip(trend.steps, trend.gaps, strict=True) if gap and gap.score}:
        axes.plot(
            list(scores), [score.model for score in scores.values()], ".-", color=ORANGE, label="on stored statistics"
        )
        axes.plot(
            list(scores), [score.reference for score in scores.values()], ".-", color=BLUE, label="on the samples'"
        )
        axes.set_ylabel(label(next(iter(scores.values())).name))
    else:
        axes.plot(trend.steps, [gap.relative_error if gap else math.nan for gap in trend.gaps], ".-", color=BLUE)
        axes.set_ylabel("relative error of the outputs")
    axes.set_xlabel(trend.ordered_by)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))


def of_trend(trend: Trend) -> Iterator[Chart]:
    if any(trend.gaps):
        yield chart(
            "The gap", "The outputs on stored statistics, against those on the samples'.", partial(_draw_gaps, trend)
        )
    caption = "The layers that went wrong first are named. The axis is squeezed below 1e-9 and above 1e6."
    yield chart("Least variance of each layer", caption, partial(_draw_trend, trend, True), 4)
    yield chart("Dead channels", "Channels whose variance is below epsilon.", partial(_draw_trend, trend, False))


def _draw_trend(trend: Trend, variances: bool, axes: Axes) -> None:
    floor = variance_axis(axes) if variances else 0
    for index, layer in enumerate(trend.layers):
        values = np.array(layer.min_variance if variances else layer.dead_channels, float)
        heights = np.where(values <= 0, floor, variance_height(values)) if variances else values
        if index >= _MOST_LINES or (layer.first_collapse, layer.first_non_finite) == (None, None):
            axes.plot(trend.steps, heights, color=GREY, linewidth=0.7, alpha=0.5)
            continue
        name = " " + label(layer.id, 22)  # a legend leaves out what starts with "_"
        (line,) = axes.plot(trend.steps, heights, marker=".", zorder=3, label=name)
        if (at := layer.first_non_finite) is not None:
            axes.axvline(trend.steps[at], color=line.get_color(), linestyle=":")
            note, transform = "NaN or Inf\N{NO-BREAK SPACE}", axes.get_xaxis_transform()
            axes.text(trend.steps[at], 0.93, note, transform=transform, ha="right", va="top")
    axes.set_xlabel(trend.ordered_by)
    for axis in (axes.xaxis,) if variances else (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
