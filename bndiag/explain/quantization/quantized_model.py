"""A quantised model, with all that is known of it before quantisation."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch

from bndiag.explain.quantization.constants import FloatOriginal, Originals, Stored
from bndiag.explain.quantization.counterparts import Counterparts, corrected_bias
from bndiag.explain.quantization.grids import Grid
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.quantized.inventory import Inventory, Quantized
from bndiag.formats.onnx.quantized.restoring import Floats, restored
from bndiag.graph.model import Model
from bndiag.records import Skipped, TensorResult
from bndiag.runtimes.devices import CPU
from bndiag.support.wording import count, some


class QuantizedModel:
    """`others` are float models of it, the reference first. `assumed` are the tensors whose Relu no graph has shown."""

    def __init__(self, model: Model, others: Sequence[Model]) -> None:
        self.model, self.others, self.inventory = model, others, Inventory(model.source)
        inventory, self.tensors = self.inventory, self.inventory.tensors
        constants = [tensor for tensor in self.tensors if tensor.is_constant]
        self.stored = {tensor: Stored.of(tensor, tensor.dequantizers[0], inventory.scope) for tensor in constants}
        self.originals: dict[Quantized, FloatOriginal] = {}
        for other in others:
            missing = {tensor: found for tensor, found in self.stored.items() if tensor not in self.originals}
            self.originals |= Originals(other).paired(inventory, missing) if missing else {}
        originals = self.originals.items()
        self.floats = Floats({tensor: np.asarray(original.values(), np.float32) for tensor, original in originals})
        self._corrected = list(self._pair_corrected_biases())
        for tensor in (constant for constant in constants if constant.quantizer and constant not in self.originals):
            self.floats.constants[tensor] = np.asarray(inventory.scope.value(tensor.real), np.float32)
        owners = {tensor.node.name: original.owner for tensor, original in originals if tensor.node and original.owner}
        graph = next((other for other in others if other.framework == "onnx"), None)
        self.counterparts = Counterparts(inventory, graph.source if graph else None, owners)
        self.assumed: list[Quantized] = []
        self._module_paths = graph.origin.module_paths if graph else {**model.origin.module_paths, **owners}
        for tensor in (tensor for tensor in self.tensors if not (tensor.is_constant or tensor.is_dynamic)):
            bounds, is_assumed = self.counterparts.removed(tensor, self.grids(tensor, CPU)[0])
            self.floats.bounds |= {tensor: bounds} if bounds else {}
            self.assumed += [tensor] * is_assumed

    def _pair_corrected_biases(self) -> Iterator[str]:
        """Records the float value of each corrected bias, and yields its node. A float bias goes with its weight."""
        for weight, original in self.originals.items():
            if not (bias := corrected_bias(self.inventory, weight, self.stored, original)):
                continue
            tensor = self.inventory.by_value.get(bias.name)
            if tensor is None:
                self.floats.biases[weight] = bias
            elif tensor not in self.originals:
                self.floats.constants[tensor] = bias.values
            else:
                continue
            yield bias.node

    @property
    def assumptions(self) -> tuple[str, ...]:
        what = count(len(self._corrected), "step")
        note = f"the biases of {what} differ as after bias correction, which counts as part of their quantisation"
        return (note,) if self._corrected else ()

    def name(self, tensor: Quantized) -> str:
        """A weight has the name that it has in the float model's graph."""
        original = self.originals.get(tensor)
        counterpart = self.counterparts.of(tensor.node) if tensor.node and original and original.owner else None
        return counterpart.input[1] if counterpart else tensor.name

    def grids(self, tensor: Quantized, device: torch.device) -> list[Grid]:
        """The grid of a static activation's quantiser, and then those of its dequantisers."""
        assert tensor.quantizer is not None
        own = Grid.of(tensor.quantizer, self.inventory.scope, None, device)
        return [own, *(Grid.of(node, self.inventory.scope, own.dtype, device) for node in tensor.dequantizers)]

    @cached_property
    def unknown(self) -> list[Quantized]:
        """The constants without float values. A lone number is left out, since its own range holds it exactly."""
        return [tensor for tensor, own in self.stored.items() if not self.floats.has(tensor) and own.values.size > 1]

    @property
    def known(self) -> list[Quantized]:
        return list(filter(self.floats.has, self.tensors))

    def in_float(self, tensors: Collection[Quantized]) -> OnnxSource:
        return restored(self.inventory, self.floats, [tensor for tensor in self.tensors if tensor in tensors])

    def step(self, tensor: Quantized) -> str:
        """The float model's name for the step that the tensor belongs to."""
        return self.counterparts.name(tensor.node) if tensor.node else tensor.name

    def described(self, tensor: Quantized) -> TensorResult:
        if tensor.is_dynamic:
            grid = Grid.dynamic(torch.zeros(1))
        else:
            grid = self.stored[tensor].grid if tensor.is_constant else self.grids(tensor, CPU)[0]
        return TensorResult(
            name=self.name(tensor),
            kind=tensor.kind,
            step=self.step(tensor),
            dtype=grid.dtype.name,
            granularity=grid.granularity,
            module_path=self._module_paths.get(self.step(tensor)),
        )

    def skipped(self) -> Iterator[Skipped]:
        if self.unknown:
            what = f"the rounding of {count(len(self.unknown), 'weight')}"
            reason = "weights are left out without their float values; pass the float model to compare as --ref"
            if self.others:
                what += f" ({some(dict.fromkeys(map(self.step, self.unknown)), 2)})"
                reason = f"{self.others[0].path} has none that rounds to them, so they are left out"
            yield Skipped(what, reason, "quantization")
        if unread := self.inventory.lowered.unread:
            what = f"the quantisation within {some(dict.fromkeys(node.op_type for node in unread), 2)}"
            yield Skipped(what, f"bndiag cannot take apart {some((node.name for node in unread), 2)}", "quantization")
