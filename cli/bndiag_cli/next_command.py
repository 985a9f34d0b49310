"""The command to run after a failure, or after a finding that `fix` repairs."""

import os
from itertools import count, zip_longest
from pathlib import Path

from rich.console import Console
from rich.text import Text

from bndiag.options.configuration import find_configuration
from bndiag.options.settings import INT8
from bndiag.records import Finding, ModelReport, Report
from bndiag.reports.terminal.console import text
from bndiag.rules.evidence import SPENT_BUDGET
from bndiag_cli.options import JUDGING, REFERENCE, RUNNING, Given, quoted

_LABEL = "next    "
_FROM_A_REFERENCE = ("epsilon-mismatch", "epsilon-formula", "parameter-mismatch")
_OF_STEPS = (
    *("input-mismatch", "padding-mismatch", "activation-mismatch", "pooling-mismatch", "resize-mismatch"),
    *("weight-layout", "output-mismatch", "fold-mismatch", "weight-mismatch", "graph-mismatch", "frozen-value"),
)
_NOT_IN_THE_MODEL = ("other-input", "resize", "absent", "shape", "order", "count", "labels")
"""The causes among those that `fix` cannot correct."""
_FROM_SAMPLES = ("negative-variance", "non-finite-statistics", "stale-statistics", "untrained-statistics")
_NOT_REPAIRED = (".keras", ".h5", ".pt2", ".json")


def show_next_command(console: Console, report: Report, given: Given) -> None:
    """A long one goes on over several lines, in a form that a POSIX shell takes back."""
    words = _next_command(report, given)
    lines = ["bndiag"] if words else []
    for word, following in zip_longest(words, words[1:], fillvalue=""):
        room = len(word) + (len(following) + 1 if word.startswith("-") and not following.startswith("-") else 0)
        if os.name == "posix" and len(_LABEL + lines[-1]) + room + 3 > console.width and len(lines[-1]) > 12:
            lines[-1:] = [f"{lines[-1]} \\", " "]
        lines[-1] += f" {word}"
    for index, line in enumerate(lines):
        console.print(Text.assemble((" " * len(_LABEL) if index else _LABEL, "bold"), text(line)), soft_wrap=True)


def _next_command(report: Report, given: Given) -> list[str]:
    if any(probe.status == "fail" for probe in report.probes):
        return [
            "probe",
            *given.words(("kernel", "check", "device", "backend", "provider", "trust")),
            "--all",
            "--report",
            "probes.csv",
        ]
    flagged = given
    for model in (model for model in report.models if model.run):
        if report.command in ("gate", "compare"):  # fix and scan read no configuration
            given = flagged.over(find_configuration(flagged.get("config")).options_for(model.path)[0])
        urgent = [finding for finding in model.findings if finding.fails]
        worth_fixing = urgent
        if model.status == "reported":
            urgent = [finding for finding in model.findings if finding.severity == "error"]
            worth_fixing = urgent or [finding for finding in model.findings if finding.severity == "warning"]
        path, options = quoted(model.path), given.words((*RUNNING, *JUDGING))
        for finding in () if model.repair or report.trend else worth_fixing:
            if (flags := _repair_flags(model, finding, given)) is not None:
                return ["fix", path, "-o", quoted(_free_name(Path(model.path))), *flags, *options]
        is_cut_short = SPENT_BUDGET in model.skipped
        if urgent and not is_cut_short:
            return ["explain", urgent[0].rule]
        if model.status == "failed":
            sides = [word for comparison in model.comparisons for word in _side(comparison.role, comparison.path)]
            sides += given.words(REFERENCE[1:]) if sides else []
            return ["compare" if sides else "scan", path, *sides, *options, "--thorough" if is_cut_short else "--all"]
    return []


def _free_name(model: Path) -> str:
    names = (f"{model.stem}.fixed{number if number > 1 else ''}{model.suffix}" for number in count(1))
    return next(name for name in names if not Path(name).exists())


def _side(role: str, path: str) -> list[str]:
    return ["--ref" if role == "reference" else "--actual", quoted(path)]


def _repair_flags(model: ModelReport, finding: Finding, given: Given) -> list[str] | None:
    """What `fix` needs to repair this; None if it cannot, as when another runtime is at fault."""
    roles = {comparison.role: comparison.path for comparison in model.comparisons}
    if "actual" in roles or model.path.lower().endswith(_NOT_REPAIRED) or not model.run:
        return None
    if model.run.precision == INT8:  # fix takes its float values from the reference
        is_repaired = finding.rule == "quantization-error" and roles.get("reference", "").lower().endswith(".onnx")
        return _side("reference", roles["reference"]) if is_repaired and given.get("input") else None
    is_folded = any(result.id == finding.layer and result.folded_into for result in model.layers)
    departs = finding.rule in (*_FROM_A_REFERENCE, "fold-mismatch") and finding.severity == "error"
    if finding.cause in ("filters", "misplaced", "twice", "absent") or (
        is_folded and not departs and finding.rule not in _OF_STEPS
    ):
        return None
    if departs and given.get("source") and not roles:
        return None if finding.cause in ("values", "not-folded") else []
    of_steps = finding.rule in _OF_STEPS and finding.cause not in _NOT_IN_THE_MODEL
    if finding.rule in _FROM_A_REFERENCE or finding.cause == "model-training" or of_steps:
        if "onnx" not in model.run.versions and (of_steps or finding.rule in ("epsilon-mismatch", "batch-statistics")):
            return None  # a checkpoint's steps, epsilon and mode are in the source
        return [*_side("reference", roles["reference"]), *given.words(REFERENCE[1:])] if roles else None
    if finding.rule in _FROM_SAMPLES:
        return ["--recalibrate"] if given.get("input") and model.drift and finding.cause != "small-batches" else None
    if finding.rule == "precision-overflow" and finding.channels and finding.cause is None:
        stored_wide = all(result.dtype != "float16" for result in model.layers)
        precision = given.get("precision")
        if not stored_wide or precision not in (None, "fp16"):
            return None
        return [] if precision else ["--precision", "fp16"]
    can_move_the_mean = model.drift is not None or "onnx" in model.run.versions  # a checkpoint must run for it
    return [] if finding.rule == "cancellation" and finding.cause is None and can_move_the_mean else None
