"""What a model does to an input before its first layer, and the scales that images usually have."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from bndiag.explain.causes.correction import spell
from bndiag.explain.causes.step.written import ARITHMETIC
from bndiag.graph.steps import Step
from bndiag.numerics.formats import Array
from bndiag.runtimes.program import Value, is_float

if TYPE_CHECKING:
    from bndiag.exact.replay import Replay

MOST_CHANNELS = 4
"""An axis of an input is taken for colours if it is no longer than this."""
_SAME, _FITTED_DIGITS = 1e-5, 4
_CAFFE_MEANS = np.array([123.68, 116.779, 103.939])
_IMAGENET = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_CLIP = np.array([0.48145466, 0.4578275, 0.40821073]), np.array([0.26862954, 0.26130258, 0.27577711])


@dataclass(frozen=True, eq=False)
class Scale:
    """x * gain + shift, with one number or one for each channel."""

    gain: Array
    shift: Array

    @classmethod
    def normalising(cls, mean: Array | float, deviation: Array | float) -> "Scale":
        gain, shift = np.broadcast_arrays(np.atleast_1d(1 / deviation), -mean / deviation)
        return cls(gain, shift)

    def after_undoing(self, other: "Scale") -> "Scale":
        gain = self.gain / other.gain
        return Scale(gain, self.shift - other.shift * gain)

    def rounded(self) -> "Scale":
        """Drops the digits of a fitted scale that are noise."""
        gain = np.array([float(f"{number:.{_FITTED_DIGITS + 2}g}") for number in self.gain])
        return Scale(gain, self.shift.round(_FITTED_DIGITS))

    def is_like(self, other: "Scale") -> bool:
        return np.allclose(self.gain, other.gain, _SAME, 0) and np.allclose(self.shift, other.shift, _SAME, _SAME)

    def __str__(self) -> str:
        text = "x"
        if not np.allclose(self.gain, 1, _SAME, 0):
            shrinks = (np.abs(self.gain) < 1).all()
            text += f" / {spell((1 / self.gain).tolist())}" if shrinks else f" * {spell(self.gain.tolist())}"
        if not np.allclose(self.shift, 0, 0, _SAME):
            text += (
                f" - {spell((-self.shift).tolist())}" if (self.shift < 0).all() else f" + {spell(self.shift.tolist())}"
            )
        return text


UNSCALED = Scale.normalising(0, 1)
CONVENTIONS = {
    "0..1": UNSCALED,
    "-1..1": Scale.normalising(0.5, 0.5),
    "0..255": Scale.normalising(0, 1 / 255),
    "ImageNet's mean and deviation": Scale.normalising(*_IMAGENET),
    "Caffe's means, in BGR order": Scale.normalising(_CAFFE_MEANS[::-1] / 255, 1 / 255),
    "Caffe's means": Scale.normalising(_CAFFE_MEANS / 255, 1 / 255),
    "ImageNet's mean and deviation, in BGR order": Scale.normalising(_IMAGENET[0][::-1], _IMAGENET[1][::-1]),
    "CLIP's mean and deviation": Scale.normalising(*_CLIP),
    "-0.5..0.5": Scale.normalising(0.5, 1),
    "(x - 127.5) / 128": Scale.normalising(0.5, 128 / 255),
    "(x - 128) / 128": Scale.normalising(128 / 255, 128 / 255),
}
"""Each scale starts from pixels in 0..1. The most usual come first."""
RANGES = {"0..1": (0, 1), "-1..1": (-1, 1), "0..255": (0, 255)}


def channel_axis(x: Tensor) -> int | None:
    return next((axis for axis in (1, x.ndim - 1) if x.ndim > 1 and 1 < x.shape[axis] <= MOST_CHANNELS), None)


def conversions(channels: int) -> Iterator[tuple[str, str, Scale]]:
    """Yields the scale from each usual convention to every other, with their names."""
    fitting = {name: scale for name, scale in CONVENTIONS.items() if scale.gain.size in (1, channels)}
    for source in list(fitting)[:4]:
        yield from (
            (source, name, scale.after_undoing(fitting[source])) for name, scale in fitting.items() if name != source
        )


def range_of(x: Tensor) -> str | None:
    """The narrowest of the usual ranges that holds every value."""
    low, high = x.min().item(), x.max().item()
    return next((name for name, (least, most) in RANGES.items() if least <= low and high <= most), None)


@dataclass(frozen=True)
class InputScaling:
    """`steps` lead from the `input` to the value `end`: views, and the `scalings`, which add or multiply constants."""

    input: str
    steps: tuple[Step, ...]
    scalings: tuple[Step, ...]
    end: str

    @classmethod
    def of(cls, replay: "Replay", name: str) -> "InputScaling":
        steps, value, kept = list[Step](), name, 0
        while len(readers := replay.readers.get(value, ())) == 1 and value not in replay.program.outputs.values():
            step = readers[0]
            if step.role != "view" and not _scales(replay, step, value):
                break
            steps.append(step)
            if step.role != "view" or not is_float(replay.actual.get(value, replay.program.inputs.get(value))):
                kept = len(steps)
            value = step.outputs[0]
        del steps[kept:]
        scalings = tuple(step for step in steps if step.role != "view")
        return cls(name, tuple(steps), scalings, steps[-1].outputs[0] if steps else name)

    def applied(self, replay: "Replay", number: int) -> Tensor:
        """The result for an input that is this number throughout."""
        x = replay.program.inputs[self.input]
        known = {self.input: torch.full_like(x, number, dtype=torch.float64 if is_float(x) else x.dtype)}
        return replay.as_stored.run([self.end], steps=self.steps, known=known)[self.end]


def _scales(replay: "Replay", step: Step, value: str) -> bool:
    others = [name for name in step.inputs if name != value]
    if step.plain_op not in ARITHMETIC or step.name in replay.part_of or len(others) != len(step.inputs) - 1:
        return False
    if not all(map(replay.is_constant, others)):
        return False
    is_divisor = step.plain_op == "div" and step.inputs[0] != value
    result: Value = replay.actual.get(step.outputs[0])
    if is_divisor or not is_float(result):
        return False
    axis = channel_axis(result)
    by_channel = () if axis is None else (result.shape[axis], *[1] * (result.ndim - 1 - axis))
    shapes = (tuple(dropwhile(lambda size: size == 1, replay.program.constant(name).shape)) for name in others)
    return all(shape in ((), by_channel) for shape in shapes)


def inner_values(replay: "Replay") -> set[str]:
    """Returns the values between an input and the end of its scaling. With another scale, they cannot be compared."""
    every = (InputScaling.of(replay, name) for name in replay.program.inputs)
    return {step.outputs[0] for preprocessing in every if preprocessing.scalings for step in preprocessing.steps[:-1]}
