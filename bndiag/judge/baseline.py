"""The recorded state of each model, and what has changed since."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bndiag.errors import BndiagError
from bndiag.judge.baseline_file import Entry, Key, Known, portable, read_entries, write_entries
from bndiag.judge.decision import Policy
from bndiag.judge.snapshot import Movement, Snapshot
from bndiag.options.settings import INT8, Settings, rounding_level
from bndiag.outcomes import spell_score
from bndiag.records import SEVERITIES, Finding, LayerResult, ModelReport, Skipped
from bndiag.rules import quantization_error
from bndiag.rules.baseline_change import finding as change
from bndiag.support.files import locked
from bndiag.support.wording import count

_GROWTH = 3
"""Another machine's rounding does not make a drift this many times larger."""
_SAME_DRIFT = 2
"""A drift within this factor of the recorded one leaves it, or every machine would rewrite the file."""
_SAME_FIT = 0.05
"""A fitted epsilon varies by less than this between machines."""


class Baseline:
    def __init__(self, path: Path, must_exist: bool) -> None:
        if must_exist and not path.exists():
            raise BndiagError(f"{path}: there is no such baseline; record it with --update-baseline")
        self.path, self.entries = path, read_entries(path) if path.exists() else {}
        self.recorded: dict[Key, Entry] = {}

    def write(self, recorded: dict[Key, Entry]) -> None:
        """Only these, since another run may have updated the file meanwhile."""
        with locked(self.path):
            stored = read_entries(self.path) if self.path.exists() else {}
            write_entries(self.path, stored | recorded)

    def _key(self, report: ModelReport, static: bool) -> Key:
        assert report.run is not None
        paths = (report.path, *(comparison.path for comparison in report.comparisons))
        model, *others = (portable(path, self.path) if Path(path).exists() else path for path in paths)
        return model, report.run.precision, "static" if static else " ".join(others) or "exact"

    def _recorded_key(self, key: Key) -> Key:
        """A comparison of a quantised model may have been recorded under the precision of its floats."""
        as_float = key[0], "fp32", key[2]
        is_so = key[1] == INT8 and key[2] != "exact" and key not in self.entries and as_float in self.entries
        return as_float if is_so else key

    def _related(self, key: Key) -> list[Entry]:
        """This run's entry first. The statistics and the float64 run are the same whatever was run."""
        keys = [entry for entry in self.entries if entry[0] == key[0]]
        return [self.entries[other] for other in sorted(keys, key=lambda other: (other != key, other[1] != key[1]))]

    def snapshot_for(self, report: ModelReport) -> Snapshot | None:
        return next((entry.snapshot for entry in self._related(self._key(report, False)) if entry.snapshot), None)

    def record(self, report: ModelReport, settings: Settings, snapshot: Snapshot | None) -> None:
        key, entry = self._key(report, settings.static), replace(_entry_of(report, settings), snapshot=snapshot)
        before = self.entries[key].drift if key in self.entries else None
        if before and entry.drift:
            same_side = (before > entry.tolerance) == (entry.drift > entry.tolerance)
            if same_side and 1 / _SAME_DRIFT <= entry.drift / before <= _SAME_DRIFT:
                entry = replace(entry, drift=before)
        self.entries[key] = self.recorded[key] = entry

    def apply(
        self, report: ModelReport, policy: Policy, settings: Settings, movement: Movement | None
    ) -> tuple[ModelReport, Policy]:
        """The report with what was known suppressed and what has changed added, and the policy for it.

        `movement` is since the snapshot.
        """
        static = settings.static
        key, policy = self._recorded_key(self._key(report, static)), replace(policy, new_warnings_fail=True)
        entry, skipped = next(iter(self._related(key)), None), report.skipped
        if key not in self.entries and not (static and entry):
            what = "the baseline" if entry is None else "the baseline's drift"
            skipped += (
                Skipped(what, f"{self.path} has no entry for this run; add one with --update-baseline", "baseline"),
            )
        if entry is None:
            return replace(report, skipped=skipped), policy
        now = _entry_of(report, settings)
        assert report.coverage is not None
        # With a snapshot to vouch for what they compute, layers that are only named otherwise are not lost.
        renamed = movement and Counter(entry.epsilons.values()) == Counter(now.epsilons.values())
        changes = [finding for finding in _layer_changes(entry, now) if not (renamed and finding.cause == "lost-layer")]
        if movement:
            changes = _with_movement(changes, movement, now, _for_review(movement, entry, report))
            report = replace(report, coverage=replace(report.coverage, baseline_drift=movement.outputs))
        if key in self.entries and entry.drift is not None and (report.drift or not report.comparisons):
            grown = _drift_change(entry.drift, now.drift, key[1])
            changes += grown
            mismatched = any(known.rule == "output-mismatch" for known in entry.findings)
            was_over = mismatched or entry.differs or not entry.drift < entry.tolerance
            tightened = settings.tolerance is not None and now.tolerance < entry.tolerance
            policy = replace(policy, drift_accepted=was_over and not (grown or tightened))
        elif movement and not settings.precision and not any(entry[:2] == key[:2] for entry in self.entries):
            changes += _precision_change(entry, now, key[1]) if key[1] != INT8 else []  # the snapshot shows a quantiser
        ordered = [
            *(_suppressed_if_known(finding, entry, policy.drift_accepted) for finding in report.findings),
            *changes,
        ]
        ordered.sort(key=lambda finding: (bool(finding.suppressed), SEVERITIES.index(finding.severity)))
        return replace(report, findings=tuple(ordered), skipped=skipped), policy


