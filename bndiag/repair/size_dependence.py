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
from bndiag.runtimes.grafted import Graft
from bndiag.runtimes.program import Program

_SAME_GAIN = 0.01
_HAS_A_WINDOW = re.compile("^(?!global|_?adaptive).*(pool|resize|upsample|pad)", re.IGNORECASE)
_SCALING_OPS = ("Mul", "Div")
_KEEPS_ITS_SCALE = re.compile("mean|average|avg|max|min|shape|size|gather|select|slice", re.IGNORECASE)


def may_depend_on_size(difference: Difference, program: Program, open_axes: Mapping[str, int]) -> bool:
    """`open_axes` counts, for each value, the axes that change with the input's size."""
    gains = [edit.gain for edit in difference.edits.values() if isinstance(edit, AffineEdit)]
    before = program.graph.upstream(filter(None, map(program.value_named, difference.parts)))
    if any(_may_bring_a_size(graft, program, open_axes) for graft in difference.grafts):
        return True
    is_fitted = gains or difference.cause in ("bias-dropped", "values")
    if is_fitted and any(_sums_an_open_axis(step, open_axes) for step in before):
        return True
    if any(map(_is_uniform, gains)):
        return any(_scales_by_a_scalar(step, program) for step in before)
    steps = (program.graph.step(rewrite.step) for rewrite in difference.rewrites if rewrite.source or rewrite.op)
    if any(_scales_by_a_scalar(step, program) for step in steps):
        return True
    return any(_sets_sizes(rewrite, program) for rewrite in difference.rewrites)


def _may_bring_a_size(graft: Graft, program: Program, open_axes: Mapping[str, int]) -> bool:
    """A reference of one size may hold that size in a factor or a window, where the model's sizes are open."""
    before = program.graph.upstream([graft.value])
    if not any(open_axes.get(name, 0) for name in (*program.inputs, *(x for step in before for x in step.outputs))):
        return False
    return any(_scales_by_a_scalar(step, graft.donor) or _HAS_A_WINDOW.search(step.op) for step in graft.steps)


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


def _sets_sizes(rewrite: Rewrite, program: Program) -> bool:
    """Other padding where the model has the uneven one of `same`."""
    node = program.node(program.graph.step(rewrite.step)) if rewrite.reshapes else None
    pads = list(node.attributes.get("pads", ())) if node and rewrite.attributes.get("pads") else []
    return pads[: len(pads) // 2] != pads[len(pads) // 2 :]
