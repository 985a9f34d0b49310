"""Judging an integer output by the scores behind it. A label that rounding can flip shows no fault."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from bndiag.errors import Unsupported
from bndiag.exact.exact_run import exact_results
from bndiag.graph.steps import Step
from bndiag.numerics.filled_values import HIGHEST_FILL
from bndiag.runtimes.program import Program, Value, is_float

_TYPICAL = 1.5
"""The standard deviation of a normal distribution is this many times its median deviation."""
_SAMPLED = 100_003
_SHAKES = 4
"""A label is clear if it survives noise on its scores, drawn so many times and added with either sign."""
_MOST_NOISE = 0.2
"""Of the scores' standard deviation. In sound int8 classifiers, their error is up to a quarter of it."""


@dataclass(frozen=True)
class Decision:
    """The `steps` that turn the floats `scores` into the integers `value`."""

    program: Program
    value: str
    scores: tuple[str, ...]
    steps: tuple[Step, ...]

    @classmethod
    def behind(cls, program: Program, value: str, values: Mapping[str, Value]) -> "Decision":
        floats = {name for name in program.graph.computing if is_float(values.get(name))}
        steps = tuple(step for step in program.graph.upstream([value], floats) if not step.given)
        scores = dict.fromkeys(name for step in steps for name in step.inputs if name in floats)
        return cls(program, value, tuple(scores), steps)

    def labels(self, values: Mapping[str, Value]) -> Tensor:
        """Raises `Unsupported`."""
        found = {**self.program.inputs, **values}
        for step in self.steps:
            found |= exact_results(self.program, step, found)
        return found[self.value]

    def noise(self, values: Mapping[str, Value], level: float) -> dict[str, float]:
        """For each of the scores, the error that the relative `level` allows. A tie is small beside their spread.

        Sizes are medians, so that neither a mask's fill nor one ruined class makes every label a tie.
        """
        found = {}
        for name in self.scores:
            scores = values[name].flatten()
            scores = scores[:: 1 + len(scores) // _SAMPLED].double()
            scores = scores[scores.isfinite() & (scores > HIGHEST_FILL) & (scores != 0)]
            size = level * _TYPICAL * float(scores.abs().median()) if scores.numel() else 0.0
            spread = _TYPICAL * float((scores - scores.median()).abs().median()) if scores.numel() > 1 else 0.0
            found[name] = min(size, _MOST_NOISE * spread) if spread else size
        return found

    @torch.no_grad()
    def clear(self, values: Mapping[str, Value], noise: Mapping[str, float]) -> Tensor | None:
        """Which labels stay as they are when their scores err by this `noise`. None if that cannot be told.

        An exact 0, as a ReLU gives it, is the same on both sides. So it gets no noise.
        """
        random = torch.Generator().manual_seed(0)

        def drawn(x: Tensor, size: float) -> Tensor:
            return torch.randn(x.shape, generator=random, dtype=torch.float64).to(x.device) * size * (x != 0)

        try:
            labels = self.labels(values)
            clear = torch.ones_like(labels, dtype=torch.bool)
            for _ in range(_SHAKES):
                errors = {name: drawn(values[name], size) for name, size in noise.items()}
                for sign in (1, -1):
                    shaken = self.labels({**values, **{name: values[name] + sign * errors[name] for name in errors}})
                    if shaken.shape != labels.shape:
                        return None
                    clear &= shaken == labels
        except Unsupported:
            return None
        return clear
