"""The report: plain frozen data whose field names are the keys of the JSON output.

What was not measured is None, never 0. Errors are relative L2 errors against the exact run
unless their name says otherwise. A `module_path` is the name that a step has in the user's
PyTorch source, where an ONNX file records it. docs/report.md describes them.
"""

import html
import math
from dataclasses import dataclass, field
from typing import Literal

SCHEMA_VERSION = 1

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
Status = Literal["reported", "passed", "failed", "error"]
EpsilonSource = Literal["model", "option", "assumed", "fitted", "unknown"]
"""The last two are of a folded layer: its weights show the epsilon, or rounding hides it."""
Mode = Literal["inference", "training", "batch"]
"""Stored statistics are used; they are updated while the batch's are used; or there are none."""
Compared = Literal["outputs", "inner-tensors", "weights", "statistics"]
PredictionKind = Literal["classes", "tokens", "labels", "detections"]
StatisticsSource = Literal["fresh", "batch", "own", "held-back"]
"""Those of all the samples, of each batch, of each sample, or of the half of the samples that it is not in."""
TensorKind = Literal["weight", "bias", "activation"]
SkipKind = Literal[
    "static",
    "not-run",
    "other-weights",
    "statistics",
    "recomputation",
    "exact-run",
    "deployed",
    "shares",
    "outputs",
    "unmatched",
    "epsilon",
    "explanation",
    "baseline",
    "repair",
    "quantization",
]
OWN_EXACT_RUN = "its own float64 run"
OWN_FLOAT_RUN = "its own run with float activations"


@dataclass(frozen=True, kw_only=True)
class ShownStep:
    """A step where two models differ. `computes` is its operator, with the settings that matter there."""

    computes: str
    name: str
    module_path: str | None = None
    source: str | None = None
    """The file and line of its source code."""


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Something that a rule found. `layer` is a layer's id, a step's name, or None for the whole model.

    `fails` says that it counts against a verdict, and `suppressed` why it does not although it would.
    """

    rule: str
    severity: Severity
    layer: str | None = None
    channels: tuple[int, ...] = ()
    message: str
    remedy: str
    cause: str | None = None
    fitted_epsilon: float | None = None
    fails: bool = False
    suppressed: str | None = None
    module_path: str | None = None
    steps: tuple[str, ...] = ()
    """In a comparison: all the layers and steps with this mistake or, if it is unexplained, where its cause can lie."""
    model_steps: tuple[ShownStep, ...] = ()
    other_steps: tuple[ShownStep, ...] = ()
    """Where two models take other steps between tensors that agree: the model's, and those of the other side."""
    reproducer: str | None = None
    """The folder that shows it without bndiag, if one was asked for."""


@dataclass(frozen=True)
class Skipped:
    """A check that was not made. `kind` is for programs, and the other two are for people."""

    what: str
    reason: str
    kind: SkipKind


@dataclass(frozen=True, kw_only=True)
class LayoutResult:
    """A layer recomputed alone, in one memory layout."""

    layout: str
    kernel: str
    relative_error: float
    max_abs_error: float
    error_ulps: float
    term_ulps: float
    worst_channel: int


@dataclass(frozen=True, kw_only=True)
class ChannelResult:
    channel: int
    scale: float | None
    bias: float | None
    mean: float | None
    variance: float | None
    gain: float | None
    max_abs_error: float | None
    error_ulps: float | None
    rules: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """A step of the run. On a layer's path, `amplification` is its accumulated error over the last one's."""

    name: str
    op: str
    local_error: float | None
    accumulated_error: float | None
    share: float | None
    amplification: float | None = None
    module_path: str | None = None


@dataclass(frozen=True, kw_only=True)
class LayerResult:
    """`position` counts the layers in running order, from 1. The quartiles run from the least to the largest of
    the positive, finite variances. `folded_into` names the steps that hold a folded layer. `form` is its operator or
    class, or says that it is folded or written out. A norm that stores no statistics has the variances that it saw in
    the run, and `max_square` is the largest of the squares that they are the means of.
    """

    id: str
    name: str
    kind: str
    mode: Mode
    dtype: str
    channel_count: int | None
    min_variance: float | None
    max_variance: float | None
    epsilon: float | None
    epsilon_source: EpsilonSource
    subnormal_channels: int | None
    dead_channels: int | None
    severity: Severity | None = None
    input_source: Literal["run", "statistics"] | None = None
    local_error: float | None = None
    accumulated_error: float | None = None
    share: float | None = None
    residual: float | None = None
    max_abs_error: float | None = None
    error_ulps: float | None = None
    term_ulps: float | None = None
    worst_channel: int | None = None
    elements: int | None = None
    mpmath_checked: int | None = None
    layouts: tuple[LayoutResult, ...] = ()
    growth: tuple[float, ...] = ()
    channels: tuple[ChannelResult, ...] = ()
    path: tuple[StepResult, ...] = ()
    position: int | None = None
    variance_quartiles: tuple[float, ...] = ()
    module_path: str | None = None
    folded_into: tuple[str, ...] = ()
    form: str = ""
    max_square: float | None = None


