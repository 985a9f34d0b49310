"""Another epsilon."""

from dataclasses import replace

from bndiag.explain.causes.variant import Variant

EPSILONS = (1e-12, 1e-10, 1e-8, 1e-7, 1e-6, 1e-5, 2e-5, 5e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 1.0)

EPSILON = Variant(
    "epsilon",
    "uses epsilon {}",
    lambda parameters, value: replace(parameters, epsilon=value),
    starts=EPSILONS,
    usual=(1e-5, 1e-3, 0.0),  # PyTorch's, Keras's, and none
    rule="epsilon-mismatch",
    in_training=True,
)
_ZERO = replace(EPSILON, starts=())
"""Numbers are fitted by their logarithms, which never reach 0."""

VARIANTS = (_ZERO, EPSILON)
