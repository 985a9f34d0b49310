"""A convolution or a pool is padded otherwise than on the other side.

Why: The outputs shift by a pixel, or are wrong along the borders, and no layer complains.

Example: With stride 2 on an even size, TensorFlow's `same` pads a 3x3 kernel by (0, 1), and
PyTorch's padding=1 by (1, 1).

Remedy: Pad as the finding says. PyTorch needs F.pad for unequal ends.
"""

from bndiag.rules.wrong_steps import report

__all__ = ["report"]

NAME = "padding-mismatch"
