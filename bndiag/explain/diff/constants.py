"""A region that computes as the other side does once it has the other side's weights."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from bndiag.errors import Unsupported
from bndiag.exact.replay import Replay
from bndiag.explain.causes.step.weight_layout import GATES
from bndiag.explain.diff.landmarks import float_constants
from bndiag.explain.diff.values import gap
from bndiag.explain.search.segment import Segment
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.nodes import Rewrite
from bndiag.graph.steps import Step, is_numbered

_MOST_FUSED = 4
_MOST_OWN, _MOST_OPTIONS = 8, 12
"""A region with more constants than the first is more than one layer. Each is given no more options than the second."""
_HELPS = 0.99
_SAME_NUMBERS, _FEWEST_TO_SORT = 1e-3, 4


@dataclass(frozen=True, eq=False)
class TheirConstant:
    """A constant of the other side, under the name that it is stored by. A batch norm may be `folded` into it."""

    name: str
    values: Tensor
    folded: str | None = None


@dataclass(frozen=True, eq=False)
class NewWeight:
    """The numbers that a `step` should read for its constant `name`, in place of the `old` ones."""

    step: Step
    name: str
    old: Tensor
    new: Tensor
    source: TheirConstant

    @property
    def rewrite(self) -> Rewrite:
        return Rewrite(self.step.name, constants={self.name: to_array(self.new)})

    @property
    def is_reordered(self) -> bool:
        """Whether the whole has the same numbers as before, or each filter has up to a gain and in another order."""
        old, new = (x.flatten().sort().values for x in (self.old, self.new))
        if gap(old, new) <= _SAME_NUMBERS:
            return True
        if self.old.ndim < 3 or self.old[0].numel() < _FEWEST_TO_SORT:
            return False
        old, new = (normalize(x.flatten(1).abs()) for x in (self.old, self.new))
        return gap(old.sort().values, new.sort().values) <= _SAME_NUMBERS < gap(old, new)


def their_constants(replay: Replay, steps: Sequence[Step], folds: bool) -> list[TheirConstant]:
    """With `folds`, also each product's weight and bias as they are with the batch norm after it folded in."""
    program, names, found = replay.program, {step.name for step in steps}, list[TheirConstant]()
    norms = {site.input: replay.layers[site.layer] for last, site in replay.sites.items() if last in names}
    for step in steps:
        own = [TheirConstant(weight_name(replay, step, name), x) for name, x in float_constants(replay, step)]
        found += [*own, *_as_in_onnx(step, own)]
        layer = norms.get(step.outputs[0]) if folds and own else None
        if layer and layer.norm.stores_statistics and not layer.missing:
            parameters, weight = layer.computed, max(own, key=lambda constant: constant.values.numel())
            gain, mean, bias = (
                weight.values.new_tensor(x) for x in (parameters.gain, parameters.mean, parameters.bias)
            )
            for axis in (axis for axis, size in enumerate(weight.values.shape[:2]) if size == len(gain)):
                scaled = (weight.values.movedim(axis, -1) * gain).movedim(-1, axis)
                found.append(TheirConstant(weight.name, scaled, layer.id))
            biases = [constant for constant in own if constant is not weight and constant.values.numel() == len(gain)]
            before = biases[0].values.flatten() if biases else 0
            name = biases[0].name if biases else f"{program.provenance(step).module or step.name}.bias"
            found.append(TheirConstant(name, (before - mean) * gain + bias, layer.id))
    return found


def _as_in_onnx(step: Step, constants: Sequence[TheirConstant]) -> Iterator[TheirConstant]:
    """torch's recurrent weights as ONNX has them: the gates in its order, the directions stacked, and one bias.

    The name of a stack is the pattern of its parts.
    """
    if step.op not in ("lstm", "gru"):
        return
    gates = GATES[step.op]
    order, stacks = [gates[step.op].index(gate) for gate in gates[step.op.upper()]], defaultdict(list)
    for constant in constants:
        if found := re.fullmatch(r"(.*(?:weight_ih|weight_hh|bias))(?:_ih|_hh)?(_l\d+)(_reverse)?", constant.name):
            stacks[found[1], found[2]].append(constant.values.unflatten(0, (len(order), -1))[order])
    for (stem, layer), parts in stacks.items():
        blocks, is_bias = torch.stack([gated.flatten(0, 1) for gated in parts]), stem.endswith("bias")
        name = f"{stem}{'_*' * is_bias}{layer}{'*' * (len(parts) > 1 + is_bias)}"
        yield TheirConstant(name, blocks.reshape(-1, 2 * blocks.shape[1]) if is_bias else blocks)


