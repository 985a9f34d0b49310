"""What the charts share: their look, their axes, and their way into a page."""

import io
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from bndiag.numerics.formats import FP16, FP32, Array
from bndiag.support.wording import printable

BLUE, ORANGE, RED, GREY, INK = "#2563a8", "#d9822b", "#c62f2f", "#98a2ad", "#20262d"
_STYLE = {
    "svg.fonttype": "none", "svg.hashsalt": "bndiag", "text.parse_math": False, "font.size": 9,
    "font.family": "sans-serif", "font.sans-serif": ["DejaVu Sans", "Verdana"], "axes.spines.top": False,
    "axes.spines.right": False, "axes.edgecolor": GREY, "grid.color": "#e8ebee", "axes.axisbelow": True,
    "legend.frameon": False, "text.color": INK, "axes.unicode_minus": False,
}  # fmt: skip
_USUAL_DECADES, _SQUEEZE = (-9, 6), 12
_MOST_NAMES = 12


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
    return np.array([each if each is not None and 0 < each < math.inf else math.nan for each in values])


def layer_axis(axes: Axes, places: Mapping[str, float], layers: Sequence[str]) -> None:
    """A few layers are named. Many are numbered, as in the table."""
    axes.set_xlabel("BN layers in running order (# in the table)" if layers else "steps in running order")
    axes.set_xlim(min(0.5, *places.values()) - 0.1, max(len(layers) + 0.5, *places.values()) + 0.1)
    if 0 < len(layers) <= _MOST_NAMES:
        width = 130 // len(layers) if len(layers) > 3 else 40
        axes.set_xticks(range(1, len(layers) + 1), [label(each, width) for each in layers])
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
    axes.set_yticks(variance_height(ticks), [_power(each, None) for each in ticks])
    axes.set_ylim(floor - 0.7, float(variance_height([1e39])[0]) + 0.5)
    axes.set_ylabel("variance")
    for each, colour in ((FP16, ORANGE), (FP32, GREY)):
        for limit, name in ((each.largest, "largest"), (each.smallest_normal, "least normal")):
            (height,) = variance_height([limit])
            axes.axhline(height, color=colour, linewidth=0.9, linestyle="--")
            axes.text(1.005, height, f"{each.name} {name}", transform=axes.get_yaxis_transform(), va="center", size=8)
    return floor
