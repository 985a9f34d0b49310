"""Searching for what explains the residual of one segment."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from bndiag.comparison.matching.sketches import channel_axis
from bndiag.comparison.search.edits import AffineEdit, LayerEdit
from bndiag.comparison.search.fitting import Cause, Explanation, Fitter, explain, fit_affine, gauss_newton
from bndiag.comparison.search.known_causes import CauseSearch
from bndiag.comparison.search.segment import Segment
from bndiag.comparison.variants import clamped_channels
from bndiag.numerics.formats import FP32

_MOST_FREE_CHANNELS = 8
_CANCELLATION_ULPS = 8
_AFFINE_OPS = ("Add", "Sub", "Mul", "Div", "add", "sub", "mul", "div", "add_", "mul_")


class Search:
    """An explanation counts if it leaves at most `noise`, and at most a quarter of the residual."""

    def __init__(self, segment: Segment, noise: float) -> None:
        self._segment, self._goal = segment, min(noise, segment.residual / 4)
        self._originals = {layer: segment.replay.as_it_is(layer, segment.values) for layer in segment.layers}
        self._fitter = Fitter(segment.error, self._originals)

    def run(self, earlier: Sequence[Cause], thorough: bool) -> list[Explanation]:
        """`earlier` are the causes found so far, which are likely here too. Empty if nothing fits."""
        for attempt in (self._cancellation, lambda: self._known_causes(earlier, thorough), self._clamps, self._affine):
            if found := attempt():
                return [replace(each, residual=self._segment.residual) for each in found]
        return []

    def _known_causes(self, earlier: Sequence[Cause], thorough: bool) -> list[Explanation]:
        fit = CauseSearch(self._segment, self._fitter, self._goal).run(earlier, thorough)
        if fit is None:
            return []
        return [replace(explain(cause, self._originals), leftover=fit.leftover) for cause in fit.causes]

    def _free_numbers(
        self, channels: dict[str, np.ndarray], edit: Callable[[LayerEdit, np.ndarray, np.ndarray], LayerEdit]
    ) -> tuple[dict[str, LayerEdit], dict[str, np.ndarray], float]:
        """Fits one number, from 0, for each of these channels. Gives the edits, the numbers and what is left."""
        ends = np.cumsum([each.size for each in channels.values()])

        def split(numbers: np.ndarray) -> dict[str, np.ndarray]:
            return dict(zip(channels, np.split(numbers, ends[:-1]), strict=True))

        def edits(numbers: np.ndarray) -> dict[str, LayerEdit]:
            return {layer: edit(self._originals[layer], channels[layer], own) for layer, own in split(numbers).items()}

        if not channels or ends[-1] > min(_MOST_FREE_CHANNELS, self._segment.anchor.target.numel() // 2):
            return {}, {}, np.inf
        numbers, leftover = gauss_newton(lambda numbers: self._fitter.error(edits(numbers)), np.zeros(ends[-1]))
        return edits(numbers), split(numbers), leftover

    def _cancellation(self) -> list[Explanation]:
        """The other side's kernel is off in cancelling channels, by a few roundings of mean * gain."""
        channels = {layer: each.parameters.cancelling for layer, each in self._originals.items() if not each.training}
        channels = {layer: each for layer, each in channels.items() if each.size}

        def ulp(original: LayerEdit) -> np.ndarray:
            return FP32.ulp(original.parameters.mean * original.parameters.gain)

        def shifted(original: LayerEdit, where: np.ndarray, ulps: np.ndarray) -> LayerEdit:
            bias = original.parameters.bias.copy()
            bias[where] += ulps * ulp(original)[where]
            return replace(original, parameters=replace(original.parameters, bias=bias))

        edits, numbers, leftover = self._free_numbers(channels, shifted)
        if leftover <= self._goal and all(np.abs(each).max() <= _CANCELLATION_ULPS for each in numbers.values()):
            channels = {layer: each for layer, each in channels.items() if np.abs(numbers[layer]).max() > 0.01}
        else:  # a channel that is not constant rounds differently in each element
            own = self._segment.replay.part(self._segment.anchor.value)
            if own not in channels:
                return []
            error = self._segment.error({}).movedim(1, 0).flatten(1).cpu().numpy()
            bound = _CANCELLATION_ULPS * ulp(self._originals[own]) / self._segment.anchor.size
            if len(error) != len(bound) or (np.abs(error).max(1) > bound)[channels[own]].any():
                return []
            leftover, channels, edits = (
                float(np.linalg.norm(np.delete(error, channels[own], 0))),
                {own: channels[own]},
                self._originals,
            )
            if leftover > self._goal:
                return []
        how = "loses digits to cancellation"
        return [
            Explanation(
                "cancellation", "kernel", how, {layer: edits[layer]}, channels=tuple(each.tolist()), leftover=leftover
            )
            for layer, each in channels.items()
        ]

    def _clamps(self) -> list[Explanation]:
        """The model's variance sits at a converter's limit, and the other side's is larger."""
        channels = {layer: clamped_channels(each.parameters) for layer, each in self._originals.items()}
        channels = {layer: each for layer, each in channels.items() if each.size}

        def grown(original: LayerEdit, where: np.ndarray, logs: np.ndarray) -> LayerEdit:
            variance = original.parameters.variance.copy()
            variance[where] *= np.exp(logs)
            return replace(original, parameters=replace(original.parameters, variance=variance))

        edits, _, leftover = self._free_numbers(channels, grown)
        return [
            Explanation(
                "parameter-mismatch",
                "clamped",
                f"has variances up to {edit.parameters.variance.max():.3g} where an fp16 converter clamped the model's",
                {layer: edit},
                channels=tuple(channels[layer].tolist()),
                leftover=leftover,
            )
            for layer, edit in edits.items()
            if leftover <= self._goal
        ]

    def _affine_parts(self) -> Iterator[str]:
        """The last layer, convolution, matrix product or Mul + Add on each path to the anchor."""
        segment, replay = self._segment, self._segment.replay
        inside, pending, seen = {step.name for step in segment.steps}, [segment.anchor.value], set()
        while pending:
            value = pending.pop(0)
            step = replay.producers.get(value)
            if step is None or step.name not in inside or step.given or value in seen or value in segment.known:
                continue
            seen.add(value)
            variables = [name for name in step.inputs if name in segment.values]
            scales = step.op in _AFFINE_OPS and len(variables) == 1
            if step.name in replay.part_of or step.role in ("convolution", "matrix product") or scales:
                yield replay.part(value)
            if step.name not in replay.part_of and step.role not in ("convolution", "matrix product"):
                pending += variables

    def _affine(self) -> list[Explanation]:
        segment, target = self._segment, self._segment.anchor.target
        if target.min() == target.max():  # a gain of 0 would fit, and say nothing
            return []
        for part in [each for each in self._affine_parts() if each not in segment.accepted][:3]:
            step = segment.last_step(part)
            y, is_layer = segment.values.get(step.outputs[0]), part in self._originals
            if y is None or y.ndim < 2 or target.ndim < 2 or not y.isfinite().all():
                continue
            fixed = is_layer or step.role == "convolution"
            axis = 1 if fixed else -1 if step.role == "matrix product" else channel_axis(tuple(y.shape))
            if axis >= target.ndim or y.shape[axis] != target.shape[axis]:
                continue
            edit, leftover = fit_affine(lambda edit, part=part: segment.error({part: edit}), y, target, axis)  # type: ignore[misc]
            if leftover <= self._goal:
                return [replace(self._describe(part, edit, leftover), leftover=leftover)]
        return []

    def _describe(self, part: str, edit: AffineEdit, leftover: float) -> Explanation:
        """Names the channels that differ, and whether by a gain, a shift or both."""
        segment, one = self._segment, torch.ones_like(edit.gain)

        def squares(edit: AffineEdit) -> torch.Tensor:
            return segment.error({part: edit}).movedim(edit.axis, 0).flatten(1).square().sum(1)

        before, after = squares(AffineEdit(one, 0 * one, edit.axis)), squares(edit)
        differs = before > 16 * torch.maximum(after, after.mean())
        edit = AffineEdit(torch.where(differs, edit.gain, 1), torch.where(differs, edit.shift, 0), edit.axis)
        enough = max(2 * leftover, 2 * squares(edit).sum().sqrt().item())
        original = self._originals.get(part)
        bias = 0 * one if original is None else torch.from_numpy(original.parameters.bias).to(one)
        gain, shift = (edit.gain - 1).abs().max().item(), edit.shift.abs().max().item()
        if squares(replace(edit, gain=one)).sum().sqrt() <= enough:
            cause, how = "shift", f"a shift of up to {shift:.2g}"
        elif squares(replace(edit, shift=bias * (1 - edit.gain))).sum().sqrt() <= enough:
            cause, how = "gain", f"a gain that is off by up to {gain:.2%}"
        else:
            cause, how = "gain-and-shift", f"a gain off by up to {gain:.2%} and a shift of up to {shift:.2g}"
        own_input = any(site.layer == part and site.input in segment.known for site in segment.sites)
        if original is not None and not own_input:
            how += "; the bias or scale of the step before it would show in the same way"
        rule = "fold-mismatch" if original is None else "parameter-mismatch"
        return Explanation(rule, cause, how, {part: edit}, channels=tuple(differs.nonzero().flatten().tolist()))
