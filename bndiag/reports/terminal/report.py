"""A model's report in the terminal: verdict, what ran, findings, ranked layers, what was left out."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import PurePath

from rich.console import Console

from bndiag.options.settings import INT8
from bndiag.records import Finding, LayerResult, ModelReport, Report, Run
from bndiag.reports import phrases
from bndiag.reports.phrases import (
    TENSOR_HEADERS,
    figure,
    gravity,
    has_culprit,
    is_large,
    percent,
    since_baseline,
    tally,
    tensor_row,
    ulps,
    verdict,
)
from bndiag.reports.terminal.comparison import show_matching, show_pairs
from bndiag.reports.terminal.console import (
    SEVERITY_STYLES,
    print_hint,
    print_labelled,
    print_side_by_side,
    print_table,
    print_verdict,
    shorten,
    sparkline,
    text,
)
from bndiag.reports.terminal.layer import OWN_ERROR, SHARE, TOTAL_ERROR, ULPS, show_layer, show_legend, show_step
from bndiag.reports.terminal.probe import show_probes
from bndiag.reports.terminal.repair import show_repair, show_repair_verdict
from bndiag.reports.terminal.trend import show_trend
from bndiag.rules.wording import kind_of_step
from bndiag.support.wording import count

_STEPS_PER_SIDE = 6
_TOP_LAYERS, _TOP_STEPS, _FINDINGS_PER_RULE = 10, 3, 2
_MOST_DISTINCT = 6
_WIDE = 130
"""Terminal columns from which the layers' table shows every figure."""
_PLAIN_WIDTH = 100
_BARS = 11
_TOP_TENSORS = 5


def terminal_text(report: Report) -> str:
    console = Console(
        markup=False, highlight=False, emoji=False, color_system=None, force_jupyter=False, width=_PLAIN_WIDTH
    )
    with console.capture() as capture:
        show_report(console, report, everything=False)
        for problem in dict.fromkeys(filter(None, (report.error, *(model.error for model in report.models)))):
            print_labelled(console, "error", problem)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def show_report(console: Console, report: Report, *, everything: bool) -> None:
    if report.probes:
        show_probes(console, report, everything)
    if report.trend:
        show_trend(console, report, everything)
        return
    for index, model in enumerate(model for model in report.models if model.run):
        if index:
            console.print()
        _show_model(console, model, everything, brief=report.command == "gate" and not everything)
    if len(report.models) > 1 and report.command != "scan":
        console.print()
        console.print(text(tally(report), "bold"))


def _show_model(console: Console, model: ModelReport, everything: bool, brief: bool) -> None:
    """`brief` leaves out the tables, as a log wants."""
    assert model.run is not None
    if model.repair:
        show_repair_verdict(console, model)
    else:
        _show_verdict(console, model)
    for label, content in phrases.drift_lines(model, everything):
        print_labelled(console, label, content)
    _show_run(console, model.run, everything, any(side.role == "actual" for side in model.comparisons))
    for label, content in (*phrases.case_lines(model.run), *phrases.statistics_lines(model)):
        print_labelled(console, label, content)
    for comparison in model.comparisons:
        show_matching(console, comparison)
    layers = [*model.layers, *model.layers_without_statistics]
    layer = next((result for result in layers if result.channels or result.path), None)
    detailed = layer.id if layer else model.step_path[0].name if model.step_path else None
    if detailed:
        _show_findings(console, [finding for finding in model.findings if finding.layer == detailed], everything=True)
        if layer:
            show_layer(console, layer, everything)
        elif not model.tensors:
            show_step(console, model.step_path)
        show_tensors(console, model, everything, only=(detailed, *(layer.folded_into if layer else ())))
        show_pairs(console, model, everything=False, only=detailed)
    elif model.repair:
        show_repair(console, model.repair, phrases.module_paths(model))
        _show_findings(console, model.findings, everything)
    else:
        _show_findings(console, model.findings, everything)
        if model.tensors and not brief:
            show_tensors(console, model, everything)
            if everything and model.layers:
                show_legend(console, _show_layers(console, model.layers, with_shares=False))
        elif model.comparisons and not brief:
            show_pairs(console, model, everything)
        elif not brief:
            _show_ranking(console, model, everything)
    ending = list(_ending(model, everything, with_notes=not (everything or detailed)))
    if model.failures and (brief or everything):
        ending.append(("fails", "; ".join(model.failures)))
    if ending or gravity(model) == "error":
        console.print()
    for label, content in ending:
        print_labelled(console, label, content, SEVERITY_STYLES["error"] if label == "fails" else "dim")


