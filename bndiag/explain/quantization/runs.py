"""The drift of variants of a model, on samples that are kept in memory."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from bndiag.formats.onnx.file import OnnxSource
from bndiag.measures.error_sums import ErrorSum, worst
from bndiag.measures.metric import Metric
from bndiag.measures.padding import Padding, padding_at, zeroed
from bndiag.runtimes.onnx.program import graph_steps
from bndiag.runtimes.program import Target, Value
from bndiag.runtimes.runtime import Engine, runtime_for

Metrics = Mapping[str, Mapping[str, Metric]]
"""For each judged value, by the name of the part that it measures."""
Sums = dict[tuple[str, str, str], ErrorSum]
"""By run, value and part."""


@dataclass(frozen=True, eq=False)
class Sample:
    """One batch of `count` samples, and the values that the model should give for it."""

    inputs: Mapping[str, Tensor]
    expected: Mapping[str, Tensor]
    count: int
    padding: Padding | None = None


def error_sums(runs: Mapping[str, Mapping[str, Value]], sample: Sample, metrics: Metrics) -> Sums:
    sums, expected = {}, sample.expected
    for run, values in runs.items():
        for name in (each for each in metrics if each in values and each in expected):
            wanted, padding = expected[name].double(), padding_at(name, sample.padding)
            for part, metric in metrics[name].items():
                pair = (zeroed(each, padding) for each in (values[name].to(wanted), wanted))
                fits = values[name].shape == wanted.shape
                sums[run, name, part] = metric.difference(*pair)[1] if fits else ErrorSum(math.inf, 1, 1)
    return sums


def added(all_sums: Iterable[Sums]) -> Sums:
    total: Sums = defaultdict(ErrorSum)
    for sums in all_sums:
        for key, each in sums.items():
            total[key] += each
    return total


def drift_of(all_sums: Iterable[Sums], metrics: Metrics, run: str | None = None) -> float:
    """That of the worst value, in this run or in the worse one. NaN counts as infinite."""
    total = added(all_sums)
    found = worst(0.0, *(metrics[key[1]][key[2]].drift(sums) for key, sums in total.items() if run in (None, key[0])))
    return math.inf if math.isnan(found) else found


def engine_for(source: OnnxSource, target: Target) -> Engine:
    """Raises `CannotRun`."""
    graph = source.proto.graph
    steps = graph_steps(graph, {each.name for each in graph.input} - {each.name for each in graph.initializer})
    return runtime_for(target).engine(source, steps)


@dataclass(frozen=True, eq=False)
class Bench:
    """Runs a graph on the `target`, both step by step and as deployed."""

    target: Target
    samples: Sequence[Sample]
    metrics: Metrics

    def sums(self, source: OnnxSource) -> dict[Sample, Sums]:
        """Raises `CannotRun`."""
        engine, keep, found = engine_for(source, self.target), list(self.metrics), {}
        for sample in self.samples:
            runs = {run: engine.run(sample.inputs, keep, {}, run == "deployed") for run in ("traced", "deployed")}
            found[sample] = error_sums(runs, sample, self.metrics)
        return found
