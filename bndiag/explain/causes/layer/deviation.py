"""A standard deviation, or its inverse, where the other side has a variance.

Each has two forms, since epsilon may have been added before the root was taken.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from bndiag.explain.causes.variant import Variant, dividing_by

_model_holds_deviation = partial(
    Variant, "std-as-variance", "uses the square of the model's variance, so the model holds a standard deviation there"
)
_other_takes_deviation = partial(Variant, "std-as-variance", "takes the standard deviation for the variance")
_model_holds_inverse = partial(
    Variant,
    "inverse-std-as-variance",
    "multiplies by the model's variance, so the model holds an inverse standard deviation there",
)
_other_takes_inverse = partial(
    Variant, "inverse-std-as-variance", "takes the inverse standard deviation for the variance"
)

VARIANTS = (
    _model_holds_deviation(lambda p, _: replace(p, variance=p.variance**2)),
    _model_holds_deviation(lambda p, _: dividing_by(p.variance, p)),
    _other_takes_deviation(lambda p, _: replace(p, variance=np.sqrt(p.variance))),
    _other_takes_deviation(lambda p, _: replace(p, variance=np.sqrt(p.variance + p.epsilon))),
    _model_holds_inverse(lambda p, _: dividing_by(1 / p.variance, p)),
    _model_holds_inverse(lambda p, _: replace(p, variance=p.variance**-2)),
    _other_takes_inverse(lambda p, _: replace(p, variance=(p.variance + p.epsilon) ** -0.5)),
    _other_takes_inverse(lambda p, _: replace(p, variance=p.variance**-0.5)),
)
