"""The other side's tensors at the model's values that they stand for, and the error that arises before each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bndiag.exact.replay import Replay
from bndiag.explain.search.explanation import Explanation, all_edits, all_rewrites
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.steps import downstream
from bndiag.measures.drift import activation_before
from bndiag.measures.error_sums import ErrorSum, dot
from bndiag.measures.metric import LOGIT_FLOOR, PROBABILITY_FLOOR, Metric, class_axis
from bndiag.measures.padding import Padding, paddings, zeroed
from bndiag.numerics.filled_values import is_silenced, masked_entries
from bndiag.numerics.formats import FP32, Array, FloatFormat, stored_as
from bndiag.runtimes.program import widen
from bndiag.sides.matching.candidates import Match
from bndiag.sides.matching.matcher import dumped_tensor

_SAMPLED = 4096
"""A sample of this size does not fit a narrow format by chance."""
_NOT_FINITE = 10
"""This is the relative error if the shapes differ, or if every element is finite on one side only."""


@dataclass(frozen=True, eq=False)
class Anchor:
    """`activation` is "sigmoid" or "softmax" if the value comes from one; errors then count as in the drift."""

    match: Match
    target: Tensor
    text_error: float = 0.0
    activation: str | None = None
    padding: Padding | None = None

    @classmethod
    def of(cls, replay: Replay, match: Match, array: Array, text_error: float) -> "Anchor":
        return cls.at(replay, match, dumped_tensor(replay, array, match), text_error)

    @classmethod
    def at(cls, replay: Replay, match: Match, target: Tensor, text_error: float = 0.0) -> "Anchor":
        """The `target` is in the layout of the model's value already."""
        step, padding = activation_before(match.value, replay.producers), paddings(replay.program).get(match.value)
        fits = match.value in replay.actual and replay.actual[match.value].shape == target.shape
        return cls(match, target, text_error, step.role if step else None, padding if fits else None)

    @property
    def value(self) -> str:
        return self.match.value

    @cached_property
    def storage(self) -> FloatFormat:
        """The narrowest format that holds every value, whatever dtype they were saved in."""
        return stored_as(to_array(self.target.flatten()[:: max(1, self.target.numel() // _SAMPLED)]))

    @property
    def is_lossless(self) -> bool:
        """Whether the tensor was saved with all of float32's digits."""
        return self.storage is FP32 and not self.text_error

    @cached_property
    def _metric(self) -> Metric:
        """A softmax is compared as logits, unless it has lost the digits for that."""
        if self.activation == "softmax" and self.is_lossless and (axis := class_axis(self.target)) is not None:
            return Metric(LOGIT_FLOOR, class_axis=axis)
        return Metric(PROBABILITY_FLOOR if self.activation else 0)

    @cached_property
    def _masked(self) -> Tensor | None:
        return masked_entries(self.target, self.target)

    def _view(self, x: Tensor) -> Tensor:
        x = zeroed(x, self.padding)
        return self._metric.view(x.double() if self._masked is None else x.double().masked_fill(self._masked, 0))

    @cached_property
    def size(self) -> float:
        """Errors are relative to this norm of the target."""
        finite = self._view(self.target).nan_to_num(0, 0, 0)
        total = ErrorSum(0, dot(finite, finite).item(), finite.numel())
        return math.sqrt(self._metric.squared_size(total)) or 1.0

    def error(self, computed: Tensor, other: Tensor | None = None) -> Tensor:
        """Returns the error of each element against the target, or against `other`, divided by `size`.

        NaN in the same places is no error, so that its cause can be fitted. In other places it counts as a large error,
        and so does an entry that only one side masks.
        """
        other = self.target if other is None else other
        if not computed.shape == other.shape == self.target.shape:
            return torch.full_like(self.target, _NOT_FINITE / math.sqrt(self.target.numel()), dtype=torch.float64)
        a, b = self._view(computed), self._view(other)
        error = (a - b).div_(self.size)
        if self._masked is not None and error.shape == self._masked.shape:
            unmasked = zeroed(self._masked & (is_silenced(computed) != is_silenced(other)), self.padding)
            error.masked_fill_(unmasked, _NOT_FINITE / math.sqrt(error.numel()))
        if error.sum().isfinite():
            return error
        unlike = (a.isfinite() != b.isfinite()) * (_NOT_FINITE / math.sqrt(error.numel()))
        return torch.where(error.isfinite(), error, unlike)

    def residual(self, computed: Tensor, other: Tensor | None = None) -> float:
        return self.error(computed, other).norm().item()

    def drift(self, computed: Tensor, other: Tensor | None = None) -> float:
        """Equals `residual`, but is NaN if either side is not finite, apart from a mask's -Inf in both."""
        other = self.target if other is None else other
        if computed.shape != other.shape:
            return math.nan
        sound = (computed.isfinite() & other.isfinite()) | (computed.isneginf() & other.isneginf())
        return self.residual(computed, other) if sound.all() else math.nan


class AnchorResiduals:
    """The residuals at the anchors, keyed by value.

    `own` holds them with only the `needed` explanations applied, without which the shapes would differ.
    """

    def __init__(self, replay: Replay, anchors: Sequence[Anchor], needed: Sequence[Explanation]) -> None:
        self.replay, self._anchors = replay, {anchor.value: anchor for anchor in anchors}
        self.forced = {anchor.value: anchor.target for anchor in anchors}
        self.own = self._of(replay.changed(all_rewrites(needed)), list(self._anchors), ())

    def left_by(self, explanations: Sequence[Explanation]) -> dict[str, float]:
        return self.own | self.changed_by(explanations, explanations)

    def changed_by(self, changes: Sequence[Explanation], explanations: Sequence[Explanation]) -> dict[str, float]:
        """Recomputes the residuals of the segments that the `changes` touch, with all `explanations` applied."""
        replay, edits = self.replay, all_edits(changes)
        starts = {step.name for step in replay.steps if replay.owner(step) in edits}
        starts.update(rewrite.step for rewrite in all_rewrites(changes))
        steps = downstream(replay.steps, starts, self._anchors)
        values = [name for step in steps for name in step.outputs if name in self._anchors]
        return self._of(replay.changed(all_rewrites(explanations)), values, explanations)

    def _of(self, replay: Replay, values: Sequence[str], explanations: Sequence[Explanation]) -> dict[str, float]:
        steps, found = replay.upstream(values, self._anchors), {}
        made = {name for step in steps for name in step.outputs}
        given = {name for step in steps for name in step.inputs if name in self.forced and name not in made}
        known: Mapping[str, Tensor] = {name: widen(self.forced[name]) for name in given}

        def observe(name: str, value: Tensor) -> None:
            if name in self._anchors:
                found[name] = self._anchors[name].residual(value)

        replay.run(edits=all_edits(explanations), forced=self.forced, steps=steps, known=known, observe=observe)
        return found