def weight_name(replay: Replay, step: Step, constant: str) -> str:
    """The name that the user knows. An exporter's own, such as val_62, gives way to that of the module."""
    program = replay.program
    stored, module = program.stored_as(constant), program.provenance(step).module
    if stored and not is_numbered(stored):
        return stored
    is_of_a_layer = step.is_product or program.constant(constant).ndim == 1
    if module and is_of_a_layer:
        return f"{module}.{'weight' if program.constant(constant).squeeze().ndim > 1 else 'bias'}"
    return f"a constant of {module or step.name}"


def layouts(own: Tensor, theirs: Tensor) -> Iterator[Tensor]:
    """Their constant in the shape of the model's. Either may be a block of the other, as q is of a fused qkv."""
    plain, other = own.squeeze(), theirs.squeeze()
    for reading in (other, other.T) if other.ndim == 2 else (other,):
        axes = [axis for axis, (a, b) in enumerate(zip(plain.shape, reading.shape, strict=False)) if a != b]
        if plain.ndim != reading.ndim or len(axes) > 1:
            continue
        if not axes:
            yield reading.reshape(own.shape)
            continue
        small, large = sorted((plain.shape[axes[0]], reading.shape[axes[0]]))
        for start in range(0, large, small) if large % small == 0 and large <= _MOST_FUSED * small else ():
            if reading.numel() > plain.numel():
                yield reading.narrow(axes[0], start, small).reshape(own.shape)
            else:
                yield plain.slice_scatter(reading, axes[0], start, start + small).reshape(own.shape)


def transplanted(
    segment: Segment, steps: Sequence[Step], theirs: Sequence[TheirConstant], tolerance: float
) -> "Transplant":
    """Gives each constant that is none of theirs the one that helps most. The largest go first."""
    own = [(step, *constant) for step in steps for constant in float_constants(segment.replay, step)]
    options = []
    for step, name, old in sorted(own, key=lambda constant: -constant[2].numel()) if len(own) <= _MOST_OWN else ():
        found = [
            NewWeight(step, name, old, new, source) for source in theirs for new in layouts(old, source.values.to(old))
        ]
        same = [option for option in found if gap(old, option.new) <= tolerance]
        if all(option.source.values.numel() < old.numel() for option in same):
            options.append([option for option in found if option not in same][:_MOST_OPTIONS])
    chosen, residual = dict[int, NewWeight](), segment.residual
    for _ in range(2 if len(options) > 1 else 1):
        for place, choices in enumerate(options):
            trials = (({**chosen, place: choice}, _left(segment, {**chosen, place: choice})) for choice in choices)
            best, left = min(trials, key=lambda trial: trial[1], default=(chosen, residual))
            # Among wrong weights the right one need not come nearer, while another constant is still wrong.
            if left < _HELPS * residual or (choices and place not in chosen and residual > tolerance):
                chosen, residual = best, left
    needed = {
        place: weight for place, weight in chosen.items() if len(chosen) == 1 or _is_needed(segment, chosen, place)
    }
    return Transplant(list(needed.values()), residual if needed == chosen else _left(segment, needed))


@dataclass(frozen=True)
class Transplant:
    weights: Sequence[NewWeight]
    leftover: float


def _is_needed(segment: Segment, chosen: Mapping[int, NewWeight], place: int) -> bool:
    others = {key: weight for key, weight in chosen.items() if key != place}
    return _left(segment, chosen) < _HELPS * _left(segment, others)


def _left(segment: Segment, chosen: Mapping[int, NewWeight]) -> float:
    try:
        return segment.rewritten([weight.rewrite for weight in chosen.values()]).residual
    except Unsupported:
        return float("inf")
