"""What quantisation has done to a model, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bndiag.graph.model import Layer
from bndiag.numerics.formats import Array
from bndiag.records import TensorResult


class Effect(NamedTuple):
    """The drift of two runs that differ in one thing."""

    before: float
    after: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Culprit:
    """A tensor whose `effect` a run with it in float has shown. The other culprits were in float in both runs.

    `covered` is the range that its levels stand for, and `seen` that of its float values. `peaks` has the largest
    absolute value of each channel, and `layer` is the batch norm that has scaled them. `scale_ratio` is the
    dequantiser's scale over the quantiser's, if their scales or zero points differ. `by_clipping` and `by_kernel` are
    fractions of its share.
    """

    tensor: TensorResult
    effect: Effect
    levels: int
    covered: tuple[float, float]
    seen: tuple[float, float]
    peaks: Array
    layer: Layer | None = None
    scale_ratio: float | None = None
    by_clipping: float = 0.0
    by_kernel: float = 0.0
    is_dynamic: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantization:
    """`tensors` are in the order of their shares.

    Each effect is on the drift from the same model in float. `unsigned` is the effect of storing the weights as uint8,
    where that helps. If the error that the `culprits` leave is `spread` over many tensors, that field has the largest
    of them and their effect. `elsewhere` is the drift of the model in float from the reference. The `groups`, keyed by
    cause, were tried whole; they are in float in the runs of the culprits and of the spread.
    """

    tensors: Sequence[TensorResult]
    culprits: Sequence[Culprit] = ()
    groups: Mapping[str, tuple[Sequence[TensorResult], Effect]] = field(default_factory=dict)
    unsigned: Effect | None = None
    spread: tuple[Sequence[TensorResult], Effect] | None = None
    elsewhere: float | None = None
