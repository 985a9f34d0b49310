"""A resize differs from the other side's: in its interpolation, its coordinates or its rounding.

Why: Each convention puts the new samples a fraction of a pixel elsewhere.

Example: TensorFlow 1 resizes with asymmetric coordinates, PyTorch with half-pixel ones, and many
segmentation nets with align_corners=True.

Remedy: Use the convention that the finding names.
"""

from bndiag.rules.wrong_steps import report

__all__ = ["report"]

NAME = "resize-mismatch"
