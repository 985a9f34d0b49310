"""A step's weights, or the data that meet them, are in another order than on the other side.

Why: The shapes fit, so the copy raises no error.

Example: A Keras kernel is converted with `.T`, which also swaps its height and width. Or a dense layer
trained after a channel-last Flatten is fed by a channel-first one.

Remedy: Reorder the weight, or the data before it, as the finding says.
"""

from bndiag.rules.wrong_steps import report

__all__ = ["report"]

NAME = "weight-layout"
