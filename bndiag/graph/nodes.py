"""Steps, and changes to them, in ONNX's terms whatever the model's format.

The exact run can try a change that is written so, and `fix` can put the same change into a file.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from bndiag.numerics.formats import Array


class Link(Enum):
    """In a chain of nodes: the value that enters the chain, and the result of the node before."""

    START = "start"
    PREVIOUS = "previous"


@dataclass(frozen=True, eq=False)
class Derived:
    """A function of one of the model's constants. It is computed when needed, since weights are large."""

    name: str
    function: Callable[[Any], Any]


Operand = str | Array | Derived | Link | None
"""A str names a value of the model, and None is an omitted input."""


@dataclass(frozen=True, eq=False)
class Node:
    """`opset` is None for the operator's newest form. `floats` is the type of the constants that a file adds."""

    op: str
    operands: tuple[Operand, ...] = (Link.PREVIOUS,)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    opset: int | None = None
    floats: Any = None

    def operand(self, place: int) -> Operand:
        return self.operands[place] if place < len(self.operands) else None


Chain = tuple[Node, ...]
REFOLDING, SUBSTITUTING, REORDERING, SCALING, ARRANGING, LAST = range(-1, 5)
"""The stages of the chains on one value."""


def link(op: str, *operands: Operand, **attributes: Any) -> Node:
    """A node of a chain, whose first operand is the result of the node before."""
    return Node(op, (Link.PREVIOUS, *operands), attributes)


@dataclass(frozen=True, eq=False)
class Rewrite:
    """A change to one step.

    `op`, `attributes` and `operands` change its node; an attribute of None is removed. Or the step gives way to the
    chain `instead`, which starts from its input `source`; an empty chain passes that on. `before` has chains for
    the values that it reads, and `after` one for its result. Chains on one value run in the order of their `stage`.
    """

    step: str
    op: str | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    operands: Mapping[int, Operand] = field(default_factory=dict)
    source: str | None = None
    instead: Chain = ()
    before: Mapping[str, Chain] = field(default_factory=dict)
    after: Chain = ()
    stage: int = 0
    reshapes: bool = False
    """Whether the step's result gets another shape."""
    constants: Mapping[str, Array | Derived] = field(default_factory=dict)
    """Other numbers for these constants, as this step reads them. It works for a step that ONNX has no node for too."""

    @property
    def changes_node(self) -> bool:
        return bool(self.op or self.attributes or self.operands)

    def applied_to(self, node: Node) -> Node:
        places = range(max([len(node.operands), *(place + 1 for place in self.operands)]))
        operands = [self.operands.get(place, node.operand(place)) for place in places]
        while operands[-1] is None:
            operands.pop()
        attributes = {key: value for key, value in {**node.attributes, **self.attributes}.items() if value is not None}
        return replace(node, op=self.op or node.op, operands=tuple(operands), attributes=attributes)

    def then(self, other: "Rewrite") -> "Rewrite":
        replaced = other if other.source else self
        values = dict.fromkeys([*self.before, *other.before])
        return Rewrite(
            self.step,
            other.op or self.op,
            {**self.attributes, **other.attributes},
            {**self.operands, **other.operands},
            replaced.source,
            replaced.instead,
            {value: (*self.before.get(value, ()), *other.before.get(value, ())) for value in values},
            (*self.after, *other.after),
            reshapes=self.reshapes or other.reshapes,
            constants={**self.constants, **other.constants},
        )


def by_step(rewrites: Iterable[Rewrite]) -> dict[str, Rewrite]:
    """Merges the rewrites of each step into one, in the order of their stages."""
    found: dict[str, Rewrite] = {}
    for rewrite in sorted(rewrites, key=lambda rewrite: rewrite.stage):
        found[rewrite.step] = found[rewrite.step].then(rewrite) if rewrite.step in found else rewrite
    return found
