"""The ways in which another implementation's norm is known to differ."""

from bndiag.exact.edits import LayerEdit
from bndiag.explain.causes.layer import (
    deviation,
    epsilon,
    formula,
    fp16_limits,
    ignored,
    mode,
    own_statistics,
    scaled,
    swapped,
)
from bndiag.explain.causes.variant import Variant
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
    *own_statistics.VARIANTS,
]
"""Of two that fit equally well, the earlier is reported."""


def variants_for(layer: Layer, original: LayerEdit, rank: int = 0) -> list[Variant]:
    """Returns the variants that can change this layer. With the `rank` of its input, other groupings are included."""
    regroupings = own_statistics.regroupings(original.norm, layer.channel_count, rank) if rank else ()
    return [variant for variant in (*VARIANTS, *regroupings) if variant.applies_to(layer, original)]
