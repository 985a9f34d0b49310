"""What the scans of a float model and of a quantised one have in common."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch import Tensor

from bndiag.cases.batches import Batch, batches, in_small_batches, start_model
from bndiag.cases.starting import Started
from bndiag.explain.rounding.layer_checks import LayerChecks
from bndiag.graph.model import Model
from bndiag.job import Inputs
from bndiag.measures.criteria import Criteria
from bndiag.measures.metric import Metric
from bndiag.measures.output_sums import OutputSums, Rows
from bndiag.options.settings import Settings
from bndiag.records import Run
from bndiag.support.wording import spell_shape


class Scan:
    """Adds up the errors of a model's layers and `outputs` over its batches.

    `not_compared` gives the reason for each output that could not be judged.
    """

    settings: Settings
    criteria: Criteria
    shape_mismatch: str
    """The message for an output of the wrong shape. It is formatted with that shape and the expected one."""

    def begin(self, started: Started) -> None:
        self.started, self.target = started, started.runner.target
        self.checks = LayerChecks(self.target, self.settings)
        self.outputs: dict[str, OutputSums] = {}
        self.not_compared: dict[str, str] = {}
        self.assumptions: dict[str, None] = {}

    def _add_output(
        self, label: str, run: str, actual: Tensor, expected: Tensor, metrics: Mapping[str, Metric], rows: Rows
    ) -> None:
        sums = self.outputs[label]
        if rows.padding:
            self.assumptions[rows.padding.note] = None
        if actual.shape == expected.shape:
            sums.add(run, actual, expected, metrics, rows)
        else:
            sums.mismatch = self.shape_mismatch.format(spell_shape(actual.shape), spell_shape(expected.shape))

    def describe(self, precision: str, tolerance: float, assumptions: tuple[str, ...]) -> Run:
        feed = self.started.feed
        return replace(
            self.checks.describe((*self.started.assumptions, *assumptions)),
            precision=precision,
            tolerance=tolerance,
            input_source=feed.source,
            inputs=feed.description,
            samples=feed.samples,
            placement=dict(self.started.runner.placement),
        )


def start_in_small_batches(model: Model, inputs: Inputs, settings: Settings) -> Started:
    return start_model(model, inputs, in_small_batches(model, inputs, settings))[0]


def batches_with_progress(started: Started, settings: Settings) -> Iterator[Batch]:
    for batch in batches(started):
        settings.progress("samples", batch.first, batch.total)
        yield batch
        del batch  # Only one batch is in memory at a time.
