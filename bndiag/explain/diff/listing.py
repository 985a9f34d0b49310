"""The steps of a region as a user reads them, and how two such lists differ."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import torch

from bndiag.exact.replay import Replay
from bndiag.explain.causes.step import written
from bndiag.explain.diff.landmarks import float_constants
from bndiag.formats.onnx.provenance import default_attributes
from bndiag.graph.steps import Reads, Step
from bndiag.records import ShownStep

_SPELT_OUT = 8
"""A constant of more numbers is a weight, and is not shown."""
_ALIASES = {
    r"_?convolution|fusedconv": "conv",
    r"addmm|baddbmm|b?mm|(fused)?(gemm|matmul)": "matmul",
    r".*scaleddotproduct.*": "attention",
    r"(adaptive)?avgpool\dd|globalaveragepool|(reduce)?mean": "averagepool",
    r"(adaptive)?maxpool\dd.*|globalmaxpool": "maxpool",
    r"upsample.*": "resize",
    r".*pad(nd|\dd)": "pad",
    r"cat": "concat",
    r"embedding|index(select)?": "gather",
    r"maskedfill": "where",
    r"splitwithsizes": "split",
    r"torchvision::nms": "nonmaxsuppression",
}
"""One name for what torch and ONNX each have several of."""
_PLAIN_NAMES = {
    "addmm": "linear",
    "mm": "matmul",
    "bmm": "matmul",
    "constant_pad_nd": "pad",
    "max_pool2d_with_indices": "max_pool2d",
}
_ON_SIZES = (*written.ARITHMETIC, "clip", "greater", "greaterorequal", "less", "lessorequal")
_RESHAPING = ("expand", "contiguous", "copy")


@dataclass(frozen=True, eq=False)
class Item:
    """A norm, an activation or another step. `kind` is the same in every framework, and `op` is the model's own."""

    kind: str
    op: str
    steps: tuple[Step, ...]
    replay: Replay
    is_activation: bool = False

    @property
    def has_weights(self) -> bool:
        return any(any(True for _ in float_constants(self.replay, step)) for step in self.steps)

    @property
    def module(self) -> str | None:
        return self.replay.program.provenance(self.steps[0]).module

    @property
    def settings(self) -> dict[str, str]:
        """Those of a single step, as text. Its data and its weights are left out."""
        is_plain = (
            len(self.steps) == 1 and self.kind == kind_of(self.steps[0]) and not self.is_activation
        )  # An activation's name has its numbers.
        own = self.replay.program.provenance(self.steps[0]).settings if is_plain else {}
        return {name: text for name, value in own.items() if (text := self.spelt(value)) is not None}

    def spelt(self, value: object) -> str | None:
        if isinstance(value, Reads):
            value = self.replay.program.constant(value.value) if self.replay.is_constant(value.value) else None
            is_small = isinstance(value, torch.Tensor) and 0 < value.numel() <= _SPELT_OUT
            value = value.squeeze().tolist() if isinstance(value, torch.Tensor) and is_small else None
        if isinstance(value, list | tuple):
            texts = [self.spelt(part) for part in value]
            return None if None in texts or not texts else f"[{', '.join(map(str, texts))}]"
        if isinstance(value, float | np.floating):
            return f"{value:.6g}"
        return value.decode(errors="replace") if isinstance(value, bytes) else str(value) if _is_plain(value) else None

    def shown(self, settings: Mapping[str, str]) -> ShownStep:
        provenance = self.replay.program.provenance(self.steps[0])
        listed = ", ".join(f"{name}={text}" for name, text in settings.items())
        return ShownStep(
            computes=f"{self.op}({listed})" if listed else self.op,
            name=self.replay.owner(self.steps[0]) if len(self.steps) > 1 else self.steps[0].name,
            module_path=provenance.module,
            source=provenance.source,
        )


def _is_plain(value: object) -> bool:
    return isinstance(value, int | str)


def kind_of(step: Step) -> str:
    op = step.plain_op
    return next((kind for pattern, kind in _ALIASES.items() if re.fullmatch(pattern, op)), op)


def items(replay: Replay, steps: Sequence[Step], with_views: bool = False) -> list[Item]:
    """Size arithmetic is left out, and so is the bias that is added after a matrix multiplication."""
    return list(_items(replay, [step for step in steps if not step.given], with_views))


