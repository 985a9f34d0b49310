"""A repair in the terminal."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import PurePath

from rich.console import Console

from bndiag.outcomes import deciding_measure, in_task_terms, scores, spell_score
from bndiag.records import Change, ModelReport, Repair
from bndiag.reports.phrases import figure, mixed_precision, place, recalibration_lines, short_name, unproved
from bndiag.reports.terminal.console import print_labelled, print_verdict, text
from bndiag.support.wording import count

_MOST_LISTED = 3
"""More layers with the same change share a line."""


def show_repair_verdict(console: Console, model: ModelReport) -> None:
    repair = model.repair
    assert repair is not None
    errors = sum(finding.fails for finding in model.findings)
    line = f"{PurePath(repair.output).name}: {'written' if repair.written else 'not written (dry run)'}, "
    line += f"{count(len(repair.changes), 'change')}, {count(errors, 'error')} left; "
    if model.drift:
        line += f"drift from {short_name(model.drift.against)}: "
        line += f"{figure(repair.drift_before)} before, {figure(repair.drift_after)} after"
    else:
        line += "drift not measured"
    if (mixed := repair.mixed_precision) and model.run and model.drift:
        if not model.drift.relative_error <= model.run.tolerance:
            line += f", over the tolerance of {model.run.tolerance:.2g}"
        deciding = deciding_measure(model.drift, model.run.tolerance)
        line += "".join(f"; {words}" for words in ([deciding] if deciding else in_task_terms(model.drift, True)))
        line += f" ({mixed.predictions_before.changed:,} before)" if mixed.predictions_before else ""
    elif repair.recalibration and (score := repair.recalibration.score):
        line += f"; {score.name} {spell_score(score, score.model)} before, {spell_score(score, score.reference)} after"
    elif model.drift and model.drift.score:
        line += f"; {scores(model.drift.score)}"
    colour = "red" if model.status == "failed" else "yellow" if repair.not_proved else "green"
    print_verdict(console, "; ".join([line, *unproved(repair)]), f"bold {colour}")


def show_repair(console: Console, repair: Repair, module_paths: Mapping[str, str]) -> None:
    if repair.changes or repair.source_changes or repair.mixed_precision:
        console.print()
    alike: dict[str, list[Change]] = defaultdict(list)
    for change in repair.changes:
        alike[change.description].append(change)
    for group in alike.values():
        is_many = len(group) > _MOST_LISTED
        for change in group[:1] if is_many else group:
            layer = place(change.layer, module_paths.get(change.layer))
            layer += f" and {count(len(group) - 1, 'more layer')}" if is_many else ""
            channels = f" ({count(len(change.channels), 'channel')})" if change.channels and not is_many else ""
            print_labelled(console, "changed", f"{layer}{channels}: {change.description}", "bold")
    mixed = repair.mixed_precision
    for label, content in mixed_precision(mixed) if mixed else recalibration_lines(repair):
        print_labelled(console, label, content)
    if (repair.changes or mixed) and repair.proved:
        print_labelled(console, "proved", "; ".join(repair.proved))
    # Lines to copy are not wrapped.
    if repair.source_changes:
        print_labelled(
            console, "source", "the file cannot hold these changes; make them where the model is built:", "yellow"
        )
        for line in repair.source_changes:
            console.print(text(f"        {line}"), soft_wrap=True)
    if mixed and mixed.nodes_to_exclude:
        print_labelled(console, "again", "to quantise the float model again instead, pass onnxruntime's quantiser:")
        console.print(text(f"        nodes_to_exclude={list(mixed.nodes_to_exclude)!r}"), soft_wrap=True)
    if repair.keep_in_fp32 and not mixed:
        print_labelled(
            console, "fp32", "these must stay in fp32; pass onnxruntime's convert_float_to_float16:", "yellow"
        )
        console.print(text(f"        node_block_list={list(repair.keep_in_fp32)!r}"), soft_wrap=True)
