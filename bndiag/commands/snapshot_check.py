"""A model against the snapshot that a baseline holds of it."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from bndiag.errors import BndiagError, Unsupported
from bndiag.model import Model
from bndiag.records import ModelReport, Skipped
from bndiag.settings import Settings
from bndiag.snapshot import Snapshot
from bndiag.verdict.movement import NOTICEABLE, Movement

_WHAT = "the baseline's outputs"


class SnapshotCheck:
    """Runs the model only as far as needed: on this run's inputs, and on the `recorded` ones if they are others."""

    def __init__(self, model: Model, inputs: Any, settings: Settings, recorded: Snapshot | None) -> None:
        self._model, self._inputs, self._settings, self._recorded = model, inputs, settings, recorded
        self._runs = model.source is not None and not settings.static
        self._problem: Exception | None = None

    @cached_property
    def _current(self) -> Snapshot | None:
        from bndiag.analysis.snapshots import take_snapshot  # imports torch

        try:
            return take_snapshot(self._model, self._inputs, self._settings)
        except (BndiagError, Unsupported) as error:
            self._problem = error
            return None

    def _on_recorded_inputs(self, recorded: Snapshot) -> Snapshot | None:
        from bndiag.analysis.snapshots import retake_snapshot

        if self._current is None or self._current.has_inputs_of(recorded):
            return self._current
        self._problem = BndiagError("the inputs are not those on which they were recorded")
        if not (recorded.recipe.files or recorded.recipe.shapes):
            return None
        try:
            again = retake_snapshot(self._model, recorded.recipe, self._settings)
        except (BndiagError, Unsupported) as error:
            self._problem = BndiagError(f"the recorded inputs cannot be used ({error})")
            return None
        return again if again.has_inputs_of(recorded) else None

    def to_record(self) -> Snapshot | None:
        """The recorded one if nothing has changed, so that the file does not. It is the recorded one from then on."""
        recorded, current = self._recorded, self._current if self._runs else None
        self._recorded = current
        if (
            recorded
            and current
            and (current.has_inputs_of(recorded) or (current.recipe.shapes and recorded.recipe.shapes))
        ):
            now = self._on_recorded_inputs(recorded)
            same_names = now and (list(now.layers), list(now.outputs)) == (
                list(recorded.layers),
                list(recorded.outputs),
            )
            same_files = [path.resolve() for _, path in current.recipe.files] == [
                path.resolve() for _, path in recorded.recipe.files
            ]
            limit = min(NOTICEABLE, self._settings.tolerance_for("fp32"))
            if now and same_names and same_files and not Movement.between(recorded, now).exceeds(limit, now.layers):
                return recorded
        return current

    def compare(self, report: ModelReport, baseline: Path) -> tuple[ModelReport, Movement | None]:
        """The report with what could not be compared, and the movement if it could."""
        assert report.run is not None
        assert report.coverage is not None
        recorded = self._recorded
        if not self._runs or report.coverage.not_compared:
            return report, None
        if recorded is None:
            advice = f", since {self._problem}" if self._problem else "; --update-baseline adds it"
            note = f"{baseline} has no snapshot of this model's outputs, so a changed weight goes unseen{advice}"
            return replace(report, run=replace(report.run, assumptions=(*report.run.assumptions, note))), None
        if recorded.recipe.weights != self._settings.weights:
            skipped = Skipped(_WHAT, "they were recorded with other --weights", "baseline")
            return replace(report, skipped=(*report.skipped, skipped)), None
        if now := self._on_recorded_inputs(recorded):
            return report, Movement.between(recorded, now)
        reason = f"{self._problem}; if that is meant, run the gate with --update-baseline"
        if report.comparisons and report.drift:  # the reference has vouched for the outputs
            return replace(report, skipped=(*report.skipped, Skipped(_WHAT, reason, "baseline"))), None
        return replace(report, coverage=replace(report.coverage, not_compared={_WHAT: reason})), None
