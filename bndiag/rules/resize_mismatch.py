"""A resize differs from the other side's: in its interpolation, its coordinates or its rounding.

Why: Each convention puts the new samples a fraction of a pixel elsewhere. It is an error once a run
with the other one confirms it. The finding's `cause` is mode, coordinates or rounding.

Example: TensorFlow 1 resizes with asymmetric coordinates, PyTorch with half-pixel ones, and many
segmentation nets with align_corners=True.

Remedy: Use the convention that the finding names.
"""

from bndiag.rules.wrong_steps import report

__all__ = ["report"]

NAME = "resize-mismatch"
