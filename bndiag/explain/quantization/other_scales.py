"""Where two quantised models round the same activation to different levels."""

from collections.abc import Iterator

from bndiag.explain.quantization.quantized_model import Subject
from bndiag.graph.model import Model
from bndiag.records import Finding
from bndiag.rules import quantization_error
from bndiag.runtimes.devices import CPU
from bndiag.support.wording import count

_SAME = 1.01
"""Calibration on another machine gives scales this close."""


def _ranges(model: Model) -> dict[str, float]:
    """The width of each static activation's range, by the step that computes it."""
    subject = Subject(model, ())
    static = (each for each in subject.tensors if not (each.is_constant or each.is_dynamic))
    ends = {subject.step(each): subject.grids(each, CPU)[0].covered for each in static}
    return {step: high - low for step, (low, high) in ends.items() if high > low}


def other_scales(model: Model, reference: Model) -> Iterator[Finding]:
    own, theirs = _ranges(model), _ranges(reference)
    ratios = {step: own[step] / theirs[step] for step in own if step in theirs}
    gaps = {step: max(each, 1 / each) for step, each in ratios.items() if max(each, 1 / each) > _SAME}
    if steps := sorted(gaps, key=lambda step: -gaps[step]):
        yield Finding(
            rule=quantization_error.NAME,
            severity="warning",
            layer=steps[0],
            message=f"the range of {count(len(steps), 'activation')} is not as in {reference.path}; "
            f"this one is {ratios[steps[0]]:.3g} times as wide",
            remedy="compare each with the float model, to see which calibration is better",
            cause="other-scales",
            steps=tuple(steps),
        )
