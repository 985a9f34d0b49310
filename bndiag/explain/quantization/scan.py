"""A quantised model's batches, each beside the same model in float."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bndiag.cases.batches import Batch
from bndiag.cases.starting import Started
from bndiag.errors import CannotRun, Unsupported, not_deployable
from bndiag.explain.quantization.quantized_model import QuantizedModel
from bndiag.explain.quantization.runs import Metrics, Sample, Sums, added, drift_of, error_sums
from bndiag.explain.quantization.twin import Twin
from bndiag.explain.rounding.layer_checks import LayerChecks
from bndiag.explain.rounding.measure import describe_run
from bndiag.measures.drift import judged_terms, wanted_outputs
from bndiag.measures.metric import Metric
from bndiag.measures.output_sums import NO_OUTPUTS, OutputSums, with_outputs
from bndiag.measures.padding import Padding, dropped, padding_at
from bndiag.options.settings import INT8, PROBABILITY_MAP_TOLERANCE, Settings
from bndiag.records import OWN_FLOAT_RUN, Skipped
from bndiag.rules.evidence import ALL_OUTPUTS, Measurements
from bndiag.runtimes.program import Value

_MOST_KEPT = 50_000_000
"""Elements of inputs and outputs that stay in memory for the ranking. Beyond that, the worst batches stay."""


@dataclass(frozen=True)
class _Kept:
    """A batch with the outputs of the model in float, and with the reference's."""

    own: Sample
    reference: Sample
    sums: Sums
    drift: float

    @property
    def size(self) -> int:
        return sum(tensor.numel() for tensor in (*self.own.inputs.values(), *self.own.expected.values()))


