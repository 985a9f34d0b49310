"""Making the steps outside the norms behave as the reference's do, where a comparison has confirmed how."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bndiag.cases.batches import Batch
from bndiag.errors import Unsupported
from bndiag.exact.edits import AffineEdit
from bndiag.explain.search.other_inputs import OTHER_INPUT
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.nodes import Chain, Derived, Operand, Rewrite, link
from bndiag.records import Change
from bndiag.repair.diagnosed import Diagnosed
from bndiag.repair.draft import Draft, StepPatch
from bndiag.rules.evidence import Difference
from bndiag.runtimes.onnx.operators.registry import along
from bndiag.runtimes.program import is_float
from bndiag.support.wording import count, some

KINDS = (
    *("input-mismatch", "padding-mismatch", "activation-mismatch", "pooling-mismatch", "resize-mismatch"),
    *("weight-layout", "output-mismatch", "fold-mismatch", "unexplained-drift"),
)


def patches(diagnosed: Diagnosed, draft: Draft) -> Iterator[StepPatch]:
    for difference in sorted(filter(can_repair, diagnosed.differences), key=lambda each: not each.rewrites):
        if diagnosed.model.framework != "onnx":
            yield StepPatch(difference.rule, difference.parts[0], partial(_in_source, difference))
        elif batch := diagnosed.first_batch:
            yield StepPatch(difference.rule, difference.parts[0], partial(_in_file, difference, batch))


def can_repair(difference: Difference) -> bool:
    is_of_a_step = difference.rule == "fold-mismatch" and not difference.is_departure
    return is_of_a_step or (bool(difference.rewrites) and difference.cause != OTHER_INPUT)


def _in_source(difference: Difference, draft: Draft) -> None:
    draft.source_rewrites += difference.rewrites
    if difference.line:
        draft.source_changes.append(f"# {some(difference.parts, len(difference.parts))}: {difference.line}")
    else:
        draft.skip(f"the repair of {difference.rule} at {difference.parts[0]}", "fix does not change such weights")


def _in_file(difference: Difference, batch: Batch, draft: Draft) -> None:
    (part, *others), rewrites = difference.parts, difference.rewrites or list(_scalings(difference, batch))
    try:
        left = [each for each in rewrites if difference.rewrites or not _refolded(each, difference, batch, draft)]
        draft.editor.rewrite([_stored(rewrite, batch) for rewrite in left])
    except Unsupported as reason:
        draft.skip(f"the repair of {difference.rule} at {part}", str(reason))
        return
    draft.rewrites += rewrites
    what = f"corrected a difference of {difference.how}"
    if difference.rule == "output-mismatch":
        what = "the output now has the reference's last step"
    elif difference.rule == "unexplained-drift":
        what = f"now has the reference's {difference.cause}"
    elif difference.own:
        what = f"now does as the reference, which {difference.how}"
    what += f"; likewise {count(len(others), 'more step')}" if others else ""
    draft.changes.append(Change(layer=part, kind=difference.rule, channels=difference.channels, description=what))


def _refolded(scaling: Rewrite, difference: Difference, batch: Batch, draft: Draft) -> bool:
    """Whether the step's own constants could take it up."""
    edit, step = difference.edits[scaling.step], batch.program.steps[batch.program.graph.order[scaling.step]]
    if not isinstance(edit, AffineEdit) or any(each.step == step.name and each.after for each in draft.rewrites):
        return False
    rank = batch.actual[step.outputs[0]].ndim
    return draft.editor.refold(step.name, to_array(edit.gain), to_array(edit.shift), rank - 1 - edit.axis % rank)


def _scalings(difference: Difference, batch: Batch) -> Iterator[Rewrite]:
    for step in batch.program.steps:
        if isinstance(edit := difference.edits.get(step.name), AffineEdit):
            rank = batch.actual[step.outputs[0]].ndim
            gain, shift = (to_array(along(tensor, edit.axis, rank)) for tensor in (edit.gain, edit.shift))
            yield Rewrite(step.name, after=(link("Mul", gain), link("Add", shift)))


def _stored(rewrite: Rewrite, batch: Batch) -> Rewrite:
    """With its constants as arrays, in the type of the value that they meet."""
    program = batch.program
    values, result = {**program.inputs, **batch.actual}, program.steps[program.graph.order[rewrite.step]].outputs[0]

    def floats(beside: str) -> np.dtype[Any]:
        if not is_float(values.get(beside)):
            raise Unsupported("the type of its result is not known")
        return to_array(values[beside].flatten()[:1]).dtype

    def operand(each: Operand, beside: str) -> Operand:
        if isinstance(each, Derived):
            each = to_array(each.function(program.constant(each.name)))
        return each.astype(floats(beside)) if isinstance(each, np.ndarray) and each.dtype.kind == "f" else each

    def chain(nodes: Chain, beside: str) -> Chain:
        dtype = floats(beside) if is_float(values.get(beside)) else None
        return tuple(
            replace(node, operands=tuple(operand(each, beside) for each in node.operands), floats=dtype)
            for node in nodes
        )

    return replace(
        rewrite,
        operands={place: operand(each, result) for place, each in rewrite.operands.items()},
        instead=chain(rewrite.instead, result),
        before={value: chain(nodes, value) for value, nodes in rewrite.before.items()},
        after=chain(rewrite.after, result),
    )
