"""What the loaders make of a model file: its batch-norm layers, and what is needed to run it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from bndiag.graph.folds import Departure, Fold
from bndiag.graph.steps import Site
from bndiag.layers.batch_norm import BATCH_NORM
from bndiag.layers.norm import Norm
from bndiag.numerics.batch_norm import CANCELLATION_LIMIT, PARAMETER_NAMES, Parameters
from bndiag.numerics.formats import Array, FloatFormat, is_float
from bndiag.records import EpsilonSource, Mode, Skipped

TRAINING_COUNTERS = ("global_step", "step", "steps", "iteration", "iter", "epoch", "num_batches_tracked")
SAME_EPSILON = 0.002
"""Epsilons with a smaller relative difference are equal: 1e-5 is 1.001e-5 in Keras, and 1.0014e-5 in fp16."""


@dataclass(frozen=True, eq=False)
class Producer:
    """The convolution or matrix multiplication that a layer would be folded into.

    `peaks` is the largest absolute weight of each filter. `assumed` says that it was paired with
    the layer by name or order, because the file holds no graph.
    """

    name: str
    peaks: Array
    assumed: bool = False


class Slot(NamedTuple):
    """The operand of a node through which a written-out layer reads a parameter."""

    node: str
    place: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    negated: bool = False


@dataclass(frozen=True, eq=False)
class Layer:
    """One norm, with a vector per parameter in the stored dtype.

    `kind` says how its file has it: as which operator or class, folded or written out.
    A parameter named in `missing` is not in the file, and its vector is a neutral placeholder.
    `rank` is that of the layer's input, where known. A `frozen` layer computes
    `x * gain + shift` itself instead of calling a batch-norm kernel. A `norm` that stores no
    statistics has the mode "batch", and lacks a mean and a variance.

    A layer that is no single node of its file has its steps in `site`. If it is written out, `slots` says where it
    reads each parameter, and it may be one that `subtracts_first`. If it has a `fold`, its vectors are its source's.
    """

    id: str
    name: str
    kind: str
    scale: Array
    bias: Array
    mean: Array
    variance: Array
    epsilon: float
    epsilon_source: EpsilonSource = "model"
    mode: Mode = "inference"
    missing: tuple[str, ...] = ()
    rank: int | None = None
    frozen: bool = False
    producer: Producer | None = None
    norm: Norm = BATCH_NORM
    site: Site | None = None
    slots: Mapping[str, Sequence[Slot]] = field(default_factory=dict)
    subtracts_first: bool = False
    fold: Fold | None = None
    departure: Departure | None = None
    epsilon_name: str = "eps"
    """The attribute in which a PyTorch module holds epsilon."""
    one_pass: bool = False
    """Whether it is written out with the variance as E[x^2] - E[x]^2."""
    is_guessed: bool = False
    """Whether only the name of its class says that it is a norm, and no run."""

    @property
    def channel_count(self) -> int:
        return self.variance.size

    @property
    def stored(self) -> dict[str, Array]:
        """The parameters that are in the file, by name."""
        return {name: getattr(self, name) for name in PARAMETER_NAMES if name not in self.missing}

    @property
    def is_known(self) -> bool:
        """Whether the file holds all the parameters that it uses."""
        return not set(self.missing) - ({"mean", "variance"} if self.mode == "batch" else set())

    @cached_property
    def parameters(self) -> Parameters:
        scale, bias, mean, variance = (getattr(self, name).astype(np.float64) for name in PARAMETER_NAMES)
        return Parameters(scale, bias, mean, variance, self.epsilon)

    @cached_property
    def computed(self) -> Parameters:
        """Parameters with which the usual formula does as the model does, even where its fold is wrong."""
        own = self.parameters
        if self.fold is None or self.departure is None:
            return own
        with np.errstate(invalid="ignore"):
            scale = self.fold.gain * np.sqrt(own.variance + own.epsilon)
            return replace(own, scale=scale, bias=self.fold.shift + own.mean * self.fold.gain)

    @cached_property
    def cancellation(self) -> Array:
        """As `Parameters.cancellation`, without the part of the mean that is gone before the gain is applied."""
        own = self.parameters
        gone = self.fold.bias_before if self.fold else own.mean if self.subtracts_first else 0
        with np.errstate(invalid="ignore"):
            return replace(own, mean=own.mean - gone).cancellation

    @property
    def cancelling(self) -> Array:
        return np.flatnonzero(self.cancellation >= CANCELLATION_LIMIT)

    @property
    def has_epsilon(self) -> bool:
        """False if `epsilon` only stands in for one that is not known."""
        return self.epsilon_source not in ("assumed", "unknown")


def neutral(parameter: str, size: int, dtype: np.dtype[Any]) -> Array:
    """The value of a parameter that changes nothing."""
    return np.full(size, parameter in ("scale", "variance"), dtype)


def with_neutrals(found: Mapping[str, Array], size: int, dtype: np.dtype[Any]) -> dict[str, Any]:
    """All four parameters by name, with a neutral vector for each one that was not `found`."""
    return {key: found[key].ravel() if key in found else neutral(key, size, dtype) for key in PARAMETER_NAMES}


def are_float_vectors(arrays: Collection[Array]) -> bool:
    """Whether they could be one norm's parameters: floats, of one size, and not empty."""
    return len({array.size for array in arrays}) <= 1 and all(is_float(array) and array.size for array in arrays)


