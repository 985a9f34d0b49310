"""A model against the snapshot that a baseline holds of it."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from bndiag.errors import BndiagError, Unsupported
from bndiag.graph.model import Model
from bndiag.job import Inputs
from bndiag.judge.snapshot import NOTICEABLE, Movement, Snapshot
from bndiag.options.settings import Settings
from bndiag.records import ModelReport, Skipped
from bndiag.support.wording import some, spell_shape

_WHAT = "the baseline's outputs"


class SnapshotCheck:
    """Runs the model only as far as needed: on this run's inputs, and on the recorded ones if they are others."""

    def __init__(self, model: Model, inputs: Inputs, settings: Settings) -> None:
        self._model, self._inputs, self._settings = model, inputs, settings
        self._tolerance = settings.tolerance_for(model.stored_format.name)  # the float64 run knows no --precision
        self._runs = model.source is not None and not settings.static
        self._problem: Exception | None = None

    @cached_property
    def _current(self) -> Snapshot | None:
        from bndiag.judge.snapshot_run import take_snapshot  # imports torch

        try:
            return take_snapshot(self._model, self._inputs, self._settings)
        except (BndiagError, Unsupported) as error:
            self._problem = error
            return None

    def _on_recorded_inputs(self, recorded: Snapshot) -> Snapshot | None:
        from bndiag.judge.snapshot_run import retake_snapshot

        if self._current is None or self._current.has_inputs_of(recorded):
            return self._current
        self._problem = BndiagError("the inputs are not those on which they were recorded")
        before, now = (some(spell_shape(given.shape) for given in one.inputs) for one in (recorded, self._current))
        if before != now:
            self._problem = BndiagError(f"they were recorded on a batch of {before}, and the model now gets {now}")
        if not (recorded.recipe.files or recorded.recipe.shapes):
            return None
        try:
            again = retake_snapshot(self._model, recorded, self._settings)
        except (BndiagError, Unsupported) as error:
            self._problem = BndiagError(f"the recorded inputs cannot be used ({error})")
            return None
        return again if again.has_inputs_of(recorded) else None

    def to_record(self, recorded: Snapshot | None) -> Snapshot | None:
        """The `recorded` one if nothing has changed, so that the file does not."""
        current = self._current if self._runs else None
        if not (recorded and recorded.survey and current and _is_as_good(recorded, current)):
            return current
        now = self._on_recorded_inputs(recorded)
        if now is None or (list(now.layers), list(now.outputs)) != (list(recorded.layers), list(recorded.outputs)):
            return current
        movement = Movement.between(recorded, now, min(NOTICEABLE, self._tolerance))
        return current if movement.is_too_large(now.layers) else recorded

    def compare(
        self, report: ModelReport, recorded: Snapshot | None, baseline: Path
    ) -> tuple[ModelReport, Movement | None]:
        """The report with what could not be compared, and the movement if it could."""
        assert report.run is not None
        assert report.coverage is not None
        if not self._runs or report.coverage.not_compared:
            return report, None
        if recorded is None:
            advice = f", since {self._problem}" if self._problem else "; --update-baseline adds it"
            note = f"{baseline} has no snapshot of this model's outputs, so a changed weight goes unseen{advice}"
            return replace(report, run=replace(report.run, assumptions=(*report.run.assumptions, note))), None
        if recorded.recipe.weights != self._settings.weights:
            return _skipping(report, "they were recorded with other --weights"), None
        if recorded.recipe.outputs and not set(recorded.recipe.outputs) >= set(self._settings.outputs or [""]):
            report = _skipping(report, f"only {some(recorded.recipe.outputs)} was recorded; run with --update-baseline")
        if now := self._on_recorded_inputs(recorded):
            if recorded.survey is None and report.run and now.survey and now.survey.samples > 1:
                note = f"{baseline} holds the outputs of the first batch alone; --update-baseline adds all samples"
                report = replace(report, run=replace(report.run, assumptions=(*report.run.assumptions, note)))
            return report, Movement.between(recorded, now, self._tolerance)
        reason = f"{self._problem}; if that is meant, run the gate with --update-baseline"
        assert report.coverage is not None
        if report.comparisons and report.coverage.compared == "outputs" and not report.coverage.different:
            return _skipping(report, reason), None  # the reference has vouched for the outputs
        return replace(report, coverage=replace(report.coverage, not_compared={_WHAT: reason})), None


def _is_as_good(recorded: Snapshot, current: Snapshot) -> bool:
    """Whether it is of the same run, or both are on random inputs, for which one seed is as good as another."""
    files = [[path.resolve() for _, path in snapshot.recipe.files] for snapshot in (recorded, current)]
    choices = [(snapshot.recipe.outputs, snapshot.recipe.weights) for snapshot in (recorded, current)]
    same_inputs = current.has_inputs_of(recorded) or bool(current.recipe.shapes and recorded.recipe.shapes)
    return same_inputs and files[0] == files[1] and choices[0] == choices[1]


def _skipping(report: ModelReport, reason: str) -> ModelReport:
    return replace(report, skipped=(*report.skipped, Skipped(_WHAT, reason, "baseline")))
