"""What the analysis measured, in the form that the rules read. No tensors, graphs or modules."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, astuple, dataclass, field
from typing import Any, Literal

import numpy as np

from bndiag.graph.folds import FoldedWeights
from bndiag.graph.model import Layer, Origin, inner_steps
from bndiag.graph.nodes import Rewrite
from bndiag.graph.quantized import Quantization
from bndiag.numerics.batch_norm import Parameters
from bndiag.numerics.formats import FP64, Array, FloatFormat, format_of
from bndiag.records import (
    Compared,
    Coverage,
    Drift,
    Finding,
    Rerun,
    Run,
    ShownStep,
    Skipped,
    StatisticsGap,
    StepResult,
    Substitution,
)

SPENT_BUDGET = Skipped("the rest of the search", "its budget is spent; --thorough goes on", "explanation")
ALL_OUTPUTS = "the outputs"
"""Stands for every output in `Measurements.not_compared`, where the model did not run."""
DEPLOYED_MARGIN = 3
"""Up to this multiple of the traced run's drift, the deployed run's is the same rounding in another order."""
FAR_WORSE = 16
"""Two kernels that compute in the same order do not differ by four bits."""
_SHARES_SLACK = 0.2
"""The integral behind the shares is right to 5%, so a larger gap means that something was missed."""


def relative(squared_error: float, squared_size: float) -> float:
    """The relative L2 error; 0 where there is no error, even against a tensor of zeros."""
    if squared_error == 0 or math.isnan(squared_error):
        return squared_error
    return math.sqrt(float(squared_error) / float(squared_size)) if squared_size else math.inf


def shares_are_whole(total: float | None) -> bool:
    """Whether shares that sum to this account for the drift well enough to name its cause."""
    return total is not None and abs(total - 1) <= _SHARES_SLACK


@dataclass(frozen=True, eq=False)
class Residuals:
    """A layer's output against exact arithmetic on the same input. Each array has an entry per channel."""

    squared_error: Array
    squared_size: Array
    max_abs_error: Array
    error_ulps: Array
    term_ulps: Array

    def __add__(self, other: "Residuals") -> "Residuals":
        return Residuals(
            self.squared_error + other.squared_error,
            self.squared_size + other.squared_size,
            np.maximum(self.max_abs_error, other.max_abs_error),
            np.maximum(self.error_ulps, other.error_ulps),
            np.maximum(self.term_ulps, other.term_ulps),
        )

    @property
    def relative_error(self) -> float:
        return relative(float(self.squared_error.sum()), float(self.squared_size.sum()))

    @property
    def worst_channel(self) -> int:
        return int(self.squared_error.argmax())


@dataclass(frozen=True)
class Spread:
    """What a norm without stored statistics saw, over all its groups. `mean_ratio` is the largest mean in divisors."""

    least_variance: float
    largest_variance: float
    largest_square: float
    mean_ratio: float

    def __add__(self, other: "Spread") -> "Spread":
        least, *largest = zip(astuple(self), astuple(other), strict=True)
        return Spread(min(least), *map(max, largest))


@dataclass(frozen=True)
class Recomputed:
    """`residuals` are those of the run itself or, on drawn inputs, of the worse layout.

    `layouts` holds the kernel's name and its residuals for each layout.
    """

    input_source: Literal["run", "statistics"]
    residuals: Residuals
    layouts: Mapping[str, tuple[str, Residuals]]
    elements: int
    mpmath_checked: int
    spread: Spread | None = None


@dataclass(frozen=True, eq=False)
class Moments:
    """The mean and the biased variance that a layer saw in each channel, over `count` values."""

    count: int
    mean: Array
    variance: Array

    def __add__(self, other: "Moments") -> "Moments":
        weight, gap = other.count / (self.count + other.count), other.mean - self.mean
        variance = (1 - weight) * self.variance + weight * other.variance + weight * (1 - weight) * gap**2
        return Moments(self.count + other.count, self.mean + weight * gap, variance)


@dataclass(frozen=True)
class NonFinite:
    """The layer or step that made a NaN or Inf. It is an `overflow` if its exact result is finite."""

    part: str
    op: str
    count: int
    overflow: bool
    exact_peak: float


@dataclass(frozen=True, eq=False)
class Difference:
    """One way in which a reference, or another runtime's dump, differs from the model's exact run.

    `rule` is the rule that reports it, and `cause` what was fitted; `how` says that in words, and
    `value` is the fitted number, which `rival` fits as well. `parts` are the layers or steps, and
    `everywhere` says that they are all the layers. `residual` is the relative error there, and `leftover`
    what the cause leaves of it. `effect` is the drift that it causes alone. `edits` and `rewrites` are for the
    repair, and opaque to the rules.
    """

    rule: str
    cause: str
    how: str = ""
    edits: Mapping[str, object] = field(default_factory=dict)
    value: float | None = None
    channels: tuple[int, ...] = ()
    _: KW_ONLY
    side: Literal["reference", "actual"]
    parts: tuple[str, ...] = ()
    everywhere: bool = False
    rival: float | None = None
    residual: float | None = None
    leftover: float | None = None
    effect: float | None = None
    share: float | None = None
    alone: bool = True
    """False if another difference has an effect of a like size."""
    rewrites: Sequence[Rewrite] = ()
    own: str = ""
    """Where steps must change: what the model's do, as `how` says of the other side's."""
    line: str = ""
    """What to write in PyTorch."""
    doubt: str = ""
    """Why the values alone do not settle it, so that no repair is safe."""
    unseen: int = 0
    """So many of the `parts` show no effect on these inputs, and are only taken to repeat the mistake."""
    suspects: tuple[str, ...] = ()
    """Where nothing was fitted: the parts in which the cause can lie."""
    is_departure: bool = False
    """Whether it is the `departure` of each of these layers."""
    grafts: Sequence[Any] = ()
    """The other model's steps that cure it, for the repair."""
    right_on: str = ""
    """The shapes of the given inputs, where it shows only on others."""
    module_path: str | None = None
    """Where it lies, if that is not where its first part does."""
    model_steps: tuple[ShownStep, ...] = ()
    other_steps: tuple[ShownStep, ...] = ()


