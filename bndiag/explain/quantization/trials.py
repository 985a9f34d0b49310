"""Running a quantised model with some of its tensors in float, on samples that are kept in memory."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from torch import Tensor

from bndiag.errors import CannotRun
from bndiag.explain.quantization.quantized_model import QuantizedModel
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.quantized.inventory import Quantized
from bndiag.formats.onnx.quantized.restoring import with_unsigned_weights
from bndiag.graph.quantized import Effect
from bndiag.measures.criteria import Criteria
from bndiag.measures.drift import Term
from bndiag.measures.error_sums import ErrorSum
from bndiag.measures.metric import Metric
from bndiag.measures.output_sums import OutputSums, Rows, RunSums, drift_of
from bndiag.measures.padding import Padding
from bndiag.records import Drift
from bndiag.runtimes.onnx.program import graph_steps
from bndiag.runtimes.program import Target, Value
from bndiag.runtimes.runtime import Engine, runtime_for

_WORTH_UINT8 = 0.75
"""uint8 weights may leave at most this part of the drift. Any other kernel changes it a little by rounding."""
Metrics = Mapping[str, Mapping[str, Metric]]
"""The metrics of each judged value, by the name of the part that they measure."""
TermSums = RunSums[tuple[str, str]]
"""The errors of each run, by `Term.key`."""


@dataclass(frozen=True, eq=False)
class Sample:
    """One batch, and the values that the model should give for it."""

    inputs: Mapping[str, Tensor]
    expected: Mapping[str, Tensor]
    rows: Rows
    paddings: Mapping[str, Padding]

    @property
    def count(self) -> int:
        return self.rows.samples

    def rows_of(self, value: str) -> Rows:
        return replace(self.rows, padding=self.paddings.get(value))

    def terms(self, metrics: Metrics) -> list[Term]:
        return [
            Term(name, name, metric, kind=part, padding=self.paddings.get(name))
            for name in metrics
            if name in self.expected
            for part, metric in metrics[name].items()
        ]

    def error(self, term: Term, values: Mapping[str, Value]) -> tuple[Tensor, ErrorSum]:
        expected = self.expected[term.value].double()
        return term.difference({term.value: values[term.value].to(expected)}, {term.value: expected})

    def error_sums(self, runs: Mapping[str, Mapping[str, Value]], metrics: Metrics) -> TermSums:
        """A value of another shape has an infinite error."""
        sums = TermSums()
        for run, values in runs.items():
            for term in (term for term in self.terms(metrics) if term.value in values):
                fits = values[term.value].shape == self.expected[term.value].shape
                sums.add(run, term.key, term.metric, self.error(term, values)[1] if fits else ErrorSum(math.inf, 1, 1))
        return sums


def engine_for(source: OnnxSource, target: Target) -> Engine:
    """Raises `CannotRun`."""
    graph = source.proto.graph
    inputs = {value.name for value in graph.input} - {weight.name for weight in graph.initializer}
    return runtime_for(target).engine(source, graph_steps(graph, inputs))


@dataclass(frozen=True)
class Trial:
    """The errors of one run of each sample, and the `outputs` as a verdict has them."""

    sums: Mapping[Sample, TermSums]
    outputs: Drift

    def drift(self, samples: Sequence[Sample] | None = None) -> float:
        return TermSums(self.sums[sample] for sample in samples or self.sums).worst_drift()


class FloatTrials:
    """Measures the model's drift with chosen tensors in float, both step by step and as deployed.

    A tensor always goes into float with its copies, and the `settled` tensors are in float in every run. With
    `unsigned`, the int8 weights are stored as uint8. `outputs` has the value of each output, and its activation.
    """

    def __init__(
        self,
        quantized: QuantizedModel,
        target: Target,
        samples: Sequence[Sample],
        metrics: Metrics,
        outputs: Mapping[str, tuple[str, str | None]],
        criteria: Criteria,
    ) -> None:
        self.quantized, self.samples, self.unsigned = quantized, samples, False
        self._target, self._metrics, self._outputs, self._criteria = target, metrics, outputs, criteria
        if criteria.truth and sum(sample.count for sample in samples) != criteria.truth.samples:
            self._criteria = replace(criteria, truth=None)
        self.settled: Sequence[Quantized] = ()
        self._trials: dict[tuple[frozenset[Quantized], bool], Trial] = {}

    def with_copies(self, tensors: Collection[Quantized]) -> list[Quantized]:
        return [copy for tensor in tensors for copy in self.quantized.inventory.with_copies(tensor)]

    @cached_property
    def candidates(self) -> list[Quantized]:
        return [tensor for tensor in self.quantized.known if tensor not in self.quantized.inventory.origins]

    def source(self, tensors: Collection[Quantized]) -> OnnxSource:
        source = self.quantized.in_float(set(self.with_copies([*self.settled, *tensors])))
        return (self.unsigned and with_unsigned_weights(source)) or source

    def trial(self, tensors: Collection[Quantized]) -> Trial:
        """Raises `CannotRun`."""
        if (key := (frozenset((*self.settled, *tensors)), self.unsigned)) not in self._trials:
            self._trials[key] = self.run(self.source(tensors))
        return self._trials[key]

    def drift(self, tensors: Collection[Quantized]) -> float:
        return self.trial(tensors).drift()

    def run(self, source: OnnxSource) -> Trial:
        engine, keep, found = engine_for(source, self._target), list(self._metrics), {}
        outputs = {label: OutputSums(label, self._criteria, how) for label, (_, how) in self._outputs.items()}
        for sample in self.samples:
            runs = {run: engine.run(sample.inputs, keep, {}, run == "deployed") for run in ("traced", "deployed")}
            found[sample] = sample.error_sums(runs, self._metrics)
            for (label, (name, _)), (run, values) in product(self._outputs.items(), runs.items()):
                if name in values and name in sample.expected and values[name].shape == sample.expected[name].shape:
                    expected = sample.expected[name].double()
                    outputs[label].add(run, values[name], expected, self._metrics[name], sample.rows_of(name))
        return Trial(found, drift_of((sums for sums in outputs.values() if sums.elements), self._criteria))

    def try_unsigned(self) -> Effect | None:
        """Keeps the weights in uint8 from now on, if that helps."""
        if with_unsigned_weights(self.quantized.model.source) is None:
            return None
        before, self.unsigned = self.drift(()), True
        try:
            after = self.drift(())
        except CannotRun:  # there is no kernel for int8 activations with uint8 weights
            after = before
        self.unsigned = after < _WORTH_UINT8 * before
        return Effect(before, after) if self.unsigned else None
