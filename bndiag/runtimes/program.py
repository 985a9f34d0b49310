"""What the analysis knows of a running model, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bndiag.errors import CannotRun
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import Layer
from bndiag.graph.nodes import Chain, Node
from bndiag.graph.steps import Graph, Provenance, Site, Step
from bndiag.numerics.formats import Array
from bndiag.options.runtimes import Provider
from bndiag.records import Skipped
from bndiag.runtimes.devices import torch_dtype
from bndiag.support.wording import UniqueNames

Value = Any
"""A tensor or, for an ONNX sequence, a list of them."""


@dataclass(frozen=True)
class Target:
    """Where and how the actual run happens. `exact_device` holds the tensors of the analysis."""

    backend: str
    device: torch.device
    exact_device: torch.device
    precision: str
    converted: bool = False
    """The precision differs from the stored one."""
    assumptions: tuple[str, ...] = ()
    stands_in_for: str | None = None
    """torch runs the steps of a model that is deployed on this runtime."""
    channels_last: bool = False
    provider: Provider | None = None
    narrowed_from: str | None = None
    """The stored precision, where the runtime has chosen a narrower one by itself."""

    @property
    def simulated(self) -> bool:
        return self.precision == "tf32" and self.device.type != "cuda"

    def dtype_of(self, layer: Layer) -> torch.dtype:
        """The type in which it holds this layer's parameters."""
        return torch_dtype(self.precision) if self.converted else getattr(torch, layer.variance.dtype.name)


class Program(ABC):
    """A model bound to inputs, a device and a precision.

    Values are named. `inputs` holds the model's inputs before any rounding to the precision, and
    `outputs` maps what the user calls each output to its value's name.
    """

    steps: Sequence[Step]
    sites: Sequence[Site]
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, str]
    layers: Sequence[Layer]
    """The model's layers, with what running it has shown about them."""
    skipped: Sequence[Skipped] = ()
    input_names: Mapping[str, str] = MappingProxyType({})
    """What the user calls the `inputs`, where that is known."""
    unreadable: Mapping[str, str] = MappingProxyType({})
    """The type of each output that is no numbers, and so is not among the `outputs`."""
    call: Any = None
    """The `Call` that a module got, with the arguments that are no tensors."""
    in_runtime: Collection[str] = ()
    """The steps that `exact` has left to the real runtime so far. They have no derivative."""
    outputs_by_position: bool = True
    """Whether users can take its outputs by their place, even where they have names."""
    has_ordered_outputs: bool = True
    """False where a signature has sorted them by name."""
    has_spare_outputs: bool = False
    """Whether it returns all that it can, so that another side need not have them all."""
    has_optimizer: bool = False
    """Whether `optimized` works."""
    fake_quantized: Collection[str] = ()
    """The steps that are fake quantisers, or whose weights pass through one. Their exact form is in float."""
    draws_noise: bool = False
    """Whether it has random operators, which give the fixed draws."""
    opaque: str | None = None
    """Why the steps are not the whole computation, if they are not. Only sites can be judged then."""

    @cached_property
    def cache(self) -> dict[str, Any]:
        """Analyses of the steps keep their results here, so that those live as long as the program."""
        return {}

    @abstractmethod
    def run(self, keep: Collection[str] | None = None, replace: Mapping[str, Tensor] | None = None) -> dict[str, Value]:
        """The actual run, step by step: at least the values in `keep`, or all of them.

        A value in `replace` stands in for an input, or for the one that its step would give. The values that the
        backend cannot compute are left out. Raises `CannotRun`.
        """

    @abstractmethod
    def deployed(self, keep: Collection[str]) -> dict[str, Value]:
        """The actual run as the user would make it, optimised: those of `keep` that it can give.

        It is empty where the run step by step is the deployed one. Raises `CannotRun`.
        """

    def optimized(self, keep: Collection[str], target: Target | None = None) -> dict[str, Value]:
        """One optimised run with just these values as its outputs, perhaps on another target. Raises `CannotRun`."""
        raise CannotRun("a module's optimised run gives its outputs alone")

    @abstractmethod
    def constant(self, name: str) -> Value:
        """A value that does not depend on the inputs, in float64 from the weights as stored."""

    @abstractmethod
    def exact(self, step: Step, inputs: Sequence[Value]) -> Sequence[Value]:
        """The step in differentiable float64, or else as the runtime computes it. Raises `Unsupported`."""

    def forget_run(self) -> None:  # noqa: B027
        """Frees the tensors of the actual run. Only the exact run works afterwards."""

    def node(self, step: Step) -> Node | None:
        """The step as an ONNX node, if it can be written as one."""
        return None

    def chain(self, step: Step) -> Chain:
        """The step as ONNX nodes, or none if it cannot be written so."""
        return tuple(filter(None, [self.node(step)]))

    def provenance(self, step: Step) -> Provenance:
        return Provenance()

    def stored_as(self, constant: str) -> str | None:
        """The name of the one stored tensor that a constant is, perhaps in another layout or type."""
        return None

    def operand(self, step: Step, name: str, value: Value) -> Value:
        """An input after the nodes that a rewrite has put before the step. Without a rewrite it is unchanged."""
        return value

    def finished(self, step: Step, result: Value) -> Value:
        """The step's result after the nodes that a rewrite has put behind it."""
        return result

    def unfinished(self, step: Step, inputs: Callable[[], Sequence[Value]], result: Value) -> Value:
        """The step's own result, given its finished `result`."""
        return result

    @property
    def as_run(self) -> "Program":
        """The program whose actual run this one's exact run goes with."""
        return self

    @property
    def batch_size(self) -> int:
        first = next(iter(self.inputs.values()), None)
        return len(first) if first is not None and first.ndim > 1 else 1

    @property
    def named_inputs(self) -> dict[str, Tensor]:
        """The `inputs` under the user's names, or else as input_0, input_1 and so on."""
        unique, names = UniqueNames(), self.input_names
        return {unique.claim(names.get(value, f"input_{at}")): x for at, (value, x) in enumerate(self.inputs.items())}

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.steps)

    @cached_property
    def layer_inputs(self) -> Mapping[str, str]:
        """The input of each call of a layer, by its last step."""
        return {site.steps[-1]: site.input for site in self.sites}

    @cached_property
    def layer_by_id(self) -> Mapping[str, Layer]:
        return {layer.id: layer for layer in self.layers}

    @cached_property
    def part_of(self) -> Mapping[str, str]:
        """The layer of each step that belongs to one."""
        return {step: site.layer for site in self.sites for step in site.steps}

    @cached_property
    def inner_steps(self) -> Collection[str]:
        """All steps of the layers but the last of each call."""
        return {step for site in self.sites for step in site.steps[:-1]}

    def is_constant(self, value: str) -> bool:
        return value not in self.graph.producers and value not in self.inputs

    def tensor_names(self, values: Collection[str]) -> dict[str, str]:
        """A name for each of these values, in running order: its output's, its layer's or its step's.

        Views and the steps inside a frozen layer are left out, unless they are outputs.
        """
        outputs = {value: label for label, value in self.outputs.items()}
        layers = {site.output: site.layer for site in self.sites}
        inner, unique = self.inner_steps, UniqueNames()
        return {
            unique.claim(outputs.get(name) or layers.get(name) or step.name): name
            for step in self.steps
            for name in step.outputs
            if name in values and (name in outputs or not (step.given or step.role == "view" or step.name in inner))
        }

    def with_whole_layers(self, steps: Sequence[str]) -> list[str]:
        """A step that belongs to a written-out layer brings all the steps of that layer with it."""
        others = {step: site.steps for site in self.sites if not site.folded for step in site.steps}
        return list(dict.fromkeys(member for step in steps for member in others.get(step, [step])))

    def value_named(self, name: str) -> str | None:
        """The value that a user means by the name of an output, a tensor, a layer or a step."""
        if name in self.outputs:
            return self.outputs[name]
        found = [step.outputs[0] for step in self.steps if step.name == name and step.outputs]
        found += [site.output for site in self.sites if site.layer == name]
        found += [name for step in self.steps if name in step.outputs]
        return found[-1] if found else None


