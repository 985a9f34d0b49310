"""Other preprocessing: the scale of an input, the order of its channels, or its layout."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from bndiag.explain.causes.correction import Correction, Place
from bndiag.explain.causes.step.preprocessing import (
    CONVENTIONS,
    UNSCALED,
    InputScaling,
    Scale,
    channel_axis,
    conversions,
    range_of,
)
from bndiag.graph.nodes import ARRANGING, REORDERING, SCALING, Chain, Rewrite, link
from bndiag.graph.steps import channels_to_end, channels_to_front
from bndiag.runtimes.program import is_float

RULE = "input-mismatch"
_LEAST_FITTED_CHANGE = 0.1
"""A smaller change that is no known convention is more likely a fault in the first layer's weights."""
_USUAL = list(CONVENTIONS)[:5]


def corrections(place: Place) -> Iterator[Correction]:
    """The corrections of an input are offered at the first step that reads it."""
    for name in place.replay.program.inputs:
        preprocessing = InputScaling.of(place.replay, name)
        readers = place.replay.readers.get(name, ())
        if place.step in readers[:1] and is_float(place.value(preprocessing.end)):
            found = _Input(place, preprocessing)
            yield from found.scales()
            yield from found.orders()
            yield from found.layouts()


def on_reading(place: Place, value: str, chain: Chain, stage: int) -> tuple[Rewrite, ...]:
    return tuple(Rewrite(step.name, before={value: chain}, stage=stage) for step in place.replay.readers.get(value, ()))


