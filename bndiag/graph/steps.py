"""A model as steps between named values, and what leads to what."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

Role = Literal[
    "batch norm",
    "norm",
    "convolution",
    "matrix product",
    "sigmoid",
    "softmax",
    "view",
    "rounding",
    "ranking",
    "join",
    "other",
]


@dataclass(frozen=True)
class Step:
    """An ONNX node or a recorded PyTorch operator that depends on the model's inputs.

    `name` is unique. The outputs of a `given` step, such as shape arithmetic, are not judged:
    the exact run takes them from the actual one. So it does with the indices that a "ranking" step
    gives, or two near-equal scores changing places would pass for a large error.
    """

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    role: Role = "other"
    given: bool = False

    @property
    def plain_op(self) -> str:
        """One spelling for an ONNX operator, for PyTorch's, and for its in-place form. `op` is for messages."""
        return self.op.lower().replace("_", "")

    @property
    def is_product(self) -> bool:
        return self.role in ("convolution", "matrix product")


POSITIONS = "each position"


class Addend(NamedTuple):
    """A value, or the `rows` of it that another value names. With POSITIONS, the first rows in order."""

    value: str
    rows: str = ""


@dataclass(frozen=True)
class Site:
    """One call of a layer: its steps, and the values that go in and come out.

    `operands` names the scale, bias, mean and variance that the call uses. "" is none: no scale,
    no bias, or the batch's own statistics. A frozen layer, which is plain arithmetic on its stored
    parameters, has no operands. Nor has a `folded` one, whose `input` is that of the step that it is folded into.
    """

    layer: str
    steps: tuple[str, ...]
    input: str
    output: str
    operands: tuple[str, ...] = ()
    folded: bool = False
    addends: tuple[Addend, ...] = ()
    """A fused step may normalise the sum of these values."""


class Graph:
    """`steps` are in running order, and `producers` has the step that gives each value.

    `computing` is the same without the `given` steps.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.producers = {name: step for step in steps for name in step.outputs}
        self.computing = {name: step for name, step in self.producers.items() if not step.given}
        self.order = {step.name: index for index, step in enumerate(steps)}

    @cached_property
    def readers(self) -> Mapping[str, Sequence[Step]]:
        """The steps that compute with each value."""
        found = defaultdict(list)
        for step in (step for step in self.steps if not step.given):
            for name in dict.fromkeys(step.inputs):
                found[name].append(step)
        return found

    def step(self, name: str) -> Step:
        return self.steps[self.order[name]]

    def upstream(self, values: Iterable[str], stop_at: Collection[str] = (), with_sizes: bool = False) -> list[Step]:
        """The steps that compute these values from the inputs and from `stop_at`, in running order.

        `with_sizes`, those that the `given` steps need are among them.
        """
        found, pending = dict[str, Step](), list(values)
        while pending:
            step = self.producers.get(pending.pop())
            if step is not None and step.name not in found:
                found[step.name] = step
                pending += [name for name in step.inputs if name not in stop_at and (with_sizes or not step.given)]
        return sorted(found.values(), key=lambda step: self.order[step.name])


def downstream(steps: Sequence[Step], starts: Collection[str], stop_at: Collection[str] = ()) -> list[Step]:
    """The steps named in `starts`, and those that depend on them other than through the values `stop_at`."""
    found, changed = [], set[str]()
    for step in steps:
        if step.name in starts or (not step.given and not changed.isdisjoint(step.inputs)):
            found.append(step)
            changed.update(name for name in step.outputs if name not in stop_at)
    return found


@dataclass(frozen=True)
class Provenance:
    """What a step is to the user: the path of its `module`, and the file and line of its `source`, where known.

    `settings` are its attributes or its arguments, with a value's name in a `Reads` for each tensor.
    """

    module: str | None = None
    source: str | None = None
    settings: Mapping[str, object] = field(default_factory=dict)


class Reads(NamedTuple):
    value: str


def channels_to_end(rank: int) -> tuple[int, ...]:
    """The order of the axes that moves axis 1 to the end."""
    return 0, *range(2, rank), 1


def channels_to_front(rank: int) -> tuple[int, ...]:
    """The inverse of `channels_to_end`."""
    return 0, rank - 1, *range(1, rank - 1)


def is_numbered(name: str) -> bool:
    """Whether an exporter has made the name up, as val_62 or onnx::Conv_193."""
    return "." not in name and name.rpartition("_")[2].isdecimal()
