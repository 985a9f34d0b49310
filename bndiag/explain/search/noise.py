"""Estimating the noise floor of each residual, by repeating the forced run with simulated rounding."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bndiag.exact.edits import Edits
from bndiag.exact.exact_run import Visitor, operands
from bndiag.exact.replay import Replay
from bndiag.exact.rounding import WEIGHTED_ROLES, jittered, narrowest, rounded, step_formats
from bndiag.explain.search.anchors import Anchor
from bndiag.graph.steps import Step
from bndiag.numerics.formats import BF16, FP16, FP32, TF32, FloatFormat
from bndiag.runtimes.float64_convolution import coarse_convolutions
from bndiag.runtimes.program import Value, is_float

FP32_NOISE = 2e-6
"""Sound float32 kernels stay under this relative error between two tensors that are a few steps apart."""
NARROW_FORMATS = (TF32, FP16, BF16)
_MARGIN = 4
"""Two runs that round differently stay within this factor of each other's error."""
_ENOUGH_TENSORS, _CORRELATED = 3, 0.6
"""A format is blamed only if this many tensors have errors of its size, or they correlate with its simulation."""
_MOST_NOISE = 0.2
"""Above this relative error, the signal-to-noise ratio is so low that simulated rounding would cover any fault."""
_PRODUCTS, _FEWEST_NOISY = ("convolution", "matrix product"), 1 / 4
"""Every narrow format shows after a product. So none is simulated unless this fraction of as many tensors differ."""
_WITH_CONSTANTS = ("add", "sub", "mul", "div", "prelu", "gather", "embedding", "lstm", "gru", "rnn")
_ACCUMULATION_FACTOR = 6
"""Rounding each result once understates float32's error, since real kernels round within their sums."""


@dataclass(frozen=True)
class Simulated:
    """The size of the simulated error at an anchor, and its cosine with the residual."""

    size: float
    cosine: float


@dataclass(frozen=True)
class Precisions:
    """What is known of the precision of the two sides.

    The other side may have computed in any of the `formats`. `weights` is the narrow format to which one side's weights
    were rounded, if any. With `casts`, the other side may round in the same steps as the model's actual run.
    """

    formats: tuple[FloatFormat, ...] = NARROW_FORMATS
    weights: FloatFormat | None = None
    casts: bool = False


