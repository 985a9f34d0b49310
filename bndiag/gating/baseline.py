"""The recorded state of each model, and what has changed since. docs/gate.md describes the file."""

import json
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bndiag.errors import BndiagError, summarize
from bndiag.files import atomic_file
from bndiag.gating.policy import Policy
from bndiag.records import SEVERITIES, Finding, ModelReport, Skipped
from bndiag.rules.baseline_change import finding as change
from bndiag.settings import rounding_level
from bndiag.wording import decode

BASELINE_VERSION = 1
_GROWTH = 3


@dataclass(frozen=True)
class Known:
    rule: str
    layer: str | None
    severity: str
    channels: tuple[int, ...]
    cause: str | None
    fitted_epsilon: float | None

    def covers(self, finding: Finding) -> bool:
        same = (finding.rule, finding.layer) == (self.rule, self.layer) and set(finding.channels) <= set(self.channels)
        same = same and finding.cause == self.cause
        same = same and math.isclose(finding.fitted_epsilon or 0, self.fitted_epsilon or 0, rel_tol=0.05)
        return same and SEVERITIES.index(finding.severity) >= SEVERITIES.index(self.severity)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Entry:
    """One model in one precision, against one reference. `drift` is None where it was not measured."""

    drift: float | None
    tolerance: float
    epsilons: dict[str, float | None]
    findings: tuple[Known, ...]

    @classmethod
    def of(cls, report: ModelReport) -> "Entry":
        assert report.run is not None
        layers = sorted((*report.layers, *report.layers_without_statistics), key=lambda each: each.id)
        findings = (each for each in report.findings if each.severity != "note")
        return cls(
            float(f"{report.drift.relative_error:.2g}") if report.drift else None,
            report.run.tolerance,
            {each.id: None if each.epsilon_source == "assumed" else float(f"{each.epsilon:.6g}") for each in layers},
            tuple(
                sorted(
                    (Known(f.rule, f.layer, f.severity, f.channels, f.cause, f.fitted_epsilon) for f in findings),
                    key=str,
                )
            ),
        )


Key = tuple[str, str, str]
"""The model's path, the precision, and what it ran against: "static", "exact", or the other side's path."""


