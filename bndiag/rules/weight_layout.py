"""A step's weights, or the data that meet them, are in another order than on the other side.

Why: The shapes fit, so the copy raises no error. It is an error once a run with the other order confirms
it. The finding's `cause` is kernel-transposed, kernel-flipped, channels-swapped, depthwise-order,
reshaped, transposed, flatten-order, concat-order, pixel-shuffle, gate-order, bias-dropped or bias-added. Against a
model it is reordered for any other order.

Example: A Keras kernel is converted with `.T`, which also swaps its height and width. Or a dense layer
trained after a channel-last Flatten is fed by a channel-first one.

Remedy: Reorder the weight, or the data before it, as the finding says.
"""

from bndiag.rules.wrong_steps import report

__all__ = ["report"]

NAME = "weight-layout"