def _ending(model: ModelReport, everything: bool, with_notes: bool) -> Iterator[tuple[str, str]]:
    if model.coverage and model.coverage.baseline_drift is not None:
        yield "outputs", since_baseline(model.coverage.baseline_drift)
    over_tolerance = bool(model.coverage and model.coverage.different)
    if model.drift and model.drift.summary and (everything or over_tolerance or has_culprit(model)):
        yield "cause", phrases.cause(model)
    if model.drift and model.drift.shares and everything:
        shares = (f"{kind_of_step(kind)} {percent(share)}" for kind, share in model.drift.shares.items())
        yield "shares", f"of the drift: {', '.join(shares)}"
    if with_notes and (notes := _notes(model.findings)):
        yield "notes", notes
    for skipped in model.skipped:
        yield "skipped", f"{skipped.what}: {skipped.reason}"


def _show_verdict(console: Console, model: ModelReport) -> None:
    line = verdict(model)
    room = max(console.width - len(line) - 2, console.width // 3)
    (name,) = shorten([model.path if len(model.path) <= room else PurePath(model.path).name], room)
    colour = {"error": "red", "warning": "yellow", "fine": "green"}[gravity(model)]
    print_verdict(console, f"{name}: {line}", f"bold {colour}")


def _show_run(console: Console, run: Run, everything: bool, has_suspect: bool) -> None:
    if run.backend is None and run.exact_device:
        manner = f"float64 on {run.exact_device}, to judge the suspect as {run.precision}"
        print_labelled(console, "ran", f"the model in {manner if has_suspect else run.precision}")
        print_labelled(console, "inputs", run.inputs or "")
    elif run.backend is None:
        print_labelled(console, "ran", f"nothing; the stored statistics were judged for {run.precision}")
    else:
        device = f"{run.device} ({run.device_name})" if run.device_name else run.device
        backend = f"{run.backend} {run.versions[run.backend]}"
        beside = "and in float32" if run.precision == INT8 and "onnx" in run.versions else "against float64"
        beside = f", {beside} on {run.exact_device}" if run.exact_device else ""
        print_labelled(console, "ran", f"{backend} on {device} {phrases.manner(run)}{beside}")
        for label, content in phrases.placement(run, everything):
            print_labelled(console, label, content)
        print_labelled(console, "inputs", run.inputs or "")
    if run.elements and (everything or run.mpmath_checked == run.elements):
        print_labelled(console, "checked", phrases.oracle_check(run))
    for assumption in run.assumptions:
        print_labelled(console, "assumed", assumption)


def _show_findings(console: Console, findings: Sequence[Finding], everything: bool) -> None:
    groups: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        if everything or finding.severity != "note":
            groups["ignored" if finding.suppressed else finding.severity, finding.rule].append(finding)
    for (severity, _), group in groups.items():
        apart = _are_distinct(group)
        shown = group if everything or apart else group[:_FINDINGS_PER_RULE]
        console.print()
        for finding in shown:
            print_labelled(console, severity, phrases.title(finding), SEVERITY_STYLES.get(severity, "dim"))
            print_labelled(console, "", finding.message + (f" [{finding.suppressed}]" if finding.suppressed else ""))
            if rows := phrases.step_rows(finding, None if everything else _STEPS_PER_SIDE):
                print_side_by_side(console, ("the model", "the other side"), rows)
            if finding.reproducer:
                print_labelled(console, "files", finding.reproducer)
            if everything and len(finding.steps) > 1:
                print_labelled(console, "steps", ", ".join(finding.steps))
            if apart and not finding.suppressed:
                print_labelled(console, "fix", finding.remedy)
        if len(group) > len(shown):
            print_labelled(console, "", f"and {count(len(group) - len(shown), 'more layer')}; --all lists them")
        for remedy in dict.fromkeys(finding.remedy for finding in shown if not (finding.suppressed or apart)):
            print_labelled(console, "fix", remedy)


def _are_distinct(group: Sequence[Finding]) -> bool:
    """Whether each is a mistake of its own, with its own remedy."""
    return len({finding.remedy for finding in group}) == len(group) <= _MOST_DISTINCT and all(
        finding.steps for finding in group
    )


def _notes(findings: Sequence[Finding]) -> str:
    groups: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        if finding.severity == "note":
            groups[finding.rule].append(finding)
    parts = []
    for rule, group in groups.items():
        channels = sum(len(finding.channels) for finding in group)
        parts.append(f"{rule} ({count(channels, 'channel')})" if channels else rule)
    return ", ".join(parts)


def _show_ranking(console: Console, model: ModelReport, everything: bool) -> None:
    """Without `everything`, only the layers and steps that are at fault: the figures of the rest are rounding noise."""
    layers = [*model.layers, *model.layers_without_statistics]
    shown, steps = layers, list(model.steps)
    culprit = has_culprit(model)
    if not everything:
        broken = model.drift.first_non_finite if model.drift else None
        blamed = {step.name for step in model.trace if culprit and (is_large(step.share) or step.name == broken)}
        steps = [result for result in steps if result.name in blamed][:_TOP_STEPS]
        blamed |= {
            finding.layer or ""
            for finding in model.findings
            if finding.severity == "error" and finding.rule != "stale-statistics"
        }
        shown = [result for result in layers if result.id in blamed][:_TOP_LAYERS]
    headers = _show_layers(console, shown, with_shares=everything or culprit) if shown else []
    if steps:
        step_headers = ("other step", "op", OWN_ERROR, TOTAL_ERROR, SHARE)
        rows = [
            (s.module_path or s.name, s.op, figure(s.local_error), figure(s.accumulated_error), percent(s.share))
            for s in steps
        ]
        console.print()
        print_table(console, step_headers, rows)
        headers += step_headers
    show_legend(console, headers)
    if len(layers) > len(shown):
        print_hint(console, f"--all lists {phrases.layer_count(model)}; --layer NAME shows one layer or step in full")


def _show_layers(console: Console, shown: Sequence[LayerResult], with_shares: bool) -> list[str]:
    """Returns the headers of the columns that there was room and data for."""
    wide, measured = console.width >= _WIDE, any(layer.local_error is not None for layer in shown)
    followed = any(layer.growth for layer in shown)
    ranked = followed and with_shares
    errors = [value for layer in shown for value in layer.growth if 0 < value < math.inf] or [1]
    top, bottom = max(errors), min(*errors, max(errors) / 100)
    columns: list[tuple[str, bool, Callable[[LayerResult], str]]] = [
        ("layer", True, lambda layer: layer.module_path or layer.id),
        ("channels", wide or not measured, lambda layer: _whole(layer.channel_count)),
        ("smallest\nvariance", True, lambda layer: figure(layer.min_variance)),
        ("epsilon", wide or not measured, lambda layer: "-" if layer.epsilon is None else f"{layer.epsilon:.3g}"),
        ("dead\nchannels", wide or not ranked, lambda layer: _whole(layer.dead_channels)),
        ("subnormal\nvariances", wide or not ranked, lambda layer: _whole(layer.subnormal_channels)),
        (OWN_ERROR, measured, lambda layer: _local(layer, followed)),
        (ULPS, measured, lambda layer: ulps(layer.error_ulps)),
        ("worst\nchannel", measured, lambda layer: _whole(layer.worst_channel)),
        (TOTAL_ERROR, ranked and wide, lambda layer: figure(layer.accumulated_error)),
        (SHARE, ranked, lambda layer: percent(layer.share)),
        ("error up to\nthe output", ranked, lambda layer: sparkline(console, layer.growth, _BARS, top, bottom)),
    ]
    kept = {header: cell for header, wanted, cell in columns if wanted}
    styles = [SEVERITY_STYLES[layer.severity] if layer.severity in ("error", "warning") else "" for layer in shown]
    console.print()
    print_table(console, list(kept), [[cell(layer) for cell in kept.values()] for layer in shown], styles)
    if followed and any(layer.input_source == "statistics" for layer in shown):
        print_hint(console, "* on random inputs with the layer's stored mean and variance")
    return list(kept)


def _whole(value: int | None) -> str:
    return "-" if value is None else str(value)


def _local(layer: LayerResult, others_ran: bool) -> str:
    return ("*" if others_ran and layer.input_source == "statistics" else "") + figure(layer.local_error)


def show_tensors(console: Console, model: ModelReport, everything: bool, only: Collection[str] = ()) -> None:
    """Those with the largest shares, or those of the steps `only`."""
    shown = [result for result in model.tensors if not only or result.step in only]
    if not (everything or only):
        shown = [result for result in shown[:_TOP_TENSORS] if result.share is not None]
    if not shown:
        return
    guilty = {
        finding.layer
        for finding in model.findings
        if finding.rule == "quantization-error" and finding.severity == "error"
    }
    styles = [SEVERITY_STYLES["error"] if result.step in guilty and is_large(result.share) else "" for result in shown]
    console.print()
    print_table(console, [header.replace(" ", "\n") for header in TENSOR_HEADERS], list(map(tensor_row, shown)), styles)
    print_hint(console, "own error: relative, against its float values; share: its signed part of the drift")
    if len(model.tensors) > len(shown) and not only:
        print_hint(console, f"--all lists {count(len(model.tensors), 'tensor')}; --layer NAME shows those of one step")