class Runner(ABC):
    """A model made ready for a target, once, so that each batch can be bound cheaply."""

    target: Target

    @property
    def placement(self) -> Mapping[str, tuple[str, ...]]:
        """The nodes that each of onnxruntime's providers took in the deployed run, where there was a choice."""
        return {}

    def activation_bytes(self, batch: Any) -> int:
        """The size of all activations for this batch, as far as their shapes are known without a run."""
        return 0

    def rest(self) -> None:  # noqa: B027
        """Frees what only speeds up further batches, and keeps none of it until one comes."""

    @abstractmethod
    def outputs_for(self, batch: Any) -> dict[str, Array]:
        """One plain run, as deployed, of which nothing else is kept. `batch` is as for `bind`. Raises `CannotRun`."""

    @abstractmethod
    def bind(self, batch: Any) -> Program:
        """`batch` maps input names to arrays, or is a module's `Call`. Raises `CannotRun`."""


def is_float(value: Value) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def is_inexact(value: Value) -> bool:
    return is_float(value) or (isinstance(value, Tensor) and value.is_complex())


def cast_floats(value: Value, dtype: torch.dtype | None) -> Value:
    """Casts floating-point tensors to `dtype`, if one is given. Other values stay as they are."""
    if isinstance(value, list):
        return [cast_floats(item, dtype) for item in value]
    return value.to(dtype) if dtype and is_float(value) and value.dtype != dtype else value


def widen(value: Value) -> Value:
    if isinstance(value, Tensor) and value.is_complex():
        return value.to(torch.complex128)
    return cast_floats(value, torch.float64)


def as_array(value: Value) -> Array | None:
    """A complex tensor becomes its two parts, and a sequence one array. None for anything but numbers."""
    if isinstance(value, list):
        parts = [array for item in value if (array := as_array(item)) is not None]
        if not parts or len(parts) < len(value):
            return None
        return np.stack(parts) if len({array.shape for array in parts}) == 1 else np.concatenate(parts, axis=None)
    if not isinstance(value, Tensor) or value.is_quantized or value.is_sparse:
        return None
    array = to_array(value.resolve_conj())
    return np.stack([array.real, array.imag], -1) if value.is_complex() else array


def arrays_of(wanted: Mapping[str, str], runs: Iterable[Mapping[str, Value]]) -> dict[str, Array]:
    """Each of the `wanted` values by its label, from the last of these runs that has it."""
    found = {label: as_array(run[value]) for run in runs for label, value in wanted.items() if value in run}
    return {label: array for label in wanted if (array := found.get(label)) is not None}
