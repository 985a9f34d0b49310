"""Running a quantised model with some of its tensors in float."""

from collections.abc import Collection, Sequence
from functools import cached_property

from bndiag.errors import CannotRun
from bndiag.explain.quantization.quantized_model import QuantizedModel
from bndiag.explain.quantization.runs import Bench, Sample, Sums, drift_of
from bndiag.explain.quantization.shares import Shares
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.quantized.inventory import Quantized
from bndiag.formats.onnx.quantized.restoring import with_unsigned_weights
from bndiag.graph.quantized import Effect

_WORTH_UINT8 = 0.75
"""The most of the drift that may be left. Another kernel also rounds otherwise, which changes it a little."""


class FloatTrials:
    """A tensor always goes into float with its copies. With `unsigned`, the int8 weights are stored as uint8.

    The `settled` tensors are in float in every run.
    """

    def __init__(self, quantized: QuantizedModel, bench: Bench) -> None:
        self.quantized, self.bench, self.unsigned = quantized, bench, False
        self.settled: Sequence[Quantized] = ()
        self._sums: dict[tuple[frozenset[Quantized], bool], dict[Sample, Sums]] = {}

    def with_copies(self, tensors: Collection[Quantized]) -> list[Quantized]:
        return [copy for tensor in tensors for copy in self.quantized.inventory.with_copies(tensor)]

    @cached_property
    def candidates(self) -> list[Quantized]:
        return [tensor for tensor in self.quantized.known if tensor not in self.quantized.inventory.origins]

    def share(self, shares: Shares, tensor: Quantized) -> float:
        return sum(map(shares.of, self.with_copies([tensor])))

    def source(self, tensors: Collection[Quantized]) -> OnnxSource:
        source = self.quantized.in_float(set(self.with_copies([*self.settled, *tensors])))
        return (self.unsigned and with_unsigned_weights(source)) or source

    def drift(self, tensors: Collection[Quantized], samples: Sequence[Sample] | None = None) -> float:
        """On these of the bench's samples, or on all. Raises `CannotRun`."""
        if (key := (frozenset((*self.settled, *tensors)), self.unsigned)) not in self._sums:
            self._sums[key] = self.bench.sums(self.source(tensors))
        return drift_of((self._sums[key][sample] for sample in samples or self.bench.samples), self.bench.metrics)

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
