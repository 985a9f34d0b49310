"""One layer in the terminal: its kernels, its channels, and the path of its error to the output."""

import math

from rich.console import Console

from bndiag.records import ChannelResult, LayerResult
from bndiag.reports.phrases import figure, percent, ulps
from bndiag.support.wording import count
from bndiag_cli.terminal import plain, print_labelled, print_table, text

_TOP_CHANNELS = 12


def show_layer(console: Console, layer: LayerResult, everything: bool) -> None:
    console.print()
    print_labelled(console, "layer", layer.id, "bold")
    print_labelled(
        console,
        "",
        f"{layer.kind}, {count(layer.channel_count or 0, 'channel')}, {layer.dtype}, {layer.mode} mode, "
        f"epsilon {layer.epsilon:.4g} ({layer.epsilon_source})",
    )
    _show_kernels(console, layer)
    _show_channels(console, layer, everything)
    _show_path(console, layer)


def _show_kernels(console: Console, layer: LayerResult) -> None:
    rows = [
        (
            each.layout,
            each.kernel,
            figure(each.relative_error),
            figure(each.max_abs_error),
            ulps(each.error_ulps),
            ulps(each.term_ulps),
        )
        for each in layer.layouts
    ]
    if layer.input_source == "run":
        errors = (figure(layer.local_error), figure(layer.max_abs_error), ulps(layer.error_ulps), ulps(layer.term_ulps))
        rows.insert(0, ("in the run", "", *errors))
    if rows:
        console.print()
        print_table(console, ("recomputed", "kernel", "relative", "max abs", "ulps", "of terms"), rows)


def _urgency(channel: ChannelResult) -> tuple[float, ...]:
    error = channel.error_ulps or 0
    return -len(channel.rules), -math.inf if math.isnan(error) else -error, channel.variance or 0


def _show_channels(console: Console, layer: LayerResult, everything: bool) -> None:
    channels = sorted(layer.channels, key=_urgency)[: None if everything else _TOP_CHANNELS]
    rows = [
        (
            str(each.channel),
            *map(plain, (each.scale, each.bias, each.mean, each.variance, each.gain)),
            ulps(each.error_ulps),
            each.rules[0] + "+" * (len(each.rules) > 1) if each.rules else "",
        )
        for each in channels
    ]
    if rows:
        console.print()
        print_table(console, ("ch", "scale", "bias", "mean", "variance", "gain", "ulps", "rules"), rows)
    if len(layer.channels) > len(rows):
        console.print(text(f"{count(len(layer.channels) - len(rows), 'more channel')}: --all lists them", "dim"))


def _show_path(console: Console, layer: LayerResult) -> None:
    rows = [
        (
            step.name,
            "batch norm" if "batchnorm" in step.op.lower().replace("_", "").replace(" ", "") else step.op[:17],
            figure(step.local_error),
            figure(step.accumulated_error),
            "-" if step.amplification is None else f"x{plain(step.amplification)}",
            percent(step.share),
        )
        for step in layer.path
    ]
    if rows:
        console.print()
        print_table(console, ("path to the output", "op", "local", "accum", "amplif", "share"), rows)