def layer_without_statistics(
    name: str, form: str, norm: Norm, epsilon: float, scale: Array | None, bias: Array | None
) -> Layer:
    """With neither a scale nor a bias, it has a single channel."""
    found = {key: array for key, array in (("scale", scale), ("bias", bias)) if array is not None}
    like = next(iter(found.values()), np.ones(1, np.float32))
    vectors = with_neutrals(found, like.size, like.dtype)
    return Layer(name, name, form, epsilon=epsilon, mode="batch", missing=("mean", "variance"), norm=norm, **vectors)


def batch_norms(layers: Iterable[Layer]) -> list[Layer]:
    return [layer for layer in layers if layer.norm.stores_statistics]


def parameter_table(layers: Iterable[Layer], channels: slice = slice(None)) -> Array:
    """The parameters of layers of one width in float64, indexed by layer, parameter and channel."""
    return np.array([[getattr(layer.parameters, key)[channels] for key in PARAMETER_NAMES] for layer in layers])


def outside_batch_norms(weights: Iterable[tuple[str, Array]], layers: Iterable[Layer]) -> Iterator[tuple[str, Array]]:
    """The weights that are no parameter of a batch norm. They are told by value, since their names may differ."""
    vectors = {array.tobytes() for layer in batch_norms(layers) for array in layer.stored.values()}
    return ((name, array) for name, array in weights if not (array.size in array.shape and array.tobytes() in vectors))


def inner_steps(layers: Sequence[Layer], part_of: Mapping[str, str]) -> dict[str, str]:
    """Each step of a norm without stored statistics, with that norm. `part_of` has the steps that only a run shows."""
    others = {layer.id: layer for layer in layers if not layer.norm.stores_statistics}
    in_the_file = {step: name for name, layer in others.items() if layer.site for step in layer.site.steps}
    return in_the_file | {step: name for step, name in part_of.items() if name in others}


@dataclass(frozen=True)
class InputSpec:
    """A tensor that the model takes. None is an open dimension, or as `shape` an unknown rank.

    `guessed` says that the model declares nothing, and this was inferred from its first layer.
    """

    name: str
    dtype: str
    shape: tuple[int | None, ...] | None
    guessed: bool = False
    tokens: int | None = None
    """The number of rows of the embedding table that the input indexes, if there is one."""
    calibrated: tuple[float, float] | None = None
    """The range of the quantiser that reads the input, if one does."""
    axes: tuple[str, ...] = ()
    """The name that the file gives each open axis, or "?"; and "" for each fixed one."""
    usual: float | None = None
    """The number that the graph compares a scalar input with, such as a sample rate."""

    def axis_name(self, axis: int) -> str:
        return self.axes[axis].strip("?") if axis < len(self.axes) else ""


@dataclass(frozen=True)
class Origin:
    """What an ONNX file tells of the model that it was exported from.

    `had_batch_norms` is None where the file does not show it. `module_paths` has every step's name as
    a key, and as the value its name in the PyTorch source, where the exporter recorded one.

    `source` is the file that --source gave, and `absent` names its batch norms that the model has lost.
    """

    exported_from: Literal["pytorch", "tensorflow"] | None = None
    had_batch_norms: bool | None = None
    module_paths: Mapping[str, str | None] = field(default_factory=dict)
    source: str | None = None
    absent: tuple[str, ...] = ()
    weight_names: Mapping[str, str] = field(default_factory=dict)
    """The source's name for each weight that the exporter has given a number instead."""


@dataclass(frozen=True, eq=False)
class Model:
    """`source` is what a backend runs: an `OnnxSource`, an `nn.Module`, an `Original`, or None for weights alone.

    `weights()` yields the name and values of each float tensor that is no scalar. `counters`
    holds those of `TRAINING_COUNTERS` that a checkpoint has. `key_prefix` is what a checkpoint has
    before the keys of a module that was built for it. Only an ONNX file `is_quantized`, and its
    `stored_format` is that of the floats around its integers.

    `optional_inputs` are the parameters of a module's `forward` that have a default. If all have one, the first is
    among the `inputs` too.
    """

    path: str
    framework: Literal["onnx", "pytorch", "keras", "original"]
    layers: tuple[Layer, ...]
    stored_format: FloatFormat
    source: Any = None
    inputs: tuple[InputSpec, ...] = ()
    optional_inputs: tuple[InputSpec, ...] = ()
    assumptions: tuple[str, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    weights: Callable[[], Iterable[tuple[str, Array]]] = tuple
    counters: Mapping[str, int] = field(default_factory=dict)
    key_prefix: str = ""
    origin: Origin = field(default_factory=Origin)
    is_quantized: bool = False
    is_pretrained: bool = False
    """Its library has loaded it. It knows its inputs' sizes, and returns more outputs than an export need have."""
    stands_for: Mapping[str, float] | None = None
    """If it is a part of the module that was given: the value of each scalar input that chooses that part."""
    runners: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)
    """The open `Runner` under its `Target`, so that a comparison and the scan after it load the model once."""

    def inputs_for(self, names: Collection[str], by_position: bool = False) -> tuple[InputSpec, ...]:
        """The inputs that take arrays of these names: the required ones, and the optional ones that are named.

        With `by_position`, every array is known to be an input, and further optional ones take those that are left.
        """
        chosen = dict.fromkeys(spec for spec in self.inputs if spec not in self.optional_inputs)
        chosen |= dict.fromkeys(spec for spec in self.optional_inputs if spec.name in names)
        if not chosen or len(chosen) < len(names):
            chosen = dict.fromkeys(self.inputs) | chosen
        free = [spec for spec in self.optional_inputs if by_position and spec not in chosen]
        chosen |= dict.fromkeys(free[: max(0, len(names) - len(chosen))])
        return tuple(spec for spec in dict.fromkeys((*self.inputs, *self.optional_inputs)) if spec in chosen)
