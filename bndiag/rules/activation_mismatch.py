"""An activation function differs from the other side's, is missing or is one too many; or dropout is on.

Why: Frameworks give one name to several functions.

Example: LeakyReLU's slope is 0.01 in PyTorch, 0.1 in Darknet and 0.3 in Keras.

Remedy: Use the function that the finding names, with its number written out.
"""

from bndiag.rules.wrong_steps import report

__all__ = ["report"]

NAME = "activation-mismatch"