class Baseline:
    def __init__(self, path: Path, must_exist: bool) -> None:
        self.path, self.entries = path, dict[Key, Entry]()
        if path.exists():
            self._read()
        elif must_exist:
            raise BndiagError(f"{path}: there is no such baseline; record it with --update-baseline")

    def _read(self) -> None:
        try:
            content = json.loads(decode(self.path.read_bytes()))
            if content["bndiag_baseline"] != BASELINE_VERSION:
                raise BndiagError(f"{self.path}: this baseline is of a newer format than bndiag reads; upgrade bndiag")
            for each in content["models"]:
                findings = [_known(f) for f in each["findings"]]
                if any(known.severity not in SEVERITIES for known in findings):
                    raise ValueError("a finding has an unknown severity")
                self.entries[str(each["path"]), str(each["precision"]), str(each["against"])] = Entry(
                    None if each["drift"] is None else float(each["drift"]),
                    float(each["tolerance"]),
                    {layer: None if value is None else float(value) for layer, value in each["epsilons"].items()},
                    tuple(findings),
                )
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise BndiagError(
                f"{self.path}: not a bndiag baseline, or damaged ({type(error).__name__}: {summarize(error, 80)}); "
                "restore it, or delete it and run with --update-baseline"
            ) from error

    def write(self) -> None:
        models = [_plain(key, self.entries[key]) for key in sorted(self.entries)]
        with atomic_file(self.path) as file:
            content = {"bndiag_baseline": BASELINE_VERSION, "models": models}
            file.write(json.dumps(content, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")

    def _portable(self, path: str) -> str:
        """Relative to the baseline and with "/", so that it holds from any folder and on any system."""
        try:
            return Path(os.path.relpath(path, self.path.parent)).as_posix() if Path(path).exists() else path
        except ValueError:  # another drive
            return Path(path).as_posix()

    def _key(self, report: ModelReport, static: bool) -> Key:
        assert report.run is not None
        against = " ".join(self._portable(each.path) for each in report.comparisons) or "exact"
        return self._portable(report.path), report.run.precision, "static" if static else against

    def record(self, report: ModelReport, static: bool) -> None:
        key, entry = self._key(report, static), Entry.of(report)
        before = self.entries[key].drift if key in self.entries else None
        same_side = before and entry.drift and (before > entry.tolerance) == (entry.drift > entry.tolerance)
        if before and entry.drift and same_side and 1 / 2 <= entry.drift / before <= 2:
            entry = replace(entry, drift=before)  # or every machine would rewrite the file
        self.entries[key] = entry

    def apply(self, report: ModelReport, policy: Policy, static: bool) -> tuple[ModelReport, Policy]:
        """The report with what was known suppressed and what has changed added, and the policy for it."""
        key, policy = self._key(report, static), replace(policy, new_warnings_fail=True)
        # The statistics are the same whatever was run, so another entry for this model still says something.
        related = [
            self.entries[each] for each in sorted(self.entries, key=lambda each: each[1] != key[1]) if each[0] == key[0]
        ]
        entry = self.entries.get(key) or next(iter(related), None)
        skipped = report.skipped
        if key not in self.entries and not (static and entry):
            what = "the baseline" if entry is None else "the baseline's drift"
            skipped += (Skipped(what, f"{self.path} has no entry for this run; add one with --update-baseline"),)
        if entry is None:
            return replace(report, skipped=skipped), policy
        now = Entry.of(report)
        changes = _layer_changes(entry, now)
        if key in self.entries and entry.drift is not None:
            grown = _drift_change(entry.drift, now.drift, key[1])
            changes += grown
            accepted = not grown and not entry.drift < entry.tolerance and now.tolerance >= entry.tolerance
            policy = replace(policy, drift_accepted=accepted)
        findings = (
            replace(each, suppressed="in the baseline") if any(known.covers(each) for known in entry.findings) else each
            for each in report.findings
        )
        ordered = sorted(
            (*findings, *changes), key=lambda each: (bool(each.suppressed), SEVERITIES.index(each.severity))
        )
        return replace(report, findings=tuple(ordered), skipped=skipped), policy


def _layer_changes(before: Entry, now: Entry) -> list[Finding]:
    changes = []
    for layer, epsilon in before.epsilons.items():
        if layer not in now.epsilons:
            message = f"this layer is gone; the model has {len(now.epsilons)} and had {len(before.epsilons)}"
            changes.append(change("lost-layer", message, layer))
        elif None not in (epsilon, current := now.epsilons[layer]) and current != epsilon:
            changes.append(change("epsilon", f"epsilon has changed from {epsilon:.6g} to {current:.6g}", layer))
    return changes


def _drift_change(before: float, now: float | None, precision: str) -> list[Finding]:
    if now is None:
        return [change("drift", f"the drift was {before:.1e}, and can no longer be measured")]
    if math.isfinite(before) and not now <= max(_GROWTH * before, rounding_level(precision)):
        return [change("drift", f"the drift has grown from {before:.1e} to {now:.1e}")]
    return []


def _known(item: dict[str, Any]) -> Known:
    channels = tuple(int(each) for each in item["channels"].split())
    fitted = None if item["fitted_epsilon"] is None else float(item["fitted_epsilon"])
    return Known(item["rule"], item["layer"], item["severity"], channels, item["cause"], fitted)


def _plain(key: Key, entry: Entry) -> dict[str, Any]:
    findings = [{**vars(each), "channels": " ".join(map(str, each.channels))} for each in entry.findings]
    return {
        **dict(zip(("path", "precision", "against"), key, strict=True)),
        "tolerance": entry.tolerance,
        "drift": entry.drift if entry.drift is None or math.isfinite(entry.drift) else str(entry.drift),
        "findings": findings,
        "epsilons": {
            layer: each if each is None or math.isfinite(each) else str(each) for layer, each in entry.epsilons.items()
        },
    }
