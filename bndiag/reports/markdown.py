"""The report as Markdown, for a pull request or a step summary."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from bndiag.records import Finding, ModelReport, Report
from bndiag.reports.phrases import (
    TENSOR_HEADERS,
    context,
    figure,
    has_culprit,
    is_large,
    percent,
    tally,
    tensor_row,
    verdict,
)
from bndiag.support.wording import printable

_MOST_FINDINGS, _TOP_LAYERS = 50, 5


def _text(content: str) -> str:
    """Whatever could start markup, a link, a mention or an emoji becomes a character reference."""
    return re.sub(r"[\\`*_\[\]<>|&~#$@!]|:(?=\S)|(?<=www)\.", lambda match: f"&#{ord(match[0])};", printable(content))


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    lines = ["| " + " | ".join(map(_text, row)) + " |" for row in rows]
    return ["| " + " | ".join(headers) + " |", "|" + "---|" * len(headers), *lines, ""] if lines else []


def _finding_row(finding: Finding) -> tuple[str, ...]:
    severity = f"ignored {finding.severity}" if finding.suppressed else finding.severity
    place = finding.module_path or finding.layer or "-"
    return severity, finding.rule, place, finding.message, finding.suppressed or finding.remedy


def _section(model: ModelReport) -> list[str]:
    shown = [finding for finding in model.findings if finding.severity != "note"]
    lines = [f"### {_text(model.path)}", "", f"**{_text(verdict(model))}**", ""]
    lines += _table(("Severity", "Rule", "Layer", "Finding", "Remedy"), map(_finding_row, shown[:_MOST_FINDINGS]))
    if len(shown) > _MOST_FINDINGS:
        lines += [f"{len(shown) - _MOST_FINDINGS} more findings are in the JSON report.", ""]
    lines += _table(
        ("Layer", "Smallest variance", "Own relative error", "Share of the drift"),
        (
            (layer.module_path or layer.id, figure(layer.min_variance), figure(layer.local_error), percent(layer.share))
            for layer in (*model.layers[:_TOP_LAYERS], *model.layers_without_statistics[:_TOP_LAYERS])
            if layer.severity in ("error", "warning") or (has_culprit(model) and is_large(layer.share))
        ),
    )
    ranked = [result for result in model.tensors[:_TOP_LAYERS] if result.share is not None]
    lines += _table([header.capitalize() for header in TENSOR_HEADERS], map(tensor_row, ranked))
    lines += [f"- {label.capitalize()}: {_text(content)}" for label, content in context(model)]
    if notes := Counter(finding.rule for finding in model.findings if finding.severity == "note"):
        lines.append(f"- Notes: {', '.join(f'{rule} ({times})' for rule, times in notes.items())}")
    return [*lines, ""]


def to_markdown(report: Report) -> str:
    sections = (line for model in report.models for line in _section(model))
    return "\n".join([f"## bndiag {report.command}: {tally(report)}", "", *sections])