def _entry_of(report: ModelReport, settings: Settings) -> Entry:
    """Without the folded layers that only a reference has shown, which a run without it would seem to have lost."""
    assert report.run is not None
    layers = sorted((*report.layers, *report.layers_without_statistics), key=lambda result: result.id)
    layers = [result for result in layers if settings.source or not result.folded_into]
    findings = (finding for finding in report.findings if finding.severity != "note")
    known = (Known(f.rule, f.layer, f.severity, f.channels, f.cause, f.fitted_epsilon) for f in findings)
    return Entry(
        float(f"{report.drift.relative_error:.2g}") if report.drift else None,
        report.run.tolerance,
        {result.id: _recorded_epsilon(result) for result in layers},
        tuple(sorted(known, key=str)),
        differs=bool(report.drift and report.drift.excess > 1),
        score=float(f"{report.drift.score.model:.4g}") if report.drift and report.drift.score else None,
    )


def _recorded_epsilon(layer: LayerResult) -> float | None:
    return None if layer.epsilon is None or layer.epsilon_source == "assumed" else float(f"{layer.epsilon:.6g}")


def _suppressed_if_known(finding: Finding, entry: Entry, drift_accepted: bool) -> Finding:
    """Which tensors lead in an accepted drift differs between machines."""
    is_known = any(_covers(known, finding) for known in entry.findings)
    is_known |= drift_accepted and finding.rule == quantization_error.NAME and finding.severity == "error"
    return replace(finding, suppressed="in the baseline") if is_known else finding


def _covers(known: Known, finding: Finding) -> bool:
    return (
        (finding.rule, finding.layer, finding.cause) == (known.rule, known.layer, known.cause)
        and set(finding.channels) <= set(known.channels)
        and math.isclose(finding.fitted_epsilon or 0, known.fitted_epsilon or 0, rel_tol=_SAME_FIT)
        and SEVERITIES.index(finding.severity) >= SEVERITIES.index(known.severity)
    )


def _layer_changes(before: Entry, now: Entry) -> list[Finding]:
    changes = []
    for layer, epsilon in before.epsilons.items():
        if layer not in now.epsilons:
            message = f"this layer is gone; the model has {len(now.epsilons)} and had {len(before.epsilons)}"
            changes.append(change("lost-layer", message, layer))
        elif None not in (epsilon, current := now.epsilons[layer]) and current != epsilon:
            changes.append(change("epsilon", f"epsilon has changed from {epsilon:.6g} to {current:.6g}", layer))
    return changes


def _with_movement(changes: Sequence[Finding], movement: Movement, now: Entry, review: str) -> list[Finding]:
    """A layer that is known to have changed, and is the first that moved, gets no second finding."""
    if not movement.is_too_large(now.epsilons):
        return list(changes)
    first = movement.first_layer(now.epsilons)
    moved = movement.reshaped or f"the outputs have moved by {movement.outputs:.1e} since the baseline was recorded"
    if movement.is_in_small_columns and not movement.reshaped:
        moved = "a column that is small beside the others has moved since the baseline was recorded"
    moved += review
    if first and first in (finding.layer for finding in changes):
        return [
            replace(change, message=f"{change.message}, and {moved}") if change.layer == first else change
            for change in changes
        ]
    if first:
        distance = movement.layers[first]
        size = f"by {distance:.1e}" if math.isfinite(distance) else "to another shape or NaN"
        moved += f"; this is the first layer whose result has moved, {size}"
    elif movement.layers:
        moved += "; no batch norm, convolution or matrix multiplication has, so look at the steps after them"
    return [change("outputs", moved, first), *changes]


def _for_review(movement: Movement, before: Entry, report: ModelReport) -> str:
    """What someone who has retrained the model wants to know."""
    words = [f"{movement.flipped:,} of {count(movement.predictions, 'prediction')} flipped"] * bool(
        movement.predictions
    )
    if report.drift and (score := report.drift.score) and before.score is not None:
        words.append(
            f"the {score.name} went from {spell_score(score, before.score)} to {spell_score(score, score.model)}"
        )
    return f" ({', and '.join(words)})" if words else ""


def _drift_change(before: float, now: float | None, precision: str) -> list[Finding]:
    if now is None:
        return [change("drift", f"the drift was {before:.1e}, and can no longer be measured")]
    if math.isfinite(before) and not now <= max(_GROWTH * before, rounding_level(precision)):
        return [change("drift", f"the drift has grown from {before:.1e} to {now:.1e}")]
    return []


def _precision_change(before: Entry, now: Entry, precision: str) -> list[Finding]:
    """The float64 run does not see a new Cast, which would only raise the tolerance."""
    if before.drift is None or now.drift is None or now.drift <= max(_GROWTH * before.drift, before.tolerance):
        return []
    message = (
        f"the model now computes in {precision}, and its drift has grown from {before.drift:.1e} to {now.drift:.1e}"
    )
    return [change("precision", message)]