class QuantizationScan:
    """It follows a scan or a comparison. `problem` says why the model does not run in float, if it does not."""

    started: Started

    def __init__(self, quantized: QuantizedModel, settings: Settings) -> None:
        self.quantized, self.settings = quantized, settings

    def begin(self, started: Started) -> None:
        self.started, self.target = started, started.runner.target
        self.twin: Twin | None = None
        self.problem: str | None = None
        self.judged: Metrics = {}
        self.gives_maps = False
        self._checks = LayerChecks(self.target, self.settings)
        self._notes: dict[str, None] = {}
        self._kept: list[_Kept] = []
        self._own: list[Sums] = []
        self._against_reference: list[Sums] = []
        self._outputs: dict[str, tuple[str, OutputSums]] = {}
        self._not_compared: dict[str, str] = {}

    def metrics(self, batch: Batch, judged: Mapping[str, str]) -> Mapping[str, Mapping[str, Metric]]:
        """For an output that is no float, the last floats before it are followed."""
        terms = judged_terms(batch.program, judged, batch.actual.keys(), batch.actual)
        values = {term.output: term.value for term in terms if not term.metric.is_logits}
        self._outputs = {label: (value, OutputSums(label)) for label, value in values.items()}
        try:
            if not values:
                raise Unsupported("no output is a tensor of floats; name one with --outputs")
            twin = Twin(self.quantized, dict.fromkeys(values.values()), self.target.exact_device)
            with torch.no_grad():
                whole = twin.run(batch.program.inputs, whole=True)
            self.judged, self.gives_maps = twin.metrics(whole), twin.gives_maps(whole)
            self.twin = twin
        except Unsupported as reason:
            self.problem = str(reason)
        return self.judged

    def add(self, batch: Batch, expected: Mapping[str, Tensor]) -> None:
        self._checks.add_run(batch.program, batch.actual)
        if self.twin is None:
            return
        try:
            with torch.no_grad():
                in_float = self.twin.run(batch.program.inputs)
        except Unsupported as reason:
            self.twin, self.problem = None, str(reason)
            return
        runs = {"traced": batch.actual, "deployed": self._deployed(batch)}
        own = Sample(batch.program.inputs, in_float, batch.samples, Padding.of(batch.program))
        theirs = replace(own, expected={name: tensor.to(self.target.exact_device) for name, tensor in expected.items()})
        self._own.append(error_sums(runs, own, self.judged))
        self._against_reference.append(error_sums({"traced": batch.actual, "float": in_float}, theirs, self.judged))
        self._add_outputs(runs, own)
        self._keep(_Kept(own, theirs, self._own[-1], drift_of(self._own[-1:], self.judged)))

    def _add_outputs(self, runs: Mapping[str, Mapping[str, Value]], sample: Sample) -> None:
        for value, sums in self._outputs.values():
            expected, padding = sample.expected[value].double(), padding_at(value, sample.padding)
            if padding and padding.applies_to(expected):
                self._notes[padding.note] = None
            for run in (name for name, each in runs.items() if value in each):
                if runs[run][value].shape == expected.shape:
                    pair = dropped(runs[run][value], padding), dropped(expected, padding)
                    sums.add(run, *pair, self.judged[value])
                else:
                    sums.mismatch = "its shape is another than with float activations"

    def _deployed(self, batch: Batch) -> Mapping[str, Value]:
        try:
            return batch.program.deployed(list(self.judged))
        except CannotRun as error:
            self._not_compared |= dict.fromkeys(self._outputs, not_deployable(error))
            return {}

    def _keep(self, batch: _Kept) -> None:
        self._kept.append(batch)
        while len(self._kept) > 1 and sum(kept.size for kept in self._kept) > _MOST_KEPT:
            self._kept.remove(min(self._kept, key=lambda kept: kept.drift))

    def add_alone(self, batch: Batch) -> None:
        """Adds a batch for which there is no reference."""
        if batch.first == 0:
            self.metrics(batch, wanted_outputs(batch.program, self.settings.outputs))
        self.add(batch, {})

    @property
    def samples(self) -> list[Sample]:
        """Each expects the outputs of the model in float."""
        return [kept.own for kept in self._kept]

    @property
    def reference_samples(self) -> list[Sample]:
        return [kept.reference for kept in self._kept]

    @property
    def tolerance(self) -> float:
        is_for_maps = self.gives_maps and self.settings.tolerance is None
        return PROBABILITY_MAP_TOLERANCE if is_for_maps else self.settings.tolerance_for(INT8)

    @property
    def sums(self) -> Sums:
        """Of the errors against the model in float, on the `samples`."""
        return added(kept.sums for kept in self._kept)

    @property
    def own_drift(self) -> float:
        """What quantisation does alone."""
        return drift_of(self._own, self.judged)

    @property
    def elsewhere(self) -> float | None:
        """The drift of the model in float from the reference."""
        return drift_of(self._against_reference, self.judged, "float") if any(self._against_reference) else None

    @property
    def explained(self) -> float:
        """The part of the traced run's error against the reference that lies along that of quantisation."""
        own, theirs = added(self._own), added(self._against_reference)
        along = whole = 0.0
        for _, value, part in (key for key in list(theirs) if key[0] == "traced"):
            error, rest = theirs["traced", value, part], theirs["float", value, part].squared_error
            size = self.judged[value][part].squared_size(error) or 1
            along += (own["traced", value, part].squared_error + error.squared_error - rest) / 2 / size
            whole += error.squared_error / size
        return along / whole if whole else 1.0

    def measurements(self) -> Measurements:
        """With the drift from the model in float."""
        feed, model = self.started.feed, self.quantized.model
        notes, kept = (
            (*self.started.assumptions, *self.quantized.assumptions, *self._notes),
            sum(each.own.count for each in self._kept),
        )
        if 0 < kept < feed.samples and feed.source == "given":
            notes += (f"the tensors are ranked on the {kept:,} samples of the batches that drift most",)
        if self.target.device.type == "cuda":
            notes += ("onnxruntime has few integer kernels for CUDA; to judge those of the CPU, pass --device cpu",)
        run = replace(
            describe_run(self.target, self._checks, self.settings, notes),
            precision=INT8,
            tolerance=self.tolerance,
            input_source=feed.source,
            inputs=feed.description,
            samples=feed.samples,
            placement=dict(self.started.runner.placement),
        )
        skipped = [*self.quantized.skipped(), *self._checks.skipped]
        measured = Measurements(model.layers, run, self._checks.recomputed, skipped=skipped, compared="outputs")
        if self.problem:
            reason = f"the model does not run with its tensors in float: {self.problem}"
            skipped.append(Skipped("the shares", reason, "shares"))
            return replace(measured, not_compared={ALL_OUTPUTS: reason})
        outputs = (sums.drift() for _, sums in self._outputs.values())
        drift = with_outputs(replace(NO_OUTPUTS, against=OWN_FLOAT_RUN), outputs)
        return replace(measured, drift=drift, not_compared=self._not_compared)
