"""What a comparison needs of its other side."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from bndiag.cases.batches import Batch
from bndiag.errors import BndiagError
from bndiag.explain.causes.step.functions import Activation
from bndiag.explain.outcome import Outcome
from bndiag.explain.search.explanation import Explanation
from bndiag.explain.search.noise import Precisions
from bndiag.explain.search.problem import Problem
from bndiag.formats.dumps.dump import Dump
from bndiag.graph.model import InputSpec, Layer, Model
from bndiag.numerics.formats import Array


@dataclass(frozen=True)
class Tensors:
    """The other side's arrays for one batch.

    A model gives its exact run in `arrays`, and apart those of its `outputs` that it `deployed` as numbers. These
    must have the model's own shapes, unless `any_layout` says that it takes its inputs in another layout.
    Where the two graphs pair node for node, `counterparts` has the model's value for each of the `arrays`.
    """

    arrays: Mapping[str, Array]
    deployed: Mapping[str, Array] | None = None
    any_layout: bool = True
    outputs: Sequence[str] | None = None
    counterparts: Mapping[str, str] | None = None

    @property
    def for_the_verdict(self) -> Mapping[str, Array]:
        return {**self.arrays, **(self.deployed or {})}


class Reference(ABC):
    """Gives outputs, and whatever inner tensors it has. Only `tensors` must be written for a new kind."""

    is_saved = False
    """Its tensors were computed earlier. It may then hold the inputs too, and can be the suspect."""
    is_original = False
    """Another framework runs it. It gives no more than a dump does, and so can be the suspect too."""
    not_runnable: BndiagError | None = None
    """Why only its weights are read, if it is an original."""
    batch_size: int | None = None
    """The only one that it can be run with."""
    activations: Mapping[str, Activation] = MappingProxyType({})
    """The functions that gave its tensors, where it knows them."""
    model: Model | None = None
    """Its weights and batch norms, where they can be read."""
    gives_outputs = True
    """False if it cannot be run, so that only its weights are compared."""
    has_inner_tensors = True

    def __init__(self, dump: Dump) -> None:
        """`dump` has its path, and its arrays if it `is_saved`."""
        self.dump = dump

    @abstractmethod
    def tensors(self, batch: Batch) -> Tensors:
        """For the inputs of this run of the model."""

    def outputs(self, batch: Batch) -> Mapping[str, Array]:
        """At least those, without the cost of the inner tensors."""
        had_inner_tensors = self.has_inner_tensors
        self.spare_inner_tensors()
        try:
            return self.tensors(batch).for_the_verdict
        finally:
            self.has_inner_tensors = had_inner_tensors

    def readings(self) -> Iterator[tuple["Reference", str | None]]:
        """Itself first, then the other ways to read it; each with the dtype that it assumes for raw files."""
        yield self, None

    def spare_inner_tensors(self) -> None:
        """Only its outputs will be needed. It may then leave out the others, if they cost a run."""
        return

    def is_quantized(self, model: Model) -> bool:
        """Whether it has rounded to integer levels, as a quantised `model` does."""
        return False

    def names(self) -> Collection[str]:
        """Those of its tensors, as far as they are known yet."""
        return self.dump.runs[0].keys()

    def narrowed_inputs(self) -> list[tuple[InputSpec, ...]]:
        """The ways to fix the open sizes of the model's inputs so that it can take them too, likeliest first."""
        return []

    def precisions(self) -> Precisions:
        return Precisions(())

    def unfolded(self, model: Model) -> Model:
        """The model with the folded layers that this side's weights show."""
        return model

    def known_differences(self, layers: Sequence[Layer]) -> list[Explanation]:
        """Those from the model's `layers` that need no search."""
        return []

    def plain_differences(self, problem: Problem) -> list[Explanation]:
        """Those that its own steps show, in a segment that no known cause explains."""
        return []

    def completed(self, outcome: Outcome) -> Outcome:
        """With what it has to say of itself."""
        return outcome

    def compared_by_weights(self, inputs: object) -> Outcome | None:
        """The whole comparison, where it or the model cannot be run and so gives no tensors."""
        return None