class Noise:
    """Simulates each format when it is first asked about: in all steps, or in some `steps` that read `known` values."""

    def __init__(
        self,
        replay: Replay,
        anchors: Sequence[Anchor],
        precisions: Precisions,
        edits: Edits,
        steps: Sequence[Step] | None = None,
        known: Mapping[str, Value] | None = None,
    ) -> None:
        self._steps, self._known = steps, known
        self._replay, self._anchors, self._precisions = replay, {anchor.value: anchor for anchor in anchors}, precisions
        self._found: dict[FloatFormat, dict[str, Simulated]] = {}
        self._edits = edits
        self._inherent: dict[str, float] = {}
        formats = step_formats(replay.program, replay.actual) if precisions.casts else {}
        self._narrow_steps = {step: used for step, used in formats.items() if used.fraction_bits < FP32.fraction_bits}
        narrow = [*self._narrow_steps.values(), *filter(None, [precisions.weights])]
        self.inherent_format = narrowest(*narrow) if narrow else None
        """One side is known to use this narrow format, in its weights or in some steps."""

    def _rounding(self, narrow: FloatFormat) -> Visitor:
        replay = self._replay

        def round_step(step: Step, values: Mapping[str, Value], results: dict[str, Value]) -> None:
            is_product = step.role in _PRODUCTS
            edited = replay.owner(step) in self._edits
            if narrow is not FP32 and not edited and (is_product or (narrow is not TF32 and step.role == "batch norm")):
                exact = operands(replay.program, step, values)
                inputs = [
                    value if narrow is TF32 and is_float(value) and value.ndim < 2 else rounded(value, narrow)
                    for value in exact
                ]
                results.update(zip(step.outputs, replay.program.exact(step, inputs), strict=False))
            results.update({name: rounded(y, FP32 if narrow is TF32 else narrow) for name, y in results.items()})

        return round_step

    def _jittering(self) -> Visitor:
        program, random = self._replay.program, torch.Generator().manual_seed(0)
        computed = {*program.inputs, *self._replay.computing}  # A table made from shapes rounds as a weight does.
        norms = {site.steps[0] for site in program.sites if len(site.steps) == 1}

        def jitter_step(step: Step, values: Mapping[str, Value], results: dict[str, Value]) -> None:
            narrow, name = self._precisions.weights or self._narrow_steps.get(step.name), step.outputs[0]
            has_weights = step.role in WEIGHTED_ROLES or step.plain_op in _WITH_CONSTANTS
            if narrow and (has_weights or step.name in norms) and is_float(results[name]):
                plain = operands(program, step, values)
                named = zip(step.inputs, plain, strict=True)
                moved = [x if key in computed else jittered(x, narrow, random) for key, x in named]
                pairs = zip(step.outputs, program.exact(step, moved), program.exact(step, plain), strict=False)
                for key, after, before in pairs:
                    if is_float(results.get(key)):  # The change is added, so that an edit of this step stays.
                        results[key] = results[key] + (after - before).nan_to_num(0, 0, 0)
            if step.name in self._narrow_steps:
                results[name] = jittered(results[name], self._narrow_steps[step.name], random)

        return jitter_step

    def _anchored_run(self, forced: Mapping[str, Tensor], also: Visitor | None) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        self._replay.run(
            edits=self._edits,
            forced=forced,
            steps=self._steps,
            known=self._known,
            also=also,
            observe=lambda name, value: found.update({name: value}) if name in self._anchors else None,
        )
        return found

    @cached_property
    def _clean(self) -> dict[str, Tensor]:
        return self._anchored_run({name: anchor.target for name, anchor in self._anchors.items()}, None)

    def _inherent_error(self, anchor: Anchor) -> float:
        """The size of the error that the `inherent_format` makes at this anchor."""
        if self.inherent_format and not self._inherent:
            targets, clean = {name: other.target for name, other in self._anchors.items()}, self._clean
            least = self.inherent_format.unit_roundoff / 2  # One draw for a few numbers can be far too small.
            for name, moved in self._anchored_run(targets, self._jittering()).items():
                size = self._anchors[name].residual(moved, clean[name])
                self._inherent[name] = max(size, least) if size else 0.0
        return self._inherent.get(anchor.value, 0.0)

    def _blurred(self, anchor: Anchor, random: np.random.Generator) -> Tensor:
        """Adds random noise to the tensor, of the size that saving it has caused."""
        target = anchor.target.double()
        if anchor.is_lossless:
            return target
        stored = target.abs() * anchor.storage.unit_roundoff / 2 + anchor.text_error * (target != 0)
        return target + stored * torch.from_numpy(random.standard_normal(tuple(target.shape))).to(target)

    def simulated(self, narrow: FloatFormat) -> dict[str, Simulated]:
        if narrow not in self._found:
            random, anchors = np.random.default_rng(0), self._anchors
            blurred = {name: self._blurred(anchor, random) for name, anchor in anchors.items()}
            self._found[narrow] = found = {}
            with nullcontext() if narrow is FP32 else coarse_convolutions():
                results = self._anchored_run(blurred, self._rounding(narrow))
            for name, result in results.items():
                anchor, clean = anchors[name], self._clean[name]
                error, residual = anchor.error(result, clean), anchor.error(clean)
                cosine = -(error * residual).sum() / (error.norm() * residual.norm())
                found[name] = Simulated(math.hypot(error.norm().item(), anchor.residual(blurred[name])), cosine.item())
        return self._found[narrow]

    def limit(self, anchor: Anchor, narrow: FloatFormat = FP32) -> float:
        """The largest residual that rounding to this format explains."""
        lossless = all(other.is_lossless for other in self._anchors.values())
        size = self.simulated(FP32)[anchor.value].size * _MARGIN * (_ACCUMULATION_FACTOR if lossless else 1)
        of_steps = self.simulated(narrow)[anchor.value].size if narrow is not FP32 else 0
        return max(FP32_NOISE, size, min(_MARGIN * max(of_steps, self._inherent_error(anchor)), _MOST_NOISE))

    def format_behind(self, residuals: Mapping[str, float]) -> FloatFormat | None:
        """Returns the format whose rounding has the size and the pattern of these residuals, which are keyed by value.

        The pattern fits if the error is spread over most of the tensors that would show it, or if it correlates with
        the simulation, as it does when both round the same weights.
        """
        products = [name for name in residuals if self._replay.producers[name].role in _PRODUCTS]
        if sum(size > FP32_NOISE for size in residuals.values()) < _FEWEST_NOISY * len(products):
            return None
        fitting = []
        for narrow in self._precisions.formats:
            simulated = self.simulated(narrow)
            shown = [name for name in residuals if simulated[name].size > FP32_NOISE * _MARGIN]
            ratios = {name: residuals[name] / simulated[name].size for name in shown}
            sized = [name for name, ratio in ratios.items() if 1 / _MARGIN <= ratio <= _MARGIN]
            if not sized or len(sized) < len(shown) / 2:
                continue
            cosine = float(np.median([simulated[name].cosine for name in sized]))
            stored = all(self._anchors[name].storage is narrow for name in sized)
            # TF32 and fp16 round alike, but TF32 leaves all but multiplications alone.
            strays = sum(residuals[name] > self.limit(self._anchors[name], narrow) for name in residuals)
            if len(sized) >= _ENOUGH_TENSORS or cosine >= _CORRELATED or stored:
                fitting.append((strays, not stored, -cosine, NARROW_FORMATS.index(narrow)))
        return NARROW_FORMATS[min(fitting)[-1]] if fitting else None
