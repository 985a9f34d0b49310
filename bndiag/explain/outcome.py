"""From explanations to what the rules report: each one's effect on the drift, by running with it corrected."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from bndiag.errors import Unsupported
from bndiag.exact.edits import LayerEdit
from bndiag.exact.replay import Replay
from bndiag.explain.search.anchors import Anchor
from bndiag.explain.search.explanation import Explanation, all_edits, all_grafts, all_rewrites
from bndiag.formats.originals.original import Description
from bndiag.graph.steps import Step
from bndiag.judge.verdict import Verdict
from bndiag.measures.error_sums import dot, worst
from bndiag.numerics.formats import FP16
from bndiag.options.settings import INT8
from bndiag.records import Comparison, Skipped
from bndiag.rules.evidence import Difference
from bndiag.rules.ranking import size_for_sorting
from bndiag.runtimes.program import Value
from bndiag.sides.side import Role
from bndiag.support.wording import count

if TYPE_CHECKING:
    from bndiag.explain.correspondence import Correspondence

_NEGLIGIBLE = 0.01
"""A difference counts as the only one if the next has less than this fraction of its effect."""
_MOST_RUNS = 8
"""Measuring an effect takes a run of the whole model, so only this many differences are measured."""
INT8_STEP_ERROR = 0.1
"""The steps of a sound int8 MobileNetV2 each differ by up to 0.035."""
_LIKE_ROUNDING = ("unexplained-drift", "fold-mismatch", "rounding-noise", "weight-mismatch", "graph-mismatch")


@dataclass
class Outcome:
    """A `verdict`, and what explains it.

    `exact_drift` is that of the model's exact run against the other side, and `corrected_drift` what is left of it with
    every difference corrected. `residuals` goes by part. `reference_drift` is that of a reference model against its own
    exact run. `skipped` and `assumptions` begin with the verdict's.
    """

    verdict: Verdict
    comparison: Comparison
    differences: list[Difference] = field(default_factory=list)
    exact_drift: float | None = None
    corrected_drift: float | None = None
    reference_drift: float = 0.0
    residuals: dict[str, float] = field(default_factory=dict)
    skipped: list[Skipped] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    correspondence: "Correspondence | None" = None


def drift_at(ends: Sequence[Anchor], values: Mapping[str, Tensor]) -> float:
    return worst(*(anchor.drift(values[anchor.value]) for anchor in ends))


def weigh(
    replay: Replay, ends: Sequence[Anchor], explanations: Sequence[Explanation], side: Role
) -> tuple[list[Difference], float, float]:
    """Returns the differences, largest effect first, and the exact run's drift before and after all corrections.

    Each difference is measured by the drift that it leaves when the others are corrected. If there are many, only those
    with the largest first-order effect are run.
    """
    keep = [anchor.value for anchor in ends]

    def run(chosen: Sequence[Explanation]) -> dict[str, Tensor]:
        offsets = {name: offset for explanation in chosen for name, offset in explanation.offsets.items()}

        def shift(step: Step, values: Mapping[str, Value], results: dict[str, Value]) -> None:
            results.update({name: results[name] + offsets[name] for name in results if name in offsets})

        try:
            corrected = replay.changed(all_rewrites(chosen)).grafted(all_grafts(chosen))
            return corrected.run(keep, edits=all_edits(chosen), also=shift) if chosen else replay.plain(keep)
        except Unsupported:  # A step cannot take the shape that only some of the corrections give.
            return replay.plain(keep)

    correcting = [found for found in explanations if found.corrects]
    plain, corrected = run([]), run(correcting)
    errors = [anchor.error(plain[anchor.value]) for anchor in ends]
    total = sum(dot(error, error).item() for error in errors)
    ranked = list(explanations)
    if len(ranked) > _MOST_RUNS:  # A wrong step counts for more than first order can tell.
        of_steps = [cause for cause in ranked if cause.corrections or cause.grafts]
        others = [cause for cause in ranked if cause not in of_steps]
        ranked = [*of_steps, *_by_likely_effect(replay.changed(all_rewrites(of_steps)), ends, others)]
    differences = []
    for explanation in ranked[:_MOST_RUNS]:
        if explanation.corrects:
            without, with_it = run([other for other in correcting if other is not explanation]), corrected
        else:
            without, with_it = corrected, run([*correcting, explanation])
        effects = (end.error(without[end.value], with_it[end.value]) for end in ends)
        along = sum(dot(effect, error).item() for effect, error in zip(effects, errors, strict=True))
        effect = worst(*(end.drift(without[end.value], with_it[end.value]) for end in ends))
        share = along / total if explanation.corrects and total and math.isfinite(effect) else None
        differences.append(replace(describe(explanation, side, replay), effect=effect, share=share))
    differences.sort(key=lambda difference: -size_for_sorting(difference.effect))
    sizes = [size_for_sorting(difference.effect) for difference in differences]
    if len(sizes) > 1 and not sizes[1] < _NEGLIGIBLE * sizes[0]:
        differences = [replace(difference, alone=False) for difference in differences]
    differences += [describe(unmeasured, side, replay) for unmeasured in ranked[_MOST_RUNS:]]
    return differences, drift_at(ends, plain), drift_at(ends, corrected)


def _by_likely_effect(replay: Replay, ends: Sequence[Anchor], explanations: Sequence[Explanation]) -> list[Explanation]:
    """Sorts the explanations by the derivative of the drift along each correction. One backward pass gives all."""
    if not explanations:
        return []
    device = ends[0].target.device
    amounts = torch.zeros(len(explanations), dtype=torch.float64, device=device, requires_grad=True)

    def blend(step: Step, values: Mapping[str, Value], results: dict[str, Value]) -> None:
        site, name = replay.sites.get(step.name), step.outputs[0]
        for amount, explanation in zip(amounts, explanations, strict=True):
            edit, change = explanation.edits.get(site.layer if site else step.name), explanation.offsets.get(name)
            if edit is not None:
                is_of_layer = site and isinstance(edit, LayerEdit)
                x = replay.layer_input(site, values, results) if site and is_of_layer else results[name]
                change = edit.apply(x) - results[name]
            if change is not None:
                results[name] = results[name] + amount * change.detach()

    with torch.enable_grad():
        found = replay.run([anchor.value for anchor in ends], also=blend, gradients=True)
        squared = torch.stack([anchor.error(found[anchor.value]).square().sum() for anchor in ends]).sum()
    slopes = [0.0] * len(explanations)
    with suppress(RuntimeError, NotImplementedError):  # A step may have no derivative.
        slopes = torch.autograd.grad(squared, amounts)[0].nan_to_num(0).abs().tolist()
    order = sorted(zip(slopes, explanations, strict=True), key=lambda pair: (-pair[0], -(pair[1].residual or 0)))
    return [explanation for _, explanation in order]


def describe(explanation: Explanation, side: Role, replay: Replay | None) -> Difference:
    """A plain `Difference` holds no corrections or offsets, so the tensors that those refer to can be freed."""
    layers = {site.layer for site in replay.sites.values()} if replay else set()
    everywhere = len(layers) > 1 and not explanation.corrections and layers <= set(explanation.parts)
    difference = Difference(**{shared.name: getattr(explanation, shared.name) for shared in fields(Difference)})
    return replace(difference, side=side, everywhere=everywhere)


def without_their_rounding(outcome: Outcome, description: Description) -> Outcome:
    """Drops the differences that an original's own rounding explains. The drift and the verdict stay the same."""
    if description.precision == INT8:
        return without_quantization(outcome, outcome.comparison.path)
    if description.weights == "fp16":  # A rounded constant looks like a wrong gain.
        kept = [found for found in outcome.differences if not _is_small(found, "fold-mismatch", FP16.unit_roundoff)]
        return replace(outcome, differences=kept)
    return outcome


def without_quantization(outcome: Outcome, path: str) -> Outcome:
    """Joins all differences that the rounding in the quantised file `path` can explain into one."""
    small, kept = list[Difference](), list[Difference]()
    for difference in outcome.differences:
        is_rounding = any(_is_small(difference, rule, INT8_STEP_ERROR) for rule in _LIKE_ROUNDING)
        (small if is_rounding else kept).append(difference)
    if not small:
        return outcome
    largest = max(_size(difference) or 0 for difference in small)
    how = (
        f"{path} is quantised, and its rounding hides any small fault in "
        f"{count(len(small), 'step')} with a relative error of up to {largest:.1e}; "
        "set what is acceptable with --tolerance"
    )
    rounding = Difference(rule="unexplained-drift", cause="unexplained", side=small[0].side, how=how)
    return replace(outcome, differences=[*kept, rounding])


def _is_small(difference: Difference, rule: str, limit: float) -> bool:
    size = _size(difference)
    return difference.rule == rule and size is not None and size < limit


def _size(difference: Difference) -> float | None:
    """A plain difference between two nodes' constants has only its effect."""
    return difference.effect if difference.residual is None and difference.own else difference.residual
