"""The ways in which another implementation's batch norm is known to differ."""

from bndiag.comparison.causes.layer import deviation, epsilon, formula, fp16_limits, ignored, mode, scaled, swapped
from bndiag.comparison.causes.variant import Variant
from bndiag.comparison.search.edits import LayerEdit
from bndiag.graph.model import Layer

VARIANTS: list[Variant] = [
    *epsilon.VARIANTS,
    *mode.VARIANTS,
    *swapped.VARIANTS,
    *ignored.VARIANTS,
    *deviation.VARIANTS,
    *fp16_limits.VARIANTS,
    *formula.VARIANTS,
    *scaled.VARIANTS,
]
"""Of two that fit equally well, the earlier is reported."""


def variants_for(layer: Layer, original: LayerEdit) -> list[Variant]:
    return [each for each in VARIANTS if each.applies_to(layer, original)]
