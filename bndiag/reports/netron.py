"""An attachment for Netron, which shows each node's errors and findings in its sidebar."""

import json
from collections import defaultdict
from collections.abc import Iterator

from bndiag.records import ModelReport, Report
from bndiag.reports.phrases import figure, percent, verdict
from bndiag.support.wording import printable

_KINDS = ("node", "value")
"""A node without a name is known by its output, which Netron calls a value."""


def to_netron(report: Report) -> str:
    """It is for the first model, which its verdict names."""
    model = report.models[0] if report.models else ModelReport(path="", status="error", error="no model was checked")
    nodes = {layer.id: layer.folded_into for layer in model.layers if layer.folded_into}
    findings: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for finding in model.findings:
        steps = (step.name for step in finding.model_steps)
        for place in dict.fromkeys(filter(None, (finding.layer, *finding.steps, *steps))) or [""]:
            findings[place].append((f"{finding.severity} {finding.rule}", f"{finding.message}; fix: {finding.remedy}"))

    def entries(place: str, name: str, value: str) -> list[dict[str, str]]:
        targets = [(kind, node) for node in nodes.get(place, [place]) for kind in _KINDS] if place else [("model", "")]
        return [{"kind": kind, "target": target, "name": name, "value": printable(value)} for kind, target in targets]

    metadata = entries("", "bndiag", f"{model.path}: {verdict(model)}")
    for place, found in findings.items():
        for title in dict(found):
            metadata += entries(place, title, " | ".join(text for other, text in found if other == title))
    metrics = [entry for figures in _figures(model) for entry in entries(*figures)]
    attachment = {"signature": "netron:attachment", "producer": "bndiag", "metadata": metadata, "metrics": metrics}
    return json.dumps(attachment, indent=1) + "\n"


def _figures(model: ModelReport) -> Iterator[tuple[str, str, str]]:
    """Each with its step or layer, and its name."""
    errors = [(step.name, "own error", step.local_error) for step in model.trace]
    errors += [(step.name, "total error", step.accumulated_error) for step in model.trace]
    for comparison in model.comparisons:
        errors += [
            (pair.model, f"own difference from the {comparison.role}", pair.residual) for pair in comparison.pairs
        ]
        errors += [
            (pair.model, f"total difference from the {comparison.role}", pair.accumulated_error)
            for pair in comparison.pairs
        ]
    yield from ((place, name, figure(error)) for place, name, error in errors if error is not None)
    yield from ((step.name, "share of drift", percent(step.share)) for step in model.trace if step.share is not None)