def _items(replay: Replay, steps: Sequence[Step], with_views: bool) -> Iterator[Item]:
    names, by_result = {step.name for step in steps}, written.by_result(replay)
    functions = (by_result[name] for step in steps for name in step.outputs if name in by_result)
    functions = (function for function in functions if function.main_step.plain_op not in written.ARITHMETIC)
    wholes = {
        function.steps[-1].name: (function.activation.name, function.activation.name, function.steps)
        for function in functions
    }
    for site in (site for last, site in replay.sites.items() if last in names and not site.folded):
        kind = replay.layers[site.layer].norm.kind
        wholes[site.steps[-1]] = (
            kind,
            kind.replace("_", " "),
            tuple(replay.step(name) for name in site.steps),
        )
    within = {step.name for _, _, whole in wholes.values() for step in whole}
    for step in steps:
        kind = kind_of(step)
        is_shown = with_views or not (step.role == "view" or kind in _RESHAPING)
        if step.name in wholes:
            yield Item(*wholes[step.name], replay, step.name not in replay.sites)
        elif is_shown and step.name not in within and not _is_a_bias(replay, step, names):
            yield Item(
                kind,
                _PLAIN_NAMES.get(step.op, "attention" if kind == "attention" else step.op.strip("_")),
                (step,),
                replay,
            )


def _is_a_bias(replay: Replay, step: Step, inside: set[str]) -> bool:
    sources = [replay.producers[name] for name in step.inputs if name in replay.producers]
    follows = len(sources) == 1 and sources[0].role == "matrix product" and sources[0].name in inside
    return follows and kind_of(step) == "add" and any(True for _ in float_constants(replay, step))


def sizes_with_constants(replay: Replay, steps: Sequence[Step]) -> Iterator[ShownStep]:
    found = (Item(kind_of(step), step.op, (step,), replay) for step in steps if step.given)
    return (item.shown(item.settings) for item in found if item.kind in _ON_SIZES and item.settings)


def common_module(listed: Sequence[Item]) -> str | None:
    """The module that holds the steps. If it has other weights too, a step without any may be a neighbour's."""
    if whole := _holder(listed):
        replay, own = listed[0].replay, {step for item in listed for step in item.steps}
        others = (step for step in replay.steps if step.is_product and step not in own)
        if not any(f"{replay.program.provenance(step).module}.".startswith(f"{whole}.") for step in others):
            return whole
    return _holder([item for item in listed if item.has_weights]) or whole


def _holder(listed: Sequence[Item]) -> str | None:
    levels = zip(*(item.module.split(".") for item in listed if item.module), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)) or None


def _is_within(few: Sequence[str], many: Sequence[str]) -> bool:
    rest = iter(many)
    return all(kind in rest for kind in few)


def cause_of(own: Sequence[Item], theirs: Sequence[Item]) -> str:
    ours, others = [item.kind for item in own], [item.kind for item in theirs]
    if ours == others:
        differing = [(a, name) for a, b in zip(own, theirs, strict=True) for name in differing_settings(a, b)[0]]
        read = [
            isinstance(item.replay.program.provenance(item.steps[0]).settings.get(name), Reads)
            for item, name in differing
        ]
        return "other" if not differing else "constant" if any(read) else "attribute"
    if Counter(ours) == Counter(others):
        return "order"
    return "missing" if _is_within(ours, others) else "extra" if _is_within(others, ours) else "other"


def _as_nodes(own: Item, theirs: Item) -> tuple[dict[str, str], dict[str, str]] | None:
    """The attributes of an ONNX node, and those that torch's step would have as one, if they differ."""
    a, b = (item.replay.program.node(item.steps[0]) for item in (own, theirs))
    if a is None or b is None or a.op != b.op or not (opset := a.opset or b.opset):
        return None
    usual, names = default_attributes(a.op, opset), (b if a.opset else a).attributes
    ours, others = ({key: str(own.spelt({**usual, **node.attributes}.get(key))) for key in names} for node in (a, b))
    return (ours, others) if ours != others and "None" not in (*ours.values(), *others.values()) else None


def differing_settings(own: Item, theirs: Item) -> tuple[dict[str, str], dict[str, str]]:
    """Where two frameworks have other names for their settings, only the values that both have are left out."""
    in_onnx = _as_nodes(own, theirs) if own.op != theirs.op else None
    a, b = in_onnx or (own.settings, theirs.settings)
    if in_onnx or own.op == theirs.op:
        names = [name for name in {**a, **b} if a.get(name) != b.get(name)]
        return {name: a[name] for name in names if name in a}, {name: b[name] for name in names if name in b}
    return (
        {name: text for name, text in a.items() if text not in b.values()},
        {name: text for name, text in b.items() if text not in a.values()},
    )


def side_by_side(own: Sequence[Item], theirs: Sequence[Item]) -> tuple[tuple[ShownStep, ...], tuple[ShownStep, ...]]:
    """Settings are shown where they tell the two sides apart, or where the steps are few."""
    if [item.kind for item in own] == [item.kind for item in theirs]:
        pairs = [(a, b, *differing_settings(a, b)) for a, b in zip(own, theirs, strict=True)]
        return tuple(a.shown(mine) for a, _, mine, _ in pairs), tuple(b.shown(other) for _, b, _, other in pairs)
    a, b = (tuple(item.shown({} if item.has_weights else item.settings) for item in side) for side in (own, theirs))
    return a, b
