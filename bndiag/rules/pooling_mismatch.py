"""A pool differs from the other side's: in its kind, or in how it treats the borders.

Why: The frameworks' defaults differ.

Example: PyTorch's AvgPool2d counts the padding in the mean, and TensorFlow leaves it out. Caffe keeps
a last, partial window.

Remedy: Set count_include_pad or ceil_mode as the finding says, or use the other kind of pool.
"""

from bndiag.rules.wrong_steps import report

__all__ = ["report"]

NAME = "pooling-mismatch"
