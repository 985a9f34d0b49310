"""Making the steps outside the norms behave as the reference's do, where a comparison has confirmed how."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bndiag.cases.batches import Batch
from bndiag.errors import Unsupported
from bndiag.exact.edits import AffineEdit
from bndiag.explain.search.other_inputs import OF_THE_SAMPLES
from bndiag.formats.pytorch.editor import CheckpointEditor
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.nodes import Chain, Derived, Operand, Rewrite, link
from bndiag.numerics.formats import Array
from bndiag.records import Change
from bndiag.repair.diagnosed import Diagnosed
from bndiag.repair.draft import Draft, StepPatch
from bndiag.rules.evidence import Difference
from bndiag.runtimes.onnx.operators.registry import along
from bndiag.runtimes.program import is_float
from bndiag.support.wording import count, some

KINDS = (
    *("input-mismatch", "padding-mismatch", "activation-mismatch", "pooling-mismatch", "resize-mismatch"),
    *("weight-layout", "output-mismatch", "fold-mismatch", "weight-mismatch"),
)


def patches(diagnosed: Diagnosed, draft: Draft) -> Iterator[StepPatch]:
    batch, is_onnx = diagnosed.first_batch, diagnosed.model.framework == "onnx"
    for difference in sorted(filter(_is_of_steps, diagnosed.differences), key=lambda found: not found.rewrites):
        if batch and (is_onnx or _has_only_weights(difference)):
            apply = partial(_in_file if is_onnx else _in_checkpoint, difference, batch)
            yield StepPatch(difference.rule, difference.parts[0], apply)
        elif not is_onnx:
            yield StepPatch(difference.rule, difference.parts[0], partial(_in_source, difference))


def can_repair(difference: Difference) -> bool:
    return _is_of_steps(difference) or bool(difference.grafts)


def _is_of_steps(difference: Difference) -> bool:
    is_a_scaling = difference.rule == "fold-mismatch" and not difference.is_departure
    return is_a_scaling or (bool(difference.rewrites) and difference.cause not in OF_THE_SAMPLES)


def _has_only_weights(difference: Difference) -> bool:
    return bool(difference.rewrites) and all(rewrite.constants for rewrite in difference.rewrites)


def _in_checkpoint(difference: Difference, batch: Batch, draft: Draft) -> None:
    """A step may read a stored weight as it is, transposed or reshaped. One that it computes cannot be stored."""
    assert isinstance(draft.editor, CheckpointEditor)
    program, found = batch.program, {}
    for name, values in (
        constant for rewrite in difference.rewrites for constant in _constants(rewrite, batch).items()
    ):
        key, old = program.stored_as(name), to_array(program.constant(name))
        stored = draft.editor.weight(key) if key else None
        ways = (np.asarray, np.transpose) if stored is not None else ()
        way = next((way for way in ways if np.array_equal(way(old).ravel(), np.asarray(stored).ravel())), None)
        if key is None or stored is None or way is None:
            _in_source(difference, draft)
            return
        found[key] = way(values).reshape(stored.shape).astype(stored.dtype)
    for key, values in found.items():
        draft.editor.set_weight(key, values)
    draft.rewrites += difference.rewrites
    what = f"now has the reference's {some(found, 2)}"
    draft.changes.append(Change(layer=difference.parts[0], kind=difference.rule, channels=(), description=what))


def _constants(rewrite: Rewrite, batch: Batch) -> dict[str, Array]:
    return {
        name: to_array(constant.function(batch.program.constant(name))) if isinstance(constant, Derived) else constant
        for name, constant in rewrite.constants.items()
    }


def _in_source(difference: Difference, draft: Draft) -> None:
    draft.source_rewrites += difference.rewrites
    if difference.line:
        draft.source_changes.append(f"# {some(difference.parts, len(difference.parts))}: {difference.line}")
    else:
        draft.skip(f"the repair of {difference.rule} at {difference.parts[0]}", "fix does not change such weights")


def _in_file(difference: Difference, batch: Batch, draft: Draft) -> None:
    (part, *others), rewrites = difference.parts, difference.rewrites or list(_scalings(difference, batch))
    try:
        left = [
            rewrite for rewrite in rewrites if difference.rewrites or not _refolded(rewrite, difference, batch, draft)
        ]
        draft.editor.rewrite([_stored(rewrite, batch) for rewrite in left])
    except Unsupported as reason:
        draft.skip(f"the repair of {difference.rule} at {part}", str(reason))
        return
    draft.rewrites += rewrites
    what = f"corrected a difference of {difference.how}"
    if difference.rule == "output-mismatch":
        what = "the output now has the reference's last step"
    elif difference.rule == "weight-mismatch":
        what = "now has the reference's weights"
    elif difference.own:
        what = f"now does as the reference, which {difference.how}"
    what += f"; likewise {count(len(others), 'more step')}" if others else ""
    draft.changes.append(Change(layer=part, kind=difference.rule, channels=difference.channels, description=what))


def _refolded(scaling: Rewrite, difference: Difference, batch: Batch, draft: Draft) -> bool:
    """Whether the step's own constants could take it up."""
    edit, step = difference.edits[scaling.step], batch.program.graph.step(scaling.step)
    if not isinstance(edit, AffineEdit) or any(
        rewrite.step == step.name and rewrite.after for rewrite in draft.rewrites
    ):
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
    values, result = {**program.inputs, **batch.actual}, program.graph.step(rewrite.step).outputs[0]

    def floats(beside: str) -> np.dtype[Any]:
        if not is_float(values.get(beside)):
            raise Unsupported("the type of its result is not known")
        return to_array(values[beside].flatten()[:1]).dtype

    def operand(given: Operand, beside: str) -> Operand:
        if isinstance(given, Derived):
            given = to_array(given.function(program.constant(given.name)))
        return given.astype(floats(beside)) if isinstance(given, np.ndarray) and given.dtype.kind == "f" else given

    def chain(nodes: Chain, beside: str) -> Chain:
        dtype = floats(beside) if is_float(values.get(beside)) else None
        return tuple(
            replace(node, operands=tuple(operand(value, beside) for value in node.operands), floats=dtype)
            for node in nodes
        )

    return replace(
        rewrite,
        operands={place: operand(value, result) for place, value in rewrite.operands.items()},
        constants={name: operand(constant, result) for name, constant in _constants(rewrite, batch).items()},  # type: ignore[misc]
        instead=chain(rewrite.instead, result),
        before={value: chain(nodes, value) for value, nodes in rewrite.before.items()},
        after=chain(rewrite.after, result),
    )