@dataclass(frozen=True, kw_only=True)
class TensorResult:
    """A quantised weight, bias or activation, at the `step` that reads or computes it.

    `clipping_share` is the part of its `share` that comes from values beyond its range, and `clipped` the fraction of
    its values that are. They are None for a weight whose float values are not known.
    """

    name: str
    kind: TensorKind
    step: str
    dtype: str
    granularity: Literal["tensor", "channel", "block"]
    local_error: float | None = None
    share: float | None = None
    clipping_share: float | None = None
    clipped: float | None = None
    module_path: str | None = None


@dataclass(frozen=True, kw_only=True)
class Measure:
    """What an output is held to besides the tolerance. It differs if `value` is over `limit`."""

    name: str
    value: float
    limit: float
    message: str

    @property
    def excess(self) -> float:
        """The value as a multiple of the limit."""
        return self.value / self.limit if self.limit else math.inf if self.value else 0.0


@dataclass(frozen=True, kw_only=True)
class Predictions:
    """How many the two sides make, and how many `changed`. The `clear` ones are no near ties."""

    kind: PredictionKind
    total: int
    changed: int
    clear: int
    clear_changed: int
    same_up_to_nms: bool = False


@dataclass(frozen=True, kw_only=True)
class WorstSample:
    """`index` counts from 0, and `name` is its file if it has one. `error` is relative to the sample's own spread."""

    index: int
    name: str
    error: float


@dataclass(frozen=True, kw_only=True)
class Score:
    """The accuracy, or the user's metric, on both sides. The true drop lies between the least and the most, at 95%."""

    name: str
    model: float
    reference: float
    samples: int
    least_drop: float
    most_drop: float
    max_drop: float


@dataclass(frozen=True, kw_only=True)
class OutputDrift:
    """One judged output. `relative_error` is the worse of the two runs; of integers, the fraction that clearly differ.

    `mismatch` says how it differs at any tolerance: in shape, in integers, or by having no counterpart.
    `value_error` is the error of the whole output, where its logits or its parts are judged too.
    `top1_agreement` is, for class scores, the fraction of predictions whose best class is the same on both sides.
    """

    name: str
    relative_error: float
    max_abs_error: float
    traced_error: float
    deployed_error: float | None
    activation: str | None = None
    mismatch: str | None = None
    value_error: float | None = None
    cosine_similarity: float | None = None
    top1_agreement: float | None = None
    predictions: Predictions | None = None
    worst_sample: WorstSample | None = None
    measures: tuple[Measure, ...] = ()

    @property
    def exceeded(self) -> Measure | None:
        """The measure that is furthest over its limit, if any is."""
        return max((measure for measure in self.measures if measure.excess > 1), key=lambda m: m.excess, default=None)

    def differs(self, tolerance: float) -> bool:
        return self.mismatch is not None or not self.relative_error <= tolerance or self.exceeded is not None


@dataclass(frozen=True, kw_only=True)
class Substitution:
    """The drift of one batch as it ran, and with these layers or steps computed exactly.

    With `channels`, only those were replaced, by their values in the exact run.
    """

    layers: tuple[str, ...]
    channels: tuple[int, ...] = ()
    drift_before: float
    drift_after: float
    confirmed: bool


@dataclass(frozen=True, kw_only=True)
class Rerun:
    """The drift of one batch before and after a change in how it runs. `confirmed` says that the change mattered.

    "layout": the layer in `steps` takes its result from the kernel for the layout `setting`. "precision": the runtime
    is told to compute in `setting`. "fusion" and "kernel": before, only `steps` are optimised, and after, none;
    `setting` is the tensor that keeps a fused group apart when it is an output.
    """

    change: Literal["layout", "precision", "fusion", "kernel"]
    setting: str = ""
    steps: tuple[str, ...] = ()
    drift_before: float
    drift_after: float
    confirmed: bool


@dataclass(frozen=True, kw_only=True)
class Drift:
    """How far the outputs are from those of `against`."""

    relative_error: float
    max_abs_error: float
    explained: float | None
    outputs: tuple[OutputDrift, ...]
    partial: bool = False
    shares: dict[str, float] = field(default_factory=dict)
    substitutions: tuple[Substitution, ...] = ()
    first_non_finite: str | None = None
    summary: str = ""
    against: str = OWN_EXACT_RUN
    reruns: tuple[Rerun, ...] = ()
    score: Score | None = None
    case: str | None = None
    """The derived inputs that it is of, where the given ones have passed."""

    @property
    def excess(self) -> float:
        """The largest of the outputs' measures, as a multiple of its limit."""
        return max((measure.excess for output in self.outputs for measure in output.measures), default=0.0)

    def differs(self, tolerance: float) -> bool:
        return any(output.differs(tolerance) for output in self.outputs)


