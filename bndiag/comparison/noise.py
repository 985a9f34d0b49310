"""How much of a residual is rounding: found by repeating the forced run with rounding put in."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bndiag.analysis.exact_run import operands
from bndiag.backends.devices import round_to_tf32
from bndiag.backends.program import Step, Value, is_float
from bndiag.comparison.anchors import Anchor
from bndiag.comparison.edits import Edits
from bndiag.comparison.replay import Replay
from bndiag.numerics.formats import BF16, FP16, FP32, TF32, FloatFormat

FP32_NOISE = 2e-6
"""What sound float32 kernels stay under between two tensors that are a few steps apart."""
NARROW_FORMATS = (TF32, FP16, BF16)
_MARGIN = 4
_LONG_SUMS = 6
"""Rounding each result once understates float32's error, since real kernels round within their sums."""


@dataclass(frozen=True)
class Simulated:
    """The size of the simulated error at an anchor, and its cosine with the residual."""

    size: float
    cosine: float


def _rounded(value: Value, narrow: FloatFormat) -> Value:
    if not is_float(value):
        return value
    if narrow is TF32:
        return round_to_tf32(value.float()).double()
    rounded = value.to(getattr(torch, narrow.dtype)).double()
    return torch.where(rounded.isfinite(), rounded, value)  # overflow is no rounding


class Noise:
    """Simulates each format when it is first asked about."""

    def __init__(self, replay: Replay, anchors: Sequence[Anchor]) -> None:
        self._replay, self._anchors = replay, {each.value: each for each in anchors}
        self._found: dict[FloatFormat, dict[str, Simulated]] = {}
        self._clean: dict[str, Tensor] = {}
        self._edits: Edits = {}

    def use_edits(self, edits: Edits) -> None:
        """Once a NaN is mended, the steps after it can be simulated."""
        self._found, self._clean, self._edits = {}, {}, dict(edits)

    def _anchored_run(self, forced: Mapping[str, Tensor], narrow: FloatFormat | None) -> dict[str, Tensor]:
        replay, found = self._replay, dict[str, Tensor]()

        def round_step(step: Step, values: Mapping[str, Value], results: dict[str, Value]) -> None:
            assert narrow is not None
            is_product = step.role in ("convolution", "matrix product")
            edited = replay.owner(step) in self._edits
            if narrow is not FP32 and not edited and (is_product or (narrow is not TF32 and step.role == "batch norm")):
                exact = operands(replay.program, step, values)
                inputs = [
                    each if narrow is TF32 and is_float(each) and each.ndim < 2 else _rounded(each, narrow)
                    for each in exact
                ]
                results.update(zip(step.outputs, replay.program.exact(step, inputs), strict=False))
            results.update({name: _rounded(each, FP32 if narrow is TF32 else narrow) for name, each in results.items()})

        replay.run(
            edits=self._edits,
            forced=forced,
            also=round_step if narrow else None,
            observe=lambda name, value: found.update({name: value}) if name in self._anchors else None,
        )
        return found

    def _blurred(self, anchor: Anchor, random: np.random.Generator) -> Tensor:
        """The tensor with as much error again as saving it has made."""
        target = anchor.target.double()
        if not anchor.text_error and anchor.storage is FP32:
            return target
        stored = target.abs() * anchor.storage.unit_roundoff / 2 + anchor.text_error * (target != 0)
        return target + stored * torch.from_numpy(random.standard_normal(tuple(target.shape))).to(target)

    def simulated(self, narrow: FloatFormat) -> dict[str, Simulated]:
        if narrow not in self._found:
            random, anchors = np.random.default_rng(0), self._anchors
            self._clean = self._clean or self._anchored_run({name: each.target for name, each in anchors.items()}, None)
            blurred = {name: self._blurred(each, random) for name, each in anchors.items()}
            self._found[narrow] = found = {}
            for name, rounded in self._anchored_run(blurred, narrow).items():
                anchor, clean = anchors[name], self._clean[name]
                error, residual = anchor.error(rounded, clean), anchor.error(clean)
                cosine = -(error * residual).sum() / (error.norm() * residual.norm())
                found[name] = Simulated(math.hypot(error.norm().item(), anchor.residual(blurred[name])), cosine.item())
        return self._found[narrow]

    def limit(self, anchor: Anchor, narrow: FloatFormat = FP32) -> float:
        """The largest residual that rounding to this format explains."""
        lossless = all(each.storage is FP32 and not each.text_error for each in self._anchors.values())
        size = self.simulated(FP32)[anchor.value].size * _MARGIN * (_LONG_SUMS if lossless else 1)
        return max(FP32_NOISE, size, _MARGIN * self.simulated(narrow)[anchor.value].size if narrow is not FP32 else 0)

    def format_behind(self, residuals: Mapping[str, float]) -> FloatFormat | None:
        """The format whose rounding has the size and the shape of these residuals, by value.

        The shape fits if it is spread over most of the tensors that would show it, or if it
        correlates with the simulation, as it does when both round the same weights.
        """
        fitting = []
        for narrow in NARROW_FORMATS:
            simulated = self.simulated(narrow)
            shown = [name for name in residuals if simulated[name].size > FP32_NOISE * _MARGIN]
            ratios = {name: residuals[name] / simulated[name].size for name in shown}
            sized = [name for name, ratio in ratios.items() if 1 / _MARGIN <= ratio <= _MARGIN]
            if not sized or len(sized) < len(shown) / 2:
                continue
            cosine = float(np.median([simulated[name].cosine for name in sized]))
            stored = all(self._anchors[name].storage is narrow for name in sized)
            # TF32 and fp16 round alike, but TF32 leaves all but products alone.
            strays = sum(residuals[name] > self.limit(self._anchors[name], narrow) for name in residuals)
            if len(sized) >= 3 or cosine >= 0.6 or stored:
                fitting.append((strays, not stored, -cosine, NARROW_FORMATS.index(narrow)))
        return NARROW_FORMATS[min(fitting)[-1]] if fitting else None
