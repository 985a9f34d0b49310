"""A model that is to be repaired, and what is known of it."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

from bndiag.cases.batches import Batch, batches, followed_batches, in_small_batches, start_model
from bndiag.cases.candidates import candidate_feeds, fixed_batch
from bndiag.errors import Unsupported
from bndiag.explain.examination import Examination
from bndiag.graph.model import Model
from bndiag.job import Inputs
from bndiag.numerics.formats import Array
from bndiag.options.settings import Settings
from bndiag.repair.request import Request
from bndiag.repair.size_dependence import may_depend_on_size
from bndiag.repair.unseen import UnseenCase, shapes_in, unseen_cases
from bndiag.rules.evidence import Difference
from bndiag.sides.model import ModelSide

if TYPE_CHECKING:
    from bndiag.repair.donor import Donor

_CALIBRATION_BATCHES = 16


@dataclass(frozen=True)
class Diagnosed:
    """`before` is the examination of the `model`, with these `inputs` and the `request`'s reference.

    Causes were fitted to one batch, of `search_batch_size` if that is set. A float model can be prepared `for_int8`.
    """

    model: Model
    before: Examination
    inputs: Inputs
    request: Request
    settings: Settings
    search_batch_size: int | None = None
    for_int8: bool = False

    @cached_property
    def first_batch(self) -> Batch | None:
        """Of the model as it is stored; None if it does not run, or cannot be followed."""
        run = self.before.report.run
        if run is None or run.input_source not in ("given", "random"):
            return None
        batch = self.first_batch_of(self.model)
        return None if batch.program.opaque else batch

    def first_batch_of(self, model: Model) -> Batch:
        return next(batches(start_model(model, self.before.inputs, replace(self.settings, precision=None))[0]))

    @cached_property
    def cases(self) -> list[UnseenCase]:
        if self.first_batch is None:
            return []
        # A quantiser's ranges hold only for real samples, so derived ones say nothing of its drift.
        paired = None if self.model.is_quantized else self.before.correspondence
        return list(unseen_cases(self.model, self.first_batch, paired, self.settings))

    @property
    def has_unseen_samples(self) -> bool:
        """Whether the given samples are more than the one batch to which causes were fitted."""
        batch = self.first_batch
        if batch is None or batch.samples < batch.total:
            return batch is not None
        return (self.search_batch_size or batch.total) < batch.total and not fixed_batch(self.model.inputs)

    @cached_property
    def is_blind_to_sizes(self) -> bool:
        """Whether the model takes other sizes, at none of which its steps can be held against the reference's."""
        resized = [case for case in self.cases if case.is_resized]
        return bool(resized) and not any(case.drift for case in resized)

    @cached_property
    def doubts(self) -> list[tuple[Difference, str]]:
        """The differences whose repair no proof could vouch for, each with the reason."""
        reasons = ((difference, self._doubt(difference)) for difference in self.before.differences)
        return [(difference, reason) for difference, reason in reasons if reason]

    def _doubt(self, difference: Difference) -> str | None:
        if difference.doubt:
            return f"{difference.doubt}; an ONNX or PyTorch reference can tell"
        if self.before.correspondence is None:
            layers = (layer for layer in self.model.layers if layer.id in difference.edits)
            if difference.is_departure and not all(layer.departure and layer.departure.is_certain for layer in layers):
                return "weights alone do not show that it is a fault; a reference that runs can confirm it"
            return None
        batch = self.first_batch
        if batch and self.is_blind_to_sizes and may_depend_on_size(difference, batch.program, self._open_axes(batch)):
            return "the number may depend on the input's size, and the reference shows only one size"
        return None

    def _open_axes(self, batch: Batch) -> dict[str, int]:
        resized = [case.shapes for case in self.cases if case.is_resized]
        return {
            name: max(sum(map(operator.ne, shape, shapes.get(name, shape))) for shapes in resized)
            for name, shape in shapes_in(batch).items()
        }

    @cached_property
    def differences(self) -> list[Difference]:
        """Those that may be repaired."""
        return [
            difference
            for difference in self.before.differences
            if not any(difference is doubted for doubted, _ in self.doubts)
        ]

    @cached_property
    def donor(self) -> "Donor | str":
        """The export of a reference that is a module, or why there is none."""
        from bndiag.repair.donor import Donor  # imports the exporter

        paired, batch = self.before.correspondence, self.first_batch
        assert paired is not None and batch is not None and isinstance(paired.reference, ModelSide)  # noqa: PT018
        try:
            return Donor(self.model, batch, paired.reference, self.before.inputs, self.settings)
        except Unsupported as reason:
            return str(reason)

    @cached_property
    def calibration(self) -> list[dict[str, Array]]:
        """The first of the user's samples, in batches."""
        settings = in_small_batches(self.model, self.inputs, self.settings)
        batches = candidate_feeds(self.model, self.inputs, settings)[0].batches(1)
        return [batch for batch, _ in islice(batches, _CALIBRATION_BATCHES)]

    def given_batches(self, model: Model | None = None) -> Iterator[Batch]:
        """All of the user's samples, through the model or its copy as that is stored."""
        return followed_batches(
            start_model(model or self.model, self.inputs, replace(self.settings, precision=None))[0]
        )