@dataclass(frozen=True, kw_only=True)
class OtherStatistics:
    """How the outputs change if the batch norms take their statistics from this `source`.

    The `score`'s reference is that on these statistics. A confidence is the mean probability of the best class.
    """

    source: StatisticsSource
    relative_error: float
    predictions: Predictions | None = None
    score: Score | None = None
    confidence: float | None = None
    confidence_before: float | None = None


@dataclass(frozen=True)
class StaleLayer:
    """A layer's signed share of the gap. Only the first few have their channels' statistics."""

    id: str
    share: float
    stored_mean: tuple[float, ...] = ()
    seen_mean: tuple[float, ...] = ()
    stored_variance: tuple[float, ...] = ()
    seen_variance: tuple[float, ...] = ()
    module_path: str | None = None


@dataclass(frozen=True, kw_only=True)
class StatisticsGap:
    """The outputs on the stored statistics against those on `others`.

    `noise` is what the choice of samples alone changes: held-back statistics against fresh ones. Where a source seems
    to be `better`, `layers` are ranked by their share of the gap, and the `substitution` replaces the first few alone.
    """

    samples: int
    batch_size: int
    others: tuple[OtherStatistics, ...]
    noise: OtherStatistics | None = None
    better: StatisticsSource | None = None
    layers: tuple[StaleLayer, ...] = ()
    substitution: Substitution | None = None

    def on(self, source: StatisticsSource) -> OtherStatistics:
        return next(other for other in self.others if other.source == source)


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """What a verdict rests on. Each output is the `same`, `different`, or `not_compared` for the reason given.

    Where only inner tensors were `compared`, the last of those stand in the outputs' place. `baseline_drift` is
    how far the outputs have moved since a baseline's snapshot.
    """

    compared: Compared
    same: tuple[str, ...] = ()
    different: tuple[str, ...] = ()
    not_compared: dict[str, str] = field(default_factory=dict)
    baseline_drift: float | None = None


@dataclass(frozen=True, kw_only=True)
class Pair:
    """A tensor or layer of the other side, and the model's step or layer that it stands for.

    `residual` is the step's own difference: its inputs are taken from the other side where it has them.
    `accumulated_error` is the difference with all that it inherits.
    """

    other: str
    model: str
    matched_by: Literal["name", "value", "shape", "order", "option"]
    transposed: bool = False
    residual: float | None = None
    accumulated_error: float | None = None


