"""The form of a cause that changes a step other than a norm, and what such a cause is shown of the model."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from bndiag.exact.edits import Edits
from bndiag.graph.nodes import Node, Operand, Rewrite
from bndiag.graph.steps import Step
from bndiag.runtimes.program import Value, is_float

if TYPE_CHECKING:
    from bndiag.exact.replay import Replay


@dataclass(frozen=True, eq=False)
class Correction:
    """One way in which the other side may differ at `part`, and the `rewrites` that make the model do the same.

    `own` completes "the step ...", `theirs` completes "the other side ...", and `line` says what to write in PyTorch.
    """

    rule: str
    cause: str
    part: str
    own: str
    theirs: str
    line: str
    rewrites: tuple[Rewrite, ...]
    aspect: Hashable = None
    """Corrections of one rule, part and aspect exclude each other."""
    common: bool = False
    """Whether ports often get this wrong, so that it is tried first."""
    mistake: Hashable = None
    """It identifies the mistake across all steps that repeat it. By default, `own` and `theirs` do."""
    groups: tuple[Hashable, ...] | None = None
    """The search also tries it together with all that share one of these keys, or by default its mistake."""
    numbers: tuple[float, ...] = ()
    with_numbers: Callable[[Sequence[float]], "Correction"] | None = None
    """It builds the same kind of correction with other `numbers`, so that the search can fit them."""
    must_fit: bool = False
    """Whether its `numbers` are only starting values."""
    credible: bool = True
    """False where its numbers are so near the model's that something else is the likelier cause."""
    may_be_mispaired: bool = False
    """A tensor that was paired with the value one step away would look the same."""
    doubt: str = ""
    """What else would give the same values, and compute otherwise on other inputs."""
    edits: Edits = field(default_factory=dict)

    @classmethod
    def of_layers(cls, edits: Edits, common: bool = False) -> "Correction":
        """Builds a stand-in for a fault in these layers during a search. It has no words, and is never reported."""
        return cls("", "", "", own="", theirs="", line="", rewrites=(), aspect=tuple(edits), common=common, edits=edits)

    @property
    def slot(self) -> Hashable:
        return self.rule, self.part, self.aspect

    @property
    def family(self) -> Hashable:
        return self.rule, self.cause, self.mistake or (self.own, self.theirs)

    @property
    def reshapes(self) -> bool:
        return any(rewrite.reshapes for rewrite in self.rewrites)


def rewrites_of(corrections: Sequence[Correction]) -> list[Rewrite]:
    return [rewrite for correction in corrections for rewrite in correction.rewrites]


@dataclass(frozen=True)
class Place:
    """A step, with the `values` that it reads and gives. `is_last` says that its result is the one being compared."""

    replay: "Replay"
    step: Step
    values: Mapping[str, Value]
    is_last: bool = False

    @property
    def part(self) -> str:
        return self.replay.owner(self.step) if self.step.name in self.replay.in_norms else self.step.name

    @cached_property
    def node(self) -> Node:
        """Its `op` is empty if ONNX has no form for the step."""
        return self.replay.program.node(self.step) or Node("", ())

    @property
    def variables(self) -> list[str]:
        """The float values that it reads and that depend on the inputs."""
        names = (name for name in dict.fromkeys(self.step.inputs) if not self.is_constant(name))
        return [name for name in names if is_float(self.value(name))]

    def is_constant(self, operand: Operand) -> bool:
        if isinstance(operand, str):
            return self.replay.is_constant(operand)
        return isinstance(operand, np.ndarray)

    def value(self, operand: Operand) -> Any:
        """A tensor or an array; None for an omitted input."""
        if not isinstance(operand, str):
            return operand
        for values in (self.values, self.replay.actual, self.replay.program.inputs):
            if operand in values:
                return values[operand]
        return self.replay.program.constant(operand) if self.is_constant(operand) else None

    def shape(self, operand: Operand) -> tuple[int, ...]:
        return tuple(self.value(operand).shape)


def spell(numbers: Sequence[float]) -> str:
    """One number if all are the same, else a list."""
    texts = [f"{number:.6g}" for number in numbers]
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"
