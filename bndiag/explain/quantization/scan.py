"""Running each batch of a quantised model beside its float twin."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bndiag.cases.batches import Batch
from bndiag.cases.starting import Started
from bndiag.errors import CannotRun, Unsupported, not_deployable
from bndiag.explain.quantization.quantized_model import QuantizedModel
from bndiag.explain.quantization.trials import FloatTrials, Metrics, Sample, TermSums
from bndiag.explain.quantization.twin import Twin
from bndiag.explain.rounding.layer_checks import LayerChecks
from bndiag.judge.exact_check import OwnRunCheck
from bndiag.judge.verdict import int8_tolerance
from bndiag.measures.criteria import Criteria
from bndiag.measures.drift import judged_terms
from bndiag.measures.metric import Metric
from bndiag.measures.output_sums import OutputSums, Rows, drift_of
from bndiag.measures.padding import paddings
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
    sums: TermSums
    drift: float

    @property
    def size(self) -> int:
        return sum(tensor.numel() for tensor in (*self.own.inputs.values(), *self.own.expected.values()))


class QuantizationScan:
    """Sees every batch of a scan or a comparison. `problem` says why the twin does not run, if it does not."""

    def __init__(self, quantized: QuantizedModel, settings: Settings) -> None:
        self.quantized, self.settings = quantized, settings

    def begin(self, started: Started) -> None:
        self.started, self.target = started, started.runner.target
        self._layers = LayerChecks(self.target, self.settings)
        self.twin: Twin | None = None
        self.problem: str | None = None
        self.judged: Metrics = {}
        self.gives_maps = False
        criteria = Criteria.of(INT8, self.tolerance, self.settings, started.feed)
        self._check = OwnRunCheck(criteria, "its shape is another than with float activations")
        self.activations: dict[str, str | None] = {}
        self._kept: list[_Kept] = []
        self._own, self._against_reference = TermSums(), TermSums()
        self._values: dict[str, str] = {}

    def metrics(self, batch: Batch, judged: Mapping[str, str]) -> Mapping[str, Mapping[str, Metric]]:
        """For an output that is no float, the last floats before it are followed."""
        terms = judged_terms(batch.program, judged, batch.actual.keys(), batch.actual)
        self._values = values = {term.output: term.value for term in terms if not term.metric.is_logits}
        self._check.outputs = {label: OutputSums(label, self._check.criteria) for label in values}
        try:
            if not values:
                raise Unsupported("no output is a tensor of floats; name one with --outputs")
            twin = Twin(self.quantized, dict.fromkeys(values.values()), self.target.exact_device)
            with torch.no_grad():
                whole = twin.run(batch.program.inputs, whole=True)
            self.judged, self.gives_maps = twin.metrics(whole), twin.gives_maps(whole)
            self.twin, self.activations = twin, twin.activations()
            for label, value in values.items():
                self._check.outputs[label].activation = self.activations[value]
        except Unsupported as reason:
            self.problem = str(reason)
        return self.judged

    def add(self, batch: Batch, expected: Mapping[str, Tensor]) -> None:
        self._layers.add_run(batch.program, batch.actual)
        if self.twin is None:
            return
        try:
            with torch.no_grad():
                in_float = self.twin.run(batch.program.inputs)
        except Unsupported as reason:
            self.twin, self.problem = None, str(reason)
            return
        runs = {"traced": batch.actual, "deployed": self._deployed(batch)}
        own = Sample(batch.program.inputs, in_float, Rows.of(batch), paddings(batch.program))
        theirs = replace(own, expected={name: tensor.to(self.target.exact_device) for name, tensor in expected.items()})
        self._own.merge(sums := own.error_sums(runs, self.judged))
        self._against_reference.merge(theirs.error_sums({"traced": batch.actual, "float": in_float}, self.judged))
        for label, value in self._values.items():
            wanted = in_float[value].double()
            for run in (run for run in runs if value in runs[run]):
                self._check.add_output(label, run, runs[run][value], wanted, self.judged[value], own.rows_of(value))
        self._keep(_Kept(own, theirs, sums, sums.worst_drift()))

    def trials(self, samples: Sequence[Sample]) -> FloatTrials:
        outputs = {label: (value, self.activations[value]) for label, value in self._values.items()}
        return FloatTrials(self.quantized, self.target, samples, self.judged, outputs, self._check.criteria)

    def _deployed(self, batch: Batch) -> Mapping[str, Value]:
        try:
            return batch.program.deployed(list(self.judged))
        except CannotRun as error:
            self._check.not_compared |= dict.fromkeys(self._check.outputs, not_deployable(error))
            return {}

    def _keep(self, batch: _Kept) -> None:
        self._kept.append(batch)
        while len(self._kept) > 1 and sum(kept.size for kept in self._kept) > _MOST_KEPT:
            self._kept.remove(min(self._kept, key=lambda kept: kept.drift))

    @property
    def samples(self) -> list[Sample]:
        """These samples expect the outputs of the float twin."""
        return [kept.own for kept in self._kept]

    @property
    def reference_samples(self) -> list[Sample]:
        return [kept.reference for kept in self._kept]

    @property
    def tolerance(self) -> float:
        if self.settings.tolerance is not None:
            return self.settings.tolerance
        return max(PROBABILITY_MAP_TOLERANCE * self.gives_maps, int8_tolerance(self.started.feed))

    @property
    def sums(self) -> TermSums:
        """The errors against the float twin, added up over the `samples`."""
        return TermSums(kept.sums for kept in self._kept)

    @property
    def own_drift(self) -> float:
        """The drift from the float twin, which quantisation alone causes."""
        return self._own.worst_drift()

    @property
    def elsewhere(self) -> float | None:
        """The drift of the float twin from the reference, which quantisation does not cause."""
        return self._against_reference.worst_drift("float") if self._against_reference.runs else None

    @property
    def explained(self) -> float:
        """The part of the traced run's error against the reference that lies along that of quantisation."""
        theirs, along, whole = self._against_reference, 0.0, 0.0
        for key, error in theirs.runs.get("traced", {}).items():
            own, rest = self._own.get("traced", key).squared_error, theirs.get("float", key).squared_error
            size = theirs.metrics[key].squared_size(error) or 1
            along += (own + error.squared_error - rest) / 2 / size
            whole += error.squared_error / size
        return along / whole if whole else 1.0

    def measurements(self) -> Measurements:
        """Their drift is the one from the float twin."""
        feed, model = self.started.feed, self.quantized.model
        notes, kept = (
            (*self.quantized.assumptions, *self._check.assumptions),
            sum(sample.count for sample in self.samples),
        )
        if 0 < kept < feed.samples and feed.source == "given":
            notes += (f"the tensors are ranked on the {kept:,} samples of the batches that drift most",)
        if self.target.device.type == "cuda":
            notes += ("onnxruntime has few integer kernels for CUDA; to judge those of the CPU, pass --device cpu",)
        run = self._layers.describe_run(self.started, replace(self._check.criteria, tolerance=self.tolerance), notes)
        skipped = [*self.quantized.skipped(), *self._layers.skipped]
        measured = Measurements(model.layers, run, self._layers.recomputed, skipped=skipped, compared="outputs")
        if self.problem:
            reason = f"the model does not run with its tensors in float: {self.problem}"
            skipped.append(Skipped("the shares", reason, "shares"))
            return replace(measured, not_compared={ALL_OUTPUTS: reason})
        drift = replace(drift_of(self._check.outputs.values(), self._check.criteria), against=OWN_FLOAT_RUN)
        return replace(measured, drift=drift, not_compared=self._check.not_compared)