@dataclass(frozen=True, kw_only=True)
class Case:
    """Further inputs that were derived from the given ones, or a further step of a model with state.

    `relative_error` is the drift there: Inf if the model does not run on them, and None with no other side to run.
    """

    label: str
    relative_error: float | None = None
    differs: bool = False


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """How the other side was matched. `coverage` counts, for each kind of step, those judged alone and all."""

    role: Literal["reference", "actual"]
    path: str
    unit: Literal["tensor", "layer"]
    pairs: tuple[Pair, ...]
    unmatched: tuple[str, ...] = ()
    coverage: dict[str, tuple[int, int]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Run:
    """What ran where. Backend and device are None when nothing ran.

    `provider` is onnxruntime's, if one was named. `placement` has the nodes that each provider took as deployed, under
    their names after optimisation.
    """

    backend: str | None = None
    device: str | None = None
    device_name: str | None = None
    exact_device: str | None = None
    precision: str
    simulated: bool = False
    tolerance: float
    input_source: Literal["given", "random", "statistics"] | None = None
    inputs: str | None = None
    samples: int | None = None
    cases: tuple[Case, ...] = ()
    elements: int | None = None
    mpmath_checked: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    assumptions: tuple[str, ...] = ()
    layout: str = "channels_first"
    provider: str | None = None
    placement: dict[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Change:
    layer: str
    kind: str
    channels: tuple[int, ...]
    description: str


@dataclass(frozen=True, kw_only=True)
class Cost:
    """The size of a model's files, and the seconds that one batch takes as deployed."""

    bytes: int
    latency: float


@dataclass(frozen=True, kw_only=True)
class MixedPrecision:
    """A copy that computes in `precision`, but for the tensors or nodes `in_float`.

    `unseen_drift` is on the `unseen_samples`, which the ranking did not use. `narrow_weights` and
    `narrow_multiply_adds` are the fractions that stay in `precision`. `nodes_to_exclude` gives a like result if the
    float model is quantised again. `costs` are those of the "input", the "copy" and an ONNX "reference", and
    `predictions_before` those of the input.
    """

    precision: str
    in_float: tuple[str, ...]
    unseen_samples: int
    unseen_drift: float | None
    narrow_weights: float | None
    narrow_multiply_adds: float | None
    nodes_to_exclude: tuple[str, ...] = ()
    costs: dict[str, Cost] = field(default_factory=dict)
    predictions_before: Predictions | None = None


@dataclass(frozen=True, kw_only=True)
class Recalibration:
    """The gap to fresh statistics `before` and `after`, and the `score`, whose reference is that after.

    Each half of the `samples` was judged with statistics from the other half.
    """

    samples: int
    before: OtherStatistics
    after: OtherStatistics
    score: Score | None = None


@dataclass(frozen=True, kw_only=True)
class Repair:
    """`source_changes` are lines of Python for what the file cannot hold.

    `function_change` is how far the exact output moved, apart from the changes that were meant to move it.
    `proved` and `not_proved` list what the written file was and was not shown to do.
    """

    output: str
    written: bool
    changes: tuple[Change, ...]
    source_changes: tuple[str, ...]
    keep_in_fp32: tuple[str, ...]
    drift_before: float | None
    drift_after: float | None
    function_change: float | None
    proved: tuple[str, ...] = ()
    not_proved: tuple[str, ...] = ()
    mixed_precision: MixedPrecision | None = None
    recalibration: Recalibration | None = None


@dataclass(frozen=True, kw_only=True)
class LayerTrend:
    """Each list has an entry per checkpoint, None where it lacks the layer. The firsts are indices into them."""

    id: str
    min_variance: tuple[float | None, ...]
    dead_channels: tuple[int | None, ...]
    first_collapse: int | None
    collapsed_channels: tuple[int, ...]
    first_non_finite: int | None


@dataclass(frozen=True, kw_only=True)
class Trend:
    """A training run. The layers that went wrong first come first.

    With inputs, each checkpoint has its gap to fresh statistics, or to better ones, and is `stale` or not.
    """

    ordered_by: str
    paths: tuple[str, ...]
    steps: tuple[int, ...]
    layers: tuple[LayerTrend, ...]
    gaps: tuple[OtherStatistics | None, ...] = ()
    stale: tuple[bool, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ModelReport:
    """Layers, steps and findings are ordered most urgent first. `failures` says why the status is "failed".

    `trace` holds every layer and other step, in running order. If --layer names a step that is no batch norm,
    `step_path` leads from that step to the output. `tensors` are those of a quantised model, largest share first.
    """

    path: str
    status: Status
    error: str | None = None
    failures: tuple[str, ...] = ()
    run: Run | None = None
    layers: tuple[LayerResult, ...] = ()
    layers_without_statistics: tuple[LayerResult, ...] = ()
    steps: tuple[StepResult, ...] = ()
    findings: tuple[Finding, ...] = ()
    drift: Drift | None = None
    comparisons: tuple[Comparison, ...] = ()
    repair: Repair | None = None
    skipped: tuple[Skipped, ...] = ()
    trace: tuple[StepResult, ...] = ()
    coverage: Coverage | None = None
    step_path: tuple[StepResult, ...] = ()
    tensors: tuple[TensorResult, ...] = ()
    statistics: StatisticsGap | None = None


@dataclass(frozen=True, kw_only=True)
class Probe:
    """One test of a kernel. `error` and its `limit` are relative to the largest term of the computation.

    `weakness` marks a pass with a known loss, which `note` gives; else `note` is the reason for the status.
    """

    name: str
    backend: str
    device: str
    dtype: str | None = None
    layout: str | None = None
    rank: int | None = None
    mode: Mode | None = None
    direction: str | None = None
    status: Literal["pass", "fail", "unsupported", "skipped"]
    error: float | None = None
    limit: float | None = None
    kernel: str | None = None
    weakness: bool = False
    note: str | None = None


@dataclass(frozen=True, kw_only=True)
class Report:
    """The result of one command. `error` is set when the job as a whole could not start.

    `versions` is for the probes; a model's are in its `run`.
    """

    schema_version: int = SCHEMA_VERSION
    command: str
    error: str | None = None
    models: tuple[ModelReport, ...] = ()
    trend: Trend | None = None
    probes: tuple[Probe, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        from bndiag.reports.terminal.report import terminal_text

        return terminal_text(self)

    def _repr_html_(self) -> str:
        """A notebook shows this. The frame keeps the page's styles to itself."""
        from bndiag.reports.html_report import to_html

        page = html.escape(to_html(self))
        return f'<iframe srcdoc="{page}" sandbox="allow-scripts" style="width: 100%; height: 42em; border: 0"></iframe>'
