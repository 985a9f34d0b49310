"""The positions of a sequence that only fill its batch. What a model gives there means nothing.

A name does not show that: an imputer's mask marks the very positions that it predicts. So the model is run with other
inputs at the masked positions. They are padding if it computes on what is there, and keeps that from the other
positions.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from bndiag.errors import CannotRun
from bndiag.graph.steps import downstream
from bndiag.runtimes.program import Program, Value, is_float

_MASK_NAME = re.compile(r"(?i)((attention|attn)_?mask)|(input_?)?mask")
_ATTENTION = re.compile(r"(?i).*(softmax|attention|transformer)")
_MIXING_ROLES = ("matrix product", "convolution", "norm")
_LEAK = 0.5
"""The real positions may change by this fraction of the others, since dynamic quantisation rounds them anew."""


@dataclass(frozen=True, eq=False)
class Padding:
    """Of one value, whose positions lie along `axis`. `real` is true, by sample and position, where `name` is 1."""

    name: str
    real: Tensor
    axis: int

    @property
    def note(self) -> str:
        return f"the positions that {self.name} marks as padding do not count in the drift"

    def fits(self, x: Tensor) -> bool:
        return x.ndim > self.axis and (len(x), x.shape[self.axis]) == self.real.shape

    def zeroed(self, x: Tensor) -> Tensor:
        shape = [size if axis in (0, self.axis) else 1 for axis, size in enumerate(x.shape)]
        return x.masked_fill(~self.real.to(x.device).reshape(shape), 0) if self.fits(x) else x

    def dropped(self, x: Tensor) -> Tensor:
        """The real positions, each as a sample of length 1. The other axes stay where they are."""
        return x.movedim(self.axis, 1)[self.real.to(x.device)].unsqueeze(self.axis)


def zeroed(x: Tensor, padding: Padding | None) -> Tensor:
    return padding.zeroed(x) if padding else x


def paddings(program: Program) -> Mapping[str, Padding]:
    """Those of the values that are shown to have any."""
    program = program.as_run
    if "paddings" not in program.cache:
        mask = _attention_mask(program)
        try:
            program.cache["paddings"] = _shown(program, mask) if mask else {}
        except CannotRun:
            program.cache["paddings"] = {}
    return program.cache["paddings"]


def _attention_mask(program: Program) -> str | None:
    """An input that marks the ends of sequences, and that attention reads. A decoder's outputs go by its own."""
    names = {value: name.removesuffix(":0") for value, name in program.input_names.items()}
    prefix = "decoder_" * any(name.startswith("decoder_") for name in names.values())
    for value, name in names.items():
        found = _MASK_NAME.fullmatch(name.removeprefix(prefix)) if name.startswith(prefix) else None
        if found and _marks_ends(program.inputs[value]):
            readers = [step.name for step in program.graph.readers.get(value, ())]
            if any(found[1] or _ATTENTION.match(step.op) for step in downstream(program.steps, readers)):
                return value
    return None


def _marks_ends(mask: Tensor) -> bool:
    """Each row is one run of ones, and some rows have zeros before or after it."""
    if mask.ndim != 2 or mask.all() or not ((mask == 0) | (mask == 1)).all():
        return False
    return bool(((mask[:, 1:] != mask[:, :-1]).sum(1) <= 1).all() and mask.any(1).all())


def _shown(program: Program, mask: str) -> dict[str, Padding]:
    real, name = program.inputs[mask] != 0, program.input_names[mask]
    others = {value: x for value, x in program.inputs.items() if value != mask and len(x.shape) > 1}
    replaced = {value: _refilled(x, own) for value, x in others.items() for own in _readings(name, real, x)[:1]}
    if not replaced:
        return {}
    before, after = program.run(), program.run(replace=replaced)
    changed, blank = {}, {}
    for value, x in before.items():
        if is_float(x) and x.ndim > 2 and value in after and after[value].shape == x.shape:
            if padding := _confined(x, after[value], _readings(name, real, x)):
                changed[value] = padding
            elif padding := next((own for own in _readings(name, real, x) if own.zeroed(x).equal(x)), None):
                blank[value] = padding
    producers = program.graph.producers
    computes_there = any(producers[value].role in _MIXING_ROLES for value in changed if value in producers)
    return changed | blank if computes_there else changed


def _readings(name: str, real: Tensor, x: Tensor) -> list[Padding]:
    return [own for own in (Padding(name, real, axis) for axis in range(1, x.ndim)) if own.fits(x)]


def _refilled(x: Tensor, padding: Padding) -> Tensor:
    """Floats get noise in the padding, and integers the largest value that they have, which is a valid token too."""
    other = x.max()
    if x.is_floating_point():
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
        other = x + noise * x.abs().mean()
    return torch.where(padding.zeroed(torch.ones_like(x, dtype=torch.bool)), x, other)


def _confined(before: Tensor, after: Value, readings: list[Padding]) -> Padding | None:
    """The reading in which the change stays within the padding, if there is one."""
    change, leaks = (after.float() - before.float()).nan_to_num_(0, 0, 0).square_() if readings else before, []
    for padding in readings:
        by_position = change.movedim(padding.axis, 1).flatten(2).mean(2)
        real = padding.real.to(change.device)
        inside, outside = by_position[~real].mean(), by_position[real & ~real.all(1, keepdim=True)].mean()
        if outside < _LEAK**2 * inside:
            leaks.append((float(outside / inside), padding))
    return min(leaks, key=lambda leak: leak[0])[1] if leaks else None
