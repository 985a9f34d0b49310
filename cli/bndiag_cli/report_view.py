"""A model's report in the terminal: verdict, what ran, findings, ranked layers, what was left out."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from rich.console import Console

from bndiag.records import Finding, LayerResult, ModelReport, Report, Run
from bndiag.reports.phrases import figure, gravity, percent, since_baseline, tally, ulps, verdict
from bndiag.support.wording import count, some
from bndiag_cli.comparison_view import show_matching, show_pairs
from bndiag_cli.layer_view import show_layer
from bndiag_cli.probe_view import show_probes
from bndiag_cli.repair_view import show_repair, show_repair_verdict
from bndiag_cli.terminal import SEVERITY_STYLES, print_labelled, print_table, print_verdict, shorten, sparkline, text
from bndiag_cli.trend_view import show_trend

_TOP_LAYERS, _TOP_STEPS, _FINDINGS_PER_RULE = 10, 3, 2
_WIDE = 110


def show_report(console: Console, report: Report, *, everything: bool) -> None:
    if report.probes:
        show_probes(console, report, everything)
    if report.trend:
        show_trend(console, report, everything)
        return
    for index, model in enumerate(each for each in report.models if each.run):
        if index:
            console.print()
        _show_model(console, model, everything, brief=report.command == "gate" and not everything)
    if len(report.models) > 1 and report.command != "scan":
        console.print()
        console.print(text(tally(report), "bold"))


def _show_model(console: Console, model: ModelReport, everything: bool, brief: bool) -> None:
    """`brief` leaves out the tables, as a log wants."""
    assert model.run is not None
    layers = [*model.layers, *model.layers_without_statistics]
    detailed = next((layer for layer in layers if layer.channels or layer.path), None)
    if model.repair:
        show_repair_verdict(console, model)
    else:
        _show_verdict(console, model)
    _show_run(console, model.run)
    for comparison in model.comparisons:
        show_matching(console, comparison)
    if detailed:
        _show_findings(console, [each for each in model.findings if each.layer == detailed.id], everything=True)
        show_layer(console, detailed, everything)
    elif model.repair:
        show_repair(console, model.repair)
        _show_findings(console, model.findings, everything)
    elif brief:
        _show_findings(console, model.findings, everything)
    elif model.comparisons:
        _show_findings(console, model.findings, everything)
        for comparison in model.comparisons:
            show_pairs(console, comparison, everything)
    else:
        _show_findings(console, model.findings, everything)
        _show_layers(console, layers, everything)
        _show_steps(console, model, everything)
    console.print()
    if model.coverage and model.coverage.baseline_drift is not None:
        print_labelled(console, "outputs", since_baseline(model.coverage.baseline_drift))
    if model.drift and model.drift.summary:
        print_labelled(console, "drift", model.drift.summary)
    if not (everything or detailed):
        _show_notes(console, model.findings)
    for each in model.skipped:
        print_labelled(console, "skipped", f"{each.what}: {each.reason}")
    if model.failures and (brief or everything):
        print_labelled(console, "fails", "; ".join(model.failures), SEVERITY_STYLES["error"])


def _show_verdict(console: Console, model: ModelReport) -> None:
    line = verdict(model)
    room = max(console.width - len(line) - 2, console.width // 3)
    (name,) = shorten([model.path if len(model.path) <= room else PurePath(model.path).name], room)
    colour = {"error": "red", "warning": "yellow", "fine": "green"}[gravity(model)]
    print_verdict(console, f"{name}: {line}", f"bold {colour}")


def _show_run(console: Console, run: Run) -> None:
    if run.backend is None and run.exact_device:
        print_labelled(
            console, "ran", f"the model in float64 on {run.exact_device}, to judge the dump as {run.precision}"
        )
        print_labelled(console, "inputs", run.inputs or "")
    elif run.backend is None:
        print_labelled(console, "ran", f"nothing; the stored statistics were judged for {run.precision}")
    else:
        device = f"{run.device} ({run.device_name})" if run.device_name else run.device
        backend = f"{run.backend} {run.versions[run.backend]}"
        precision = f"{'simulated ' * run.simulated}{run.precision}"
        print_labelled(console, "ran", f"{backend} on {device} in {precision}, against float64 on {run.exact_device}")
        print_labelled(console, "inputs", run.inputs or "")
    if run.elements:
        print_labelled(console, "mpmath", f"checked {run.mpmath_checked:,} of {run.elements:,} BN outputs")
    for assumption in run.assumptions:
        print_labelled(console, "assumed", assumption)


def _show_findings(console: Console, findings: Sequence[Finding], everything: bool) -> None:
    groups: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        if everything or finding.severity != "note":
            groups["ignored" if finding.suppressed else finding.severity, finding.rule].append(finding)
    for (severity, rule), group in groups.items():
        shown = group if everything else group[:_FINDINGS_PER_RULE]
        console.print()
        for finding in shown:
            place = f" at {finding.layer}" if finding.layer else ""
            print_labelled(console, severity, rule + place, SEVERITY_STYLES.get(severity, "dim"))
            print_labelled(console, "", finding.message + (f" [{finding.suppressed}]" if finding.suppressed else ""))
        if len(group) > len(shown):
            print_labelled(console, "", f"and {count(len(group) - len(shown), 'more layer')}; --all lists them")
        for remedy in dict.fromkeys(finding.remedy for finding in shown if not finding.suppressed):
            print_labelled(console, "fix", remedy)


def _show_notes(console: Console, findings: Sequence[Finding]) -> None:
    groups: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        if finding.severity == "note":
            groups[finding.rule].append(finding)
    parts = []
    for rule, group in groups.items():
        channels = sum(len(each.channels) for each in group)
        parts.append(f"{rule} ({count(channels, 'channel')})" if channels else rule)
    if parts:
        print_labelled(console, "notes", some(parts, len(parts)))


def _show_layers(console: Console, layers: Sequence[LayerResult], everything: bool) -> None:
    shown = layers if everything else layers[:_TOP_LAYERS]
    if not shown:
        return
    wide, measured = console.width >= _WIDE, any(layer.local_error is not None for layer in shown)
    followed = any(layer.growth for layer in shown)
    errors = [value for layer in shown for value in layer.growth if 0 < value < math.inf] or [1]
    top, bottom = max(errors), min(*errors, max(errors) / 100)
    columns = {
        "layer": [layer.id for layer in shown],
        "size": [str(layer.channel_count or "-") for layer in shown] if wide or not followed else None,
        "min var": [figure(layer.min_variance) for layer in shown],
        "epsilon": [f"{layer.epsilon:.3g}" for layer in shown] if wide or not measured else None,
        "dead": [_whole(layer.dead_channels) for layer in shown] if wide or not followed else None,
        "subn": [_whole(layer.subnormal_channels) for layer in shown] if wide or not followed else None,
        "local": [_local(layer, followed) for layer in shown] if measured else None,
        "ulps": [ulps(layer.error_ulps) for layer in shown] if measured else None,
        "ch": [_whole(layer.worst_channel) for layer in shown] if measured else None,
        "accum": [figure(layer.accumulated_error) for layer in shown] if followed and wide else None,
        "share": [percent(layer.share) for layer in shown] if followed else None,
        "growth": [sparkline(console, layer.growth, 16 if wide else 8, top, bottom) for layer in shown]
        if followed
        else None,
    }
    kept = {header: cells for header, cells in columns.items() if cells}
    styles = [SEVERITY_STYLES[layer.severity] if layer.severity in ("error", "warning") else "" for layer in shown]
    console.print()
    print_table(console, list(kept), list(zip(*kept.values(), strict=True)), styles)
    if followed and any(layer.input_source == "statistics" for layer in shown):
        console.print(text("* on inputs drawn from the layer's statistics", "dim"))
    if len(layers) > len(shown):
        more = count(len(layers) - len(shown), "more layer")
        console.print(text(f"{more}: --all lists them; --layer NAME shows one by channel", "dim"))


def _whole(value: int | None) -> str:
    return "-" if value is None else str(value)


def _local(layer: LayerResult, others_ran: bool) -> str:
    return ("*" if others_ran and layer.input_source == "statistics" else "") + figure(layer.local_error)


def _show_steps(console: Console, model: ModelReport, everything: bool) -> None:
    steps = model.steps if everything else model.steps[:_TOP_STEPS]
    if steps:
        rows = [(s.name, s.op, figure(s.local_error), figure(s.accumulated_error), percent(s.share)) for s in steps]
        console.print()
        print_table(console, ("other step", "op", "local", "accum", "share"), rows)
