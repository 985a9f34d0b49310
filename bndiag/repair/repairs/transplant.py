"""Giving an ONNX file the reference's own steps, where the two differ in no known way."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from bndiag.errors import Unsupported
from bndiag.records import Change
from bndiag.repair.diagnosed import Diagnosed
from bndiag.repair.draft import Draft, StepPatch
from bndiag.rules.evidence import Difference
from bndiag.support.wording import count, some

if TYPE_CHECKING:
    from bndiag.graph.model import Model
    from bndiag.runtimes.grafted import Graft

KINDS = ("graph-mismatch", "frozen-value")
_MOST_LINES = 12


def patches(diagnosed: Diagnosed, draft: Draft) -> Iterator[StepPatch]:
    for difference in (difference for difference in diagnosed.differences if difference.grafts):
        apply = partial(_in_file, diagnosed) if diagnosed.model.framework == "onnx" else _in_source
        yield StepPatch(difference.rule, difference.parts[0], partial(apply, difference))


def _in_source(difference: Difference, draft: Draft) -> None:
    """A checkpoint holds no steps, so the reference's are listed for the user to write."""
    place, own = difference.module_path or difference.parts[0], some(step.computes for step in difference.model_steps)
    if not (own or difference.other_steps):
        how = f"read {difference.how} in place of {difference.own}" if difference.own else difference.how
        draft.source_changes.append(f"# {place}: {how}")
        return
    what = "remove {}" if not difference.other_steps else "in place of {}, compute:" if own else "add:"
    draft.source_changes.append(f"# {place}: {what.format(own)}")
    for step in difference.other_steps[:_MOST_LINES]:
        where = ", ".join(filter(None, (step.module_path, step.source)))
        draft.source_changes.append(f"#     {step.computes}" + (f"  ({where})" if where else ""))
    if (more := len(difference.other_steps) - _MOST_LINES) > 0:
        draft.source_changes.append(f"#     and {count(more, 'more step')}")


def _in_file(diagnosed: Diagnosed, difference: Difference, draft: Draft) -> None:
    from bndiag.formats.onnx.editor import OnnxEditor  # these import onnx
    from bndiag.repair.splices import splices

    assert isinstance(draft.editor, OnnxEditor)
    assert diagnosed.first_batch is not None
    reasons: list[str] = []
    for grafts, donor in _sources(diagnosed, difference, reasons):
        try:
            made = splices(
                [graft for graft in grafts if graft not in draft.grafts],
                donor,
                diagnosed.model,
                diagnosed.first_batch,
                draft.grafts,
            )
            draft.editor.splice(list(made.values()))
        except Unsupported as reason:
            reasons.append(str(reason))
            continue
        draft.grafts |= made
        steps = sum(not step.given for graft in grafts for step in graft.steps)
        what = "now takes the reference's steps" if steps else "is now wired as the reference is"
        what += f" of {difference.module_path}" if difference.module_path and steps else ""
        draft.changes.append(Change(layer=difference.parts[0], kind=difference.rule, channels=(), description=what))
        return
    draft.skip(f"the repair of {difference.rule} at {difference.parts[0]}", "; ".join(reasons))


def _sources(
    diagnosed: Diagnosed, difference: Difference, reasons: list[str]
) -> Iterator[tuple[Sequence["Graft"], "Model | None"]]:
    """Grafts that would cure it, each with the ONNX model that they are of. Where there is none, it adds a reason.

    An exporter that has mistranslated a step does so again, and then bndiag writes that step itself.
    """
    assert diagnosed.before.correspondence is not None
    reference = diagnosed.before.correspondence.reference.model
    if reference and reference.framework == "onnx":
        yield difference.grafts, reference
        return
    if any(graft.steps for graft in difference.grafts):
        if isinstance(donor := diagnosed.donor, str):
            reasons.append(donor)
        elif (grafts := donor.grafts_at((*difference.parts, *difference.suspects))) or (
            grafts := donor.grafts_beside(diagnosed.differences)
        ):
            yield grafts, donor.model
        elif difference.rule == "frozen-value":
            reasons.append("torch's export of the reference holds it fixed too; change the source as the finding says")
        elif not donor.differences:
            reasons.append("torch exports the reference with this very fault")
    if difference.rule != "frozen-value":  # A recorded step has the numbers of one run, which would be frozen anew.
        yield difference.grafts, None