@dataclass(frozen=True)
class _Input:
    place: Place
    preprocessing: InputScaling

    @cached_property
    def _x(self) -> Tensor:
        return self.place.replay.program.inputs[self.preprocessing.input]

    @cached_property
    def _end(self) -> Tensor:
        return self.place.value(self.preprocessing.end)

    @cached_property
    def _axis(self) -> int | None:
        return channel_axis(self._end)

    @cached_property
    def _own(self) -> Scale:
        if not self.preprocessing.scalings:
            return UNSCALED
        ends = (self.preprocessing.applied(self.place.replay, number) for number in (0, 1))
        rows = (end.movedim(self._axis, 0).flatten(1) if self._axis else end.reshape(1, -1) for end in ends)
        at_zero, at_one = (row[:, 0].cpu().numpy() for row in rows)
        return Scale(at_one - at_zero, at_zero)

    @cached_property
    def _size(self) -> float:
        return float(self._x.double().square().mean().sqrt()) or 1.0

    def _correction(self, cause: str, own: str, theirs: str, line: str, rewrites: tuple[Rewrite, ...]) -> Correction:
        scalings = self.preprocessing.scalings if cause == "scale" else ()
        part = scalings[0].name if scalings else self.place.part
        inputs = list(self.place.replay.program.inputs)
        if len(inputs) > 1:
            own += f" (that is its input number {inputs.index(self.preprocessing.input) + 1})"
        return Correction(RULE, cause, part, own, theirs, line, rewrites, (self.preprocessing.input, cause), groups=())

    def scales(self) -> Iterator[Correction]:
        """Conversions from the input's likely range come first. The starting values for a free fit come last."""
        channels, likely = self._end.shape[self._axis] if self._axis else 1, range_of(self._x) or "0..1"
        found = [
            (likely, likely, UNSCALED),
            *sorted(conversions(channels), key=lambda conversion: conversion[0] != likely),
        ]
        seen = [self._own]
        for source, target, scale in found:
            if not any(scale.is_like(other) for other in seen):
                seen.append(scale)
                known_as = f" (from {source} to {target})" if source != target else ""
                yield replace(self._scaled(scale, known_as), common=source == likely and target in _USUAL)
        for size in dict.fromkeys((1, channels)):
            own = (np.resize(array, size) for array in (self._own.gain, self._own.shift))
            yield replace(self._scaled(Scale(*own)), must_fit=True)

    def _fitted(self, numbers: Sequence[float]) -> Correction:
        """The numbers are each gain's logarithm, and each shift as a fraction of the size of the scaled input."""
        logarithms, shifts = np.reshape(numbers, (2, -1))
        gain = np.exp(logarithms)
        scale = Scale(gain, shifts * gain * self._size)
        change = np.abs([gain - self._own.gain, (scale.shift - self._own.shift) / self._size]) / gain
        return replace(
            self._scaled(scale, " (as fitted on these inputs)"),
            credible=change.max() > _LEAST_FITTED_CHANGE,
        )

    def _scaled(self, scale: Scale, known_as: str = "") -> Correction:
        later_axes = self._end.ndim - 1 - self._axis if self._axis and scale.gain.size > 1 else 0
        gain, shift = (array.reshape(-1, *[1] * later_axes) for array in (scale.gain, scale.shift))
        chain = (link("Mul", gain),) * bool((gain != 1).any()) + (link("Add", shift),) * bool(shift.any())
        rewrites, scalings = on_reading(self.place, self.preprocessing.end, chain, SCALING), self.preprocessing.scalings
        if scalings:
            sources = [Place(self.place.replay, step, {}).variables or step.inputs for step in scalings]
            rewrites = tuple(Rewrite(step.name, source=names[0]) for step, names in zip(scalings, sources, strict=True))
            rewrites = (*rewrites[:-1], replace(rewrites[-1], instead=chain))
        line = f"give the first layer {scale}" + (", with a number for each channel" if "[" in str(scale) else "")
        correction = self._correction(
            "scale", _takes(self._own), _takes(scale).replace("the input x", "it") + known_as, line, rewrites
        )
        with np.errstate(all="ignore"):
            numbers = np.nan_to_num(
                [np.log(np.abs(scale.gain)), scale.shift / scale.gain / self._size], posinf=0, neginf=0
            )
        return replace(correction, numbers=tuple(numbers.flatten().tolist()), with_numbers=self._fitted)

    def orders(self) -> Iterator[Correction]:
        """The other side may reverse the channels before its scaling, or after it."""
        preprocessing, own = self.preprocessing, self._own
        places = [(preprocessing.input, self._x, REORDERING, "")]
        if np.ptp(own.gain) or np.ptp(own.shift):
            places.append((preprocessing.end, self._end, ARRANGING, ", after scaling them"))
        for value, x, stage, when in places:
            if (axis := channel_axis(x)) and x.shape[axis] == len("RGB") and x.ndim > 2:
                rewrites = on_reading(self.place, value, (link("Gather", np.array([2, 1, 0]), axis=axis),), stage)
                words = "takes the input's channels as they are", f"reverses them{when}, as from RGB to BGR"
                yield replace(
                    self._correction("channel-order", *words, f"use x.flip({axis}){when}", rewrites), common=True
                )

    def layouts(self) -> Iterator[Correction]:
        shape, rank, axis = tuple(self._x.shape), self._x.ndim, channel_axis(self._x)
        spatial = [other for other in range(1, rank) if other != (axis or 1)]
        options: list[tuple[str, str, Chain]] = []
        if len(spatial) > 1 and shape[spatial[-2]] == shape[spatial[-1]]:
            order = list(range(rank))
            order[spatial[-2]], order[spatial[-1]] = spatial[-1], spatial[-2]
            options.append(("swaps height and width", f"x.permute{tuple(order)}", (link("Transpose", perm=order),)))
        for moved in (channels_to_end(rank), channels_to_front(rank)) if rank > 2 else ():
            order = list(moved)
            stored, back = (-1, *(shape[other] for other in order[1:])), np.argsort(order).tolist()
            how, whole = "reads the same numbers with the channels at the other end", (-1, *shape[1:])
            there = link("Reshape", np.array(stored)), link("Transpose", perm=back)
            and_back = link("Transpose", perm=order), link("Reshape", np.array(whole))
            options.append((how, f"x.reshape{stored}.permute{tuple(back)}", there))
            options.append((how, f"x.permute{tuple(order)}.reshape{whole}", and_back))
        for theirs, code, chain in options:
            rewrites = on_reading(self.place, self.preprocessing.input, chain, REORDERING)
            yield self._correction("layout", "takes the input in its own layout", theirs, f"use {code}", rewrites)


def _takes(scale: Scale) -> str:
    return "takes the input x unscaled" if scale.is_like(UNSCALED) else f"scales the input x to {scale}"
