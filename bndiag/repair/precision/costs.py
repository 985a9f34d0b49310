"""What a model costs to ship and to run."""

import statistics
import time
from collections.abc import Mapping

from torch import Tensor

from bndiag.explain.quantization.trials import engine_for
from bndiag.formats.onnx.file import OnnxSource
from bndiag.records import Cost
from bndiag.runtimes.program import Target

_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 3, 25, 1.0


def cost_of(source: OnnxSource, target: Target, inputs: Mapping[str, Tensor]) -> Cost:
    """The latency is the median of some runs as deployed, after one that loads the model. Raises `CannotRun`."""
    engine, outputs, seconds = (
        engine_for(source, target),
        [value.name for value in source.proto.graph.output],
        list[float](),
    )
    engine.run(inputs, outputs, {}, optimize=True)
    while len(seconds) < _FEWEST_RUNS or (len(seconds) < _MOST_RUNS and sum(seconds) < _SECONDS):
        start = time.perf_counter()
        engine.run(inputs, outputs, {}, optimize=True)
        seconds.append(time.perf_counter() - start)
    size = sum(path.stat().st_size for path in {source.path, *source.data_files()})
    return Cost(bytes=size, latency=statistics.median(seconds))
