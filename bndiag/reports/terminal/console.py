"""The pieces that the terminal views are made of. Names from a model are always plain text."""

import math
import os
import re
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from bndiag.reports.phrases import figure
from bndiag.support.wording import printable

SEVERITY_STYLES = {"error": "bold red", "warning": "yellow", "note": "dim"}
_LEAST_WIDTH, _LEAST_NAME_WIDTH = 72, 12
"""The columns that the widest table's figures need, with names that can still be told apart."""
_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.-~=+*#"
_OPERATOR_NAME = re.compile(r"/(BatchNormalization|FusedBatchNorm(V3)?|Conv|Gemm)$")  # exporters append it
_TEXT_COLUMNS = ("error up to\nthe output", "op", "rules", "kernel", "their tensor", "their layer", "matched\nby")


def new_console() -> Console:
    """A terminal that is too narrow wraps the lines, which is better than cutting a figure short."""
    return Console(markup=False, highlight=False, emoji=False, width=max(Console().width, _LEAST_WIDTH))


def text(content: str, style: str = "") -> Text:
    return Text(printable(content), style)


def plain(value: float | None) -> str:
    """Without an exponent where that is short."""
    if value is None or value == 0 or not 0.01 <= abs(value) < 1e5:
        return figure(value)
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def sparkline(console: Console, values: Sequence[float], width: int, top: float, bottom: float) -> str:
    """The values on a log scale from `bottom` to `top`; "!" marks NaN and Inf."""
    bars = _ASCII_BARS if console.options.ascii_only else _BARS
    span = math.log10(top / bottom) or 1
    if len(values) > width:
        values = [values[round(index * (len(values) - 1) / (width - 1))] for index in range(width)]
    levels = (math.log10(max(value, bottom) / bottom) / span if math.isfinite(value) else None for value in values)
    return "".join("!" if level is None else bars[min(int(level * len(bars)), len(bars) - 1)] for level in levels)


def shorten(names: Sequence[str], width: int) -> list[str]:
    """Fit names to a width. The parts that all share go first, then the start of what is left."""
    names = [printable(name) for name in names]
    if all(cell_len(name) <= width for name in names):
        return names
    names = [_OPERATOR_NAME.sub("", name) or name for name in names]
    if len(set(names)) > 1 and any(cell_len(name) > width for name in names):
        ending = _shared_ending(names)
        names = [name.removesuffix(ending) or name for name in names]
    cuts = [_fitted(name, width) for name in names]
    for cut in set(cuts):
        # Names that differ only before what was kept end where they part.
        if len(alike := {name for name, other in zip(names, cuts, strict=True) if other == cut}) > 1:
            ending = _shared_ending(alike)
            kept = {name: _fitted(name.removesuffix(ending), width - 2) + ".." for name in alike}
            cuts = [kept.get(name, other) for name, other in zip(names, cuts, strict=True)]
    return cuts


def _shared_ending(names: Iterable[str]) -> str:
    """From a separator on."""
    ending = os.path.commonprefix([name[::-1] for name in names])[::-1]  # noqa: RUF071
    return ending[match.start() :] if (match := re.search("[/.]", ending)) else ""


def _fitted(name: str, width: int) -> str:
    """With ".." for its start, if it is too long."""
    if cell_len(name) <= width:
        return name
    tail = name[2 - width :]
    while cell_len(tail) > width - 2:
        tail = tail[1:]
    return ".." + tail


def print_table(
    console: Console, headers: Sequence[str], rows: Sequence[Sequence[str]], styles: Iterable[str] = ()
) -> None:
    """The first column holds names, which give way so that no figure is ever cut."""
    columns = [[*header.splitlines(), *(row[index] for row in rows)] for index, header in enumerate(headers)]
    widths = [max(map(cell_len, column)) for column in columns[1:]]
    gap = 2 if sum(widths) + 2 * len(widths) + max(cell_len(row[0]) for row in rows) <= console.width else 1
    names = shorten([row[0] for row in rows], max(console.width - sum(widths) - gap * len(widths), _LEAST_NAME_WIDTH))
    table = Table(box=None, pad_edge=False, padding=(0, gap, 0, 0), header_style="bold")
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index == 0 or header in _TEXT_COLUMNS else "right")
    row_styles = list(styles) or [""] * len(rows)
    for name, row, style in zip(names, rows, row_styles, strict=True):
        table.add_row(*(text(cell) for cell in (name, *row[1:])), style=style)
    console.print(table)


def print_side_by_side(console: Console, headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Columns of text, indented as a labelled line's is."""
    grid = Table.grid(padding=(0, 3, 0, 0))
    for _ in headers:
        grid.add_column(overflow="fold")
    grid.add_row(*(text(header, "dim") for header in headers))
    for row in rows:
        grid.add_row(*map(text, row))
    console.print(Padding(grid, (0, 0, 0, 8), expand=False))


def print_hint(console: Console, content: str) -> None:
    console.print(text(content, "dim"))


def print_verdict(console: Console, line: str, style: str) -> None:
    """One that is too long breaks between its clauses."""
    lines: list[str] = []
    for clause in re.split("(?<=;) ", line):
        if lines and cell_len(f"{lines[-1]} {clause}") <= console.width:
            lines[-1] += f" {clause}"
        else:
            lines.append(clause)
    for row in lines:
        console.print(text(row, style))


def print_labelled(console: Console, label: str, content: str, style: str = "dim") -> None:
    """A short label, and text that wraps beside it."""
    grid = Table.grid(padding=(0, 1, 0, 0))
    grid.add_column(width=7, no_wrap=True)
    grid.add_column(overflow="fold")
    grid.add_row(text(label, style), text(content))
    console.print(grid)
