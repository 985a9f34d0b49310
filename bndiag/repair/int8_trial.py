"""What onnxruntime's quantiser makes of a float model with its defaults: int8, with a scale for each tensor."""

import io
import logging
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
from onnxruntime import quantization

from bndiag.cases.feed import Arrays
from bndiag.errors import CannotRun, summarize
from bndiag.measures.metric import distance
from bndiag.numerics.formats import is_float
from bndiag.runtimes.devices import CPU
from bndiag.runtimes.onnxruntime.providers import CPU as CPU_PROVIDER
from bndiag.runtimes.onnxruntime.session import Session
from bndiag.supervise import watched


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, batches: Sequence[Arrays]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> Arrays | None:
        return next(self._batches, None)


class Int8Drift(NamedTuple):
    """The drift of the worst output, and that in each batch."""

    drift: float
    by_batch: Sequence[float]


def in_int8(path: Path, batches: Sequence[Arrays]) -> Int8Drift:
    """Folded, calibrated on these batches, and run on them node by node. Raises `CannotRun`."""
    with tempfile.TemporaryDirectory(prefix="bndiag-") as folder:
        folded, quantized = Path(folder, "folded.onnx"), Path(folder, "int8.onnx")
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath, options.log_severity_level = str(folded), 4
        disabled = logging.root.manager.disable
        logging.disable(logging.WARNING)
        try:
            with watched("onnxruntime"), redirect_stdout(io.StringIO()):
                onnxruntime.InferenceSession(path, options, [CPU_PROVIDER])
                quantization.quantize_static(folded, quantized, _Reader(batches))
        except Exception as error:  # its errors have no common base
            raise CannotRun(f"onnxruntime's quantiser failed: {summarize(error, 120)}") from error
        finally:
            logging.disable(disabled)
        results = [list(map(Session(file, CPU).run, batches)) for file in (quantized, path)]
    names = [name for name, result in results[1][0].items() if isinstance(result, np.ndarray) and is_float(result)]
    if not names:
        raise CannotRun("no output is a tensor of floats")

    def drift(part: slice) -> float:
        pairs = ([np.concatenate([run[name].ravel() for run in one[part]]) for one in results] for name in names)
        return max(distance(ours, theirs) if ours.shape == theirs.shape else np.inf for ours, theirs in pairs)

    return Int8Drift(drift(slice(None)), [drift(slice(at, at + 1)) for at in range(len(batches))])
