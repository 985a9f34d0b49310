"""Corrections that may hold only at the input size at which they were found.

Tracing turns a size into a constant. Against a reference at another size, that looks like a wrong constant, and storing
the other one would break the file at the size where it was right.
"""

import re
from collections.abc import Mapping

import torch

from bndiag.exact.edits import AffineEdit
from bndiag.graph.nodes import Rewrite
from bndiag.graph.steps import Step
from bndiag.rules.evidence import Difference
from bndiag.runtimes.program import Program

_SAME_GAIN = 0.01
_SCALING_OPS = ("Mul", "Div")
_KEEPS_ITS_SCALE = re.compile("mean|average|avg|max|min|shape|size|gather|select|slice", re.IGNORECASE)


def may_depend_on_size(difference: Difference, program: Program, open_axes: Mapping[str, int]) -> bool:
    """`open_axes` counts, for each value, the axes that change with the input's size."""
    gains = [edit.gain for edit in difference.edits.values() if isinstance(edit, AffineEdit)]
    before = program.graph.upstream(filter(None, map(program.value_named, difference.parts)))
    is_fitted = gains or difference.cause == "bias-dropped"
    if is_fitted and any(_sums_an_open_axis(step, open_axes) for step in before):
        return True
    if any(map(_is_uniform, gains)):
        return any(_scales_by_a_scalar(step, program) for step in before)
    steps = (program.steps[program.graph.order[each.step]] for each in difference.rewrites if each.source or each.op)
    if difference.cause == "constant" or any(_scales_by_a_scalar(step, program) for step in steps):
        return True
    return any(_sets_sizes(rewrite, difference, program) for rewrite in difference.rewrites)


def _is_uniform(gain: torch.Tensor) -> bool:
    """A channel that is 0 on these inputs shows no gain, and has 1."""
    shown = gain[gain != 1]
    return bool(
        len(shown) and (shown.median() > 0) and torch.isclose(shown, shown.median(), _SAME_GAIN).float().mean() > 1 / 2
    )


def _sums_an_open_axis(step: Step, open_axes: Mapping[str, int]) -> bool:
    """The result then grows with the size, and any later constant or weight may hold what makes up for that."""
    if step.given or step.role == "view" or _KEEPS_ITS_SCALE.search(step.op):
        return False
    before, after = (
        max((open_axes.get(name, 0) for name in names), default=0) for names in (step.inputs, step.outputs)
    )
    return after < before


def _scales_by_a_scalar(step: Step, program: Program) -> bool:
    node, variables = program.node(step), program.graph.producers.keys() | program.inputs.keys()
    operands = node.operands if node and node.op in _SCALING_OPS and not step.given else ()
    return any(
        not isinstance(operand, str) or (operand not in variables and program.constant(operand).numel() == 1)
        for operand in operands
    )


def _sets_sizes(rewrite: Rewrite, difference: Difference, program: Program) -> bool:
    """A window taken from the reference's step, or other padding where the model has the uneven one of `same`."""
    if difference.cause == "attribute":
        return any(isinstance(value, list | tuple) for value in rewrite.attributes.values())
    node = program.node(program.steps[program.graph.order[rewrite.step]]) if rewrite.reshapes else None
    pads = list(node.attributes.get("pads", ())) if node and rewrite.attributes.get("pads") else []
    return pads[: len(pads) // 2] != pads[len(pads) // 2 :]
