"""The ways in which another implementation's steps are known to differ, apart from its norms."""

from collections.abc import Callable, Iterable, Iterator

from bndiag.explain.causes.correction import Correction, Place
from bndiag.explain.causes.step import activation, inputs, last_step, padding, pooling, resize, weight_layout

STEP_CAUSES: list[Callable[[Place], Iterable[Correction]]] = [
    last_step.corrections,
    inputs.corrections,
    pooling.corrections,
    padding.corrections,
    resize.corrections,
    activation.corrections,
    weight_layout.corrections,
    activation.missing,
]
"""Of two that fit equally well, the earlier is reported."""


def corrections_at(places: Iterable[Place]) -> Iterator[Correction]:
    places = list(places)
    return (correction for cause in STEP_CAUSES for place in places for correction in cause(place))
