"""The inputs that a kernel is tested on, and their exact results from mpmath."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import mpmath
import numpy as np

from bndiag.layers.norm import Norm
from bndiag.numerics.formats import FP16, FP32, FP64, STORAGE_FORMATS, Array, FloatFormat, format_of
from bndiag.numerics.oracle import BITS
from bndiag.records import Mode

LAYOUTS = ("channels_first", "channels_last")
RANKS = range(2, 8)
MODES: tuple[Mode, ...] = ("inference", "training", "batch")
FLUSHING = "denormal-flushing"


@dataclass(frozen=True, eq=False)
class ProbeCase:
    """All arrays are float64, channel-first, and hold values that `dtype` can hold.

    `gradient` is that of the loss by the output; without it there is no backward pass. The mode
    "batch" has no running statistics. `momentum` is passed on as it is, whatever it means to the kernel.
    """

    name: str
    dtype: str
    layout: str
    mode: Mode
    x: Array
    scale: Array
    bias: Array
    mean: Array
    variance: Array
    gradient: Array | None
    epsilon: float = 2.0**-17
    momentum: float = 0.125
    norm: Norm | None = None
    """Of another kind than batch norm."""

    @property
    def format(self) -> FloatFormat:
        return format_of(self.dtype)

    @property
    def key(self) -> str:
        return f"{self.name}_{self.dtype}_{self.layout}_rank{self.x.ndim}_{self.mode}"


def _ordinary(name: str, stored: FloatFormat, layout: str, shape: tuple[int, ...], mode: Mode) -> ProbeCase:
    """Epsilon is large enough for a wrong use of it to show in half precision too."""
    random, channels = np.random.default_rng(len(shape)), shape[1]
    x, gradient = random.normal(0.3, 1, shape), random.normal(0, 1, shape)
    vectors = [random.uniform(low, high, channels) for low, high in ((0.5, 1.5), (-1, 1), (-1, 1), (0.5, 2))]
    x, scale, bias, mean, variance, gradient = map(stored.round, (x, *vectors, gradient))
    return ProbeCase(name, stored.dtype, layout, mode, x, scale, bias, mean, variance, gradient, epsilon=0.125)


def _shape(rank: int) -> tuple[int, ...]:
    return (8, 3) if rank == 2 else (2, 3, 4, 2, 2, 1, 2)[:rank]


def matrix() -> Iterator[ProbeCase]:
    for stored, layout, rank, mode in itertools.product(STORAGE_FORMATS.values(), LAYOUTS, RANKS, MODES):
        if rank > 2 or layout == LAYOUTS[0]:
            yield _ordinary("matrix", stored, layout, _shape(rank), mode)


def named() -> Iterator[ProbeCase]:
    """docs/probe.md says what each is for."""
    first, one, zero = LAYOUTS[0], np.ones(1), np.zeros(1)
    epsilon = float(np.float32(1e-5))
    for rank in RANKS:  # the loss is sum(y^2)
        x = np.ones((1,) * rank)
        gradient = FP32.round(2 * x / np.sqrt(1 + epsilon))
        yield ProbeCase("inference-gradient", "float32", first, "inference", x, one, zero, zero, one, gradient, epsilon)
    yield replace(_ordinary("no-running-statistics", FP32, first, _shape(4), "batch"), gradient=None)
    for layout in LAYOUTS:
        base = replace(_ordinary("tiny-variance", FP32, layout, (2, 3, 4, 4), "inference"), gradient=None)
        mean, zeros = FP32.round(np.array([4.7, 5.1, 5.3])), np.zeros(3)
        constant = np.broadcast_to(mean[:, None, None], base.x.shape)
        tiny = FP32.round(np.array([1.2e-37, 1e-40, 0]))
        yield replace(base, x=constant, mean=mean, variance=tiny, epsilon=epsilon)
        yield replace(base, name="epsilon-clamp", mean=zeros, variance=tiny, epsilon=float(np.float32(1e-12)))
        subnormal = replace(base, mean=zeros, variance=tiny[[1, 1, 1]], epsilon=float(np.float32(1e-42)))
        yield replace(subnormal, name="subnormal-variance")
    yield replace(_ordinary("training-float64", FP64, first, (1, 3, 3, 3), "training"), gradient=None)
    yield _ordinary("channels-last-backward", FP16, LAYOUTS[1], (2, 8, 4, 4), "training")
    wide = replace(_ordinary("fp16-large-variance", FP16, first, (4, 3, 4, 4), "batch"), gradient=None)
    yield replace(wide, x=wide.x * 1024)
    shifted = replace(_ordinary("large-mean", FP32, first, (4, 3, 4, 4), "batch"), gradient=None)
    yield replace(shifted, x=FP32.round(shifted.x + 1000))
    for layout, mode in zip(LAYOUTS, MODES, strict=False):
        many = _ordinary("many-elements", FP32, layout, (2, 67, 5, 7), mode)
        yield replace(many, scale=many.scale * np.resize([1, -1], many.scale.size), gradient=None)


def flushing() -> ProbeCase:
    """To be run with the runtime's own switch for flushing subnormals turned on."""
    return replace(next(case for case in named() if case.name == "subnormal-variance"), name=FLUSHING)


def all_cases() -> list[ProbeCase]:
    return [*named(), *matrix()]


@dataclass(frozen=True, eq=False)
class Answer:
    """`size` is that of the largest term on the way to a value, against which a sound kernel rounds."""

    value: Array
    size: float


def answers(case: ProbeCase) -> dict[str, Answer]:
    """y; with batch statistics, batch_mean, batch_variance (biased) and inverse_std; with a gradient, the grad_*."""
    with mpmath.workprec(BITS):
        exact = np.frompyfunc(mpmath.mpf, 1, 1)

        def rows(array: Array) -> Array:
            return exact(np.moveaxis(array, 1, 0).reshape(array.shape[1], -1))

        x = rows(case.x)
        scale, bias, mean, variance = (
            exact(array)[:, None] for array in (case.scale, case.bias, case.mean, case.variance)
        )
        count, found = x.shape[1], {}
        if case.mode != "inference":
            mean = x.sum(1, keepdims=True) / count
            variance = ((x - mean) ** 2).sum(1, keepdims=True) / count
        inverse = 1 / np.frompyfunc(mpmath.sqrt, 1, 1)(variance + case.epsilon)
        normal, gain = (x - mean) * inverse, scale * inverse
        found["y"] = _tensor(case, normal * scale + bias, x * gain, mean * gain)
        if case.mode != "inference":
            found |= {
                "batch_mean": _vector(mean, x),
                "batch_variance": _vector(variance),
                "inverse_std": _vector(inverse),
            }
        if case.gradient is not None:
            gradient = through = rows(case.gradient)
            total, along = gradient.sum(1, keepdims=True), (gradient * normal).sum(1, keepdims=True)
            if case.mode != "inference":  # the statistics depend on x too
                through = gradient - (total + normal * along) / count
            found["grad_x"] = _tensor(case, through * gain, gradient * gain)
            found["grad_scale"] = _vector(along, np.abs(gradient * normal).sum(1))
            found["grad_bias"] = _vector(total, np.abs(gradient).sum(1))
        return found


def _vector(value: Array, *terms: Array) -> Answer:
    return Answer(value.astype(float).ravel(), max(float(np.abs(array).max()) for array in (value, *terms)))


def _tensor(case: ProbeCase, rows: Array, *terms: Array) -> Answer:
    flat = _vector(rows, *terms)
    return Answer(np.moveaxis(flat.value.reshape(np.moveaxis(case.x, 1, 0).shape), 0, 1), flat.size)
