"""A copy with all the repairs that can be proved."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bndiag import engine
from bndiag.cases.batches import Batch
from bndiag.errors import BndiagError
from bndiag.graph.model import Model
from bndiag.job import Inputs, Job
from bndiag.measures.error_sums import peak
from bndiag.numerics.formats import FP16, FP32
from bndiag.options.settings import DEFAULT_TOLERANCES, Settings
from bndiag.records import ModelReport, Repair, Run, Skipped
from bndiag.repair.diagnosed import Diagnosed
from bndiag.repair.draft import AnyPatch, Draft, Editor, drafted
from bndiag.repair.proof import prove
from bndiag.repair.repairs import REPAIRS, centring, reference, rescaling, steps
from bndiag.repair.request import Copy, Disproved, Proof, Request, names
from bndiag.repair.unseen import holding_samples_back
from bndiag.rules import apply_rules
from bndiag.rules.evidence import Evidence, Measurements
from bndiag.runtimes.program import is_float
from bndiag.support.wording import some


@dataclass(frozen=True)
class _Attempt:
    draft: Draft
    files: list[Path]
    keep_in_fp32: tuple[str, ...]
    proof: Proof


class NothingToRepair(BndiagError):
    """The model has no batch norm, and no other step with a known fault."""


def patched(
    model: Model, inputs: Inputs, request: Request, settings: Settings, file: Path, for_int8: bool = False
) -> Copy:
    """Writes the copy as `file`."""
    editor = _editor(model, settings)
    for_the_search = holding_samples_back(model, inputs, request.reference, settings)
    before = engine.run(Job(model, inputs, for_the_search, request.reference))
    model = before.model
    diagnosed = Diagnosed(model, before, inputs, request, settings, for_the_search.batch_size, for_int8)
    layers = diagnosed.first_batch.program.layers if diagnosed.first_batch else model.layers
    parts = [*(layer.id for layer in layers), *(part for difference in before.differences for part in difference.parts)]
    parts += model.origin.module_paths if for_int8 else ()
    if for_int8 and diagnosed.first_batch is None:
        raise BndiagError(f"{model.path} must run for --precision int8; pass --input or --shape")
    if request.recalibrate and not any(layer.norm.stores_statistics and not layer.fold for layer in layers):
        raise BndiagError(
            f"--recalibrate: {model.path} stores no running statistics; if its batch norms were folded, "
            "recalibrate the checkpoint and export it again"
        )
    if not (layers or for_int8 or any(map(steps.can_repair, before.differences))):
        raise NothingToRepair(f"{model.path}: {_why_nothing_to_repair(model, request)}")
    for entry in request.skip:
        if not any(names(entry.partition(":")[2], part) for part in parts):
            raise BndiagError(f"--skip {entry}: no batch norm or repaired step is named so")
    trial = Draft(layers, editor)
    patches = list(_worthwhile(diagnosed, trial, request))

    def attempt(chosen: Sequence[AnyPatch]) -> _Attempt:
        draft = drafted(layers, _editor(model, settings), chosen)
        wide = _to_keep_in_fp32(draft, diagnosed.first_batch) if settings.precision == "fp16" else ()
        keep = tuple(map(draft.editor.step_name, wide))
        return _Attempt(draft, draft.editor.write(file), keep, prove(diagnosed, draft, file))

    copy, dropped = _largest_proved(patches, attempt)
    skipped = [*reference.left_alone(before.differences, trial.layers), *reference.unconfirmed(diagnosed)]
    skipped += [
        Skipped(f"the repair of {doubted.rule} at {some(doubted.parts, 2)}", why, "repair")
        for doubted, why in diagnosed.doubts
    ]
    skipped += [*dropped, *copy.draft.skipped]
    statistics_moved = any(change.kind in (rescaling.KIND, centring.KIND) for change in copy.draft.changes)
    if model.framework == "pytorch" and statistics_moved:
        skipped.append(Skipped("further training", "the repaired checkpoint is for inference only", "repair"))
    return _as_copy(copy, before.report, skipped, request)


def _why_nothing_to_repair(model: Model, request: Request) -> str:
    if request.reference is not None:
        return "there is no batch norm to repair, and the comparison confirms no cause that fix can correct"
    if model.origin.had_batch_norms is False:
        return "there is no batch norm to repair; other steps are repaired only against a reference, with --ref"
    return "no batch norm is left to repair; give the checkpoint that it was exported from with --source"


def _worthwhile(diagnosed: Diagnosed, draft: Draft, request: Request) -> Iterator[AnyPatch]:
    """The patches that the user wants, and that do or say something when they are tried on `draft`."""
    proposed = (patch for kind in REPAIRS for patch in kind.patches(diagnosed, draft))
    for wanted in (patch for patch in proposed if request.wants(patch.kind, patch.layer)):
        said = len(draft.changes), len(draft.source_changes), len(draft.skipped)
        wanted.apply_to(draft)
        if said != (len(draft.changes), len(draft.source_changes), len(draft.skipped)):
            yield wanted


def _largest_proved(
    patches: Sequence[AnyPatch], attempt: Callable[[Sequence[AnyPatch]], _Attempt]
) -> tuple[_Attempt, list[Skipped]]:
    """The copy with all repairs; or, if that is disproved, without those that the proof or bisection shows at fault."""
    accepted, dropped, pending, last = list[AnyPatch](), list[Skipped](), [list(patches)], None
    while pending:
        group = pending.pop(0)
        try:
            last = attempt([*accepted, *group])
            accepted += group
        except Disproved as reason:
            last = None  # its files have taken the place of the last proved ones
            if not group:
                raise nothing_proved(str(reason)) from reason
            at_fault = [patch for patch in group if patch.layer in reason.parts]
            if len(group) > 1 and not at_fault:
                pending[:0] = [group[: len(group) // 2], group[len(group) // 2 :]]
                continue
            for patch in at_fault or group:
                what = f"the {patch.kind} repair" + f" of {patch.layer}" * bool(patch.layer)
                dropped.append(Skipped(what, f"with it, {reason}", "repair"))
            if others := [patch for patch in group if at_fault and patch not in at_fault]:
                pending.insert(0, others)
    copy = last or (attempt(accepted) if accepted else None)
    if copy is None or (dropped and not (copy.draft.changes or copy.draft.source_changes)):
        reasons = [dropped[0], *(copy.draft.skipped[:1] if copy else ())]
        raise nothing_proved("; ".join(f"{skip.what}: {skip.reason}" for skip in reasons))
    return copy, dropped


def nothing_proved(reason: str) -> BndiagError:
    return BndiagError(f"the repair failed its verification, so nothing was written: {reason}")


def _as_copy(copy: _Attempt, before: ModelReport, skipped: Sequence[Skipped], request: Request) -> Copy:
    after = copy.proof.report
    record = Repair(
        output=str(request.output),
        written=not request.dry_run,
        changes=tuple(copy.draft.changes),
        source_changes=tuple(copy.draft.source_changes),
        keep_in_fp32=copy.keep_in_fp32,
        drift_before=before.drift.relative_error if before.drift else None,
        drift_after=after.drift.relative_error if after.drift else None,
        function_change=copy.proof.function_change,
        proved=tuple(copy.proof.proved),
        not_proved=tuple(copy.proof.not_proved),
        recalibration=copy.proof.recalibration,
    )
    return Copy(copy.files, replace(after, skipped=(*after.skipped, *skipped)), record)


def _editor(model: Model, settings: Settings) -> Editor:
    if model.framework == "keras":
        raise BndiagError(f"{model.path}: Keras files cannot be repaired; fix an ONNX export or a PyTorch checkpoint")
    if model.framework == "onnx":
        from bndiag.formats.onnx.editor import OnnxEditor

        return OnnxEditor(model)
    from bndiag.formats.pytorch.editor import CheckpointEditor

    return CheckpointEditor(model, settings)


def _to_keep_in_fp32(draft: Draft, batch: Batch | None) -> list[str]:
    """The layers that fp16 still cannot hold, and the steps that make or read an activation beyond its range."""
    run = Run(precision="fp16", tolerance=DEFAULT_TOLERANCES["fp16"])
    findings = apply_rules(Evidence("", FP16, Measurements(list(draft.layers.values()), run)))
    parts = [
        finding.layer
        for finding in findings
        if finding.rule in ("precision-overflow", "zero-denominator") and finding.layer
    ]
    if batch:
        sizes = {name: peak(value) for name, value in batch.actual.items() if is_float(value)}
        beyond = {name for name, size in sizes.items() if FP16.largest < size < FP32.largest / 2}
        around = [step.name for step in batch.program.steps if not beyond.isdisjoint((*step.inputs, *step.outputs))]
        parts += batch.program.with_whole_layers(around)
    return list(dict.fromkeys(parts))
