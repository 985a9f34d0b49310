"""One layer or step in the terminal: its kernels, its channels, and the path of its error to the output."""

import math
import re
from collections.abc import Collection, Sequence

from rich.console import Console

from bndiag.records import ChannelResult, LayerResult, StepResult
from bndiag.reports.phrases import figure, percent, place, ulps
from bndiag.reports.terminal.console import plain, print_hint, print_labelled, print_table
from bndiag.support.wording import count

_TOP_CHANNELS, _OP_WIDTH = 12, 17
_BATCH_NORM = re.compile("batch[_ ]?norm", re.IGNORECASE)
OWN_ERROR, TOTAL_ERROR, SHARE, ULPS = "own\nerror", "total\nerror", "share\nof drift", "max\nulps"
_TERM_ULPS, _GROWTH = "ulps of\nterms", "error\ngrowth"
_LEGEND = {
    OWN_ERROR: "the relative error that the step itself adds",
    TOTAL_ERROR: "the relative error of its output, with all that it inherits",
    ULPS: "the largest error, in units in the last place of the result",
    _TERM_ULPS: "the same, in units of the largest term that was added",
    _GROWTH: "the total error, divided by that of the step before",
    SHARE: "what starts here; negative if it offsets other steps' errors",
}
_PATH_HEADERS = ("path to the output", "op", OWN_ERROR, TOTAL_ERROR, _GROWTH, SHARE)


def show_legend(console: Console, headers: Collection[str]) -> None:
    for header, meaning in _LEGEND.items():
        if header in headers:
            print_hint(console, f"{' '.join(header.split())}: {meaning}")


def show_step(console: Console, path: Sequence[StepResult]) -> None:
    console.print()
    print_labelled(console, "step", place(path[0].name, path[0].module_path), "bold")
    _show_path(console, path)
    show_legend(console, _PATH_HEADERS)


def show_layer(console: Console, layer: LayerResult, everything: bool) -> None:
    console.print()
    print_labelled(console, "layer", place(layer.id, layer.module_path), "bold")
    kind = f"folded into {' and '.join(layer.folded_into)}" if layer.folded_into else layer.form
    epsilon = "unknown" if layer.epsilon is None else f"{layer.epsilon:.4g} ({layer.epsilon_source})"
    channels = count(layer.channel_count or 0, "channel")
    if layer.kind == "batch_norm":
        print_labelled(console, "", f"{kind}, {channels}, {layer.dtype}, {layer.mode} mode, epsilon {epsilon}")
    else:
        print_labelled(console, "", f"{layer.kind.replace('_', ' ')} ({kind}), {layer.dtype}, epsilon {epsilon}")
    if layer.max_square is not None:
        variances = f"variances from {figure(layer.min_variance)} to {figure(layer.max_variance)}"
        print_labelled(
            console, "saw", f"{variances}, and squares up to {figure(layer.max_square)} (fp16 ends at 6.6e+04)"
        )
    _show_kernels(console, layer)
    _show_channels(console, layer, everything)
    _show_path(console, layer.path)
    if layer.local_error is not None:
        show_legend(console, (OWN_ERROR, ULPS, _TERM_ULPS, *(_PATH_HEADERS if layer.path else ())))


def _show_kernels(console: Console, layer: LayerResult) -> None:
    rows = [
        (
            result.layout,
            result.kernel,
            figure(result.relative_error),
            figure(result.max_abs_error),
            ulps(result.error_ulps),
            ulps(result.term_ulps),
        )
        for result in layer.layouts
    ]
    if layer.input_source == "run":
        errors = (figure(layer.local_error), figure(layer.max_abs_error), ulps(layer.error_ulps), ulps(layer.term_ulps))
        rows.insert(0, ("in the run", "", *errors))
    if rows:
        console.print()
        print_table(console, ("recomputed", "kernel", OWN_ERROR, "max abs\nerror", ULPS, _TERM_ULPS), rows)


def _urgency(channel: ChannelResult) -> tuple[float, ...]:
    error = channel.error_ulps or 0
    return -len(channel.rules), -math.inf if math.isnan(error) else -error, channel.variance or 0


def _show_channels(console: Console, layer: LayerResult, everything: bool) -> None:
    channels = sorted(layer.channels, key=_urgency)[: None if everything else _TOP_CHANNELS]
    rows = [
        (
            str(result.channel),
            *map(plain, (result.scale, result.bias, result.mean, result.variance, result.gain)),
            ulps(result.error_ulps),
            result.rules[0] + f" +{len(result.rules) - 1}" * (len(result.rules) > 1) if result.rules else "",
        )
        for result in channels
    ]
    if rows:
        console.print()
        print_table(console, ("channel", "scale", "bias", "mean", "variance", "gain", ULPS, "rules"), rows)
    if len(layer.channels) > len(rows):
        print_hint(console, f"{count(len(layer.channels) - len(rows), 'more channel')}: --all lists them")


def _show_path(console: Console, path: Sequence[StepResult]) -> None:
    rows = [
        (
            step.module_path or step.name,
            "batch norm" if _BATCH_NORM.search(step.op) else step.op[:_OP_WIDTH],
            figure(step.local_error),
            figure(step.accumulated_error),
            "-" if step.amplification is None else f"x{plain(step.amplification)}",
            percent(step.share),
        )
        for step in path
    ]
    if rows:
        console.print()
        print_table(console, _PATH_HEADERS, rows)
