"""The positions of a sequence that only fill its batch. What a model gives there means nothing."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from bndiag.graph.steps import Step
from bndiag.layers.layer_norm import LayerNorm
from bndiag.runtimes.program import Program

_MASK_NAME = re.compile(r"(?i)(attention|attn|input)_?mask|mask")
_ALSO_ON_THE_LEFT = re.compile(r"(?i)attention_?mask")
"""Only this name allows left padding. Elsewhere, leading zeros may be PyTorch's mask, which is True at padding."""
_ELEMENTWISE = (
    *("add", "sub", "mul", "div", "tanh", "relu", "gelu", "sigmoid", "softmax", "_softmax", "logsoftmax"),
    *("_log_softmax", "cast", "_to_copy", "identity", "clone", "quantizelinear", "dequantizelinear"),
)
"""Steps of either framework, in lower case, that leave each axis where it is."""
_Layout = Literal["features last", "channels first", "unknown"]


@dataclass(frozen=True, eq=False)
class _Layouts:
    """What the steps before a value show of its axes. `normed` are the results of norms over the last axis."""

    producers: Mapping[str, Step]
    inputs: Collection[str]
    normed: Collection[str]

    @classmethod
    def of(cls, program: Program) -> "_Layouts":
        norms = {layer.id: layer.norm for layer in program.layers}
        over_the_last = {name for name, norm in norms.items() if isinstance(norm, LayerNorm) and norm.axes == (-1,)}
        normed = {site.output for site in program.sites if site.layer in over_the_last}
        return cls(program.graph.producers, set(program.inputs), normed)

    def at(self, value: str) -> _Layout:
        while step := self.producers.get(value):
            if value in self.normed or self._is_dense(step):
                return "features last"
            if step.role in ("convolution", "batch norm"):
                return "channels first"
            variables = self._variables(step)
            if step.op.lower() not in _ELEMENTWISE or len(variables) != 1:
                break
            value = variables[0]
        return "unknown"

    def _variables(self, step: Step) -> Sequence[str]:
        return [name for name in step.inputs if name in self.producers or name in self.inputs]

    def _is_dense(self, step: Step) -> bool:
        """A product with weights on the right. torch views a sequence as a matrix for that, and back."""
        if step.op in ("view", "_unsafe_view"):
            step = self.producers.get(step.inputs[0], step)
        return step.role == "matrix product" and step.inputs[-1] not in self._variables(step)


@dataclass(frozen=True, eq=False)
class Padding:
    """`real` is true, by sample and position, where the input called `name` is 1.

    `layout` is that of the one value that it is for, if it is for one.
    """

    name: str
    real: Tensor
    layouts: _Layouts
    layout: _Layout = "unknown"

    @classmethod
    def of(cls, program: Program) -> "Padding | None":
        """None if there is no attention mask, or nothing is padded. A decoder's outputs go by its own mask."""
        names = {value: name.removesuffix(":0") for value, name in program.input_names.items()}
        prefix = "decoder_" * any(name.startswith("decoder_") for name in names.values())
        masks = (
            v for v, name in names.items() if name.startswith(prefix) and _MASK_NAME.fullmatch(name[len(prefix) :])
        )
        for value in masks:
            mask = program.inputs[value]
            also_on_the_left = bool(_ALSO_ON_THE_LEFT.fullmatch(names[value].removeprefix(prefix)))
            if mask.ndim == 2 and not mask.all() and _marks_padding(mask, also_on_the_left):
                return cls(names[value], mask != 0, _Layouts.of(program))
        return None

    def at(self, value: str) -> "Padding":
        return replace(self, layout=self.layouts.at(value))

    @property
    def note(self) -> str:
        return f"the positions that {self.name} marks as padding do not count in the drift"

    def applies_to(self, x: object) -> bool:
        """A matrix of the mask's shape may as well be one vector for each sample."""
        return isinstance(x, Tensor) and self._may_be_a_sequence(x) and not self.is_unsure_of(x)

    def is_unsure_of(self, x: Tensor) -> bool:
        """If a later axis is as long, that may be the positions, and masking the first would hide whole channels."""
        later_sizes = x.shape[2:-1] if self.layout == "features last" else x.shape[2:]
        return self._may_be_a_sequence(x) and x.shape[1] in later_sizes

    def _may_be_a_sequence(self, x: Tensor) -> bool:
        return x.ndim > 2 and x.shape[:2] == self.real.shape and self.layout != "channels first"

    def zeroed(self, x: Tensor) -> Tensor:
        if not self.applies_to(x):
            return x
        return torch.where(self.real.to(x.device).reshape(*x.shape[:2], *[1] * (x.ndim - 2)), x, 0)

    def dropped(self, x: Tensor) -> Tensor:
        """The real positions, as one long sample."""
        return x[self.real.to(x.device)][None] if self.applies_to(x) else x


def _marks_padding(mask: Tensor, also_on_the_left: bool) -> bool:
    """Padding lies at a sequence's end or its start. Another mask, such as one of pixels, is not taken for it."""
    changes = (mask[:, 1:] != mask[:, :-1]).sum(1)
    is_a_run_of_ones = ((mask == 0) | (mask == 1)).all() and (changes <= 1).all()
    has_a_real_position = (mask != 0).any(1) if also_on_the_left else mask[:, 0] != 0
    return bool(is_a_run_of_ones and has_a_real_position.all())


def padding_at(value: str, padding: Padding | None) -> Padding | None:
    return padding.at(value) if padding else None


def dropped(x: Tensor, padding: Padding | None) -> Tensor:
    return padding.dropped(x) if padding else x


def zeroed(x: Tensor, padding: Padding | None) -> Tensor:
    return padding.zeroed(x) if padding else x
