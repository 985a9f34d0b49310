"""What bndiag needs of a runtime. A `Backend` is the short way to one."""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Literal

from torch import Tensor

from bndiag.errors import BndiagError, CannotRun, OptionError, last_line
from bndiag.graph.model import Layer, Model
from bndiag.graph.steps import Step
from bndiag.numerics.batch_norm import Parameters
from bndiag.options.runtimes import backend_class_path
from bndiag.options.settings import Settings
from bndiag.runtimes.backends.backend import Backend
from bndiag.runtimes.program import Target, Value

if TYPE_CHECKING:
    from bndiag.formats.onnx.file import OnnxSource

Layout = Literal["channels_first", "channels_last"]
LAYOUTS: tuple[Layout, ...] = ("channels_first", "channels_last")


@dataclass(frozen=True)
class KernelRun:
    output: Tensor
    kernel: str


class Engine(ABC):
    """Makes the actual runs of one ONNX model. `target` may add to the assumptions of the one that was asked for."""

    target: Target
    placement: Mapping[str, tuple[str, ...]] = MappingProxyType({})
    """The nodes that each provider took, as in `Runner.placement`."""

    @abstractmethod
    def run(
        self, inputs: Mapping[str, Tensor], keep: Collection[str], replace: Mapping[str, Tensor], optimize: bool
    ) -> dict[str, Value]:
        """The inputs and at least the values in `keep`, as tensors on the target's `exact_device`.

        A value in `replace` stands in for the one that its node would give. With `optimize`, the model runs as it is
        deployed, and else node by node. Raises `CannotRun`, also for what the runtime cannot do.
        """

    def rest(self) -> None:  # noqa: B027
        """Frees what only speeds up further batches."""


class Runtime(ABC):
    """A library that runs models. An instance is made for each target."""

    package: str
    """The module whose version is reported."""
    frameworks: Collection[str] = ("onnx",)

    def __init__(self, target: Target) -> None:
        self.target = target

    def settled(self, settings: Settings) -> Target:
        """The target as it will really be, where the runtime has a say in it. Raises `BndiagError`."""
        return self.target

    def place(self) -> str:
        """What the report calls the device."""
        return str(self.target.device)

    def obstacle(self, model: Model) -> str | None:
        """Why it cannot run the model on this target, as in "it has no bf16". torch then stands in.

        An engine that can convert a model to the target's precision overrides this.
        """
        if self.target.channels_last:
            return "it chooses its own layouts"
        as_stored = not self.target.converted and self.target.precision != "tf32"
        return None if as_stored else f"it does not convert to {self.target.precision}"

    def assumptions(self) -> tuple[str, ...]:
        """What the user should know about its runs."""
        return ()

    def version(self) -> str:
        return str(importlib.import_module(self.package).__version__)

    @abstractmethod
    def engine(self, source: "OnnxSource", steps: Sequence[Step]) -> Engine:
        """`source.proto` has the names that `steps` use; its large weights lie in `source.folder`.

        Raises `CannotRun` if it does not load the model. Without `steps`, only optimised runs will be asked for.
        """

    def batch_norm(self, layer: Layer, parameters: Parameters, x: Tensor, layout: Layout, training: bool) -> KernelRun:
        """One layer alone, in this memory layout. Raises `CannotRun` where it has no such kernel."""
        raise CannotRun(f"{self.target.backend} cannot run a layer alone")


def runtime_for(target: Target) -> Runtime:
    try:
        found = pkgutil.resolve_name(backend_class_path(target.backend) or "")
        if not issubclass(found, Backend):
            return found(target)
        backend = found()
    except BndiagError:
        raise
    except Exception as error:
        raise OptionError(
            "backend", f"--backend {target.backend} does not start: {type(error).__name__}: {last_line(error)}"
        ) from error
    from bndiag.runtimes.backends.adapter import BackendRuntime  # imports onnx

    return BackendRuntime(target, backend)