@dataclass(frozen=True)
class Measurements:
    """A part is a layer, by its id, or a step outside all layers, by its name.

    `parts` is in running order. `paths` lists the parts from each part to the output, `suspects`
    the parts that round worse than usual and matter to the drift, and `peaks` the largest finite
    absolute value that each part gave. `seen` is known only on the user's inputs; `seen_fresh`
    is the same with fresh statistics in the earlier layers. `residuals` holds each part's own
    difference from a reference. `not_compared` gives the reason for each output that could not be judged.
    """

    layers: Sequence[Layer]
    run: Run
    recomputed: Mapping[str, Recomputed] = field(default_factory=dict)
    parts: Mapping[str, StepResult] = field(default_factory=dict)
    paths: Mapping[str, Sequence[str]] = field(default_factory=dict)
    drift: Drift | None = None
    suspects: Sequence[str] = ()
    non_finite: NonFinite | None = None
    peaks: Mapping[str, float] = field(default_factory=dict)
    seen: Mapping[str, Moments] = field(default_factory=dict)
    seen_fresh: Mapping[str, Moments] = field(default_factory=dict)
    statistics: StatisticsGap | None = None
    skipped: Sequence[Skipped] = ()
    residuals: Mapping[str, float] = field(default_factory=dict)
    compared: Compared = "statistics"
    not_compared: Mapping[str, str] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)
    folded_weights: Sequence[FoldedWeights] = ()
    """Of the steps that may hold a batch norm for which there is no source."""
    quantization: Quantization | None = None
    overflowed: Collection[str] = ()
    """Every part in which a result that is finite in the exact run became Inf."""
    part_of: Mapping[str, str] = field(default_factory=dict)
    """For each step inside a layer, that layer."""
    fake_quantized: Collection[str] = ()
    """The steps of a module that are fake quantisers, or whose weights pass through one."""
    beyond: Sequence[Difference] = ()
    """What other inputs have shown of the model by itself."""

    @property
    def inner_steps(self) -> dict[str, str]:
        return inner_steps(self.layers, self.part_of)

    @property
    def allowed_drift(self) -> float:
        """The tolerance, or less where another measure is over its limit. Those fall about as the drift does."""
        if self.drift is None or not self.drift.excess > 1:
            return self.run.tolerance
        return min(self.run.tolerance, self.drift.relative_error / self.drift.excess)

    @property
    def coverage(self) -> Coverage:
        outputs = self.drift.outputs if self.drift else ()
        different = tuple(output.name for output in outputs if output.differs(self.run.tolerance))
        same = tuple(output.name for output in outputs if output.name not in (*different, *self.not_compared))
        unknown = {name: reason for name, reason in self.not_compared.items() if name not in different}
        return Coverage(compared=self.compared, same=same, different=different, not_compared=unknown)


@dataclass(frozen=True)
class Evidence:
    """What a rule is given. `earlier` holds the findings of the rules listed before it.

    `converted_to` is the format that the chosen precision puts the weights in, if not their own.
    In a comparison, `corrected_drift` is what is left once every difference is corrected.
    """

    framework: str
    converted_to: FloatFormat | None
    measured: Measurements
    earlier: Sequence[Finding] = ()
    corrected_drift: float | None = None

    @property
    def layers(self) -> Sequence[Layer]:
        return self.measured.layers

    def other_norms(self) -> Iterator[tuple[Layer, Spread]]:
        """Those without stored statistics, with what they saw in the run."""
        for layer in self.layers:
            found = self.measured.recomputed.get(layer.id)
            if found and found.spread and found.input_source == "run":
                yield layer, found.spread

    def stored(self) -> Iterator[tuple[Layer, Parameters]]:
        """The layers whose parameters are all in the file."""
        return ((layer, layer.parameters) for layer in self.layers if not layer.missing)

    def format_of(self, layer: Layer) -> FloatFormat:
        """The format in which the run holds this layer's parameters. It holds none of a folded layer's."""
        return FP64 if layer.fold else self.converted_to or format_of(layer.variance.dtype)

    @property
    def over_tolerance(self) -> bool:
        drift = self.measured.drift
        return drift is not None and drift.differs(self.measured.run.tolerance)

    @property
    def allowed_drift(self) -> float:
        return self.measured.allowed_drift

    def confirmation(self, part: str) -> Substitution | None:
        """The substitution that showed this part to cause the drift, if one did."""
        drift = self.measured.drift
        return next((s for s in drift.substitutions if s.confirmed and part in s.layers), None) if drift else None

    def reruns(self, change: str) -> list[Rerun]:
        """Those of this kind in which the change mattered."""
        drift = self.measured.drift
        return [rerun for rerun in drift.reruns if rerun.confirmed and rerun.change == change] if drift else []

    def has_error(self, part: str | None = None) -> bool:
        """Whether an earlier rule found an error, at this part or anywhere."""
        return any(finding.severity == "error" and part in (None, finding.layer) for finding in self.earlier)
