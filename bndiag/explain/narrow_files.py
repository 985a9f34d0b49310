"""Telling the rounding in a quantised or fp16 file from faults, since the search cannot simulate all of it."""

from dataclasses import replace

from bndiag.explain.outcome import Outcome
from bndiag.formats.originals.original import Description
from bndiag.numerics.formats import FP16
from bndiag.options.settings import INT8
from bndiag.rules.evidence import Difference
from bndiag.support.wording import count

_INT8_STEP_ERROR = 0.1
"""The steps of a sound int8 MobileNetV2 each differ by up to 0.035."""
_LIKE_ROUNDING = ("unexplained-drift", "fold-mismatch", "rounding-noise")


def without_their_rounding(outcome: Outcome, description: Description) -> Outcome:
    """Only the explanation changes. The drift, and with it the verdict, stays."""
    if description.precision == INT8:
        return without_quantization(outcome, outcome.comparison.path)
    if description.weights == "fp16":  # a rounded constant looks like a wrong gain
        kept = [each for each in outcome.differences if not _is_small(each, "fold-mismatch", FP16.unit_roundoff)]
        return replace(outcome, differences=kept)
    return outcome


def without_quantization(outcome: Outcome, path: str) -> Outcome:
    """With one difference for all that the rounding in the quantised file `path` can explain."""
    small, kept = list[Difference](), list[Difference]()
    for each in outcome.differences:
        is_rounding = any(_is_small(each, rule, _INT8_STEP_ERROR) for rule in _LIKE_ROUNDING)
        (small if is_rounding else kept).append(each)
    if not small:
        return outcome
    how = (
        f"{path} is quantised, and its rounding hides any small fault in "
        f"{count(len(small), 'step')} with a relative error of up to {max(_size(each) or 0 for each in small):.1e}; "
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
